"""Reading ranges of shards in the reader process, and reaching that process's files from any other."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from stoker.errors import FetchError
from stoker.streams.shards import Shard, Store, changed, check_unchanged
from stoker.streams.spools import Spool
from stoker.system import files, shm

CHUNK = 1 << 20


class Range(NamedTuple):
    """Some of a shard's bytes, stored or decompressed. Its methods take positions in the shard."""

    shard: Shard
    start: int
    stop: int
    fd: int
    shift: int
    """What to add to a position in the shard to get that in the file."""

    @classmethod
    def open(cls, shard: Shard, start: int, stop: int, store: Store, held: ExitStack) -> Range:
        part = store.open(shard, start, stop)
        held.callback(os.close, part.fd)
        return cls(shard, start, stop, part.fd, part.offset - start)

    def read(self, start: int, stop: int) -> bytes:
        """Shorter only where the range ends."""
        return _read(self.shard.name, self.fd, start + self.shift, max(0, min(stop, self.stop) - start))

    def chunks(self, start: int, stop: int, size: int = CHUNK) -> Iterator[bytes]:
        for at in range(start, min(stop, self.stop), size):
            yield self.read(at, min(at + size, stop))

    def read_ahead(self) -> None:
        """Bring it into the page cache in order, as disks are slow at the shuffled reads that follow.

        ``posix_fadvise`` stops after a megabyte or so.
        """
        with suppress(OSError), open(os.devnull, "wb") as sink:
            os.sendfile(sink.fileno(), self.fd, self.start + self.shift, self.stop - self.start)


def fetch(shard: Shard, start: int, stop: int, store: Store) -> bytes:
    with ExitStack() as held:
        return Range.open(shard, start, stop, store, held).read(start, stop)


def _read(name: str, fd: int, offset: int, size: int) -> bytes:
    try:
        data = os.pread(fd, size, offset)
        # Linux reads a little less than 2 GiB at most.
        while len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
            data += more
    except OSError as error:
        raise FetchError(f"{name} cannot be read: {error.strerror}. Restore it, or leave it out.") from None
    if len(data) < size:
        raise changed(name)
    return data


class HeldFile(NamedTuple):
    """A file that the reader process has open, with bytes of a shard or what was made from them."""

    name: str
    path: str
    identity: tuple[int, int]
    """The descriptor's number is used again once it is closed."""
    original: Shard | None
    """Set if this is the user's own file, which may change at any time. It is therefore never mapped."""

    @classmethod
    def of(cls, shard: Shard, fd: int, *, stored: bool = False) -> HeldFile:
        original = shard if stored and not shard.address else None
        return cls(shard.name, files.path_to_descriptor(fd), _identity(fd), original)

    def open(self) -> int:
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
        except OSError as error:
            raise FetchError(f"The reader process's copy of {self.name} cannot be opened: {error.strerror}.") from None
        if _identity(fd) != self.identity:
            os.close(fd)
            raise FetchError(f"The reader process has closed its copy of {self.name}.")
        return fd

    def read(self, offsets: list[int], sizes: list[int]) -> list[bytes]:
        fd, pieces = self.open(), []
        try:
            with suppress(OSError):  # The slower way below names it.
                pieces = list(map(os.pread, itertools.repeat(fd), sizes, offsets))
            if list(map(len, pieces)) != sizes:
                pieces = [_read(self.name, fd, offset, size) for offset, size in zip(offsets, sizes, strict=True)]
            if self.original is not None:
                check_unchanged(self.original, fd)
            return pieces
        finally:
            os.close(fd)


def _identity(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


class Region:
    """A part of a finished spool, which each process maps when it first needs it."""

    def __init__(self, file: HeldFile, start: int, stop: int) -> None:
        self._file, self._start, self._stop = file, start, stop
        self._bytes: shm.Bytes | None = None

    @classmethod
    def append(cls, shard: Shard, spool: Spool, pieces: list[Any]) -> Region:
        spool.write(bytes(-spool.size % 8))
        start = spool.size
        for piece in pieces:
            spool.write(piece)
        return cls(HeldFile.of(shard, spool.fd), start, spool.size)

    @classmethod
    def whole(cls, shard: Shard, spool: Spool) -> Region:
        return cls(HeldFile.of(shard, spool.fd), 0, spool.size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Region, (self._file, self._start, self._stop)

    def map(self) -> shm.Bytes:
        if self._bytes is None:
            fd, skipped = self._file.open(), self._start % shm.PAGE
            try:
                mapping = shm.Mapping(fd, self._start - skipped, self._stop - self._start + skipped, writable=False)
            finally:
                os.close(fd)
            self._bytes = mapping.view(skipped, self._stop - self._start)
        return self._bytes

    def read(self, offsets: list[int], sizes: list[int]) -> list[memoryview]:
        data = self.map().data
        return [data[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)]


class NoRows:
    """The contents of an extent in which no row begins."""

    rows = nbytes = 0

    def __init__(self, name: str) -> None:
        self._name = name

    def take(self, positions: Any) -> list[Any]:
        return []

    def describe(self, position: int) -> str:
        return self._name
