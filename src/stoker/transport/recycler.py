"""Recycled private memory, for batches that are made in the consumer's process and so need no arena."""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque

import numpy as np

from stoker.system import shm

_IDLE_SECONDS = 2.0
_ALIGNMENT = 64


class Recycler:
    """A new buffer's pages fault in one by one, which costs more than filling it. A used one's are there already."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free: list[tuple[float, shm.Bytes]] = []
        self._returned: deque[shm.Bytes] = deque()

    def lend(self, size: int) -> shm.Bytes:
        """Memory that comes back when its last view dies. It may outlive the recycler."""
        buffer = self._take(size)
        window = shm.RawMemory(shm.address_of(buffer), size, buffer)
        weakref.finalize(window, _give_back, weakref.ref(self), buffer).atexit = False
        return np.asarray(window)

    def _take(self, size: int) -> shm.Bytes:
        with self._lock:
            now = time.monotonic()
            while self._returned:
                self._free.append((now, self._returned.popleft()))
            fits = [(buffer.size, -at) for at, (_, buffer) in enumerate(self._free) if size <= buffer.size <= 2 * size]
            chosen = self._free.pop(-min(fits)[1])[1] if fits else None
            self._free = [each for each in self._free if now - each[0] < _IDLE_SECONDS]
        if chosen is not None:
            return chosen
        # Untouched pages cost nothing, and the room lets batches of uneven size share buffers.
        memory = np.empty(size + size // 4 + _ALIGNMENT, np.uint8)
        return memory[-shm.address_of(memory) % _ALIGNMENT :]


def _give_back(owner: weakref.ref[Recycler], buffer: shm.Bytes) -> None:
    """This runs wherever a view dies, in the middle of ``_take`` too, so it takes no lock."""
    if (recycler := owner()) is not None:
        recycler._returned.append(buffer)
