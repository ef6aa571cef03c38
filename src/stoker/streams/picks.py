"""Rows by reference. The loader arranges only references, and the process that needs the rows reads them."""

from __future__ import annotations

import itertools
import pickle
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.streams.formats.base import Contents

Refs = NDArray[np.int64]
"""For each row, the number of its table and its position there."""

_BYTES_AT_ONCE = 4 << 20
_ROW_BYTES = 16 << 10
"""What a row of unknown size counts as."""
_NAME_LENGTH = 200

_numbers = itertools.count()
_live: weakref.WeakSet[Table] = weakref.WeakSet()
_mapped: dict[int, Table] = {}
"""In a worker, the tables of earlier tasks that the loader still has."""


class Table:
    """An opened extent, the indices of a source, or what came of a block."""

    def __init__(self, input: int, contents: Contents | bytes, held: Any = None, row_bytes: int = _ROW_BYTES) -> None:
        """Contents that are pickled serve any process of this machine, for as long as ``held`` lives."""
        self.number, self.input, self.row_bytes = next(_numbers), input, row_bytes
        self.pickled = contents if isinstance(contents, bytes) else None
        self._contents = None if isinstance(contents, bytes) else contents
        self._held = held
        if held is not None:
            _live.add(self)

    @property
    def contents(self) -> Contents:
        if self._contents is None:
            self._contents = pickle.loads(self.pickled or b"")
        return self._contents


class IndexContents(NamedTuple):
    rows: int
    nbytes: int

    def take(self, positions: NDArray[np.int64]) -> list[Any]:
        return list(positions.tolist())

    def describe(self, position: int) -> str:
        return str(position)


class Values:
    """Contents that are in this process."""

    rows = nbytes = 0

    def __init__(self, values: Sequence[Any] | Mapping[int, Any], describe: Callable[[int], str]) -> None:
        self._values, self.describe = values, describe

    def take(self, positions: NDArray[np.int64]) -> list[Any]:
        return list(map(self._values.__getitem__, positions.tolist()))


class Picks:
    def __init__(self, refs: Refs, tables: Mapping[int, Table]) -> None:
        self.refs, self.tables = refs, tables

    @classmethod
    def of(cls, table: Table, count: int) -> Picks:
        return cls(np.stack([np.full(count, table.number), np.arange(count)], 1), {table.number: table})

    @classmethod
    def joined(cls, parts: Sequence[Picks]) -> Picks:
        if len(parts) == 1:
            return parts[0]
        refs = np.concatenate([np.empty((0, 2), np.int64), *(part.refs for part in parts)])
        return cls(refs, {number: table for part in parts for number, table in part.tables.items()})

    def __len__(self) -> int:
        return len(self.refs)

    def __getitem__(self, chosen: Any) -> Picks:
        return Picks(self.refs[chosen], self.tables)

    def pruned(self) -> Picks:
        """Without the tables that none of its rows is in."""
        return Picks(self.refs, {table.number: table for table, _ in self.by_table()})

    def rows_at_once(self) -> int:
        """How many such rows may be read into memory together."""
        return 1 + _BYTES_AT_ONCE // max((table.row_bytes for table in self.tables.values()), default=1)

    def by_table(self) -> Iterator[tuple[Table, NDArray[np.int64]]]:
        """Each table that is used, with the places of its rows among these."""
        numbers = self.refs[:, 0]
        order = np.argsort(numbers, kind="stable")
        used = numbers[order]
        bounds = [0, *(np.flatnonzero(used[1:] != used[:-1]) + 1).tolist(), len(used)]
        for start, stop in itertools.pairwise(bounds if len(used) else ()):
            yield self.tables[int(used[start])], order[start:stop]

    def values(self) -> list[Any]:
        """A ``ShardError`` stands in the place of a row that cannot be read."""
        values: list[Any] = [None] * len(self.refs)
        positions = self.refs[:, 1]
        for table, places in self.by_table():
            for place, value in zip(places.tolist(), table.contents.take(positions[places]), strict=True):
                values[place] = value
        return values

    def inputs(self) -> list[int]:
        return [self.tables[number].input for number in self.refs[:, 0].tolist()]

    def describe(self, at: int) -> str:
        """Messages put "sample" before it."""
        if at < 0:
            return f"made from the block that begins with sample {self.describe(0)}"
        number, position = self.refs[at].tolist()
        name = self.tables[number].contents.describe(position).removeprefix("sample ")
        return re.sub(r"^(?=(non-blank line|line|row) \d)", "at ", name)


class RowName(NamedTuple):
    """It is worked out only when it is shown."""

    picks: Picks
    at: int

    def __repr__(self) -> str:
        name = self.picks.describe(self.at)  # Messages cut a longer one at its end, which names the shard.
        return name if len(name) <= _NAME_LENGTH else f"{name[:60]}...{name[63 - _NAME_LENGTH :]}"


class Load:
    """A task's rows. To the engine it is a sequence of their names."""

    are_indices = False

    def __init__(self, picks: Picks, keys: Sequence[int], sizes: Sequence[int] = (), *, leaves: bool = False) -> None:
        self.picks = picks
        self.keys = keys
        """What random numbers follow from: one for a block, or the place of each row of a batch."""
        self.sizes = sizes
        """Of its batches, if it has several."""
        self._leaves = leaves
        """True if the worker may be on another machine."""

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, at: int) -> RowName:
        return RowName(self.picks, range(len(self))[at])

    def __iter__(self) -> Iterator[RowName]:
        return map(RowName, itertools.repeat(self.picks), range(len(self)))

    def __repr__(self) -> str:
        return f"[{self[0]}, ... {len(self)} in all]"

    def __reduce__(self) -> tuple[Any, ...]:
        """Rows that a worker cannot reach go with the task."""
        tables: dict[int, tuple[int, Contents | bytes]] = {}
        for table, places in self.picks.by_table():
            if table.pickled is not None and not self._leaves:
                tables[table.number] = table.input, table.pickled
            else:
                contents, positions = table.contents, self.picks.refs[places, 1]
                rows = dict(zip(positions.tolist(), contents.take(positions), strict=True))
                names = {position: contents.describe(position) for position in rows}
                tables[table.number] = table.input, Values(rows, names.__getitem__)
        return _received, (self.picks.refs, tables, [table.number for table in list(_live)], self.keys, self.sizes)


def _received(refs: Refs, sent: dict[int, Any], live: list[int], keys: Sequence[int], sizes: Sequence[int]) -> Load:
    tables = {number: _mapped.get(number) or Table(*each) for number, each in sent.items()}
    _mapped.update((number, table) for number, table in tables.items() if table.pickled is not None)
    for number in _mapped.keys() - live:
        del _mapped[number]
    return Load(Picks(refs, tables), keys, sizes)
