"""Cut a map into chunks, as pure arithmetic. The cuts follow the measured cost, and never show in the result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.engine.counters import Counters
from stoker.engine.pacing import Pacing
from stoker.engine.worker.failure import Failure
from stoker.transport.ranges import Ranges

SORTED_BATCHES = 128
"""The window of ``sort_by``. It decides which rows share a batch, so it depends on nothing else."""
_FIRST_SECONDS = 0.1
"""Writing, committing and later merging a chunk takes about 3 ms, whatever its size."""
_LONGEST_SECONDS = 30.0
_SHARE_OF_ELAPSED = 1 / 64
"""Of the time so far. It bounds what a crash loses and what the last chunk adds, and keeps the files few."""
_SHORTEST_SECONDS = 0.005
_LEAST_PATIENCE = 0.04
_GROWTH = 8
_TOLERANCE = 1.5
_UNQUEUED_SECONDS = 0.05


class Grain(NamedTuple):
    """Where a map may be cut."""

    rows: int
    unit: int
    """Rows that stay together and share a seed: a batch, or a few single rows of a long map."""
    window: int | None
    """Rows that are sorted together. No chunk spans two windows."""

    @classmethod
    def of(cls, rows: int, batch_size: int | None, *, sorts: bool) -> Grain:
        unit = batch_size or min(64, max(1, rows // 4096))
        return cls(rows, unit, unit * SORTED_BATCHES if sorts else None)

    @property
    def units(self) -> int:
        return -(-self.rows // self.unit)


class Chunk:
    """One task. The engine takes it for a batch's indices, and names a sample by its row."""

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

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, place: int) -> int:
        return self.start + place if self.order is None else self.order[place]

    def __repr__(self) -> str:
        return f"{self.start} to {self.stop - 1}" + ("" if self.order is None else " in sorted order")

    def rows(self, places: Sequence[int]) -> Sequence[int]:
        if self.order is None and isinstance(places, range):
            return range(self.start + places.start, self.start + places.stop)
        return [self[place] for place in places]


class Done(NamedTuple):
    """What a worker made of a chunk."""

    start: int
    stop: int
    end: int
    """Of the chunk. From ``stop`` on it was handed back."""
    seconds: float
    value: Any
    failure: Failure | Exception | None = None
    """What ended it early, where the results before it are wanted."""


class Sizer:
    """How many rows the next chunk gets."""

    def __init__(self, unit: int, *, least: int = 1, most: int = 1 << 40, longest: float = math.inf) -> None:
        """``least`` and ``most`` are in units."""
        self._unit = unit
        self._most = max(1, most)
        self._least = self._units = self._shortest = min(least, self._most)
        self._longest = min(longest, _LONGEST_SECONDS)
        self._row_seconds = 0.0

    def _seconds(self, elapsed: float) -> float:
        return min(self._longest, _FIRST_SECONDS + elapsed * _SHARE_OF_ELAPSED)

    def patience(self, rows: int, elapsed: float) -> float:
        """How long a worker keeps a chunk. One that was meant to be short may be all that the others could have."""
        least = _LEAST_PATIENCE + elapsed * _SHARE_OF_ELAPSED
        return min(2 * self._seconds(elapsed), max(least, 2 * rows * self._row_seconds))

    def observe(self, rows: int, seconds: float, elapsed: float) -> None:
        units = max(1, rows // self._unit)
        rate = units / max(seconds, 1e-6)
        self._row_seconds = 1 / (rate * self._unit)
        ideal = rate * self._seconds(elapsed)
        # The tuner compares tasks a second, so the size holds still unless it is well off.
        if ideal < self._units / _TOLERANCE:
            self._units = int(ideal)
        elif ideal > self._units * _TOLERANCE:
            self._units = max(self._units, min(int(ideal), units * _GROWTH))
        self._units = min(self._most, max(self._least, self._units))
        self._shortest = max(self._least, int(rate * _SHORTEST_SECONDS))

    def rows(self, left: int | None, workers: int) -> int:
        """Chunks shrink towards the end, so that the workers finish together."""
        if left is None:
            return self._units * self._unit
        fair = -(-left // (self._unit * 2 * max(1, workers)))
        return min(self._units, max(self._shortest, fair)) * self._unit


class Agenda:
    """The rows that nobody has, for a map that lives in one process."""

    def __init__(self, grain: Grain) -> None:
        self.grain = grain
        self.done = 0
        self.ranks = 1
        self._free = Ranges([(0, grain.rows)])

    @property
    def left(self) -> int:
        return sum(stop - start for start, stop in self._free)

    def take(self, size: int) -> range | None:
        start, end = next(iter(self._free), (0, 0))
        if window := self.grain.window:
            end = min(end, (start // window + 1) * window)
        taken = range(start, min(end, start + size))
        self._free.remove(taken.start, taken.stop)
        return taken or None

    def settle(self, done: Done) -> None:
        self.done += done.stop - done.start
        self._free.add(done.stop, done.end)

    def wait(self) -> Iterator[None]:
        """Ends once there is something to take, or everything is done. Yields while other ranks are at work."""
        return iter(())


@dataclass
class ChunkPacing(Pacing):
    """A long chunk is never queued behind another: it waits for whichever worker comes free."""

    def window(self, workers: int, counters: Counters, waited: float | None) -> tuple[int, int]:
        depth, queue = super().window(workers, counters, waited)
        long = not counters.tasks or max(counters.typical_wall, counters.last_wall) > _UNQUEUED_SECONDS
        return depth, 1 if long else min(queue, 2)
