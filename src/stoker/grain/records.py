"""Read one stream's records from the source: on the calling thread, or ahead on others while reads are slow."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

from stoker.common.text import short
from stoker.engine.task import Skipped
from stoker.grain import sampling, shared_arrays
from stoker.grain.monitor import Monitor, name_of
from stoker.grain.operations import Pipeline
from stoker.transport.board import NO_SAMPLE

Record = tuple[Any, Any]
"""Grain's ``RecordMetadata``, and the data."""
Mark = tuple[int, ...]
"""Where a stream stands: the records read, then for each FlatMap how many of its latest splits were taken."""

_SLOW_SECONDS = 0.0005
"""Handing a read to a thread costs about a tenth of this."""
_SLOW_SCORE, _THREADED_SCORE, _TOP_SCORE = 8, 24, 64
"""A slow read adds the first, a quick one takes 1 away: three slow ones start threads, one in nine keeps them."""


class _Fetch:
    def __init__(self, pipeline: Pipeline, with_rng: bool) -> None:
        self._source = pipeline.data_source
        self._lookup = sampling.lookup(pipeline.sampler, with_rng=with_rng)
        self._first = pipeline.index_at(0)
        self._stride = pipeline.index_at(1) - self._first
        try:
            self._length: int | None = len(self._source)
        except TypeError:
            self._length = None

    def metadata(self, position: int) -> Any:
        return self._lookup(self._first + position * self._stride)

    def read(self, position: int) -> tuple[Any, Any, Exception | None, float]:
        metadata = self._lookup(self._first + position * self._stride)
        key, started = metadata.record_key, perf_counter()
        try:
            try:  # noqa: SIM105
                key = key % self._length  # As Grain does: a key past the end wraps around.
            except TypeError:
                pass
            return metadata, self._source[key], None, perf_counter() - started
        except Exception as error:
            return metadata, None, error, 0.0


class Records:
    _pool: ThreadPoolExecutor | None = None

    def __init__(self, pipeline: Pipeline, positions: range, monitor: Monitor, *, with_rng: bool) -> None:
        self.count = 0
        self._stop = len(positions)
        self._positions = positions
        self._monitor = monitor
        self._fetch = _Fetch(pipeline, with_rng)
        self._reach = int(pipeline.read_options.prefetch_buffer_size)
        self._threads = min(self._reach, int(pipeline.read_options.num_threads))
        self._ahead: deque[Future[Any]] = deque()
        self._score = 0

    def seek(self, count: int, stop: int | None = None) -> None:
        self.count, self._stop = count, len(self._positions) if stop is None else stop
        while self._ahead:
            self._ahead.pop().cancel()

    def mark(self) -> Mark:
        return (self.count,)

    def __iter__(self) -> Records:
        return self

    def __next__(self) -> Record:
        monitor = self._monitor
        while self.count < self._stop:
            step, position = monitor.step, self._positions[self.count]
            if step.careful or step.excluded:  # A crash is being looked into, and a thread's cannot be placed.
                self._threads = 0
                self.seek(self.count, self._stop)
                if position in step.excluded:
                    step.skipped.append(
                        Skipped(short(name_of(self._fetch.metadata(position))), step.excluded[position])
                    )
                    self.count += 1
                    continue
            metadata, data, error, seconds = self._read(position)
            monitor.seen += 1
            if seconds > _SLOW_SECONDS:
                self._score = min(self._score + _SLOW_SCORE, _TOP_SCORE)
                if seconds > step.slowest_seconds:
                    step.slowest_seconds, step.slowest_position = seconds, position
            elif self._score:
                self._score -= 1
            if error is None:
                return metadata, data
            monitor.fail(metadata, error)
        raise StopIteration

    def _read(self, position: int) -> Any:
        if self._threads and self._score >= _THREADED_SCORE:
            self._read_ahead()
        self._monitor.step.now_reading(NO_SAMPLE if self._ahead else position)
        self.count += 1
        return self._ahead.popleft().result() if self._ahead else self._fetch.read(position)

    def _read_ahead(self) -> None:
        wanted = self._positions[self.count + len(self._ahead) : min(self._stop, self.count + self._reach)]
        if len(wanted) + len(self._ahead) > 1:
            if self._pool is None:
                self._pool = ThreadPoolExecutor(self._threads, "StokerReader", shared_arrays.enter_pipeline)
            self._ahead += (self._pool.submit(self._fetch.read, position) for position in wanted)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(wait=False, cancel_futures=True)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()
