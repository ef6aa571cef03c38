"""The consumer's side of an arena: views that stay valid for as long as anybody holds them."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from stoker.system import forks, shm
from stoker.system.forks import witness
from stoker.transport.arena import FIRST_CHUNK, LARGE, Chunks, Extent, whole_pages
from stoker.transport.board import Board

_SMALLEST_RESERVE = 16 << 20
_RESERVE_BATCHES = 3
_QUARANTINE_CHECK_SECONDS = 0.1


class _Lease:
    """Lives exactly as long as the views of one extent. It may die on any thread, at any time."""

    __slots__ = ("address", "born", "extent", "mapping", "reader")

    def __init__(self, reader: ArenaReader, extent: Extent, mapping: shm.Mapping, address: int) -> None:
        self.reader = reader
        self.extent = extent
        self.mapping = mapping
        self.address = address
        self.born = witness.clock

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():  # At exit the pages go with the process, and any module's names may be None.
            self.reader.release(self)


class ArenaReader:
    """Owns the file of one worker's arena."""

    def __init__(self) -> None:
        self.fd = shm.create("arena")
        try:
            os.ftruncate(self.fd, 1 << FIRST_CHUNK)
            self.board = Board(self.fd)
        except BaseException:
            os.close(self.fd)
            raise
        self._chunks = Chunks(self.fd)
        self._held: dict[int, int] = {}
        self._returned: deque[Extent] = deque()
        self._returned_bytes = 0
        self._reserve = _SMALLEST_RESERVE
        self._quarantine: deque[tuple[Extent, int, int]] = deque()
        self._quarantine_checked = 0.0
        self._inherited = False
        witness.acquire()
        forks.keep_from_children(self)

    def lease(self, extents: list[Extent]) -> list[shm.Bytes]:
        views = []
        for extent in extents:
            offset, size = extent
            mapping, address = self._chunks.locate(offset)
            self._held[offset] = size
            views.append(np.asarray(shm.RawMemory(address, size, _Lease(self, extent, mapping, address))))
        self._reserve = max(_SMALLEST_RESERVE, _RESERVE_BATCHES * sum(size for _, size in extents))
        return views

    def release(self, lease: _Lease) -> None:
        if self._inherited:
            return
        now = witness.clock
        if now != lease.born or now % 2:
            # A child forked meanwhile sees these very pages, not a copy of them.
            self._quarantine.append((lease.extent, lease.born, now))
            return
        offset, size = lease.extent
        self._held.pop(offset, None)
        if self.fd < 0 or self._returned_bytes > self._reserve:
            shm.discard(lease.address, whole_pages(size))
        if self.fd >= 0:
            self._returned_bytes += size
            self._returned.append(lease.extent)

    @property
    def urgent(self) -> bool:
        """Whether so much waits to go back that it should not wait for the next task."""
        return self._returned_bytes >= LARGE

    def take_returns(self) -> list[Extent]:
        """The extents that the worker may write to again."""
        if self._quarantine and time.monotonic() - self._quarantine_checked > _QUARANTINE_CHECK_SECONDS:
            self._review_quarantine()
        self._returned_bytes = 0
        return [self._returned.popleft() for _ in range(len(self._returned))]

    def _review_quarantine(self) -> None:
        self._quarantine_checked = time.monotonic()
        verdicts: dict[tuple[int, int], bool] = {}
        for _ in range(len(self._quarantine)):
            extent, since, until = entry = self._quarantine.popleft()
            if (since, until) not in verdicts:
                verdicts[since, until] = witness.child_may_live(since, until)
            if verdicts[since, until]:
                self._quarantine.append(entry)
            else:
                del self._held[extent[0]]
                self._returned.append(extent)

    def close(self) -> None:
        """Free every page that no batch holds. Call it once the worker is dead."""
        if self.fd < 0:
            return
        self._review_quarantine()
        fd, self.fd = self.fd, -1
        start = 0
        for offset, size in sorted(self._held.copy().items()):
            shm.punch(fd, start, offset)
            start = offset + whole_pages(size)
        shm.punch(fd, start, os.fstat(fd).st_size)
        self._let_go(fd)
        witness.release()

    def disown(self) -> None:
        self._inherited = True
        if self.fd >= 0:
            fd, self.fd = self.fd, -1
            self._let_go(fd)

    def _let_go(self, fd: int) -> None:
        forks.forget(self)
        os.close(fd)
        self._chunks.clear()
        self.board.detach()
