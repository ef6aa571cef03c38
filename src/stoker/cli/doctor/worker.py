"""The doctor's part inside a worker of torch's own loader: it times each batch, and tells its stack when asked."""

from __future__ import annotations

import contextlib
import functools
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

from stoker.cli.doctor.stacks import enable_dumps
from stoker.common import torch_internals as internals
from stoker.common.patches import Patches
from stoker.common.text import short
from stoker.engine.random import generators
from stoker.engine.task import Timing
from stoker.system import load
from stoker.workers.sampler import Profile, Sampler

_GENERATOR_BATCHES = 8
_GENERATORS = 8


@dataclass
class WorkerStart:
    """Stands in for ``worker_init_fn``, since that reaches a worker however it was started."""

    init: Callable[[int], None] | None
    folder: str
    pipe: str

    def __call__(self, worker: int) -> None:
        enable_dumps(self.folder)
        with contextlib.suppress(OSError):  # The doctor has ended, and removed the pipe.
            send = functools.partial(_send_batch, os.open(self.pipe, os.O_RDWR | os.O_NONBLOCK))
            internals.wrap_fetchers(Patches().wrap, functools.partial(_fetch_in_worker, worker, send))
        if self.init is not None:
            self.init(worker)


def _send_batch(pipe: int, timing: Timing, index: Any, states: dict[str, int], profile: Profile | None) -> None:
    _send(pipe, "batch", timing, index, states)
    if profile is not None:
        _send(pipe, "profile", profile.looks, profile.blocked)
        for stack, seconds in profile.seconds.items():
            _send(pipe, "stack", stack, seconds)


def _send(pipe: int, *record: Any) -> None:
    """A line this short arrives whole or, if the pipe is full, not at all."""
    line = json.dumps(record).encode() + b"\n"
    with contextlib.suppress(OSError):
        if len(line) <= select.PIPE_BUF:
            os.write(pipe, line)


def _fetch_in_worker(worker: int, send: Callable[..., None], fetch: Any, fetcher: Any, indices: Any) -> Any:
    if not isinstance(fetcher.collate_fn, FetchTimer):
        FetchTimer(fetcher, worker, send)
    return timed_fetch(fetch, fetcher, indices)


def timed_fetch(fetch: Any, fetcher: Any, indices: Any) -> Any:
    timer = fetcher.collate_fn
    return timer.time(fetch, fetcher, indices) if isinstance(timer, FetchTimer) else fetch(fetcher, indices)


class FetchTimer:
    """Takes the place of a fetcher's dataset and collate function, to time them.

    ``send`` gets each batch's times, its slowest sample's index, a digest of each generator that the dataset holds,
    and its profile if it was sampled.
    """

    def __init__(self, fetcher: Any, worker: int, send: Callable[..., None]) -> None:
        self._dataset, self._collate = fetcher.dataset, fetcher.collate_fn
        self._worker, self._send = worker, send
        self._clock = time.process_time if worker >= 0 else time.thread_time
        held = generators.held_by({"dataset": self._dataset, "collate_fn": self._collate}) if worker >= 0 else {}
        self._generators = dict(list(held.items())[:_GENERATORS])
        self._fetched_at = self._slowest = 0.0
        self._slowest_index: Any = None
        self._batches, self._samples = 0, 1
        self._sampler = Sampler(worker)
        fetcher.collate_fn = self
        if not isinstance(self._dataset, IterableDataset) and not getattr(self._dataset, "__getitems__", None):
            fetcher.dataset = self

    def __getitem__(self, index: Any) -> Any:
        began = perf_counter()
        sample = self._dataset[index]
        if (seconds := perf_counter() - began) > self._slowest:
            self._slowest, self._slowest_index = seconds, index
        return sample

    def __call__(self, samples: Any) -> Any:
        self._fetched_at, self._samples = perf_counter(), len(samples) if type(samples) is list else 1
        return self._collate(samples)

    def time(self, fetch: Any, fetcher: Any, indices: Any) -> Any:
        queued, cpu, began, self._slowest = load.thread_times()[1], self._clock(), perf_counter(), 0.0
        sampled = self._sampler.is_due(began)
        batch, profile = self._sampler.around(fetch, fetcher, indices) if sampled else (fetch(fetcher, indices), None)
        spent = (perf_counter() - began, self._clock() - cpu, load.thread_times()[1] - queued, self._fetched_at - began)
        timing = Timing(*spent, 0.0, self._samples, self._slowest, 0 if self._slowest else -1, began, self._worker)
        self._batches += 1
        states = generators.save(self._generators) if self._batches <= _GENERATOR_BATCHES else {}
        digests = {path: zlib.crc32(state) for path, state in states.items()}
        self._send(timing, _plain(self._slowest_index), digests, profile)
        return batch


def _plain(index: Any) -> Any:
    index = index.tolist() if hasattr(index, "tolist") else index
    return index if type(index) is int else index[:200] if type(index) is str else short(index)
