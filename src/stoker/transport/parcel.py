"""A job packed into one shared file, for a process that did not inherit it.

The file holds the large buffers, then the pickle, then the table of buffers and the table's length.
The reader maps it privately: as after a fork, data is one copy until somebody writes to it.
"""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import Any

import cloudpickle
import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from stoker.errors import NotPicklable
from stoker.system import files, shm
from stoker.transport import blame, classes, tensors
from stoker.transport.arena import whole_pages
from stoker.transport.codec import set_aside

_ALIGNMENT = 64
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer], renew_locks: bool) -> None:
        super().__init__(file, 5, functools.partial(set_aside, buffers))
        self.copied_classes: list[tuple[type, int]] = []
        self._renew_locks = renew_locks
        self._storages: dict[tuple[int, int], shm.Bytes] = {}

    @functools.cached_property
    def _mapped(self) -> files.MappedFiles:
        return files.MappedFiles()

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray or kind is np.memmap:
            return self._reduce_array(obj)
        if isinstance(obj, type):
            if obj.__module__ == "__main__" or not classes.is_named(obj):
                self.copied_classes.append((obj, id(obj)))
        elif kind is getattr(sys.modules.get("torch"), "TypedStorage", None):
            return self._reduce_storage(obj)
        elif obj is getattr(sys.modules.get("absl.flags"), "FLAGS", self):
            return getattr, (sys.modules["absl.flags"], "FLAGS")
        elif self._renew_locks and kind in _LOCKS:
            return _new_lock, (kind.__name__,)
        elif kind.__module__.startswith(("multiprocessing", "ctypes", "_ctypes")):
            shared = reduction.ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
            if shared is not None:
                return shared(obj)
        return super().reducer_override(obj)

    def _reduce_storage(self, storage: Any) -> Any:
        rebuild, arguments = tensors.reduce_storage(storage)[:2]
        if rebuild is not tensors.view_storage:
            return NotImplemented
        memory, dtype = arguments
        # One object for each storage, so that pickle's memo keeps views of it views.
        return rebuild, (self._storages.setdefault((shm.address_of(memory), memory.size), memory), dtype)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        if array.dtype.hasobject or not array.size:
            return array.view(np.ndarray).__reduce__()
        steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
        before, span = -sum(step for step in steps if step < 0), sum(map(abs, steps)) + array.itemsize
        if not array.flags.owndata and (source := self._mapped.find(shm.address_of(array) - before, span)):
            return _map_array, (source, span, before, array.dtype, array.shape, array.strides)
        plain = array.view(np.ndarray)
        return (plain if plain.flags.forc else plain.copy()).__reduce_ex__(5)


def _new_lock(name: str) -> Any:
    return next(make for kind, make in _LOCKS.items() if kind.__name__ == name)()


def _map_array(
    source: files.FileRange,
    span: int,
    before: int,
    dtype: Any,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> NDArray[Any]:
    lead = source.offset % mmap.ALLOCATIONGRANULARITY
    fd = os.open(source.path, os.O_RDWR if source.writable else os.O_RDONLY)
    try:
        mapping = shm.Mapping(fd, source.offset - lead, lead + span, shared=source.writable)
    finally:
        os.close(fd)
    return as_strided(mapping.view(lead + before, dtype.itemsize).view(dtype), shape, strides)


class _Spawner:
    """Stands in for multiprocessing's ``Popen``, without which its shared values refuse to be pickled."""

    def duplicate_for_child(self, fd: int) -> int:
        return fd

    class DupFd:
        def __init__(self, fd: int) -> None:
            self._path = files.path_to_descriptor(fd)

        def detach(self) -> int:
            return os.open(self._path, os.O_RDWR)


@contextlib.contextmanager
def _spawning() -> Iterator[None]:
    context.set_spawning_popen(_Spawner())  # type: ignore[arg-type]
    try:
        yield
    finally:
        context.set_spawning_popen(None)


def _dump(*values: Any, renew_locks: bool) -> tuple[bytes, list[pickle.PickleBuffer]]:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, buffers, renew_locks)
    with _spawning():
        for value in values:
            pickler.dump(value)
        pickler.dump(list(pickler.copied_classes))
    return file.getvalue(), buffers


def pack(preface: Any, job: Any, why: str, *, renew_locks: bool = False) -> int:
    """Write both to a new file and return its descriptor. ``why`` says why the job has to be pickled."""
    try:
        data, buffers = _dump(preface, job, renew_locks=renew_locks)
    except Exception as error:
        part = blame.culprit(job, "", functools.partial(_dump, renew_locks=renew_locks))
        raise NotPicklable(
            f"{part} cannot be pickled ({error}), and the workers need a copy of it because {why}. "
            'Create it on first use instead of in __init__, or pass start="fork".'
        ) from None
    fd = shm.create("job")
    try:
        with open(fd, "wb", closefd=False) as file:
            table = []
            for view in (*(buffer.raw() for buffer in buffers), memoryview(data)):
                table.append((file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR), view.nbytes))
                file.write(view)
            file.write(file.write(pickle.dumps(table)).to_bytes(8, "little"))
    except BaseException:
        os.close(fd)
        raise
    return fd


def unpack(fd: int) -> Iterator[Any]:
    """The preface and then the job, which is not unpickled until it is asked for."""
    size = os.fstat(fd).st_size
    mapping = shm.Mapping(fd, 0, whole_pages(size), shared=False)
    table_size = int.from_bytes(os.pread(fd, 8, size - 8), "little")
    *buffers, data = (mapping.view(*row) for row in pickle.loads(os.pread(fd, table_size, size - 8 - table_size)))
    unpickler = pickle.Unpickler(io.BytesIO(data.data), buffers=buffers)
    yield unpickler.load()
    job = unpickler.load()
    classes.remember_origins(unpickler.load())
    yield job
