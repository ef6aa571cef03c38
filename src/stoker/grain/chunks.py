"""What a task asks for and returns. One task makes many elements where they are small and quick."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.engine.chunker import Chunker
from stoker.engine.counters import Counters
from stoker.grain import columns

_SECONDS = 0.004
"""Some forty times what the engine spends on a task."""
_BYTES = 1 << 20
_MOST = 512


class Portion:
    """A task's indices: ``count`` elements of a stream, or as many as the records at ``positions`` make."""

    def __init__(self, count: int, positions: range | None, key_at: Callable[[int], Any] | None = None) -> None:
        self.count = count
        self.positions = positions
        self._key_at = key_at

    def __getitem__(self, position: int) -> Any:
        """How the engine names the record that a worker is reading."""
        if self._key_at is None:
            raise IndexError(position)
        return self._key_at(position)

    def __reduce__(self) -> Any:
        return Portion, (self.count, self.positions)

    def __repr__(self) -> str:
        if self.positions is None:
            return "next in its stream"
        return f"at positions {self.positions[0]} to {self.positions[-1]}"


class Chunk(NamedTuple):
    items: list[tuple[Any, Any]]
    """Each with where its stream stands after it."""
    asked: int
    records: int
    seconds: float

    def __reduce__(self) -> Any:
        return Chunk, (columns.pack(self.items), *self[1:])


class Portions:
    """How many elements to ask of the next task."""

    def __init__(self, counters: Counters) -> None:
        self.count = 1
        self._chunker = Chunker(most=_MOST, longest=_SECONDS, most_bytes=_BYTES)
        self._counters = counters
        self._asked = self._records = 0

    def observe(self, chunk: Chunk) -> None:
        if chunk.items or chunk.records:
            self._asked, self._records = self._asked + chunk.asked, self._records + chunk.records
            record_bytes = self._counters.moved_bytes / max(1, self._counters.samples)
            self._chunker.observe(chunk.asked, chunk.seconds)
            self.count = self._chunker.size(item_bytes=record_bytes * self._records / self._asked)
