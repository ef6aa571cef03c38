"""The consumer's side: turn chunks back into elements, in Grain's order, and know the place after each."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any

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
from stoker.grain.chunks import Chunk, Portion, Portions
from stoker.grain.jobs import RangeJob, StreamJob
from stoker.grain.monitor import Monitor
from stoker.grain.operations import Kind, Pipeline
from stoker.grain.records import Mark, Records
from stoker.grain.state import Place, place_of
from stoker.loader.session import Session

_NONE: frozenset[int] = frozenset()


class GrainSession(Session):
    """The engine counts tasks, and one task may make many elements."""

    elements = 0
    advice = ""

    def report(self) -> Report:
        report = self.engine.report([self.advice] if self.advice else [])
        rate = self.elements / (self.engine.counters.elapsed or 1.0)
        return dataclasses.replace(report, batches=self.elements, batches_per_second=rate)


@dataclass(frozen=True)
class Pass:
    """One pass over a loader."""

    pipeline: Pipeline
    options: Options
    buffer_size: int
    number: int
    session: GrainSession


class Feed:
    survives_errors = False

    def __init__(self) -> None:
        self._patches = shared_arrays.patches()

    def take(self) -> Any:
        """The next element. Raises ``StopIteration`` at the end."""
        raise NotImplementedError

    def place(self) -> Place:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def open_feed(plan: Pass, start: Place) -> Feed:
    if plan.options.workers == 0:
        return _Inline(plan, start)
    if plan.options.workers == "auto" and not generators.held_by(plan.pipeline.readers()):
        return _Ranges(plan, start)
    return _Streams(plan, start)


def _launch(plan: Pass, job: Job, start: Place, portions: Iterator[Portion], extra: Any = None) -> Run:
    pipeline, engine = plan.pipeline, plan.session.engine
    seed = seeds.digest(internals.seed_of(pipeline.sampler), pipeline.index_at(0), plan.number, start.marks)
    options = dataclasses.replace(plan.options, workers=len(start.marks)) if job.description.streaming else plan.options
    origin, delivery = Origin(RunKey(plan.number, seed, extra)), Delivery(prefetch_factor=max(2, plan.buffer_size + 1))
    engine.announce(job, options)
    return engine.run(job, map(Draw, portions), options, origin, delivery)


def _key_at(pipeline: Pipeline, position: int) -> Any:
    return pipeline.sampler[pipeline.index_at(position)].record_key


class _Streams(Feed):
    """Grain's workers: each runs the whole pipeline on its own stream, and their elements are taken in turn."""

    def __init__(self, plan: Pass, start: Place) -> None:
        super().__init__()
        self._place = start
        streams = len(start.marks)
        order = [(start.turn + worker) % streams for worker in range(streams)]
        self._arrivals = itertools.cycle(order)
        self._waiting: list[deque[tuple[Mark, Any]]] = [deque() for _ in order]
        self._spent: set[int] = set()
        self._opens_metadata = plan.options.workers != "auto"
        self._metadata_before = shared_arrays.metadata_seen
        self._sizer = Portions(plan.session.engine.counters)
        portions = self._portions(self._sizer, self._spent, streams, functools.partial(_key_at, plan.pipeline))
        starts = [(stream, start.marks[stream]) for stream in order]
        self._run = _launch(plan, StreamJob(plan.pipeline, streams), start, portions, starts)

    @staticmethod
    def _portions(sizer: Portions, spent: set[int], streams: int, key_at: Any) -> Iterator[Portion]:
        while len(spent) < streams:
            # The same count for all, or the elements of one stream would pile up while another's are waited for.
            yield from [Portion(sizer.count, None, key_at)] * streams

    def take(self) -> Any:
        marks, turn, ended = self._place
        while len(ended) < len(marks):
            stream, waiting, turn = turn, self._waiting[turn], (turn + 1) % len(marks)
            while not waiting and stream not in self._spent:
                self._receive(next(self._run))
            if waiting:
                mark, element = waiting.popleft()
                if type(element) is Raised:
                    raise element.exception()
                self._place = place_of(((*marks[:stream], mark, *marks[stream + 1 :]), turn, ended))
                return element
            ended |= {stream}
        self._place = Place(marks, turn, ended)
        self._spent.update(ended)
        deque(self._run, 0)  # Only empty chunks are left, and the engine's verdict on a pass with many skips.
        raise StopIteration

    def _receive(self, chunk: Chunk) -> None:
        stream = next(self._arrivals)
        items = chunk.items
        if self._opens_metadata and shared_arrays.metadata_seen != self._metadata_before:
            items = [(mark, internals.map_structure(shared_arrays.opened, element)) for mark, element in items]
        self._waiting[stream] += items
        if len(chunk.items) < chunk.asked:
            self._spent.add(stream)
        else:
            self._sizer.observe(chunk)

    def place(self) -> Place:
        return self._place

    def close(self) -> None:
        self._run.close()


class _InConsumer(Feed):
    """One stream, whose last stages run on the consumer's thread, each when its element is asked for."""

    def __init__(self, plan: Pass) -> None:
        super().__init__()
        self._monitor = Monitor(plan.session.engine.counters, skipping=plan.options.on_error == "skip")
        self._chain: stages.Chain
        self._unbuilt: list[operations.Operation] = []

    def take(self) -> Any:
        thread = shared_arrays.thread
        outer, thread.in_pipeline = thread.in_pipeline, True
        try:
            if self._unbuilt:  # Only now: a callable may read records as soon as it is called.
                self.survives_errors, survives = False, self.survives_errors
                self._chain.extend(self._unbuilt, self._monitor)
                self.survives_errors, self._unbuilt = survives, []
            return next(self._chain.records)[1]
        except StopIteration:
            self.survives_errors = False
            self._monitor.judge_whole_pass()
            raise
        finally:
            thread.in_pipeline = outer

    def place(self) -> Place:
        return place_of(((self._chain.mark(),), 0, _NONE))


class _Inline(_InConsumer):
    """No task runs ahead, so operations see the trainer's variables and generators just as they do under Grain."""

    def __init__(self, plan: Pass, start: Place) -> None:
        super().__init__(plan)
        pipeline, self._counters = plan.pipeline, plan.session.engine.counters
        self._unbuilt = operations.classify(pipeline.operations)
        with_rng = operations.reads_rng(self._unbuilt)
        self._records = Records(pipeline, pipeline.positions(0, 1), self._monitor, with_rng=with_rng)
        self._records.seek(start.marks[0][0])
        self._chain = stages.Chain(self._records, start.marks[0])
        self._left_at = 0.0
        self.survives_errors = True

    def take(self) -> Any:
        counters, entered = self._counters, perf_counter()
        counters.stepped += entered - (self._left_at or entered)
        element = _InConsumer.take(self)
        self._left_at = perf_counter()
        spent = self._left_at - entered
        counters.batches += 1
        counters.waited += spent
        counters.wall += spent
        counters.fetch += spent
        return element

    def close(self) -> None:
        self._records.close()


class _Ranges(_InConsumer):
    """``"auto"``: any number of workers run as much as they can of the one stream, and the consumer runs the rest."""

    def __init__(self, plan: Pass, start: Place) -> None:
        super().__init__(plan)
        pipeline, steps = plan.pipeline, operations.classify(plan.pipeline.operations)
        cut = operations.independent_prefix(steps, skipping=plan.options.on_error == "skip")
        self._unbuilt = steps[cut:]
        plan.session.advice = _advice(steps, cut)
        prefix = dataclasses.replace(pipeline, operations=pipeline.operations[:cut])
        job = RangeJob(prefix, rest_reads_rng=operations.reads_rng(self._unbuilt))
        sizer, mark = Portions(plan.session.engine.counters), start.marks[0]
        portions = self._portions(sizer, pipeline, mark[0], operations.records_per_element(steps[:cut]))
        self._run = _launch(plan, job, start, portions)
        self._chain = stages.Chain(_Nodes(self._run, sizer, mark[0], pipeline.length, self._monitor), mark)
        for _ in range(operations.count(steps[:cut], Kind.FLAT_MAP)):
            self._chain.flatten(list)
            self._chain.records = map(_unless_raised, filter(_is_present, self._chain.records))
        if self._unbuilt:
            lookup = sampling.lookup(pipeline.sampler, with_rng=True) if job.rest_reads_rng else None
            self._chain.records = map(functools.partial(_with_metadata, lookup), self._chain.records)

    @staticmethod
    def _portions(sizer: Portions, pipeline: Pipeline, start: int, unit: int) -> Iterator[Portion]:
        key_at = functools.partial(_key_at, pipeline)
        while start < pipeline.length:
            positions = range(start, min(pipeline.length, start + sizer.count * unit))
            yield Portion(sizer.count, positions, key_at)
            start = positions.stop

    def close(self) -> None:
        self._run.close()


class _Nodes:
    """Stands in the consumer where ``Records`` stands in a worker."""

    def __init__(self, run: Run, sizer: Portions, start: int, length: int, monitor: Monitor) -> None:
        self._run = run
        self._sizer = sizer
        self._count = start
        self._length = length
        self._monitor = monitor
        self._left: list[tuple[int, Any]] = []

    def mark(self) -> Mark:
        return (self._count,)

    def __iter__(self) -> _Nodes:
        return self

    def __next__(self) -> Any:
        while not self._left:
            chunk = next(self._run, None)
            if chunk is None:
                self._count = self._length
                raise StopIteration
            self._sizer.observe(chunk)
            self._monitor.seen += len(chunk.items)
            self._left = chunk.items
            self._left.reverse()
        self._count, node = self._left.pop()
        return _unless_raised(node) if type(node) is Raised else node


_is_present = functools.partial(operator.is_not, None)


def _unless_raised(node: Any) -> Any:
    if type(node) is Raised:
        raise node.exception()
    return node


def _with_metadata(lookup: Any, record: tuple[Any, Any]) -> tuple[Any, Any]:
    label, data = record
    if type(label) is tuple:
        return grain.RecordMetadata(*label), data
    return lookup(label) if type(label) is int else label, data


def _advice(steps: list[operations.Operation], cut: int) -> str:
    if all(step.kind is Kind.BATCH for step in steps[cut:]):
        return ""
    original = steps[cut].original
    return (
        f'Under worker_count="auto", operations[{cut}] ({getattr(original, "__name__", type(original).__name__)}) '
        "depends on the records before it, so it and the later operations run in the consumer. If they are slow, "
        "move them before it, or set a number of workers."
    )
