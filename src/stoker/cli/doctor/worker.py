"""The doctor's part inside a worker of torch's own loader: it times each batch, and tells its stack when asked."""

from __future__ import annotations

import contextlib
import json
import os
import select
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from torch.utils.data import IterableDataset

from stoker.cli.doctor import stacks as doctor_stacks
from stoker.common.text import short
from stoker.engine.random import generators
from stoker.engine.task import Timing
from stoker.system import load
from stoker.torch import internals

Record = tuple[Timing, Any, dict[str, int]]
"""A batch's times, the index of its slowest sample, and a digest of each generator that the dataset holds."""

_GENERATOR_BATCHES = 8
_GENERATORS = 8


@dataclass
class WorkerStart:
    """Stands in for ``worker_init_fn``, since that reaches a worker however it was started."""

    init: Callable[[int], None] | None
    folder: str
    pipe: str

    def __call__(self, worker: int) -> None:
        doctor_stacks.answer_in(self.folder)
        with contextlib.suppress(OSError):  # The doctor has left.
            pipe = os.open(self.pipe, os.O_RDWR | os.O_NONBLOCK)
            internals.wrap_new_fetchers(lambda fetcher: Recorder(fetcher, worker, lambda each: _send(pipe, each)))
        if self.init is not None:
            self.init(worker)


def _send(pipe: int, record: Record) -> None:
    """A line this short arrives whole or, if the pipe is full, not at all."""
    line = json.dumps(record).encode() + b"\n"
    with contextlib.suppress(OSError):
        if len(line) <= select.PIPE_BUF:
            os.write(pipe, line)


class _Stopwatch:
    """Stands in for the dataset and for the collate function."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._dataset = dataset
        self._collate = collate
        self.fetched_at = self.slowest = 0.0
        self.index: Any = None
        self.samples = 1

    def __getitem__(self, index: Any) -> Any:
        began = perf_counter()
        sample = self._dataset[index]
        if (seconds := perf_counter() - began) > self.slowest:
            self.slowest, self.index = seconds, index
        return sample

    def __call__(self, samples: Any) -> Any:
        self.fetched_at, self.samples = perf_counter(), len(samples) if type(samples) is list else 1
        return self._collate(samples)


class Recorder:
    """Stands in for torch's fetcher."""

    def __init__(self, fetcher: Any, worker: int, send: Callable[[Record], None]) -> None:
        dataset = fetcher.dataset
        self._fetcher = fetcher
        self._worker = worker
        self._send = send
        self._done = 0
        self._clock = time.process_time if worker >= 0 else time.thread_time
        held = generators.held_by({"dataset": dataset, "collate_fn": fetcher.collate_fn}) if worker >= 0 else {}
        self._held = dict(list(held.items())[:_GENERATORS])
        self._watch = fetcher.collate_fn = _Stopwatch(dataset, fetcher.collate_fn)
        if not isinstance(dataset, IterableDataset) and not getattr(dataset, "__getitems__", None):
            fetcher.dataset = self._watch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def fetch(self, indices: Any) -> Any:
        watch = self._watch
        queued, cpu, began, watch.slowest = load.thread_times()[1], self._clock(), perf_counter(), 0.0
        batch = self._fetcher.fetch(indices)
        spent = (perf_counter() - began, self._clock() - cpu, load.thread_times()[1] - queued, watch.fetched_at - began)
        timing = Timing(*spent, 0.0, watch.samples, watch.slowest, 0 if watch.slowest else -1, began, self._worker)
        self._done += 1
        states = generators.save(self._held) if self._done <= _GENERATOR_BATCHES else {}
        self._send((timing, _plain(watch.index), {path: zlib.crc32(state) for path, state in states.items()}))
        return batch


def _plain(index: Any) -> Any:
    index = index.tolist() if hasattr(index, "tolist") else index
    return index if type(index) is int else index[:200] if type(index) is str else short(index)
