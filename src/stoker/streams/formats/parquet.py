"""Parquet: the reader process decodes row groups into Arrow's own layout, from which any process takes rows."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ShardError
from stoker.streams.formats import schemas
from stoker.streams.formats.access import NoRows, Region
from stoker.streams.formats.base import Contents, Counted, Format, Sizes
from stoker.streams.formats.footers import Footer, footer_of, naming_damage
from stoker.streams.formats.groups import Selection
from stoker.streams.shards import Extent, Shard, Store
from stoker.streams.spools import Spool, Spools

_EXTENT = _WINDOW = 16 << 20
_BATCH_BYTES = 32 << 20
"""Each batch that ``take`` touches costs a call, and the reader process holds one twice over while it joins it."""


@dataclass(frozen=True)
class Parquet(Format):
    expected: schemas.Columns | None = field(default=None, compare=False, repr=False)

    can_count = True

    def sizes(self, name: str) -> Sizes:
        return Sizes(_EXTENT, _WINDOW)

    def like(self, first: Shard, store: Store) -> Format:
        return dataclasses.replace(self, expected=self._choose(first, footer_of(first, store)))

    def count(self, shard: Shard, store: Store) -> list[Counted]:
        footer = footer_of(shard, store)
        if footer.groups:
            self._choose(shard, footer)
        rows = collections.Counter[int]()
        for group in footer.groups:
            rows[group.start - group.start % _EXTENT] += group.rows
        return [Counted(start, min(start + _EXTENT, shard.size), rows[start]) for start in sorted(rows)]

    def open(self, extent: Extent, store: Store, spools: Spools, held: ExitStack) -> Contents:
        shard = extent.shard
        footer = footer_of(shard, store)
        groups = [group for group in footer.groups if extent.start <= group.start < extent.stop]
        if not groups:
            return NoRows(shard.name)
        columns, partition = self._choose(shard, footer), _partition(shard, footer)
        template = {name: partition.get(name) for name in self.columns or (*columns.types, *partition)}
        if not columns.types:
            return _Rows(sum(group.rows for group in groups), 0, shard.name, groups[0].first_row, [], None, template)
        with naming_damage(shard):
            selection = Selection(shard, footer, groups, columns)
            spool = spools.create(held)
            bounds = _write(_joined(selection.batches(store)), spool)
        region = Region.whole(shard, spool)
        template = template if len(template) > len(columns.types) else {}
        return _Rows(bounds[-1], selection.nbytes, shard.name, groups[0].first_row, bounds, region, template)

    def _choose(self, shard: Shard, footer: Footer) -> schemas.Columns:
        return schemas.choose(shard.name, footer.schema, self.columns, self.expected, _partition(shard, footer))


def _partition(shard: Shard, footer: Footer) -> dict[str, Any]:
    """Some writers keep the column in the file too, where it has its true type."""
    return {key: value for key, value in shard.partition if key not in footer.schema.names}


def _joined(batches: Iterable[Any]) -> Iterator[Any]:
    import pyarrow as pa

    waiting: list[Any] = []
    size = 0
    for batch in batches:
        if waiting and size + batch.get_total_buffer_size() > _BATCH_BYTES:
            yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()
            waiting, size = [], 0
        waiting.append(batch)
        size += batch.get_total_buffer_size()
    yield from pa.Table.from_batches(waiting).combine_chunks().to_batches()


def _write(batches: Iterator[Any], spool: Spool) -> list[int]:
    """Returns each batch's first row, and then the number of rows."""
    import pyarrow as pa

    bounds, writer = [0], None
    for batch in batches:
        writer = writer or pa.ipc.new_stream(pa.PythonFile(spool, "w"), batch.schema)
        writer.write_batch(batch)
        bounds.append(bounds[-1] + batch.num_rows)
    return bounds


@dataclass
class _Rows:
    rows: int
    nbytes: int
    name: str
    first_row: int
    bounds: list[int]
    region: Region | None
    """None if no column of the file itself is chosen."""
    template: dict[str, Any]
    """If the folders add columns: all in their order, with the values of those."""
    batches: list[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "batches": None}

    def take(self, positions: NDArray[np.int64]) -> list[Any]:
        rows = [{} for _ in positions] if self.region is None else self._stored(self.region, positions)
        return [self.template | row if type(row) is dict else row for row in rows] if self.template else rows

    def _stored(self, region: Region, positions: NDArray[np.int64]) -> list[Any]:
        if self.batches is None:
            import pyarrow as pa

            self.batches = list(pa.ipc.open_stream(pa.py_buffer(region.map())))
        if len(self.batches) == 1:
            return self._take(self.batches[0], 0, positions)
        order = np.argsort(positions)
        ordered = positions[order]
        cuts = itertools.pairwise(np.searchsorted(ordered, self.bounds).tolist())
        found: list[Any] = []
        for batch, first, (start, stop) in zip(self.batches, self.bounds, cuts, strict=False):
            if start < stop:
                found += self._take(batch, first, ordered[start:stop] - first)
        return [found[place] for place in np.argsort(order).tolist()]

    def describe(self, position: int) -> str:
        return f"row {self.first_row + position} of {self.name}"

    def _take(self, batch: Any, first: int, positions: NDArray[np.int64]) -> list[Any]:
        import pyarrow as pa

        # Handed a NumPy array, pyarrow would import pandas.
        buffer = pa.py_buffer(np.ascontiguousarray(positions, np.int64))
        try:
            rows: list[Any] = batch.take(pa.Array.from_buffers(pa.int64(), len(positions), [None, buffer])).to_pylist()
        except (ValueError, OverflowError, pa.ArrowNotImplementedError):
            return [self._take_one(batch, first, position) for position in positions.tolist()]
        return rows

    def _take_one(self, batch: Any, first: int, position: int) -> Any:
        row = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            try:
                row[name] = column[position].as_py()
            except (ValueError, OverflowError) as error:
                return ShardError(
                    f"The column {name!r} in {self.describe(first + position)} has no Python value ({error}). "
                    "Correct it, or leave it out with columns=."
                )
        return row
