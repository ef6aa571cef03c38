"""The doctor's view of torch's own ``DataLoader``. The script gets the same batches from the same workers."""

from __future__ import annotations

import contextlib
import functools
import json
import multiprocessing
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from stoker.cli.doctor_stock import StockLoader, StockWorker, intercept
from stoker.cli.doctor_watch import Watcher
from stoker.cli.doctor_worker import Recorder, WorkerStart, stack_file
from stoker.engine.task import Draw, Kind, Outcome, Task, Timing
from stoker.explain.subject import Subject
from stoker.torch import internals
from stoker.workers import stacks

_STACK_SECONDS = 2.0


class TorchLoader(StockLoader):
    stages = ("waiting", "fetch", "collate")

    def __init__(self, watcher: Watcher, loader: DataLoader[Any], folder: str) -> None:
        super().__init__(watcher, f"torch's loader of {type(loader.dataset).__name__}")
        self._path = os.path.join(tempfile.mkdtemp(dir=folder), "pipe")
        os.mkfifo(self._path)
        self._pipe = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        self._iterator: Any = lambda: None
        weakref.finalize(self, os.close, self._pipe).atexit = False

    def construct(self, iterator: Any, loader: DataLoader[Any], plain_init: Any) -> None:
        init, count = loader.worker_init_fn, loader.num_workers
        loader.worker_init_fn = WorkerStart(init, self._path) if count else init
        self._iterator = weakref.ref(iterator)
        self.begin(_subject_of(loader, init))
        try:
            with self.watcher.waiting(self):
                plain_init(iterator, loader)
        finally:
            loader.worker_init_fn = init
        self.workers = [StockWorker(*each) for each in enumerate(internals.worker_pids(iterator))]
        if count:
            self.start = (loader.multiprocessing_context or multiprocessing).get_start_method()
        else:
            internals.wrap_own_fetcher(iterator, lambda fetcher: Recorder(fetcher, -1, lambda each: self._add(*each)))

    def collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for line in os.read(self._pipe, 1 << 20).splitlines():
                timing, index, states = json.loads(line)
                self._add(Timing(*timing), index, states)

    def _add(self, timing: Timing, index: Any, states: dict[str, int]) -> None:
        self.counters.add(Task(0, Draw([index])), Outcome(Kind.BATCH, None, timing))
        self.counters.add_generator_states(timing.worker, states)
        if 0 <= timing.worker < len(self.workers):
            self.workers[timing.worker].completed += 1

    def stacks(self) -> dict[str, str]:
        pids = internals.worker_pids(self._iterator())
        files = {pid: path for pid in pids if (path := Path(stack_file(self._path, pid))).exists()}
        for pid in files:  # Without its file, a worker has no handler yet and the signal would kill it.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, stacks.DUMP_SIGNAL)
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline and not all(path.stat().st_size for path in files.values()):
            time.sleep(0.02)
        time.sleep(0.1 * bool(files))
        dumps = {pid: stacks.readable(path.read_text(errors="replace")) for pid, path in files.items()}
        return {f"worker {index} of {self.name}": dumps.get(pid, "") for index, pid in enumerate(pids)}


def _subject_of(loader: DataLoader[Any], init: Any) -> Subject:
    streaming = isinstance(loader.dataset, IterableDataset) and getattr(loader, "in_order", True)
    return Subject(
        objects={"dataset": loader.dataset, "collate_fn": loader.collate_fn},
        init=init,
        sampler=internals.index_sampler(loader),
        streams=loader.num_workers if streaming else 0,
        fresh_batches=loader.collate_fn is default_collate and loader.batch_sampler is not None,
        stock=True,
    )


def attach(watcher: Watcher) -> None:
    folder = tempfile.mkdtemp(prefix="stoker-doctor-")
    watcher.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    watched: weakref.WeakKeyDictionary[Any, TorchLoader] = weakref.WeakKeyDictionary()
    """By loader and by iterator."""

    def construct(plain: Any, iterator: Any, loader: DataLoader[Any]) -> None:
        if not watcher.active:
            return plain(iterator, loader)  # type: ignore[no-any-return]
        if loader not in watched:
            watched[loader] = TorchLoader(watcher, loader, folder)
        watched[loader].construct(iterator, loader, plain)
        watched[iterator] = watched[loader]
        return None

    def restart(plain: Any, iterator: Any, loader: DataLoader[Any], *arguments: Any, **keywords: Any) -> Any:
        if not watcher.active or iterator not in watched:
            return plain(iterator, loader, *arguments, **keywords)
        watched[iterator].begin(_subject_of(loader, loader.worker_init_fn))
        with watcher.waiting(watched[iterator]):
            return plain(iterator, loader, *arguments, **keywords)

    def advance(plain: Any, iterator: Any) -> Any:
        if not watcher.active or iterator not in watched:
            return plain(iterator)
        return watched[iterator].next(functools.partial(plain, iterator))

    def set_epoch(plain: Any, *arguments: Any, **keywords: Any) -> Any:
        watcher.sets_epoch = True
        return plain(*arguments, **keywords)

    for owner, name in internals.ITERATOR_CONSTRUCTORS:
        intercept(owner, name, construct)
    intercept(*internals.ITERATOR_RESTART, restart)
    intercept(*internals.ITERATOR_ADVANCE, advance)
    intercept(DistributedSampler, "set_epoch", set_epoch)
