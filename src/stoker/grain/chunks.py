"""What a task asks for and returns. One task makes many elements where they are small and quick."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from stoker.engine.chunker import Chunker
from stoker.engine.counters import Counters
from stoker.grain import columns

_SECONDS = 0.004
"""Some forty times what the engine spends on a task."""
_BYTES = 1 << 20
_MOST = 512


class ChunkRequest:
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
        return ChunkRequest, (self.count, self.positions)

    def __repr__(self) -> str:
        if self.positions is None:
            return "next in its worker's order"
        return f"at positions {self.positions[0]} to {self.positions[-1]}"


class ChunkOutput(NamedTuple):
    items: list[tuple[Any, Any]]
    """Each element, after the mark that its stream has once it is delivered."""
    asked: int
    records: int
    seconds: float

    def __reduce__(self) -> Any:
        return ChunkOutput, (columns.pack(self.items), *self[1:])


class ChunkRequests:
    """Cuts a pass into requests, which the chunker sizes by the chunks that have come back."""

    def __init__(self, key_at: Callable[[int], Any], counters: Counters) -> None:
        self.streams_ended = False
        self._key_at = key_at
        self._counters = counters
        self._chunker = Chunker(most=_MOST, longest=_SECONDS, most_bytes=_BYTES)
        self._count = 1
        self._asked = self._records = 0

    def of_streams(self, streams: int) -> Iterator[ChunkRequest]:
        """All streams get the same count in a round, so their chunks are used up in the order in which they come."""
        while not self.streams_ended:
            yield from [ChunkRequest(self._count, None, self._key_at)] * streams

    def of_ranges(self, start: int, stop: int, records_per_element: int) -> Iterator[ChunkRequest]:
        while positions := range(start, min(stop, start + self._count * records_per_element)):
            yield ChunkRequest(self._count, positions, self._key_at)
            start = positions.stop

    def items(self, chunks: Iterable[ChunkOutput], *, padded: bool) -> Iterator[Any]:
        """If ``padded``, None stands for each item that was asked for and did not come."""
        for items, asked, records, seconds in chunks:
            if items or records:
                self._asked, self._records = self._asked + asked, self._records + records
                record_bytes = self._counters.moved_bytes / max(1, self._counters.samples)
                self._chunker.observe(asked, seconds)
                self._count = self._chunker.size(item_bytes=record_bytes * self._records / self._asked)
            missing = asked - len(items) if padded else 0
            items.reverse()
            while items:  # An element that was delivered is not kept.
                yield items.pop()
            yield from itertools.repeat(None, missing)
