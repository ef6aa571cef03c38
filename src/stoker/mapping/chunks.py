"""A map's chunks: where it may be cut, what a worker gets and returns, and which rows are left."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from stoker.engine.worker.failure import Raised
from stoker.mapping.watch import Finding
from stoker.transport.ranges import Ranges

SORTED_BATCHES = 128
"""The window of ``sort_by``. It decides which rows share a batch, so it depends on nothing else."""
UNCOUNTED = sys.maxsize
"""The rows of a stream whose end has yet to be found."""


class Partition(NamedTuple):
    """Where a map may be cut. The fields are part of a map's hash, in this order."""

    rows: int
    unit: int
    """Rows that stay together and share a seed: a batch, or a few single rows of a long map."""
    window: int | None
    """Rows that are sorted together. No chunk spans two windows."""

    @classmethod
    def of(cls, rows: int, batch_size: int | None, *, sorts: bool = False) -> Partition:
        unit = batch_size or min(64, max(1, rows // 4096))
        return cls(rows, unit, unit * SORTED_BATCHES if sorts else None)


class Chunk:
    """One task. It is a sequence of row numbers, so that the engine can name a sample in its errors."""

    __slots__ = ("order", "payload", "seconds", "start", "stop")

    def __init__(self, start: int, stop: int, order: list[int] | None = None, payload: Any = None) -> None:
        self.start = start
        self.stop = stop
        self.order = order
        """Under ``sort_by``, the rows that stand at these places."""
        self.payload = payload
        """The rows themselves, for a worker that cannot read them."""
        self.seconds = math.inf
        """After this long the worker hands the rest back, so that a run of costly rows is shared out."""

    @property
    def are_indices(self) -> bool:
        """False for a stream, which has no ``dataset[i]`` for a message to advise."""
        return getattr(self.payload, "are_indices", True)

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, place: int) -> int:
        return self.start + place if self.order is None else self.order[place]

    def __repr__(self) -> str:
        return f"{self.start} to {self.stop - 1}" + ("" if self.order is None else " in sorted order")

    def part(self, start: int, stop: int) -> Chunk:
        """Of a chunk whose payload is a list."""
        order = None if self.order is None else self.order[start:stop]
        return Chunk(self.start + start, min(self.stop, self.start + stop), order, self.payload[start:stop])

    def rows(self, places: Sequence[int]) -> Sequence[int]:
        if self.order is None and isinstance(places, range):
            return range(self.start + places.start, self.start + places.stop)
        return [self[place] for place in places]


class ChunkResult(NamedTuple):
    """What a worker made of a chunk."""

    start: int
    stop: int
    end: int
    """Where the chunk ends. The rows from ``stop`` to here were handed back unmapped."""
    seconds: float
    value: Any
    failure: Raised | None = None
    """The exception that ended it early. Only ``imap`` asks for the results before one."""
    finding: Finding | None = None


class Backlog:
    """The rows that no worker has been given yet. ``Journal`` extends it to several ranks and to resuming."""

    is_durable = False

    def __init__(self, partition: Partition) -> None:
        self.partition = partition
        self.done = 0
        self.ranks = 1
        self._free = Ranges([(0, partition.rows)])
        self._undone = Ranges(self._free)

    @property
    def left(self) -> int:
        return sum(stop - start for start, stop in self._free)

    def take(self, size: int) -> range | None:
        start, end = next(iter(self._free), (0, 0))
        if window := self.partition.window:
            end = min(end, (start // window + 1) * window)
        taken = range(start, min(end, start + size))
        self._free.remove(taken.start, taken.stop)
        return taken or None

    def settle(self, result: ChunkResult) -> None:
        self.done += result.stop - result.start
        self._undone.remove(result.start, result.stop)
        self._free.add(result.stop, result.end)

    def is_done(self, rows: range) -> bool:
        return not any(start < rows.stop and rows.start < stop for start, stop in self._undone)

    def end_at(self, row: int) -> None:
        """The input has at most so many rows."""
        self.partition = self.partition._replace(rows=min(row, self.partition.rows))
        self._free.remove(row, UNCOUNTED)
        self._undone.remove(row, UNCOUNTED)

    def note_cursor(self, row: int, cursor: Any) -> None:
        """With it, a stream can be read from that row on, or from any later one."""

    def cursor_before(self, row: int) -> Any:
        return None

    def mark_skips(self) -> None:
        """Some rows are missing from the result."""

    def mark_tainted(self, tainted: bool) -> None:
        """Whether the function changes what it holds, and no one process has mapped all rows in their order."""

    def wait(self) -> Iterator[None]:
        """Ends once there is something to take, or everything is done. Yields while other ranks are at work."""
        return iter(())
