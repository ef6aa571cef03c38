"""What a map's workers run: the function over one chunk, whatever the rows are and wherever the results go."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

from stoker.common.text import short
from stoker.engine.job import Job, WorkerInfo
from stoker.engine.random.seeds import Roots
from stoker.engine.task import Skipped
from stoker.engine.worker.failure import Raised
from stoker.engine.worker.step import Step
from stoker.errors import add_note
from stoker.mapping.chunks import Chunk, Done
from stoker.mapping.seeding import Seeder
from stoker.transport.board import NO_SAMPLE

Places = Sequence[int]
"""Rows of a chunk, counted from its start."""


@dataclass(frozen=True)
class Call:
    """How the function is called."""

    function: Callable[..., Any]
    batch_size: int | None = None
    """None calls it with single rows."""
    with_indices: bool = False
    with_rank: bool = False
    last_arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def is_async(self) -> bool:
        function = self.function
        return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Reader(Protocol):
    """The rows of one chunk."""

    def read(self, places: Places) -> tuple[list[Any], Any]:
        """The function's first arguments, and what ``merge`` needs."""

    def merge(self, memo: Any, returned: Any) -> Any:
        """What to keep, given what the function returned."""

    def columns(self, places: Places) -> Any:
        """The stored rows, for those columns that ``merge`` left as they were."""


class Source(Protocol):
    def reader(self, chunk: Chunk, *, batched: bool) -> Reader: ...


class Writer(Protocol):
    def add(self, places: Places, result: Any) -> None: ...

    def close(self, stop: int, skipped: int) -> Any:
        """The chunk's value, if it ends before the place ``stop``."""

    def abort(self) -> None: ...


class Sink(Protocol):
    def writer(self, chunk: Chunk, reader: Reader, *, batched: bool) -> Writer: ...


class MapJob(Job):
    def __init__(self, call: Call, source: Source, sink: Sink, unit: int, roots: Roots) -> None:
        self.call = call
        self.source = source
        self.sink = sink
        self.unit = unit
        self.roots = roots
        self.has_ranks = True
        """``datasets`` gives the rank as None unless there are several processes."""
        self.keeps_partial = False
        """Whether the results before an exception are wanted."""
        self._worker = WorkerInfo(0, 0, 0, "inline")
        self._seeder: Seeder | None = None
        self._loop: Any = None

    def start(self, worker: WorkerInfo) -> None:
        self._worker = worker
        self._seeder = Seeder(self.roots, {"function": self.call.function, "fn_kwargs": self.call.keywords})
        if worker.kind == "process":
            # A tokenizer's pool does not survive a fork, and would take every core in each worker.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def run(self, chunk: Chunk, step: Step) -> Done:
        began, batched, failure = perf_counter(), self.call.batch_size is not None, None
        reader = self.source.reader(chunk, batched=batched)
        writer = self.sink.writer(chunk, reader, batched=batched)
        rank = self._worker.index if self.has_ranks else None
        work = _Work(self.call, rank, chunk, reader, writer, step)
        try:
            try:
                self._work_through(work, began + chunk.seconds)
            except Exception as error:
                if not self.keeps_partial:
                    raise
                failure = Raised(error, self._worker.index)
            step.now_reading(NO_SAMPLE)
            step.fetched_at = perf_counter()
            value = writer.close(work.reached, len(step.skipped))
        except BaseException:
            writer.abort()
            raise
        finally:
            if self._seeder is not None and self._worker.kind == "inline" and step.seed is not None:
                self._seeder.restore()
        return Done(chunk.start, chunk.start + work.reached, chunk.stop, perf_counter() - began, value, failure)

    def _work_through(self, work: _Work, deadline: float) -> None:
        size, seeder = len(work.chunk), self._seeder if work.step.seed is not None else None
        is_async = self.call.is_async
        for start in range(0, size, size if is_async else self.unit):
            work.reseed = functools.partial(seeder.seed, work.chunk.start + start) if seeder else _nothing
            work.reseed()
            if is_async:
                self._await_all(work)
                return
            work.reached = min(size, start + self.unit)
            for places in work.calls(range(start, work.reached)):
                work.run(places)
            if perf_counter() > deadline:
                return

    def _await_all(self, work: _Work) -> None:
        from stoker.mapping.coroutines import Loop

        self._loop = loop = self._loop or Loop()
        work.wait, work.reached = loop.run, len(work.chunk)
        calls = work.calls(range(work.reached))
        if work.step.careful or work.step.excluded:
            for places in calls:
                work.run(places)
            return
        for places, result, error in loop.each(work.attempt_async, calls):
            if error is None:
                work.keep(places, result)
            else:
                work.recover(places, error)


def _nothing() -> None:
    pass


class _Work:
    """The calls of one chunk, and what becomes of those that fail."""

    def __init__(self, call: Call, rank: int | None, chunk: Chunk, reader: Reader, writer: Writer, step: Step) -> None:
        self.chunk = chunk
        self.step = step
        self.reached = 0
        self.reseed: Callable[[], None] = _nothing
        self.wait: Callable[[Any], Any] | None = None
        self._call = call
        self._reader = reader
        self._writer = writer
        self._batched = call.batch_size is not None
        self._last = (*([rank] if call.with_rank else []), *call.last_arguments)

    def calls(self, places: range) -> Iterator[Places]:
        size = self._call.batch_size or 1
        return (range(at, min(at + size, places.stop)) for at in places[::size])

    def run(self, places: Places) -> None:
        step = self.step
        if step.excluded or (step.careful and len(places) > 1):
            places = self._sound(places, probe=step.careful and len(places) > 1, failing=False)
        if not places:
            return
        began = perf_counter()
        try:
            result = self._attempt(places)
        except Exception as error:
            self.recover(places, error)
            return
        if (seconds := perf_counter() - began) > step.slowest_seconds:
            step.slowest_seconds, step.slowest_position = seconds, places[0]
        self.keep(places, result)

    def keep(self, places: Places, result: Any) -> None:
        self.step.samples += len(places)
        self._writer.add(places, result)

    def recover(self, places: Places, error: Exception) -> None:
        if len(places) == 1 and self.step.skipping:
            self.step.fail_sample(self.chunk[places[0]], error)
        elif not self.step.skipping:
            add_note(error, f"It was mapping {name_rows(self.chunk.rows(places))}.")
            raise error
        elif places := self._sound(places, probe=True, failing=True):
            try:
                result = self._attempt(places)
            except Exception as again:
                add_note(again, f"It was mapping {name_rows(self.chunk.rows(places))}, each of which maps alone.")
                raise
            self.keep(places, result)

    def _sound(self, places: Places, *, probe: bool, failing: bool) -> Places:
        """Without the rows that have killed a worker, nor, if ``failing``, those that raise when tried alone."""
        kept, step = [], self.step
        for place in places:
            if place in step.excluded:
                step.skipped.append(Skipped(short(self.chunk[place]), step.excluded[place]))
                continue
            try:
                if probe:
                    self._attempt(range(place, place + 1))
            except Exception as error:
                if failing:
                    step.fail_sample(self.chunk[place], error)
                    continue
            kept.append(place)
        if probe:
            self.reseed()
        return places if len(kept) == len(places) else kept

    def _invoke(self, places: Places) -> tuple[Any, Any]:
        arguments, memo = self._reader.read(places)
        if self._call.with_indices:
            arguments.append(list(self.chunk.rows(places)) if self._batched else self.chunk[places[0]])
        return memo, self._call.function(*arguments, *self._last, **self._call.keywords)

    def _attempt(self, places: Places) -> Any:
        self.step.now_reading(places[0] if len(places) == 1 else NO_SAMPLE)
        if self.wait is not None:
            return self.wait(self.attempt_async(places))
        return self._reader.merge(*self._invoke(places))

    async def attempt_async(self, places: Places) -> Any:
        self.step.check_cancelled()
        memo, coroutine = self._invoke(places)
        return self._reader.merge(memo, await coroutine)


def name_rows(rows: Sequence[int]) -> str:
    if len(rows) == 1:
        return f"row {rows[0]}"
    return f"rows {rows[0]} to {rows[-1]}" if isinstance(rows, range) else f"rows {short(rows)}"
