"""What the workers run: a whole stream each, or the first operations on any range of records."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from stoker.engine.job import Description, Job, WorkerInfo
from stoker.engine.task import RunKey
from stoker.engine.worker.failure import Raised
from stoker.engine.worker.step import Step
from stoker.grain import internals, operations, shared_arrays, stages
from stoker.grain.batching import make_batch
from stoker.grain.chunks import ChunkOutput, ChunkRequest
from stoker.grain.monitor import Monitor
from stoker.grain.operations import OpKind, Pipeline
from stoker.grain.records import Record, Records
from stoker.grain.snapshot import snapshot
from stoker.loader.iterables import too_short


class ChunkJob(Job):
    """Each task makes several elements."""

    _pickled = False
    _ends_in_batch = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pickled": True}

    def start(self, worker: WorkerInfo) -> None:
        self._worker = worker.index
        self._remote = worker.kind == "process"
        self._forked = self._remote and not self._pickled
        self._monitor = Monitor()
        if self._remote:
            shared_arrays.enter_worker()
        else:
            shared_arrays.enter_pipeline()

    def run(self, indices: ChunkRequest, step: Step) -> ChunkOutput:
        monitor, started = self._monitor, perf_counter()
        monitor.step, seen = step, monitor.seen
        items: list[tuple[Any, Any]] = []
        try:
            for item in self._make(indices):
                items.append(item)
        except Exception as error:
            items.append((None, Raised(error, self._worker)))
        step.samples += max(0, monitor.seen - seen - len(step.skipped))
        return ChunkOutput(items, indices.count, monitor.seen - seen, perf_counter() - started)

    def _make(self, request: ChunkRequest) -> Iterator[tuple[Any, Any]]:
        raise NotImplementedError

    def _must_copy(self, *, alone: bool) -> bool:
        """False if the pipeline cannot overwrite an element: a batch is new, and a lone element is sent at once."""
        return not (self._ends_in_batch or (alone and self._remote))


def as_if_pickled(part: Any) -> Any:
    """Grain always pickles, so its users drop connections in ``__getstate__``. Forks would share them instead."""
    hooks = (getattr(type(part), name, None) for name in ("__getstate__", "__setstate__"))
    return copy.copy(part) if any(map(inspect.isfunction, hooks)) else part


class _PipelineJob(ChunkJob):
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def user_objects(self) -> dict[str, Any]:
        functions = [each.function for each in operations.classify(self.pipeline.operations)]
        return {**self.pipeline.readers(), "operations": functions}

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        if self._forked:
            self._inherited = self.pipeline  # Its handles are the trainer's, and no finalizer may close them.
            self.pipeline = dataclasses.replace(
                self.pipeline,
                operations=list(map(as_if_pickled, self.pipeline.operations)),
                **{name: as_if_pickled(each) for name, each in self.pipeline.readers().items()},
            )
        self._operations = operations.classify(self.pipeline.operations)
        changing = [each for each in self._operations if each.kind is not OpKind.FILTER]
        self._ends_in_batch = bool(changing) and changing[-1].function is make_batch


class StreamJob(_PipelineJob):
    """Each worker runs every operation on a stream of its own. The key's ``extra`` has its number and mark."""

    description = Description(streaming=True)

    def __init__(self, pipeline: Pipeline, streams: int) -> None:
        super().__init__(pipeline)
        self.streams = streams

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        stream, mark = key.extra[self._worker]
        mark = state if resuming and state is not None else mark
        self._chain = stages.Chain.of_stream(self.pipeline, stream, self.streams, mark, self._monitor)
        self.progress = 0

    def save(self) -> Any:
        """A mark does not hold what a callable has read and not yet given out, so such a stream is replayed."""
        return None if operations.count(self._operations, OpKind.CALLABLE) else self._chain.mark()

    def replay(self, progress: int, step: Step) -> None:
        self._monitor.step = step
        self._chain.call_callables()
        self.progress = sum(1 for _ in itertools.islice(self._chain.records, progress))
        if self.progress < progress:
            raise too_short(self.progress)

    def _make(self, request: ChunkRequest) -> Iterator[tuple[Any, Any]]:
        copies = self._must_copy(alone=request.count == 1)
        self._chain.call_callables()
        for _, data in itertools.islice(self._chain.records, request.count):
            self.progress += 1
            yield self._chain.mark(), snapshot(data) if copies else data


class RangeJob(_PipelineJob):
    """Any worker runs the pipeline, which is a prefix of the loader's, on any range of records.

    What a FlatMap makes of a record stays one nested list, with None for a split that is filtered out. The
    consumer flattens it with the same stage as a stream would, and so has the same marks.
    """

    def __init__(self, pipeline: Pipeline, *, rest_reads_rng: bool) -> None:
        super().__init__(pipeline)
        self.rest_reads_rng = rest_reads_rng

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        steps, pipeline = self._operations, self.pipeline
        unchanged = operations.count(steps, OpKind.MAP, OpKind.FILTER) == len(steps)
        self._sends_index = self.rest_reads_rng and unchanged and internals.is_stock(pipeline.sampler)
        with_rng = operations.reads_rng(steps) or (self.rest_reads_rng and not self._sends_index)
        self._records = Records.of(pipeline, pipeline.positions(0, 1), self._monitor, with_rng=with_rng)
        cuts = [at for at, step in enumerate(steps) if step.kind is OpKind.FLAT_MAP] + [len(steps)]
        self._chain = stages.Chain(self._records, (0,)).extend(steps[: cuts[0]], self._monitor)
        self._levels = [(steps[at], steps[at + 1 : stop]) for at, stop in itertools.pairwise(cuts)]
        """Each FlatMap, with the operations that follow it."""

    def _make(self, request: ChunkRequest) -> Iterator[tuple[Any, Any]]:
        assert request.positions is not None
        self._records.seek(request.positions.start, request.positions.stop)
        self._copies = self._must_copy(alone=request.count == 1 and not self._levels)
        for record in self._chain.records:
            yield self._records.count, self._expand(record, 0)

    def _expand(self, record: Record, level: int) -> Any:
        if level == len(self._levels):
            return self._label(record[0]), snapshot(record[1]) if self._copies else record[1]
        flat_map, after = self._levels[level]
        nodes: list[Any] = []
        try:
            for part in stages.split(flat_map, self._monitor, record):
                passed = stages.apply_each(after, self._monitor, part)
                nodes.append(passed and self._expand(passed, level + 1))
        except Exception as error:
            nodes.append(Raised(error, self._worker))
        return nodes

    def _label(self, metadata: Any) -> Any:
        """The least from which the consumer can make the metadata that it needs: a generator is slow to pickle."""
        if not self.rest_reads_rng:
            return metadata.index, metadata.record_key
        return metadata.index if self._sends_index else metadata
