"""A lane's source rows, as a sequence that is read forwards.

A cursor says where some earlier row of the lane lies. Reading goes on from there and passes over the rest, so any
cursor that is not too late gives the same rows, and none at all means the start.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from stoker.engine.random import seeds
from stoker.engine.random.permutation import Permutation
from stoker.errors import ShardError
from stoker.sources.mix.order import Interleaving
from stoker.streams.picks import Picks, Refs, Table
from stoker.streams.pipeline import Mixture
from stoker.streams.plan import Address, Plan
from stoker.streams.tables import IndexTables, Opening, ShardTables

EMPTY_PASSES = 32
"""For each lane: after so many in a row, a stream that repeats is taken to have no rows."""
_REFS_AT_ONCE = 4096
_TRAIL = 4096

Cursor = list[Any]


class Lane(Protocol):
    def prepare(self, row: int) -> None:
        """Have the shards for this row opened, without waiting."""

    def read(self, start: int, stop: int) -> Picks:
        """Fewer at the end. ``start`` is never before the last ``stop``."""

    def at_hand(self, row: int) -> int:
        """About how many rows from that one on can be read without waiting."""

    def cursor(self, row: int) -> Cursor: ...

    def close(self) -> None:
        """Let go of all but the cursors."""


class Density(NamedTuple):
    """Around a row."""

    row_bytes: float
    window_rows: int


class SourceLane(Lane, Protocol):
    @property
    def passes(self) -> int:
        """How many it has finished."""

    def has(self, count: int) -> bool: ...

    def density(self, row: int) -> Density: ...


class Trail:
    """A lane's recent cursors. The lane is read ahead of the trainer, so a state needs an earlier one than the last."""

    def __init__(self, first: Sequence[int]) -> None:
        self._first, self._later = list(first), deque[list[int]](maxlen=_TRAIL)

    def add(self, *entry: int) -> None:
        """Its first number is a row."""
        self._later.append(list(entry))

    def before(self, row: int) -> list[int]:
        return next((entry for entry in reversed(list(self._later)) if entry[0] <= row), self._first)


class Window:
    """A few extents, whose rows are shuffled together. Only their positions are, so there is no buffer to save."""

    def __init__(self, plan: Plan, tables: ShardTables | IndexTables, lane: int, address: Address) -> None:
        self._plan, self._tables, self._lane, self.address = plan, tables, lane, address
        self._pieces, self.next = plan.window(lane, address)
        self._known = 0, np.empty((0, 2), np.int64)

    @cached_property
    def openings(self) -> list[Opening]:
        return [self._tables.open(piece.extent) for piece in self._pieces]

    @property
    def is_known_empty(self) -> bool:
        return all(opening.is_known_empty for opening in self.openings)

    @cached_property
    def rows(self) -> int:
        if self._plan.counted:
            return sum(len(piece.rows_of(piece.weight)) for piece in self._pieces)
        return sum(map(len, self._ranges))

    @cached_property
    def _ranges(self) -> list[range]:
        return [piece.rows_of(each.opened.rows) for piece, each in zip(self._pieces, self.openings, strict=True)]

    @cached_property
    def density(self) -> Density:
        nbytes = sum(
            len(piece.rows_of(each.opened.nbytes)) for piece, each in zip(self._pieces, self.openings, strict=True)
        )
        return Density(max(1.0, nbytes / self.rows), self.rows)

    @cached_property
    def _picks(self) -> Picks:
        return Picks(self._known[1], {each.table.number: each.table for each in self.openings})

    def read(self, start: int, stop: int) -> Picks:
        first, refs = self._known
        if not first <= start <= stop <= first + len(refs):
            first, refs = self._known = start, self._refs(start, min(self.rows, max(stop, start + _REFS_AT_ONCE)))
        return Picks(refs[start - first : stop - first], self._picks.tables)

    @cached_property
    def _order(self) -> Permutation:
        return Permutation(self.rows, seeds.digest(self._plan.key, self._lane, *self.address))

    def _refs(self, start: int, stop: int) -> Refs:
        key, positions = self._plan.key, np.arange(start, stop)
        positions = positions if key is None else self._order(positions)
        ends = np.cumsum(list(map(len, self._ranges)))
        piece = np.searchsorted(ends, positions, "right")
        starts, steps, counts = np.array([(each.start, each.step, len(each)) for each in self._ranges]).T
        positions = starts[piece] + steps[piece] * (positions - (ends - counts)[piece])
        for at, opening in enumerate(self.openings):
            if key is not None and 0 < len(self._ranges[at]) < opening.opened.rows:  # Its lanes get random shares.
                shares = seeds.digest(key, "shares", self.address.pass_number, self._pieces[at].extent)
                positions[piece == at] = Permutation(opening.opened.rows, shares)(positions[piece == at])
        return np.stack([np.array([each.table.number for each in self.openings])[piece], positions], 1)


class InputLane:
    """Its cursor is the first row of a window, and that window's address."""

    def __init__(
        self, plan: Plan, tables: ShardTables | IndexTables, passes: int | None, lane: int, cursor: Cursor | None
    ) -> None:
        self._source: tuple[Plan, ShardTables | IndexTables] | None = plan, tables
        self._last_pass, self._lane = passes, lane
        self._trail = Trail(cursor or (0, *Address()))
        self._first, *address = self._trail.before(0)
        self._address = Address(*address)
        self._windows: deque[Window] = deque()
        """The present one, and those that are being opened ahead."""
        self._pass_with_rows = self._address.pass_number
        self._is_noted = False

    @property
    def passes(self) -> int:
        return self._address.pass_number

    def _window(self, ahead: int = 0) -> Window | None:
        windows = self._windows
        while len(windows) <= ahead:
            address = windows[-1].next if windows else self._address
            if self._source is None or (self._last_pass is not None and address.pass_number >= self._last_pass):
                return None
            windows.append(Window(*self._source, self._lane, address))
        return windows[ahead]

    def _reach(self, row: int) -> Window | None:
        while (window := self._window()) is not None:
            end = self._first + window.rows
            if not self._is_noted:
                self._is_noted = True
                self._trail.add(end, *window.next)
            if row < end:
                return window
            self._check_for_rows(window)
            self._first, self._address, self._is_noted = end, self._windows.popleft().next, False
        return None

    def _check_for_rows(self, window: Window) -> None:
        assert self._source is not None
        if window.rows:
            self._pass_with_rows = self.passes
        elif self._last_pass is None and self.passes - self._pass_with_rows > EMPTY_PASSES * self._source[0].lanes:
            raise ShardError("The stream has no rows, so repeat() would never give one. Check its shards.")

    def prepare(self, row: int) -> None:
        assert self._source is not None
        if window := self._reach(row) if self._source[0].counted else self._window():
            window.openings  # noqa: B018

    def has(self, count: int) -> bool:
        return self._reach(count) is not None or count <= self._first

    def read(self, start: int, stop: int) -> Picks:
        parts = []
        while start < stop and (window := self._reach(start)) is not None:
            end = min(stop, self._first + window.rows)
            parts.append(window.read(start - self._first, end - self._first))
            start, ahead = end, 1
            while ahead < 32 and (later := self._window(ahead)) is not None and later.is_known_empty:
                ahead += 1
        return Picks.joined(parts)

    def at_hand(self, row: int) -> int:
        return max(0, self._first + self._windows[0].rows - row) if self._is_noted and self._windows else 0

    def density(self, row: int) -> Density:
        return Density(1.0, 0) if (window := self._reach(row)) is None else window.density

    def cursor(self, row: int) -> Cursor:
        return list(self._trail.before(row))

    def close(self) -> None:
        self._source = None
        self._windows.clear()


class MixLane:
    """It ends at the first turn of a part that has ended. Its cursor is the list of its parts' cursors."""

    def __init__(self, parts: Sequence[SourceLane], mixture: Mixture, key: int) -> None:
        self._parts, self._shares = parts, mixture.shares
        self._order = Interleaving(mixture.shares, key)

    @property
    def passes(self) -> int:
        return min(part.passes for part in self._parts)

    def _at(self, row: int) -> Iterator[tuple[SourceLane, int]]:
        return ((part, self._order.turns_before(at, row)) for at, part in enumerate(self._parts))

    def prepare(self, row: int) -> None:
        for part, turns in self._at(row):
            part.prepare(turns)

    def has(self, count: int) -> bool:
        return all(part.has(turns) for part, turns in self._at(count))

    def read(self, start: int, stop: int) -> Picks:
        count = stop - start if self.has(start) else 0
        refs = np.empty((count, 2), np.int64)
        tables: dict[int, Table] = {}
        for at, places, turns in self._order.split(np.arange(start, start + count)):
            picks = self._parts[at].read(int(turns[0]), int(turns[-1]) + 1)
            refs[places[: len(picks)]] = picks.refs
            tables.update(picks.tables)
            count = count if len(picks) == len(places) else min(count, int(places[len(picks)]))
        return Picks(refs[:count], tables)

    def at_hand(self, row: int) -> int:
        parts = zip(self._at(row), self._shares, strict=True)
        return min(part.at_hand(turns) * sum(self._shares) // share for (part, turns), share in parts)

    def density(self, row: int) -> Density:
        parts = [part.density(turns) for part, turns in self._at(row)]
        weighted = sum(share * part.row_bytes for share, part in zip(self._shares, parts, strict=True))
        return Density(weighted / sum(self._shares), max(part.window_rows for part in parts))

    def cursor(self, row: int) -> Cursor:
        return [part.cursor(turns) for part, turns in self._at(row)]

    def close(self) -> None:
        for part in self._parts:
            part.close()
