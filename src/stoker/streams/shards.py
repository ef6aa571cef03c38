"""Shards, parts of them, and how the reader process gets at their bytes."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from stoker.errors import FetchError


@dataclass(frozen=True, slots=True)
class Shard:
    name: str
    """An absolute path, or a URL without credentials or a query. It is for messages, states and rows."""
    size: int
    version: str
    """A local file's modification time, or whatever the store has that changes with an object."""
    address: str = field(default="", repr=False, compare=False)
    """What to ask the store for. It may hold credentials, so it goes nowhere else. Empty for a local file."""
    partition: tuple[tuple[str, int | str | None], ...] = ()
    """The columns that its ``key=value`` folders give."""


class Extent(NamedTuple):
    """The rows of a shard that begin in a range of its bytes."""

    shard: Shard
    start: int
    stop: int


class Part(NamedTuple):
    """A range of a shard's bytes, in a file of this machine. They stay until the caller closes ``fd``."""

    fd: int
    offset: int
    """Where in that file the range begins."""


class Store(Protocol):
    """Any number of threads may call it."""

    def open(self, shard: Shard, start: int, stop: int) -> Part:
        """It may wait for the network, and raises ``FetchError`` if the shard is missing, denied or changed."""


class LocalStore:
    def open(self, shard: Shard, start: int, stop: int) -> Part:
        try:
            fd = os.open(shard.name, os.O_RDONLY | os.O_CLOEXEC)
        except OSError as error:
            raise FetchError(f"{shard.name} cannot be opened: {error.strerror}. Restore it, or leave it out.") from None
        try:
            check_unchanged(shard, fd)
        except BaseException:
            os.close(fd)
            raise
        return Part(fd, start)


def check_unchanged(shard: Shard, fd: int) -> None:
    """For a local shard."""
    status = os.fstat(fd)
    if (status.st_size, str(status.st_mtime_ns)) != (shard.size, shard.version):
        raise changed(shard.name)


def changed(name: str) -> FetchError:
    return FetchError(f"{name} has changed since the stream was made. Call stoker.stream() again.")
