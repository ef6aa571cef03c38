"""Read one stream's records from the source: on the calling thread, or ahead on others while reads are slow."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

from stoker.common.text import short
from stoker.engine.task import Skipped
from stoker.grain import sampling, shared_arrays
from stoker.grain.monitor import Monitor
from stoker.grain.operations import Pipeline
from stoker.transport.board import NO_SAMPLE

Record = tuple[Any, Any]
"""Grain's ``RecordMetadata``, and the data."""
Mark = tuple[int, ...]
"""Where a stream stands: the records read, then for each FlatMap how many of its latest splits were taken."""

Fetch = Callable[[int], tuple[Any, Any, Exception | None, float]]
"""From a position to its metadata, data, error and seconds. Threads hold this, and so don't keep ``Records``."""

_SLOW_SECONDS = 0.0005
"""Handing a read to a thread costs about a tenth of this."""
_SLOW_SCORE, _THREADED_SCORE, _TOP_SCORE = 8, 24, 64
"""A slow read adds the first, a quick one takes 1 away: three slow ones start threads, one in nine keeps them."""


def _reader(pipeline: Pipeline, with_rng: bool) -> Fetch:
    source, lookup = pipeline.data_source, sampling.lookup(pipeline.sampler, with_rng=with_rng)
    first, stride = pipeline.index_at(0), int(pipeline.shard_options.shard_count)
    try:
        length = len(source)
    except TypeError:
        length = None

    def read(position: int) -> tuple[Any, Any, Exception | None, float]:
        metadata = lookup(first + position * stride)
        key, started = metadata.record_key, perf_counter()
        try:
            try:  # noqa: SIM105
                key = key % length  # As Grain does: a key past the end wraps around.
            except TypeError:
                pass
            return metadata, source[key], None, perf_counter() - started
        except Exception as error:
            return metadata, None, error, 0.0

    return read


class Records(Iterator[Record]):
    def __init__(
        self, fetch: Fetch, key_at: Callable[[int], Any], read_options: Any, positions: range, monitor: Monitor
    ) -> None:
        self.count = 0
        self._stop = len(positions)
        self._positions = positions
        self._monitor = monitor
        self._fetch = fetch
        self._key_at = key_at
        self._reach = int(read_options.prefetch_buffer_size)
        self._threads = min(self._reach, int(read_options.num_threads))
        self._ahead: deque[Future[Any]] = deque()
        self._score = 0
        self._pool = ThreadPoolExecutor(max(1, self._threads), "StokerReader", shared_arrays.enter_pipeline)
        self.close = weakref.finalize(self, self._pool.shutdown, wait=False, cancel_futures=True)

    @classmethod
    def of(cls, pipeline: Pipeline, positions: range, monitor: Monitor, *, with_rng: bool) -> Records:
        return cls(_reader(pipeline, with_rng), pipeline.key_at, pipeline.read_options, positions, monitor)

    def seek(self, count: int, stop: int | None = None) -> None:
        self.count, self._stop = count, len(self._positions) if stop is None else stop
        while self._ahead:
            self._ahead.pop().cancel()

    def mark(self) -> Mark:
        return (self.count,)

    def __next__(self) -> Record:
        monitor = self._monitor
        while self.count < self._stop:
            step, position = monitor.step, self._positions[self.count]
            if step.careful or step.excluded:  # The record that kills the worker shows only without threads.
                self._threads = 0
                self.seek(self.count, self._stop)
                if position in step.excluded:
                    step.skipped.append(Skipped(short(self._key_at(position)), step.excluded[position]))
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
        return self._ahead.popleft().result() if self._ahead else self._fetch(position)

    def _read_ahead(self) -> None:
        wanted = self._positions[self.count + len(self._ahead) : min(self._stop, self.count + self._reach)]
        if len(wanted) + len(self._ahead) > 1:
            self._ahead += (self._pool.submit(self._fetch, position) for position in wanted)
