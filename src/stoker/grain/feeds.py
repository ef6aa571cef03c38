"""The consumer's side: turn chunks back into elements, in Grain's order, and know the bookmark after each.

In this package a *stream* is what one of Grain's workers reads: stream w of W has every W-th record. A *mark* says
where one stream stands, and a *bookmark* where all do.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import grain

from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.random import generators, seeds
from stoker.engine.run import Run
from stoker.engine.task import Draw, RunKey
from stoker.engine.worker.failure import Raised
from stoker.explain.report import Report
from stoker.grain import internals, operations, sampling, shared_arrays, stages
from stoker.grain.chunks import ChunkRequest, ChunkRequests
from stoker.grain.jobs import RangeJob, StreamJob
from stoker.grain.monitor import Monitor
from stoker.grain.operations import OpKind, Pipeline
from stoker.grain.records import Mark
from stoker.grain.state import Bookmark
from stoker.loader.session import Session


class GrainSession(Session):
    """The engine counts tasks, and one task may make many elements."""

    elements = 0
    advice = ""

    def report(self) -> Report:
        report = self.engine.report([self.advice] if self.advice else [])
        rate = self.elements / (self.engine.counters.elapsed or 1.0)
        return dataclasses.replace(report, batches=self.elements, batches_per_second=rate)


class LoaderPass(NamedTuple):
    """A loader as one ``iter()`` found it."""

    pipeline: Pipeline
    options: Options
    buffer_size: int
    number: int
    session: GrainSession

    def open(self, start: Bookmark) -> Feed:
        if self.options.workers == 0:
            return _Inline(self, start)
        if self.options.workers == "auto" and not generators.held_by(self.pipeline.readers()):
            return _Ranges(self, start)
        requests = ChunkRequests(self.pipeline.key_at, self.session.engine.counters)
        job, starts = StreamJob(self.pipeline, len(start.marks)), deque(enumerate(start.marks))
        starts.rotate(-start.turn)  # Worker 0 has the stream whose turn it is.
        begin = functools.partial(self.run, job, start, extra=list(starts))
        return Streams(begin, requests, start, opens_metadata=self.options.workers != "auto")

    def run(self, job: Job, start: Bookmark, requests: Iterator[ChunkRequest], extra: Any = None) -> Run:
        pipeline, options, buffer_size, number, session = self
        if job.description.streaming:
            options = dataclasses.replace(options, workers=len(start.marks))
        seed = seeds.digest(internals.seed_of(pipeline.sampler), pipeline.index_at(0), number, start.marks)
        origin, delivery = Origin(RunKey(number, seed, extra)), Delivery(prefetch_factor=max(2, buffer_size + 1))
        session.engine.announce(job, options)
        return session.engine.run(job, map(Draw, requests), options, origin, delivery)


class Streams:
    """Grain's workers: each runs the whole pipeline on its own stream, and their elements are taken in turn."""

    survives_errors = False

    def __init__(
        self,
        begin: Callable[[Iterator[ChunkRequest]], Run],
        requests: ChunkRequests,
        start: Bookmark,
        *,
        opens_metadata: bool,
    ) -> None:
        """``begin`` starts a run whose first task is for the stream whose turn it is."""
        self._patches = shared_arrays.patches()
        self._bookmark = start
        self._opens_metadata = opens_metadata
        self._metadata_before = shared_arrays.metadata_seen
        self._requests = requests
        self.run = begin(requests.of_streams(len(start.marks)))
        self.stream = start.turn
        """The one that was read last."""
        self._items = [requests.items(self.run, padded=True) for _ in start.marks]
        self.close = self.run.close

    def take(self) -> Any:
        marks, turn, ended = self._bookmark
        while len(ended) < len(marks):
            stream, turn = turn, (turn + 1) % len(marks)
            self.stream = stream
            if (item := next(self._items[stream])) is None:
                ended |= {stream}
                continue
            element = _unless_raised(item[1])
            if self._opens_metadata and shared_arrays.metadata_seen != self._metadata_before:
                element = internals.map_structure(shared_arrays.opened, element)
            self._bookmark = Bookmark((*marks[:stream], item[0], *marks[stream + 1 :]), turn, ended)
            return element
        self._bookmark, self._requests.streams_ended = Bookmark(marks, turn, ended), True
        deque(self.run, 0)  # Only empty chunks are left, and the engine's verdict on a pass with many skips.
        raise StopIteration

    def bookmark(self) -> Bookmark:
        return self._bookmark


class _OneStream:
    """Its last stages run on the consumer's thread, each when its element is asked for."""

    survives_errors = False
    close: Callable[[], Any]
    _chain: stages.Chain

    def __init__(self, this_pass: LoaderPass) -> None:
        self._patches = shared_arrays.patches()
        self._counters = this_pass.session.engine.counters
        self._monitor = Monitor(self._counters, skipping=this_pass.options.on_error == "skip")

    def take(self) -> Any:
        thread = shared_arrays.thread
        outer, thread.in_pipeline = thread.in_pipeline, True
        try:
            if self._chain.uncalled:  # If one fails, there is no pipeline to go on with.
                survives, self.survives_errors = self.survives_errors, False
                self._chain.call_callables()
                self.survives_errors = survives
            return next(self._chain.records)[1]
        except StopIteration:
            self.survives_errors = False
            self._monitor.judge_whole_pass()
            raise
        finally:
            thread.in_pipeline = outer

    def bookmark(self) -> Bookmark:
        return Bookmark((self._chain.mark(),))


Feed = Streams | _OneStream


class _Inline(_OneStream):
    """No task runs ahead, so operations see the trainer's variables and generators just as they do under Grain."""

    survives_errors = True
    _left_at = 0.0

    def __init__(self, this_pass: LoaderPass, start: Bookmark) -> None:
        super().__init__(this_pass)
        self._chain = stages.Chain.of_stream(this_pass.pipeline, 0, 1, start.marks[0], self._monitor)
        self.close = self._chain.source.close

    def take(self) -> Any:
        counters, entered = self._counters, perf_counter()
        counters.stepped += entered - (self._left_at or entered)
        element = _OneStream.take(self)
        self._left_at = perf_counter()
        spent = self._left_at - entered
        counters.batches += 1
        counters.waited += spent
        counters.wall += spent
        counters.fetch += spent
        return element


class _Ranges(_OneStream):
    """``"auto"``: any number of workers run as much as they can of the one stream, and the consumer runs the rest."""

    def __init__(self, this_pass: LoaderPass, start: Bookmark) -> None:
        super().__init__(this_pass)
        pipeline, (mark,) = this_pass.pipeline, start.marks
        steps = operations.classify(pipeline.operations)
        cut = operations.independent_prefix(steps, skipping=this_pass.options.on_error == "skip")
        this_pass.session.advice = _advice(steps, cut)
        prefix = dataclasses.replace(pipeline, operations=pipeline.operations[:cut])
        job = RangeJob(prefix, rest_reads_rng=operations.reads_rng(steps[cut:]))
        requests = ChunkRequests(pipeline.key_at, self._counters)
        ranges = requests.of_ranges(mark[0], pipeline.length, operations.records_per_element(steps[:cut]))
        run = this_pass.run(job, start, ranges)
        self.close = run.close
        results = _RangeResults(requests.items(run, padded=False), mark[0], pipeline.length, self._monitor)
        self._chain = chain = stages.Chain(results, mark)
        for _ in range(operations.count(steps[:cut], OpKind.FLAT_MAP)):
            chain.flatten(list)
            chain.records = map(_unless_raised, filter(functools.partial(operator.is_not, None), chain.records))
        if steps[cut:]:
            lookup = sampling.lookup(pipeline.sampler, with_rng=True) if job.rest_reads_rng else None
            chain.records = map(functools.partial(_with_metadata, lookup), chain.records)
            chain.extend(steps[cut:], self._monitor)


class _RangeResults(Iterator[Any]):
    """What the workers have made of each record. It is the consumer's source, as ``Records`` is a worker's."""

    def __init__(self, items: Iterator[tuple[int, Any]], start: int, length: int, monitor: Monitor) -> None:
        self._items = items
        self._count = start
        self._end = (length, None)
        self._monitor = monitor

    def mark(self) -> Mark:
        return (self._count,)

    def __next__(self) -> Any:
        self._count, result = next(self._items, self._end)
        if result is None:
            raise StopIteration
        self._monitor.seen += 1
        return _unless_raised(result)


def _unless_raised(result: Any) -> Any:
    if type(result) is Raised:
        raise result.exception()
    return result


def _with_metadata(lookup: Any, record: tuple[Any, Any]) -> tuple[Any, Any]:
    """The reverse of ``RangeJob._label``."""
    label, data = record
    if type(label) is tuple:
        return grain.RecordMetadata(*label), data
    return lookup(label) if type(label) is int else label, data


def _advice(steps: list[operations.Operation], cut: int) -> str:
    if all(step.kind is OpKind.BATCH for step in steps[cut:]):
        return ""
    original = steps[cut].original
    return (
        f'Under worker_count="auto", operations[{cut}] ({getattr(original, "__name__", type(original).__name__)}) '
        "depends on the records before it, so it and the later operations run in the consumer. If they are slow, "
        "move them before it, or set a number of workers."
    )
