"""The doctor's view of torch's own ``DataLoader``. The script gets the same batches from the same workers."""

from __future__ import annotations

import contextlib
import fcntl
import json
import multiprocessing
import os
import tempfile
import weakref
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from stoker.cli.doctor.stock import StockLoader, StockWorker, advance, by_owner
from stoker.cli.doctor.watch import Watcher
from stoker.cli.doctor.worker import FetchTimer, WorkerStart, timed_fetch
from stoker.common import torch_internals as internals
from stoker.engine.task import Kind, Outcome, Timing
from stoker.explain.subject import Subject
from stoker.workers.frames import Frame
from stoker.workers.sampler import Profile

_PIPE_BYTES = 1 << 20


class TorchLoader(StockLoader):
    stages = ("waiting", "fetch", "collate")

    def __init__(self, watcher: Watcher, loader: DataLoader[Any]) -> None:
        super().__init__(watcher, f"torch's loader of {type(loader.dataset).__name__}")
        self.observer.monitor.helper_threads = 2  # One feeds the queue, and one hands out descriptors.
        self._pipe: tuple[str, int] | None = None
        self.follow(loader)

    def _pipe_path(self) -> str:
        if self._pipe is None:
            path = os.path.join(tempfile.mkdtemp(dir=self.watcher.folder), "pipe")
            os.mkfifo(path)
            self._pipe = (path, os.open(path, os.O_RDWR | os.O_NONBLOCK))
            with contextlib.suppress(OSError, AttributeError):  # Stacks would crowd timings out of the usual 64 KiB.
                fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            weakref.finalize(self, os.close, self._pipe[1]).atexit = False
        return self._pipe[0]

    def construct(self, iterator: Any, loader: DataLoader[Any], plain_init: Any) -> None:
        init, count = loader.worker_init_fn, loader.num_workers
        loader.worker_init_fn = WorkerStart(init, self.watcher.folder, self._pipe_path()) if count else init
        self.begin(_subject_of(loader, init))
        try:
            with self.watcher.waiting(self):
                plain_init(iterator, loader)
        finally:
            loader.worker_init_fn = init
        self.follow(iterator)
        self.workers = [StockWorker(*each) for each in enumerate(internals.worker_pids(iterator))]
        if count:
            self.start = (loader.multiprocessing_context or multiprocessing).get_start_method()
        else:
            FetchTimer(internals.fetcher_of(iterator), -1, self._add)

    def collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for line in os.read(self._pipe[1], _PIPE_BYTES).splitlines() if self._pipe else ():
                match json.loads(line):
                    case ["batch", timing, index, states]:
                        self._add(Timing(*timing), index, states, None)
                    case ["profile", looks, blocked]:
                        self.counters.add_profile(Profile({}, looks, blocked))
                    case ["stack", frames, seconds]:
                        self.counters.add_profile(Profile({tuple(map(Frame._make, frames)): seconds}, 0, 0.0))

    def _add(self, timing: Timing, index: Any, states: dict[str, int], profile: Profile | None) -> None:
        self.counters.add([index], Outcome(Kind.BATCH, None, timing, profile=profile))
        self.counters.add_generator_states(timing.worker, states)
        if 0 <= timing.worker < len(self.workers):
            self.workers[timing.worker].completed += 1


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
    def construct(plain: Any, iterator: Any, loader: DataLoader[Any]) -> None:
        (by_owner.get(loader) or TorchLoader(watcher, loader)).construct(iterator, loader, plain)

    def restart(plain: Any, iterator: Any, loader: DataLoader[Any], *arguments: Any, **keywords: Any) -> Any:
        if iterator not in by_owner:
            return plain(iterator, loader, *arguments, **keywords)
        by_owner[iterator].begin(_subject_of(loader, loader.worker_init_fn))
        with watcher.waiting(by_owner[iterator]):
            return plain(iterator, loader, *arguments, **keywords)

    def set_epoch(plain: Any, *arguments: Any, **keywords: Any) -> Any:
        watcher.sets_epoch = True
        return plain(*arguments, **keywords)

    internals.wrap_iterators(watcher.intercept, construct=construct, restart=restart, advance=advance)
    internals.wrap_fetchers(watcher.intercept, timed_fetch)
    watcher.intercept(DistributedSampler, "set_epoch", set_epoch)
