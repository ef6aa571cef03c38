"""What a map's workers run: the function over one chunk, whatever the rows are and wherever the results go."""

from __future__ import annotations

import abc
import contextlib
import copy
import inspect
import os
from collections.abc import Callable, Sequence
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
from stoker.mapping.chunks import Backlog, Chunk, ChunkResult, Partition
from stoker.mapping.seeding import Seeder, seeding_torch_at_import
from stoker.mapping.sorting import Length, Lengths
from stoker.mapping.watch import Watch
from stoker.transport.board import NO_SAMPLE

Places = Sequence[int]
"""Rows of a chunk, counted from its start."""


class Passed(list[Any]):
    """In a result that is to be stored: a stream's own values of a column, for a batch or for a single row."""


@dataclass(frozen=True)
class Call:
    """How the function is called. Its name and fields are part of a map's hash."""

    function: Callable[..., Any]
    batch_size: int | None = None
    """None calls it with single rows."""
    with_indices: bool = False
    with_rank: bool = False
    last_arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)

    @property
    def batched(self) -> bool:
        return self.batch_size is not None

    @property
    def is_async(self) -> bool:
        function = self.function
        return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)

    def apply(self, inputs: list[Any], chunk: Chunk, places: Places, last: tuple[Any, ...]) -> Any:
        """Call the function for these rows. ``last`` follows their indices."""
        if self.with_indices:
            inputs.append(chunk[places[0]] if self.batch_size is None else list(chunk.rows(places)))
        return self.function(*inputs, *last, **self.keywords)


class MapInput(abc.ABC):
    """The rows that are mapped: those of a sequence, a dataset or a stream."""

    most_rows = 1 << 40
    """The most rows that one chunk may have."""

    @abc.abstractmethod
    def read(self, chunk: Chunk, places: Places, batched: bool) -> tuple[list[Any], Any]:
        """The function's first arguments, and what ``merge`` needs."""

    @abc.abstractmethod
    def merge(self, memo: Any, returned: Any, batched: bool) -> Any:
        """What to keep, given what the function returned."""

    def columns(self, chunk: Chunk, places: Places) -> Any:
        """The stored rows, for those columns that ``merge`` left as they were."""
        return None

    def admit(self, rows: range, backlog: Backlog) -> range:
        """Those of the next chunk's rows that exist. An input that finds its end tells the backlog."""
        return rows

    def user_objects(self) -> dict[str, Any]:
        """The user's code that ``read`` runs."""
        return {}

    def payload(self, chunk: Chunk) -> Any:
        """The chunk's rows, if workers cannot read them by themselves."""
        return None

    def on_trial(self) -> MapInput:
        """The same rows for a function that runs in the caller's process, though a worker might have run it."""
        return self

    def callers_rows(self, chunk: Chunk) -> list[Any]:
        """A few of the rows, if they are the caller's own objects."""
        return []

    def for_sort_by(self) -> MapInput:
        """The same rows as ``sort_by`` gets them: whole, and with nothing merged into its result."""
        return self


class ResultWriter(Protocol):
    """Takes the results of one chunk."""

    def add(self, places: Places, result: Any) -> None: ...

    def close(self, stop: int, skipped: int) -> Any:
        """The chunk's value, if it ends before the place ``stop``."""

    def abort(self) -> None: ...


@dataclass
class MapSpec:
    """What a map computes, wherever its results go."""

    call: Call
    source: MapInput
    partition: Partition
    length: Length | None = None
    """``sort_by``, as a function of a row."""
    lengths: Lengths | None = None
    """Its values, once they are known."""

    def measuring(self) -> MapSpec:
        """The map that gives each row's length."""
        assert self.length is not None
        return MapSpec(Call(self.length), self.source.for_sort_by(), Partition.of(self.partition.rows, None))


class MapJob(Job):
    def __init__(self, spec: MapSpec, open_writer: Callable[[Chunk], ResultWriter], roots: Roots) -> None:
        self.call = spec.call
        self.source = spec.source
        self.unit = spec.partition.unit
        self.roots = roots
        self.has_ranks = True
        """``datasets`` gives the rank as None unless there are several processes."""
        self.keeps_partial = False
        """True if the results before an exception are wanted."""
        self.loop: Any = None
        """The worker's event loop, if the function is a coroutine."""
        self.is_watched = False
        """True if its results are to tell when the function changes what it holds."""
        self._open_writer = open_writer
        self._is_trial = False
        self._watch: Watch | None = None

    def on_trial(self) -> MapJob:
        """A copy for the caller's process, whose first result tells whether workers can do the rest."""
        trial = copy.copy(self)
        trial.source, trial._is_trial, trial.is_watched = self.source.on_trial(), True, True
        return trial

    def start(self, worker: WorkerInfo) -> None:
        self.worker = worker
        holders = {"function": self.call.function, "fn_kwargs": self.call.keywords, **self.source.user_objects()}
        self.seeder = Seeder(self.roots, holders)
        if self.call.is_async and self.loop is None:
            from stoker.mapping.coroutines import EventLoop  # It brings asyncio, which the others need not load.

            self.loop = EventLoop()
        if worker.kind == "process":
            # A tokenizer's pool does not survive a fork, and would take every core in each worker.
            os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def run(self, chunk: Chunk, step: Step) -> ChunkResult:
        is_first = self.is_watched and self._watch is None
        if is_first:
            rows = {"its input": self.source.callers_rows(chunk)} if self._is_trial else {}
            holders = {"self": self.call.function, **{f"fn_kwargs[{k!r}]": v for k, v in self.call.keywords.items()}}
            self._watch = Watch({**holders, **rows}, before_fork=self._is_trial)
        began, failure, writer = perf_counter(), None, self._open_writer(chunk)
        calls = _ChunkCalls(self, chunk, writer, step)
        calls.watch = self._watch if is_first and self._is_trial else None
        try:
            try:
                with seeding_torch_at_import() if is_first and self._is_trial else contextlib.nullcontext():
                    calls.run_until(began + chunk.seconds)
            except Exception as error:
                if not self.keeps_partial:
                    raise
                failure = Raised(error, self.worker.index)
            step.now_reading(NO_SAMPLE)
            step.fetched_at = perf_counter()
            value = writer.close(calls.reached, len(step.skipped))
        except BaseException:
            writer.abort()
            raise
        finally:
            if self.worker.kind == "inline" and step.seed is not None:
                self.seeder.restore()
            seconds, finding = perf_counter() - began, None if self._watch is None else self._watch.look()
        return ChunkResult(chunk.start, chunk.start + calls.reached, chunk.stop, seconds, value, failure, finding)


class _ChunkCalls:
    """The function's calls for one chunk, and what becomes of those that fail."""

    def __init__(self, job: MapJob, chunk: Chunk, writer: ResultWriter, step: Step) -> None:
        self.chunk = chunk
        self.step = step
        self.reached = 0
        """The end of the unit that is being mapped, or that was last."""
        self.watch: Watch | None = None
        """Set until the first call, after which it checks the function."""
        self._unit_start = 0
        self._job = job
        self._writer = writer
        self._batched = job.call.batched
        rank = job.worker.index if job.has_ranks else None
        self._last = (*([rank] if job.call.with_rank else []), *job.call.last_arguments)

    def run_until(self, deadline: float) -> None:
        """Map one unit at least. Coroutines run at once, so for them the whole chunk is one unit."""
        size, loop, batch = len(self.chunk), self._job.loop, self._job.call.batch_size or 1
        unit = self._job.unit if loop is None else size
        for start in range(0, size, unit):
            self._unit_start, self.reached = start, min(size, start + unit)
            self._reseed()
            calls = (range(at, min(at + batch, size)) for at in range(start, self.reached, batch))
            if loop is None or self.step.careful or self.step.excluded:
                for places in calls:
                    self._run(places)
            else:
                for places, task in loop.each(self._attempt_async, calls):
                    error = task.exception()
                    self._recover(places, error) if isinstance(error, Exception) else self._keep(places, task.result())
            if perf_counter() > deadline:
                return

    def _reseed(self) -> None:
        if self.step.seed is not None:
            self._job.seeder.seed(self.chunk.start + self._unit_start)

    def _run(self, places: Places) -> None:
        step = self.step
        if (probe := step.careful and len(places) > 1) or step.excluded:
            places = self._without_bad_rows(places, probe=probe, failing=False)
        if not places:
            return
        began = perf_counter()
        try:
            result = self._attempt(places)
        except Exception as error:
            self._recover(places, error)
            return
        if (seconds := perf_counter() - began) > step.slowest_seconds:
            step.slowest_seconds, step.slowest_position = seconds, places[0]
        if self.watch is not None:
            self.watch.check_after_first_call()
            self.watch = None
        self._keep(places, result)

    def _keep(self, places: Places, result: Any) -> None:
        self.step.samples += len(places)
        self._writer.add(places, result)

    def _recover(self, places: Places, error: Exception) -> None:
        if not self.step.skipping:
            add_note(error, f"It was mapping {name_rows(self.chunk.rows(places))}.")
            raise error
        if len(places) == 1:
            self.step.fail_sample(self.chunk[places[0]], error)
        elif places := self._without_bad_rows(places, probe=True, failing=True):
            try:
                result = self._attempt(places)
            except Exception as again:
                add_note(again, f"It was mapping {name_rows(self.chunk.rows(places))}, each of which maps alone.")
                raise
            self._keep(places, result)

    def _without_bad_rows(self, places: Places, *, probe: bool, failing: bool) -> Places:
        """Drop rows that have killed a worker. ``probe`` tries each alone, and ``failing`` drops those that raise."""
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
            self._reseed()
        return places if len(kept) == len(places) else kept

    def _invoke(self, places: Places) -> tuple[Any, Any]:
        inputs, memo = self._job.source.read(self.chunk, places, self._batched)
        return memo, self._job.call.apply(inputs, self.chunk, places, self._last)

    def _attempt(self, places: Places) -> Any:
        self.step.now_reading(places[0] if len(places) == 1 else NO_SAMPLE)
        if self._job.loop is not None:
            return self._job.loop.run(self._attempt_async(places))
        return self._job.source.merge(*self._invoke(places), self._batched)

    async def _attempt_async(self, places: Places) -> Any:
        self.step.check_cancelled()
        memo, coroutine = self._invoke(places)
        return self._job.source.merge(memo, await coroutine, self._batched)


def name_rows(rows: Sequence[int]) -> str:
    if len(rows) == 1:
        return f"row {rows[0]}"
    return f"rows {rows[0]} to {rows[-1]}" if isinstance(rows, range) else f"rows {short(rows)}"


def check_one_each(chunk: Chunk, places: Places, count: int) -> None:
    if count != len(places):
        raise ValueError(
            f"The function made {count} rows of {name_rows(chunk.rows(places))}. sort_by restores the order, "
            "so it needs one result for each row. Drop sort_by, or filter in another step."
        )
