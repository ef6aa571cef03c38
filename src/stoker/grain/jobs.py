"""What the workers run: a whole stream each, or the first operations on any range of records."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from stoker.engine.job import Description, Job, WorkerInfo
from stoker.engine.task import RunKey
from stoker.engine.worker.failure import Raised
from stoker.engine.worker.step import Step
from stoker.grain import internals, operations, shared_arrays, stages
from stoker.grain.batching import make_batch
from stoker.grain.chunks import Chunk, Portion
from stoker.grain.monitor import Monitor
from stoker.grain.operations import Kind, Operation, Pipeline
from stoker.grain.records import Record, Records
from stoker.grain.snapshot import snapshot
from stoker.loader.sources import too_short


class _PipelineJob(Job):
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._pickled = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pickled": True}

    def user_objects(self) -> dict[str, Any]:
        functions = [each.function for each in operations.classify(self.pipeline.operations)]
        return {**self.pipeline.readers(), "operations": functions}

    def start(self, worker: WorkerInfo) -> None:
        self._worker = worker.index
        self._remote = worker.kind == "process"
        if self._remote and not self._pickled:
            self._inherited = self.pipeline  # Its handles are the trainer's, and no finalizer may close them.
            self.pipeline = dataclasses.replace(
                self.pipeline,
                operations=list(map(_as_if_pickled, self.pipeline.operations)),
                **{name: _as_if_pickled(each) for name, each in self.pipeline.readers().items()},
            )
        self._operations = operations.classify(self.pipeline.operations)
        self._monitor = Monitor()
        changing = [each for each in self._operations if each.kind is not Kind.FILTER]
        self._ends_in_batch = bool(changing) and changing[-1].function is make_batch
        self._patches = shared_arrays.patches()
        if self._remote:
            shared_arrays.enter_worker()
        else:
            shared_arrays.enter_pipeline()

    def run(self, indices: Portion, step: Step) -> Chunk:
        monitor, started = self._monitor, perf_counter()
        monitor.step, seen = step, monitor.seen
        items = self._make(indices)
        step.samples += max(0, monitor.seen - seen - len(step.skipped))
        return Chunk(items, indices.count, monitor.seen - seen, perf_counter() - started)

    def _make(self, portion: Portion) -> list[tuple[Any, Any]]:
        raise NotImplementedError

    def _keeper(self, *, alone: bool) -> Callable[[Any], Any]:
        """A task's only element is sent before the pipeline goes on, and a batch is new."""
        return _itself if self._ends_in_batch or (alone and self._remote) else snapshot


def _as_if_pickled(part: Any) -> Any:
    """Grain always pickles, so its users drop connections in ``__getstate__``. Forks would share them instead."""
    hooks = (getattr(type(part), name, None) for name in ("__getstate__", "__setstate__"))
    return copy.copy(part) if any(map(inspect.isfunction, hooks)) else part


def _itself(value: Any) -> Any:
    return value


class StreamJob(_PipelineJob):
    """Each worker runs every operation on a stream of its own. The key's ``extra`` has its number and mark."""

    description = Description(streaming=True)

    def __init__(self, pipeline: Pipeline, streams: int) -> None:
        super().__init__(pipeline)
        self.streams = streams

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        stream, mark = key.extra[self._worker]
        mark = state if resuming and state is not None else mark
        positions = self.pipeline.positions(stream, self.streams)
        records = Records(self.pipeline, positions, self._monitor, with_rng=operations.reads_rng(self._operations))
        records.seek(mark[0])
        self._chain = stages.Chain(records, mark)
        self._built = self._ended = False
        self.progress = 0

    def _elements(self, count: int) -> Any:
        if not self._built:  # Only now: a callable may read records as soon as it is called.
            self._built = True
            self._chain.extend(self._operations, self._monitor)
        return itertools.islice(self._chain.records, count)

    def save(self) -> Any:
        """A mark does not hold what a callable has read and not yet given out, so such a stream is replayed."""
        return None if operations.count(self._operations, Kind.CALLABLE) else self._chain.mark()

    def replay(self, progress: int, step: Step) -> None:
        self._monitor.step = step
        self.progress = sum(1 for _ in self._elements(progress))
        if self.progress < progress:
            raise too_short(self.progress)

    def _make(self, portion: Portion) -> list[tuple[Any, Any]]:
        items: list[tuple[Any, Any]] = []
        if self._ended:
            return items
        keep = self._keeper(alone=portion.count == 1)
        try:
            for _, data in self._elements(portion.count):
                items.append((self._chain.mark(), keep(data)))
                self.progress += 1
        except Exception as error:
            self._ended = True
            items.append((None, Raised(error, self._worker)))
        self._ended = self._ended or len(items) < portion.count
        return items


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
        unchanged = operations.count(steps, Kind.MAP, Kind.FILTER) == len(steps)
        self._sends_index = self.rest_reads_rng and unchanged and internals.is_stock(pipeline.sampler)
        with_rng = operations.reads_rng(steps) or (self.rest_reads_rng and not self._sends_index)
        self._records = Records(pipeline, pipeline.positions(0, 1), self._monitor, with_rng=with_rng)
        flat, self._levels = _cut_at_flat_maps(steps)
        self._chain = stages.Chain(self._records, (0,)).extend(flat, self._monitor)

    def _make(self, portion: Portion) -> list[tuple[Any, Any]]:
        assert portion.positions is not None
        records, items = self._records, []
        records.seek(portion.positions.start, portion.positions.stop)
        self._keep = self._keeper(alone=portion.count == 1 and not self._levels)
        try:
            for record in self._chain.records:
                items.append((records.count, self._expand(record, 0)))
        except Exception as error:
            items.append((records.count, Raised(error, self._worker)))
        return items

    def _expand(self, record: Record, level: int) -> Any:
        if level == len(self._levels):
            return self._label(record[0]), self._keep(record[1])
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


def _cut_at_flat_maps(steps: Sequence[Operation]) -> tuple[list[Operation], list[tuple[Operation, list[Operation]]]]:
    """The operations before the first FlatMap, and each FlatMap with those that follow it."""
    flat: list[Operation] = []
    levels: list[tuple[Operation, list[Operation]]] = []
    for operation in steps:
        if operation.kind is Kind.FLAT_MAP:
            levels.append((operation, []))
        else:
            (levels[-1][1] if levels else flat).append(operation)
    return flat, levels
