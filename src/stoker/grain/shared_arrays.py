"""Back the ``SharedMemoryArray``s that a pipeline makes with memory that has no name.

A named segment outlives a worker that is killed, and must fit in /dev/shm. In a worker these arrays are made in
its arena instead, so they reach the consumer without a copy and are freed like any batch. Arrays that are made
outside a pipeline are Grain's own. Grain is patched only while an iterator is open, or such an array or a copy lives.

``metadata`` that an operation returns becomes the array in a numbered worker's element, as in Grain. It stays metadata
under ``worker_count`` 0 or ``"auto"``, and inside an object that is not a pytree. ``from_metadata`` opens it in later
operations and in the consumer, but ``SharedMemory(name)`` cannot.
"""

from __future__ import annotations

import abc
import contextlib
import copyreg
import os
import threading
import weakref
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from types import SimpleNamespace
from typing import Any

import numpy as np
from grain.multiprocessing import SharedMemoryArray
from numpy.typing import NDArray

from stoker.common.patches import Patches
from stoker.grain.internals import SharedMemoryArrayMetadata, shared_memory_array
from stoker.transport import arena


class _Thread(threading.local):
    in_pipeline = False


thread = _Thread()
_in_worker = False
metadata_seen = 0
"""Counts the metadata that pipelines have made. Elements are searched for metadata only once it has grown."""


def enter_pipeline() -> None:
    """From now on this thread runs nothing but pipelines."""
    vars(thread).update(in_pipeline=True, patches=patches())


def enter_worker() -> None:
    """From now on this process runs nothing but pipelines, and what it pickles goes to the consumer."""
    global _in_worker
    _in_worker = True
    enter_pipeline()
    copyreg.pickle(SharedMemoryArrayMetadata, _reduce_metadata)


class _Name(str):
    """It keeps its segment, so an array lives on in its ``metadata`` as it does under Grain."""

    segment: _Segment


class _Segment(SharedMemory):
    """What such an array has as its ``shm``."""

    def __init__(self, memory: NDArray[np.uint8]) -> None:
        self._memory = memory
        self._patches = patches()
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
            name = _Name(f"stoker-nameless-{os.getpid()}-{id(self)}")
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


class _AnySharedMemory(abc.ABC):  # noqa: B024
    """Stands in for ``SharedMemory`` in Grain's module, both as the constructor and in ``isinstance``."""

    def __new__(cls, name: Any = None, create: bool = False, size: int = 0) -> Any:
        if isinstance(name, _Name):
            return name.segment
        if not (create and (_in_worker or thread.in_pipeline)):
            return SharedMemory(name, create, size)
        if (memory := arena.allocate(size)) is None:
            return _Segment(np.zeros(size, np.uint8))
        memory.fill(0)  # A new segment is all zeros, and padding relies on that.
        return _Segment(memory)


_AnySharedMemory.register(SharedMemory)


def _reduce(by_name: Callable[..., Any], array: Any, protocol: int) -> Any:
    if _in_worker or array.shm is None or isinstance(array.shm, _Segment):
        plain = array.view(np.ndarray)
        return plain.__reduce__() if plain.dtype.hasobject else (as_shared, (plain, type(array)))
    return by_name(array, protocol)


def _finalize(inherit: Callable[[Any, Any], None], array: Any, parent: Any) -> None:
    """A copy has no segment, so only ``_reduce`` makes a pickle of it that can be loaded."""
    inherit(array, parent)
    if array.shm is None and isinstance(parent, SharedMemoryArray):
        array.stoker_patches = patches()


def _delete(close_segment: Callable[[Any], None], array: Any, nameless: type = _Segment) -> None:
    """A nameless array has nothing to close. At exit, the globals of Grain's module and of this one may be gone."""
    if type(getattr(array, "shm", None)) is not nameless:
        close_segment(array)


class _Patched:
    """Grain is patched while one of these lives. Two overlap if a thread makes one while another is collected."""

    latest: Callable[[], _Patched | None] = staticmethod(lambda: None)
    _lock, _count, _patches = threading.RLock(), 0, Patches()

    def __init__(self) -> None:
        self._add(1)
        weakref.finalize(self, self._add, -1).atexit = False
        _Patched.latest = weakref.ref(self)

    @classmethod
    def _add(cls, change: int) -> None:
        with cls._lock:
            cls._count += change
            if not cls._count:
                cls._patches.close()
            elif cls._count == change:
                cls._patches.set(shared_memory_array, "shared_memory", SimpleNamespace(SharedMemory=_AnySharedMemory))
                cls._patches.wrap(SharedMemoryArray, "__reduce_ex__", _reduce)
                cls._patches.wrap(SharedMemoryArray, "__array_finalize__", _finalize)
                cls._patches.wrap(SharedMemoryArray, "__del__", _delete)


def patches() -> _Patched:
    """Open pipelines, nameless arrays and copies of arrays keep the result."""
    return _Patched.latest() or _Patched()
