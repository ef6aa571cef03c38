"""What a format does: in the reader process it opens extents, and any process then takes rows from their contents."""

from __future__ import annotations

import abc
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from stoker.streams.shards import Extent, Shard, Store
from stoker.streams.spools import Spools


class Contents(Protocol):
    """An opened extent. Its pickle is small, holds no credential, and serves any process of this machine.

    It maps what it needs at the first ``take``, holds no descriptor between calls, and may be used by several threads.
    """

    rows: int
    nbytes: int
    """The rows' size before compression. It decides the batches, so it follows from the shard's bytes alone."""

    def take(self, positions: NDArray[np.int64]) -> list[Any]:
        """New rows, in the order given. A ``ShardError`` stands in the place of a row that cannot be read."""

    def describe(self, position: int) -> str:
        """Name a row and its shard for a message. It opens no file."""


class Counted(NamedTuple):
    start: int
    stop: int
    rows: int


class Sizes(NamedTuple):
    """In stored bytes. They decide the order, so saved states depend on them."""

    extent: int | None
    """None if the shard can only be read whole."""
    window: int


@dataclass(frozen=True)
class Format(abc.ABC):
    """Its methods raise ``ShardError`` for a damaged shard, and may be called by several threads at once."""

    columns: tuple[str, ...] | None = None

    can_count = False
    """True if ``count`` is quick."""

    @abc.abstractmethod
    def sizes(self, name: str) -> Sizes:
        """By a shard's name alone. The trainer's process calls it, so it imports nothing."""

    def like(self, first: Shard, store: Store) -> Format:
        """This format, which refuses a shard whose schema differs from that of ``first``."""
        return self

    def count(self, shard: Shard, store: Store) -> list[Counted]:
        """The shard's extents that have rows, in order."""
        raise NotImplementedError

    @abc.abstractmethod
    def open(self, extent: Extent, store: Store, spools: Spools, held: ExitStack) -> Contents:
        """Whatever the contents need goes into ``held``, which is closed when no process reads them any more."""
