"""Operations as iterators over records, each with the result and the state that Grain's has.

None is a generator, which an exception would end: without workers, Grain goes on after one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grain

from stoker.grain.batching import make_batch
from stoker.grain.monitor import Monitor, name_of
from stoker.grain.operations import Operation, OpKind, Pipeline, classify, reads_rng
from stoker.grain.records import Mark, Record, Records
from stoker.transport import arena

ELEMENTWISE = (OpKind.MAP, OpKind.RANDOM_MAP, OpKind.FILTER)
_MAP, _RANDOM_MAP = OpKind.MAP, OpKind.RANDOM_MAP


class Chain:
    """A source of records and the stages that have been put behind it so far."""

    def __init__(self, source: Any, start: Mark) -> None:
        self.source = source
        self.records: Iterator[Any] = source
        self.mark: Callable[[], Mark] = source.mark
        self.uncalled: list[tuple[list[Iterator[Record]], Iterator[Iterator[Record]]]] = []
        """For each plain callable: the list that is to hold its result, and the call."""
        self._start = start
        self._splits = 0

    @classmethod
    def of_stream(cls, pipeline: Pipeline, stream: int, streams: int, start: Mark, monitor: Monitor) -> Chain:
        """The whole pipeline over one of its streams."""
        operations = classify(pipeline.operations)
        records = Records.of(pipeline, pipeline.positions(stream, streams), monitor, with_rng=reads_rng(operations))
        records.seek(start[0])
        return cls(records, start).extend(operations, monitor)

    def extend(self, operations: Sequence[Operation], monitor: Monitor) -> Chain:
        for fused, group in itertools.groupby(operations, lambda operation: operation.kind in ELEMENTWISE):
            if fused:
                self.records = filter(None, map(functools.partial(apply_each, list(group), monitor), self.records))
                continue
            for operation in group:
                if operation.kind is OpKind.FLAT_MAP:
                    self.flatten(functools.partial(split, operation, monitor))
                elif operation.kind is OpKind.BATCH:
                    self.records = map(
                        functools.partial(_next_batch, operation, monitor), itertools.repeat(self.records)
                    )
                else:
                    result: list[Iterator[Record]] = []
                    self.uncalled.append((result, map(_through, [operation.function], [self.records])))
                    self.records = itertools.chain.from_iterable(result)
        return self

    def call_callables(self) -> None:
        """Before the first record is asked for, and no sooner: a callable may read records as it is called."""
        uncalled, self.uncalled = self.uncalled, []
        for result, call in uncalled:
            result += call

    def flatten(self, function: Callable[[Any], list[Any]]) -> None:
        self._splits += 1
        stage = _Splits(self.records, self.mark, function, self._start[: self._splits + 1])
        self.records, self.mark = stage, stage.mark


def apply_each(operations: Sequence[Operation], monitor: Monitor, record: Record) -> Record | None:
    """None if the record is filtered out or skipped."""
    metadata, data = record
    try:
        for kind, function, _ in operations:
            if kind is _MAP:
                data = function(data)
            elif kind is _RANDOM_MAP:
                data = function(data, metadata.rng)
            elif not function(data):
                return None
    except Exception as error:
        monitor.fail(metadata, error)
        return None
    return metadata, data


def split(operation: Operation, monitor: Monitor, record: Record) -> list[Record]:
    metadata, data = record
    first = metadata.index * operation.original.max_fan_out
    try:
        return [(grain.RecordMetadata(first + at), part) for at, part in enumerate(operation.function(data))]
    except Exception as error:
        monitor.fail(metadata, error)
        return []


class _Splits(Iterator[Any]):
    """A FlatMap. Its mark is the parent's from before the present element, which a resume splits again."""

    def __init__(
        self, parent: Iterator[Any], parent_mark: Callable[[], Mark], function: Callable[[Any], list[Any]], start: Mark
    ) -> None:
        self._parent = parent
        self._parent_mark = parent_mark
        self._function = function
        self._before, self._taken = start[:-1], start[-1]
        self._resuming = True
        self._left: list[Any] = []

    def mark(self) -> Mark:
        return (*self._before, self._taken)

    def __next__(self) -> Any:
        while not self._left:
            resuming, self._resuming = self._resuming, False
            self._before = self._parent_mark()
            element = next(self._parent)
            self._taken = self._taken if resuming else 0
            self._left = self._function(element)[self._taken :][::-1]
        self._taken += 1
        return self._left.pop()


def _next_batch(operation: Operation, monitor: Monitor, parent: Iterator[Record]) -> Record:
    size = int(operation.original.batch_size)
    records = list(itertools.islice(parent, size))
    if len(records) < (size if operation.original.drop_remainder else 1):
        raise StopIteration
    metadata, values = zip(*records, strict=True)
    monitor.step.names = map(name_of, metadata)  # type: ignore[assignment]  # Only an error reads them.
    memory = monitor.memory if operation.function is make_batch else None
    outer = arena.recycle_with(memory) if memory else None
    try:
        return metadata[-1].remove_record_key(), monitor.step.collate(operation.function, list(values))
    except StopIteration as stop:
        raise RuntimeError("batch_fn raised StopIteration, which would have ended the data early.") from stop
    finally:
        if memory:
            arena.recycle_with(outer)


def _through(function: Callable[..., Any], records: Iterator[Record]) -> Iterator[Record]:
    name = getattr(function, "__name__", type(function).__name__)
    advice = (
        "A plain callable in operations takes an iterator of grain.Record and returns another. "
        "To transform each element, subclass grain.transforms.Map."
    )

    def unwrap(record: Any) -> Record:
        if not (hasattr(record, "metadata") and hasattr(record, "data")):
            raise TypeError(f"The operation {name} yielded a {type(record).__name__}. {advice}")
        return record.metadata, record.data

    try:
        result = function(itertools.starmap(grain.Record, records))
    except (TypeError, AttributeError) as error:
        raise TypeError(f"The operation {name} could not be called ({error}). {advice}") from error
    if not hasattr(result, "__next__") and not hasattr(result, "__iter__"):
        raise TypeError(f"The operation {name} returned a {type(result).__name__}. {advice}")
    return map(unwrap, result if hasattr(result, "__iter__") else iter(result.__next__, object()))
