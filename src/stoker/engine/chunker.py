"""How many small items go into one task. It is pure, and its cuts never show in the results."""

from __future__ import annotations

import math

_FIRST_SECONDS = 0.1
"""Writing, committing and later merging one of a map's chunks takes about 3 ms, whatever its size."""
_LONGEST_SECONDS = 30.0
_SHARE_OF_ELAPSED = 1 / 64
"""Of the time so far. It bounds what a crash loses and what the last chunk adds, and keeps a map's files few."""
_SHORTEST_SECONDS = 0.005
_LEAST_PATIENCE = 0.04
_GROWTH = 8
_TOLERANCE = 1.5


class Chunker:
    """Chunks start small, grow until one takes the time that is wanted, and stay within a number of bytes."""

    def __init__(
        self, unit: int = 1, *, least: int = 1, most: int = 1 << 40, longest: float = math.inf, most_bytes: int = 0
    ) -> None:
        """A chunk is a whole number of units of ``unit`` items, from ``least`` to ``most`` of them."""
        self._unit = unit
        self._most = max(1, most)
        self._least = self._units = self._shortest = min(least, self._most)
        self._longest = min(longest, _LONGEST_SECONDS)
        self._most_bytes = most_bytes
        self._item_seconds = 0.0

    def _seconds(self, elapsed: float) -> float:
        return min(self._longest, _FIRST_SECONDS + elapsed * _SHARE_OF_ELAPSED)

    def observe(self, items: int, seconds: float, elapsed: float = 0.0) -> None:
        """A chunk of so many items took so long, ``elapsed`` seconds into the work."""
        units = max(1, items // self._unit)
        rate = units / max(seconds, 1e-6)
        self._item_seconds = 1 / (rate * self._unit)
        ideal = rate * self._seconds(elapsed)
        # The tuner compares tasks a second, so the size holds still unless it is well off.
        if ideal < self._units / _TOLERANCE:
            self._units = int(ideal)
        elif ideal > self._units * _TOLERANCE:
            self._units = max(self._units, min(int(ideal), units * _GROWTH))
        self._units = min(self._most, max(self._least, self._units))
        self._shortest = max(self._least, int(rate * _SHORTEST_SECONDS))

    def size(self, *, left: int | None = None, workers: int = 1, item_bytes: float = 0) -> int:
        """The items of the next chunk. Chunks shrink as few are ``left``, so that the workers finish together."""
        units = self._units
        if left is not None:
            units = min(units, max(self._shortest, -(-left // (self._unit * 2 * max(1, workers)))))
        if item_bytes and self._most_bytes:
            units = min(units, max(1, int(self._most_bytes / (item_bytes * self._unit))))
        return units * self._unit

    def patience(self, items: int, elapsed: float) -> float:
        """How long a worker may keep a chunk. One that was meant to be short may be all that the others could have."""
        least = _LEAST_PATIENCE + elapsed * _SHARE_OF_ELAPSED
        return min(2 * self._seconds(elapsed), max(least, 2 * items * self._item_seconds))
