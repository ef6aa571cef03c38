"""Nameless files for what the reader process has decoded: in memory up to a budget, and on disk beyond it."""

from __future__ import annotations

import os
import tempfile
import threading
from contextlib import ExitStack
from typing import Any

from stoker.errors import FetchError
from stoker.system import shm

_COPY_BYTES = 1 << 20


class Spools:
    def __init__(self, budget: int, folder: str) -> None:
        """``budget`` is for all spools that are in memory together. The others go in ``folder``."""
        self._budget, self.folder = budget, folder
        self._lock = threading.Lock()
        self.in_memory = 0

    def create(self, held: ExitStack) -> Spool:
        """Its memory is freed once ``held`` is closed and no process maps it. A mapping never loses its bytes."""
        spool = Spool(self)
        held.callback(spool.close)
        return spool

    def reserve(self, size: int) -> bool:
        with self._lock:
            if fits := self.in_memory + size <= self._budget:
                self.in_memory += size
        return fits

    def release(self, size: int) -> None:
        with self._lock:
            self.in_memory -= size


class Spool:
    """A file that one thread appends to."""

    def __init__(self, spools: Spools) -> None:
        self._spools = spools
        self._reserved = 0
        self.fd = shm.create("spool")
        self.size = 0
        self.on_disk = self.closed = False

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        try:
            if not self.on_disk:
                if self._spools.reserve(len(view)):
                    self._reserved += len(view)
                else:
                    self._move_to_disk()
            _write_all(self.fd, view)
        except OSError as error:
            place = self._spools.folder if self.on_disk else "memory"
            raise FetchError(
                f"Decoded rows cannot be written to {place}: {error.strerror}. "
                "Make room there, or change cache_dir or memory_limit."
            ) from None
        self.size += len(view)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            os.close(self.fd)
            self._release()

    def _move_to_disk(self) -> None:
        self.on_disk = True
        os.makedirs(self._spools.folder, exist_ok=True)
        with tempfile.TemporaryFile(buffering=0, prefix=shm.PREFIX + "spool", dir=self._spools.folder) as file:
            for offset in range(0, self.size, _COPY_BYTES):
                _write_all(file.fileno(), memoryview(os.pread(self.fd, _COPY_BYTES, offset)))
            os.dup2(file.fileno(), self.fd, inheritable=False)
        self._release()

    def _release(self) -> None:
        self._spools.release(self._reserved)
        self._reserved = 0


def _write_all(fd: int, view: memoryview) -> None:
    while view:
        view = view[os.write(fd, view) :]
