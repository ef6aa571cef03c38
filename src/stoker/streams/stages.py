"""The stages of a stream, as they run in a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from stoker.streams import buckets, packing
from stoker.streams.batching import columns_of

NO_ORIGIN = -1


class Rows(NamedTuple):
    values: list[Any]
    origins: list[int]
    """For each, the position of the source row that it came from, or ``NO_ORIGIN`` if it came from several."""


class Caller(Protocol):
    """Calls a stage's function so that a failure names its row, or leaves that row out."""

    def each(self, function: Callable[[Any], Any], rows: Rows) -> Rows: ...

    def together(self, function: Callable[[list[Any]], list[Any]], rows: Rows) -> Rows: ...


@dataclass(frozen=True)
class Stage:
    function: Callable[[Any], Any]
    name: str
    """For the report."""

    keeps_count: ClassVar[bool] = False
    groups: ClassVar[bool] = False
    """True if it makes one row of several."""

    @property
    def least_rows(self) -> int:
        """How many rows it wants at once."""
        return 1

    def apply(self, rows: Rows, call: Caller) -> Rows:
        raise NotImplementedError


class Map(Stage):
    """The only stage that needs no block: it may run when its row's batch is made."""

    keeps_count = True

    def apply(self, rows: Rows, call: Caller) -> Rows:
        return call.each(self.function, rows)


class Filter(Stage):
    def apply(self, rows: Rows, call: Caller) -> Rows:
        judged = call.each(lambda row: [row] if self.function(row) else [], rows)
        return _flattened(judged)


class FlatMap(Stage):
    def apply(self, rows: Rows, call: Caller) -> Rows:
        return _flattened(call.each(self._listed, rows))

    def _listed(self, row: Any) -> list[Any]:
        result = self.function(row)
        if isinstance(result, (str, bytes, Mapping)) or result is None:
            raise TypeError(f"flat_map's function must return or yield rows, but returned a {type(result).__name__}.")
        return [each.copy() if type(each) is dict else each for each in result]  # It may change and yield one dict.


def _flattened(nested: Rows) -> Rows:
    origins = map(itertools.repeat, nested.origins, map(len, nested.values))
    return Rows(list(itertools.chain.from_iterable(nested.values)), list(itertools.chain.from_iterable(origins)))


@dataclass(frozen=True)
class BatchMap(Stage):
    size: int

    keeps_count = True

    @property
    def least_rows(self) -> int:
        return self.size

    def apply(self, rows: Rows, call: Caller) -> Rows:
        results = Rows([], [])
        for at in range(0, len(rows.values), self.size):
            part = call.together(
                self._mapped, Rows(rows.values[at : at + self.size], rows.origins[at : at + self.size])
            )
            results.values.extend(part.values)
            results.origins.extend(part.origins)
        return results

    def _mapped(self, values: list[Any]) -> list[Any]:
        result = self.function(columns_of(values) if all(isinstance(row, Mapping) for row in values) else values)
        columns = result.values() if isinstance(result, Mapping) and result else [result]
        for column in columns:
            if isinstance(column, (str, bytes, Mapping)) or not isinstance(column, Sized) or len(column) != len(values):
                size = f" of {len(column)}" if isinstance(column, Sized) else ""
                raise ValueError(
                    f"With batch_size, map's function must return a list with an item for each of its {len(values)} "
                    f"rows, or a dict of such lists, but gave a {type(column).__name__}{size}. "
                    "filter and flat_map change the number of rows."
                )
        if isinstance(result, Mapping):
            return [dict(zip(result, cells, strict=True)) for cells in zip(*columns, strict=True)]
        return list(result)


@dataclass(frozen=True)
class Pack(Stage):
    size: int

    groups = True

    def apply(self, rows: Rows, call: Caller) -> Rows:
        packed = packing.pack(call.each(self.function, rows).values, self.size)
        return Rows(packed, [NO_ORIGIN] * len(packed))


@dataclass(frozen=True)
class Bucket(Stage):
    size: int

    groups = True

    def apply(self, rows: Rows, call: Caller) -> Rows:
        pairs = call.each(lambda row: (row, buckets.checked_length(self.function(row), self.size)), rows).values
        batches = buckets.bucket([row for row, _ in pairs], [length for _, length in pairs], self.size)
        return Rows(batches, [NO_ORIGIN] * len(batches))
