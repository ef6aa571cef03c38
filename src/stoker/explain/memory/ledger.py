"""Every array that is alive, where it lies and which line made it, and the copies between host and device."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.explain.memory.source import Line

if TYPE_CHECKING:
    from stoker.explain.memory.pretend.card import Card

HOST, DEVICE = 0, 1
PLACES = ("host", "device")


class MemoryBlock(weakref.ref[Any]):
    """The memory of one array. It refers weakly to whatever owns that memory."""

    __slots__ = ("dtype", "extent", "key", "line", "name", "place", "serial", "shape", "size", "steps", "tentative")
    key: int
    serial: int
    size: int
    place: int
    dtype: Any
    shape: Any
    name: str
    line: Line
    steps: tuple[Any, ...]
    extent: Any
    tentative: bool
    """On a pretended GPU: nothing has said on which side it belongs."""


class Copy(NamedTuple):
    to: int
    size: int
    dtype: Any
    shape: Any
    ends: tuple[MemoryBlock | None, ...]


class ArrayLedger:
    def __init__(self, card: Card | None = None) -> None:
        self.card = card
        self.line = Line("before the first line")
        self.steps: tuple[Any, ...] = ()
        self.blocks: dict[int, MemoryBlock] = {}
        self.held: dict[tuple[Line, int], tuple[int, int]] = {}
        """The count and bytes alive for each line and place."""
        self.held_at_peak: list[dict[tuple[Line, int], tuple[int, int]]] = [{}, {}]
        self.regrown: set[Line] = set()
        """Lines that made an array by extending one of their own."""
        self.host_addresses: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.copies: list[Copy] = []
        self.live, self.peak, self.freed = [0, 0], [0, 0], [0, 0]
        """Bytes in each place. The last two, like ``copies``, are of the current interval."""
        self.serial = self.serial_at_line = self.device_events = self.lines_run = 0
        self.touched = [False, False]
        self.changed = False
        self.lock = threading.RLock()
        # A collection can strike in the middle of any method here, so deaths wait in a queue.
        self.dead: deque[MemoryBlock] = deque()
        self._noted_peak = [0.0, 0.0]

    def find(self, owner: Any) -> MemoryBlock | None:
        block = self.blocks.get(id(owner))
        return block if block is not None and owner is not None and block() is owner else None

    def add(self, owner: Any, size: int, place: int, dtype: Any, shape: Any) -> MemoryBlock:
        """Enter ``owner``, in place of any entry that it has."""
        block = MemoryBlock(owner, self.dead.append)
        block.key = key = id(owner)
        block.size, block.place, block.dtype, block.shape, block.name = size, place, dtype, shape, ""
        block.line, block.steps, block.extent, block.tentative = self.line, self.steps, None, False
        with self.lock:
            if self.dead:
                self.settle()
            if key in self.blocks:
                self.remove(self.blocks[key])
            self.blocks[key] = block
            self.serial = block.serial = self.serial + 1
            self.changed = self.touched[place] = True
            count, total = self.held.get((block.line, place), (0, 0))
            self.held[block.line, place] = count + 1, total + size
            self.live[place] = live = self.live[place] + size
            if live > self.peak[place]:
                self._raise_peak(place, live)
            self.device_events += place
            if place and self.card is not None:
                block.extent = self.card.take(size, live, block.line)
        return block

    def remove(self, block: MemoryBlock) -> None:
        if self.blocks.get(block.key) is not block:
            return
        del self.blocks[block.key]
        size, place = block.size, block.place
        self.changed = self.touched[place] = True
        count, total = self.held[block.line, place]
        self.held[block.line, place] = count - 1, total - size
        self.live[place] -= size
        self.freed[place] += size
        if block.extent is not None and self.card is not None:
            self.card.allocator.free(block.extent)

    def settle(self) -> None:
        with self.lock:
            while self.dead:
                self.remove(self.dead.popleft())

    def start_interval(self) -> None:
        self.peak, self.freed, self.copies = self.live.copy(), [0, 0], []
        self.changed, self.touched = False, [False, False]

    def copy(self, to: int, size: int, dtype: Any, shape: Any, *ends: MemoryBlock | None) -> None:
        if size:
            with self.lock:
                self.copies.append(Copy(to, size, dtype, shape, ends))
                self.device_events += 1
                self.changed = True

    def _raise_peak(self, place: int, live: int) -> None:
        self.peak[place] = live
        if live > self._noted_peak[place]:
            self._noted_peak[place] = live * 1.005
            self.held_at_peak[place] = self.held.copy()


def describe(dtype: Any, shape: Any) -> str:
    kind = str(dtype).removeprefix("torch.")
    return kind if shape is None else f"{kind}[{', '.join(map(str, shape))}]"
