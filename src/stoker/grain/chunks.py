"""What a task asks for and returns. One task makes many elements where they are small and quick."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from grain.multiprocessing import SharedMemoryArray

from stoker.engine.chunker import Chunker
from stoker.engine.counters import Counters
from stoker.grain import columns, shared_arrays
from stoker.transport import arena

_SECONDS = 0.004
"""Some forty times what the engine spends on a task."""
_BYTES = 1 << 20
_MOST = 512
_ARRAYS = frozenset({np.ndarray, np.memmap})
_UNCHANGING = frozenset({type(None), bool, int, float, str, bytes})


class Portion:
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
        return Portion, (self.count, self.positions)

    def __repr__(self) -> str:
        if self.positions is None:
            return "next in its stream"
        return f"at positions {self.positions[0]} to {self.positions[-1]}"


class Chunk(NamedTuple):
    items: list[tuple[Any, Any]]
    """Each with where its stream stands after it."""
    asked: int
    records: int
    seconds: float

    def __reduce__(self) -> Any:
        return Chunk, (columns.pack(self.items), *self[1:])


class Portions:
    """How many elements to ask of the next task."""

    def __init__(self, counters: Counters) -> None:
        self.count = 1
        self._chunker = Chunker(most=_MOST, longest=_SECONDS, most_bytes=_BYTES)
        self._counters = counters
        self._asked = self._records = 0

    def observe(self, chunk: Chunk) -> None:
        if chunk.items or chunk.records:
            self._asked, self._records = self._asked + chunk.asked, self._records + chunk.records
            record_bytes = self._counters.moved_bytes / max(1, self._counters.samples)
            self._chunker.observe(chunk.asked, chunk.seconds)
            self.count = self._chunker.size(item_bytes=record_bytes * self._records / self._asked)


def snapshot(value: Any) -> Any:
    """A copy that the pipeline cannot change while it makes the next element: it may reuse one buffer for all."""
    kind = type(value)
    if kind is dict:
        return dict(zip(value, map(snapshot, value.values())))  # noqa: B905  # A keyword doubles the cost of zip.
    if kind in _UNCHANGING:
        return value
    if kind in _ARRAYS and not value.dtype.hasobject:
        if value.nbytes < arena.SMALL or value.flags.fnc:
            return np.array(value)
        duplicate = arena.empty(value.shape, value.dtype)
        duplicate[...] = value
        return duplicate
    if kind is SharedMemoryArray and not value.dtype.hasobject:
        return shared_arrays.as_shared(snapshot(value.view(np.ndarray)))
    if kind is list or kind is tuple:
        return kind(value if _UNCHANGING.issuperset(map(type, value)) else map(snapshot, value))
    if isinstance(value, (np.number, np.bool_)) or kind.__module__.startswith("jax"):
        return value
    if (torch := sys.modules.get("torch")) is not None and kind is torch.Tensor:
        return value.clone()  # A deep copy of a row would take its whole storage along.
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # The transport names the part that cannot be pickled.
