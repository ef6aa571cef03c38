"""The pretended card: its memory, and the line at which that runs out."""

from __future__ import annotations

from stoker.explain.memory.pretend.allocator import Allocator, Extent
from stoker.explain.memory.results import Overflow
from stoker.explain.memory.source import Line

CONTEXT = 400 << 20
"""A guess. The real size depends on the card, the driver and the kernels that are loaded."""


class Card:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.allocator = Allocator()
        self.context = 0
        self.most_allocated = self.most_reserved = 0
        self.overflow: Overflow | None = None
        """The first that is certain, or else the first that is likely."""

    def take(self, size: int, live: int, line: Line) -> Extent | None:
        """The script goes on past an overflow, so that the report can say how much it needs."""
        # A card too small for any real context is a scale model, which is judged on its tensors.
        self.context = CONTEXT if self.capacity > 2 * CONTEXT else 0
        if not size:
            return None
        allocator = self.allocator
        extent = allocator.take(size, self.capacity - self.context)
        self.most_allocated = max(self.most_allocated, allocator.allocated)
        self.most_reserved = max(self.most_reserved, allocator.reserved)
        if (needed := allocator.reserved + self.context) > self.capacity:
            self.overflow = self.overflow or Overflow(line.label, line.code, size, needed, certain=False)
            self.check(size, live, line)
        return extent

    def check(self, size: int, live: int, line: Line) -> None:
        if live > self.capacity and not (self.overflow and self.overflow.certain):
            self.overflow = Overflow(line.label, line.code, size, live, certain=True)
