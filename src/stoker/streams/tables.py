"""One input in one epoch: its plan, and its extents as the reader opens them."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Callable
from functools import cached_property

import numpy as np

from stoker.errors import ShardError
from stoker.streams.inputs import Indices, ShardSet
from stoker.streams.picks import IndexContents, Table
from stoker.streams.plan import Extents
from stoker.streams.reader import Reader, Ticket
from stoker.streams.server import Open, Opened, Surveyed
from stoker.streams.shards import Extent

_INDEXED_ROW_BYTES = 2048
"""What a row of an indexable source counts as in the size of a block."""

Judge = Callable[[str, ShardError | None], None]
"""Told of each shard that is opened, and of its damage. It raises unless that is to be skipped."""


class Opening:
    """An extent that the reader process was asked to open. Lanes that share the extent share this."""

    def __init__(self, input: int, ticket: Ticket | Opened, name: str = "", judge: Judge | None = None) -> None:
        self._input, self._ticket, self._name, self._judge = input, ticket, name, judge

    @cached_property
    def opened(self) -> Opened:
        if isinstance(self._ticket, Opened):
            return self._ticket
        if self._judge is None:
            return self._ticket.result()  # type: ignore[no-any-return]
        try:
            opened: Opened = self._ticket.result()
        except ShardError as error:
            self._judge(self._name, error)
            return Opened(0, 0, b"")
        self._judge(self._name, None)
        return opened

    @cached_property
    def table(self) -> Table:
        rows, nbytes, pickled = self.opened
        return Table(self._input, pickled, self._ticket, 1 + nbytes // max(1, rows))

    @property
    def is_known_empty(self) -> bool:
        answer = getattr(self._ticket, "answer", self._ticket)
        return isinstance(answer, Opened) and not answer.rows


class IndexTables:
    def __init__(self, input: int, source: Indices) -> None:
        length = source.length
        self.extents = Extents(*np.array([[0, 0, 0, length, 1]] if length else [], np.int64).reshape(-1, 5).T)
        contents = IndexContents(length, length * _INDEXED_ROW_BYTES)
        self._opening = Opening(input, Opened(*contents, pickle.dumps(contents)))

    def open(self, extent: int) -> Opening:
        return self._opening


class ShardTables:
    def __init__(self, input: int, source: ShardSet, surveyed: Surveyed, reader: Reader, budget: int, judge: Judge):
        self._input, self._source, self._format = input, source, surveyed.format
        self._reader, self._budget = reader, budget
        self._judge = judge if surveyed.extents is None else None  # Counted rows have their places already.
        self._open: weakref.WeakValueDictionary[int, Opening] = weakref.WeakValueDictionary()
        self.extents = _cut_by_bytes(source) if surveyed.extents is None else _counted(source, surveyed, judge)

    def open(self, extent: int) -> Opening:
        if (opening := self._open.get(extent)) is None:
            shard, start, stop = (int(column[extent]) for column in self.extents[:3])
            where = Extent(self._source.shards[shard], start, stop)
            ticket = self._reader.ask(Open(self._source.access, self._format, where, self._budget))
            opening = self._open[extent] = Opening(self._input, ticket, where.shard.name, self._judge)
        return opening


def _cut_by_bytes(source: ShardSet) -> Extents:
    sizes = np.array([shard.size for shard in source.shards], np.int64)
    cuts = [source.format.sizes(shard.name) for shard in source.shards]
    steps = np.array([cut.extent or max(1, size) for cut, size in zip(cuts, sizes.tolist(), strict=True)], np.int64)
    counts = np.maximum(1, -(-sizes // steps))
    shard = np.repeat(np.arange(len(sizes)), counts)
    start = (np.arange(len(shard)) - (np.cumsum(counts) - counts)[shard]) * steps[shard]
    stop = np.minimum(start + steps[shard], sizes[shard])
    return Extents(shard, start, stop, np.maximum(1, stop - start), np.array([cut.window for cut in cuts])[shard])


def _counted(source: ShardSet, surveyed: Surveyed, judge: Judge) -> Extents:
    rows: list[tuple[int, ...]] = []
    for number, (shard, extents) in enumerate(zip(source.shards, surveyed.extents or (), strict=True)):
        judge(shard.name, extents if isinstance(extents, ShardError) else None)
        if not isinstance(extents, ShardError):
            rows += [(number, *extent, source.format.sizes(shard.name).window) for extent in extents if extent.rows]
    return Extents(*np.array(rows, np.int64).reshape(-1, 5).T)
