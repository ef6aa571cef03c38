"""Fetched ranges on this machine's disk, shared by its processes and kept to a limit.

::

    cache_dir/ranges-1/KEY          a whole entry; its modification time is that of its last use
                       KEY.partial  a draft, locked by whoever fetches it; one that is not locked is a leftover
                       used         their bytes; too many after a crash, which only brings the next count forward
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from typing import BinaryIO

from stoker.common.units import format_bytes
from stoker.errors import FetchError
from stoker.system import shm

DEFAULT_LIMIT = 100 * 10**9
"""Or half of the room that the disk has for the cache, if that is less."""

_LAYOUT, _DRAFT, _BLOCK = "ranges-1", ".partial", 4096
_OURS = re.compile(rf"[0-9a-f]{{64}}(?:{re.escape(_DRAFT)})?")

Fill = Callable[[int], None]
"""Writes an entry's bytes to a descriptor. Any ``OSError`` but a ``FetchError`` is the file's fault."""


class Cache:
    def __init__(self, folder: str, limit: int | None, say: Callable[[str], None]) -> None:
        self._folder, self._asked, self._say = os.path.join(folder, _LAYOUT), limit, say
        self._limit: int | None = None

    def open(self, key: str, size: int, fill: Fill) -> int:
        """A descriptor for the caller to close, whose bytes outlive the entry. ``size`` is at least 1."""
        path = os.path.join(self._folder, hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest())
        try:
            if self._limit is None or (not self._asked and _blocks(size) > self._limit):  # The disk may have room now.
                with self._ledger() as ledger:
                    _record(ledger, self._sweep(0))
            while (fd := _use(path, size)) is None and (fd := self._create(path, size, fill)) is None:
                pass
            return fd
        except FetchError:
            raise
        except OSError as error:
            self._say(
                f"The cache in {self._folder} cannot be written: {error.strerror}. Fetched bytes are held in memory "
                "instead, and fetched again when they are next needed. Make room there, or pass another cache_dir."
            )
        return _in_memory(fill)

    def _create(self, path: str, size: int, fill: Fill) -> int | None:
        """None if another process came first, in which case the entry may be there now."""
        os.makedirs(self._folder, 0o700, exist_ok=True)
        draft = path + _DRAFT
        with _locked(draft) as file:
            if not _has_name(file, draft):
                return None
            try:
                if (fd := _use(path, size)) is not None:
                    return fd
                is_kept = self._reserve(file, draft, size)
                os.posix_fallocate(file.fileno(), 0, size)
                fill(file.fileno())
                if is_kept:
                    os.fdatasync(file.fileno())  # Otherwise a power cut could leave an entry of zeros.
                    with contextlib.suppress(FileNotFoundError):  # The user has emptied the cache.
                        os.rename(draft, path)
                return os.dup(file.fileno())
            finally:
                if _has_name(file, draft):
                    os.unlink(draft)

    def _reserve(self, file: BinaryIO, draft: str, size: int) -> bool:
        """If there is no room, the draft loses its name, so that it lasts only while it is open."""
        assert self._limit is not None
        if _blocks(size) > self._limit:
            if not self._asked:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._say(
                "A shard is read in ranges that are larger than the cache, so they are fetched each time they are "
                f"needed. Pass a larger cache_limit than {format_bytes(self._asked)}."
            )
            os.unlink(draft)
            return False
        with self._ledger() as ledger:
            file.truncate(0)
            text = ledger.read()
            used = int(text) if text.isdigit() else None
            if used is None or used + _blocks(size) > self._limit:
                used = self._sweep(_blocks(size))
            if fits := used + _blocks(size) <= self._limit:
                _record(ledger, used + _blocks(size))
                file.truncate(size)
            else:
                _record(ledger, used)
                os.unlink(draft)
        return fits

    def _sweep(self, needed: int) -> int:
        """Remove leftovers, and the entries that have gone unused longest. Returns the bytes that remain."""
        files = sorted(self._files())
        used = sum(size for _, size, _ in files)
        self._limit = self._asked or min(DEFAULT_LIMIT, (shutil.disk_usage(self._folder).free + used) // 2)
        # A tenth is cleared at a time, so that the folder is seldom listed.
        most = self._limit if used + needed <= self._limit else self._limit * 9 // 10
        for _, size, path in files:
            if used + needed > most and not path.endswith(_DRAFT):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
                used -= size
        return used

    def _files(self) -> Iterator[tuple[int, int, str]]:
        for name in filter(_OURS.fullmatch, os.listdir(self._folder)):
            path = os.path.join(self._folder, name)
            if name.endswith(_DRAFT):
                _remove_if_abandoned(path)
            # A draft may be renamed at any moment.
            for each in dict.fromkeys((path, path.removesuffix(_DRAFT))):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(each)
                    yield status.st_mtime_ns, _blocks(status.st_size), each
                    break

    def _ledger(self) -> contextlib.AbstractContextManager[BinaryIO]:
        os.makedirs(self._folder, 0o700, exist_ok=True)
        return _locked(os.path.join(self._folder, "used"))


def _use(path: str, size: int) -> int | None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    if os.fstat(fd).st_size != size:
        os.close(fd)
        return None
    with contextlib.suppress(OSError):
        os.utime(fd)
    return fd


def _in_memory(fill: Fill) -> int:
    with open(shm.create("range"), "r+b", buffering=0) as file:
        fill(file.fileno())
        return os.dup(file.fileno())


@contextlib.contextmanager
def _locked(path: str) -> Iterator[BinaryIO]:
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A duplicate of the descriptor would keep the lock.


def _has_name(file: BinaryIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except FileNotFoundError:
        return False


def _remove_if_abandoned(draft: str) -> None:
    with contextlib.suppress(FileNotFoundError, BlockingIOError), open(draft, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _has_name(file, draft):
            os.unlink(draft)


def _record(ledger: BinaryIO, used: int) -> None:
    ledger.truncate(os.pwrite(ledger.fileno(), b"%020d" % used, 0))


def _blocks(size: int) -> int:
    return size + -size % _BLOCK
