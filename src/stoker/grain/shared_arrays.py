"""Back the ``SharedMemoryArray``s that a pipeline makes with memory that has no name.

A named segment outlives a worker that is killed, and must fit in /dev/shm. In a worker these arrays are made in
its arena instead, so they reach the consumer without a copy and are freed like any batch. Arrays that are made
outside a pipeline are Grain's own.
"""

from __future__ import annotations

import contextlib
import copyreg
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
from grain.multiprocessing import SharedMemoryArray
from numpy.typing import NDArray

from stoker.grain.internals import SharedMemoryArrayMetadata
from stoker.transport import arena


class _Thread(threading.local):
    in_pipeline = False


thread = _Thread()
_in_worker = False
_serials = itertools.count()
metadata_seen = 0
"""While it stands still, no element holds metadata, and none need be searched for it."""


def enter_pipeline() -> None:
    """From now on this thread runs nothing but pipelines."""
    thread.in_pipeline = True


def enter_worker() -> None:
    """From now on this process runs nothing but pipelines, and what it pickles goes to the consumer."""
    global _in_worker
    _in_worker = True
    copyreg.pickle(SharedMemoryArrayMetadata, _reduce_metadata)


class _Name(str):
    """It keeps its segment, so an array lives on in its ``metadata`` as it does under Grain."""

    segment: _Segment


class _Segment(SharedMemory):
    """What such an array has as its ``shm``."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self._patches = patches()
        self._label = f"stoker-nameless-{os.getpid()}-{next(_serials)}"
        self._copy: SharedMemory | None = None

    @property
    def buf(self) -> Any:
        return self._memory.data

    @property
    def size(self) -> int:
        return self._memory.size

    @property
    def name(self) -> str:
        """A consumer that asks means to open it elsewhere, and gets a copy that lasts as long as the array."""
        if _in_worker or thread.in_pipeline:
            name = _Name(self._label)
            name.segment = self
            _note_metadata()
            return name
        if self._copy is None:
            self._copy = SharedMemory(create=True, size=max(1, self.size))
            self._unlink_copy = weakref.finalize(self, _unlink, self._copy, os.getpid())
            self._copy.buf[: self.size] = self.buf  # type: ignore[index]
        return self._copy.name

    def close(self) -> None:
        pass

    def unlink(self) -> None:
        if self._copy is not None:
            self._copy = None
            self._unlink_copy()

    def __reduce__(self) -> Any:
        return _Segment, (self._memory,)


def _unlink(copy: SharedMemory, owner: int) -> None:
    if owner == os.getpid():
        with contextlib.suppress(FileNotFoundError):
            copy.unlink()


def as_shared(array: NDArray[Any], kind: Any = SharedMemoryArray) -> Any:
    memory = np.require(array, requirements=("C", "W")).reshape(-1).view(np.uint8)
    return kind.from_shared_memory(_Segment(memory), array.shape, array.dtype)


def _reduce_metadata(metadata: Any) -> Any:
    return _metadata, (metadata.name, metadata.shape, metadata.dtype)


def _metadata(*fields: Any) -> Any:
    _note_metadata()
    return SharedMemoryArrayMetadata(*fields)


def _note_metadata() -> None:
    global metadata_seen
    metadata_seen += 1


def opened(leaf: Any) -> Any:
    """What Grain's consumer gets for a leaf of a worker's element: an array in the place of its metadata."""
    if isinstance(leaf, SharedMemoryArrayMetadata):
        leaf = SharedMemoryArray.from_metadata(leaf)
        leaf.unlink_on_del()
    return leaf


class _Patches:
    """Grain's classes are patched while one of these lives: a pipeline is open, or a nameless array is in use."""

    _lock = threading.RLock()
    _count = 0
    _originals: tuple[tuple[type, str, Any], ...] = ()

    def __init__(self) -> None:
        with self._lock:
            if not _Patches._count:
                wanted = _replacements()
                _Patches._originals = tuple((owner, name, vars(owner)[name]) for owner, name, _ in wanted)
                for each in wanted:
                    setattr(*each)
            _Patches._count += 1

    def __del__(self) -> None:
        with self._lock:
            type(self)._count -= 1
            for each in () if self._count else self._originals:
                setattr(*each)


_current: Callable[[], _Patches | None] = lambda: None  # noqa: E731


def patches() -> _Patches:
    global _current
    if (held := _current()) is None:
        held = _Patches()
        _current = weakref.ref(held)
    return held


def _replacements() -> list[tuple[type, str, Any]]:
    named, reduce_by_name = SharedMemoryArray.__new__, SharedMemoryArray.__reduce_ex__
    open_by_name = SharedMemoryArray.from_metadata.__func__
    unlink_by_name = SharedMemoryArrayMetadata.close_and_unlink_shm

    def new(cls: Any, shape: Any, dtype: Any = float) -> Any:
        if not (_in_worker or thread.in_pipeline):
            return named(cls, shape, dtype)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = arena.allocate(size)
        if memory is None:
            memory = np.zeros(size, np.uint8)
        else:
            memory.fill(0)  # A new segment is all zeros, and padding relies on that.
        return cls.from_shared_memory(_Segment(memory), shape, dtype)

    def from_metadata(cls: Any, metadata: Any) -> Any:
        if isinstance(metadata.name, _Name):
            return cls.from_shared_memory(metadata.name.segment, metadata.shape, metadata.dtype)
        return open_by_name(cls, metadata)

    def reduce(array: Any, protocol: int) -> Any:
        if _in_worker or array.shm is None or isinstance(array.shm, _Segment):
            plain = array.view(np.ndarray)
            return plain.__reduce__() if plain.dtype.hasobject else (as_shared, (plain, type(array)))
        return reduce_by_name(array, protocol)

    def close_and_unlink(metadata: Any) -> None:
        if not isinstance(metadata.name, _Name):
            unlink_by_name(metadata)

    return [
        (SharedMemoryArray, "__new__", staticmethod(new)),
        (SharedMemoryArray, "from_metadata", classmethod(from_metadata)),
        (SharedMemoryArray, "__reduce_ex__", reduce),
        (SharedMemoryArrayMetadata, "close_and_unlink_shm", close_and_unlink),
    ]
