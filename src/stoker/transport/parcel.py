"""A job packed into one shared file, for a process that did not inherit it.

The file holds the large buffers, then the pickle, then the table of buffers and the table's length.
The reader maps it privately: as after a fork, data is one copy until somebody writes to it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import mmap
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from multiprocessing import context, reduction, resource_tracker
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from stoker.common.torch_internals import typed_storage, untyped_storage
from stoker.errors import NotPicklable
from stoker.system import files, shm
from stoker.transport import blame, classes, jax_arrays, tensors
from stoker.transport.arena import whole_pages
from stoker.transport.codec import set_aside

_ALIGNMENT = 64
_WORTH_SHARING = 1024
"""A smaller buffer stays in the pickle, and is copied by each process that unpickles it."""
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}

GPU_CURE = (
    "Workers see no GPU. Keep the one model in this process, and have them call a stand-in for it:\n"
    "    model = stoker.share(model)\n"
    "Leave their tensors on the CPU: it moves them both ways. Or pass worker_gpus=True, for a copy in each worker."
)

_leaving = contextvars.ContextVar("leaving", default=False)


class Refusal(TypeError):
    """For a ``__reduce__`` to raise. Its text follows the name of the part, and includes the cure."""


def leaving_machine() -> bool:
    """Whether what is being pickled will be read where this machine's memory and descriptors mean nothing."""
    return _leaving.get()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer], renew_locks: bool, gpus: bool) -> None:
        super().__init__(file, 5, functools.partial(set_aside, buffers, least=_WORTH_SHARING))
        self.copied_classes: list[tuple[type, int]] = []
        self._renew_locks = renew_locks
        self._gpus = gpus
        self._storages: dict[tuple[int, int], shm.Bytes] = {}
        self._device_storages: dict[tuple[Any, ...], _DeviceStorage] = {}
        self._regions: dict[files.FileRange, _Region] = {}

    @functools.cached_property
    def _mapped(self) -> files.MappedFiles:
        return files.MappedFiles(ignored=files.IN_MEMORY if leaving_machine() else ())

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray or kind is np.memmap:
            return self._reduce_array(obj)
        if kind is mmap.mmap:
            return self._reduce_mmap(obj)
        if isinstance(obj, type):
            if obj.__module__ == "__main__" or not classes.is_named(obj):
                self.copied_classes.append((obj, id(obj)))
        elif (torch := sys.modules.get("torch")) and kind in (torch.TypedStorage, torch.UntypedStorage):
            return self._reduce_storage(obj)
        elif torch and issubclass(kind, torch.Tensor) and not self._gpus and obj.device.type not in ("cpu", "meta"):
            raise Refusal(f"is on {obj.device}. {GPU_CURE}")
        elif jax_arrays.is_array(obj):
            return jax_arrays.reduce(obj)
        elif obj is getattr(sys.modules.get("absl.flags"), "FLAGS", self):
            return getattr, (sys.modules["absl.flags"], "FLAGS")
        elif self._renew_locks and kind in _LOCKS:
            return _new_lock, (kind.__name__,)
        elif _is_nameless_semaphore(obj):
            raise TypeError('only a fork inherits its lock; make it with multiprocessing.get_context("spawn")')
        elif str(kind.__module__).startswith(("multiprocessing", "ctypes", "_ctypes")):
            shared = reduction.ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
            if shared is not None and not leaving_machine():
                return shared(obj)
        return super().reducer_override(obj)

    def _reduce_storage(self, storage: Any) -> Any:
        if (raw := untyped_storage(storage)).device.type == "cuda":
            # torch would write the whole storage into the pickle once for each view of it.
            one = self._device_storages.setdefault((raw.device, raw.data_ptr(), raw.nbytes()), _DeviceStorage(raw))
            return typed_storage, (one, sys.modules["torch"].uint8 if raw is storage else storage.dtype)
        rebuild, arguments = tensors.reduce_storage(storage)[:2]
        if rebuild is not tensors.view_storage:
            return NotImplemented
        memory, dtype = arguments
        # One object for each storage, so that pickle's memo keeps views of it views.
        return rebuild, (self._storages.setdefault((shm.address_of(memory), memory.size), memory), dtype)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        plain = array.view(np.ndarray)
        if array.dtype.hasobject or not array.nbytes:
            return plain.__reduce__()
        steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
        before, span = -sum(step for step in steps if step < 0), sum(map(abs, steps)) + array.itemsize
        lowest = shm.address_of(array) - before
        layout = (array.shape, array.dtype, array.strides, array.flags.writeable)
        if not array.flags.owndata and (found := self._mapped.find(lowest, span)):
            # One mapping for all views of a file: a process may have only some 65,000.
            region = self._regions.setdefault(found[0], _Region(found[0]))
            if isinstance(array, np.memmap):
                return _view_memmap, (array.filename, array.offset, array.mode, region, found[1] + before, *layout)
            return _view, (region, found[1] + before, *layout)
        if span < array.nbytes:  # A copy of sliding windows or of a broadcast would be many times their memory.
            return _view, (np.asarray(shm.RawMemory(lowest, span, array)), before, *layout)
        return (plain if plain.flags.forc else plain.copy()).__reduce_ex__(5)

    def _reduce_mmap(self, memory: mmap.mmap) -> Any:
        data = np.frombuffer(memory, np.uint8)
        found = self._mapped.find(shm.address_of(data), data.size)
        if found is None:
            return NotImplemented
        source, start = found
        return _open_mmap, (source._replace(offset=source.offset + start, size=data.size), memory.tell())


def _is_nameless_semaphore(obj: Any) -> bool:
    """Before Python 3.11.5 such a one pickles without complaint, as a pointer that crashes its reader."""
    return type(obj).__module__ == "multiprocessing.synchronize" and hasattr(obj, "_semlock") and not obj._semlock.name


def _new_lock(name: str) -> Any:
    return next(make for kind, make in _LOCKS.items() if kind.__name__ == name)()


class _DeviceStorage:
    """Unpickles as a copy on the same device, or on another machine's current one. Readers share one host copy."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def __reduce__(self) -> Any:
        device = self._raw.device
        return _to_device, (tensors.storage_bytes(self._raw.cpu()), device.type if leaving_machine() else str(device))


def _to_device(memory: shm.Bytes, device: str) -> Any:
    host = untyped_storage(tensors.view_storage(memory, "uint8"))
    return sys.modules["torch"].UntypedStorage(memory.size, device=device).copy_(host)


class _Region:
    """Unpickles as the bytes of a new mapping of the same range."""

    def __init__(self, source: files.FileRange) -> None:
        self._source = source

    def __reduce__(self) -> Any:
        return _map_region, (self._source,)


def _map_region(source: files.FileRange) -> shm.Bytes:
    with open(source.path, "r+b" if source.writable else "rb", buffering=0) as file:
        return shm.Mapping(file.fileno(), source.offset, source.size, writable=source.writable).view(0, source.size)


def _open_mmap(source: files.FileRange, position: int) -> mmap.mmap:
    access = mmap.ACCESS_WRITE if source.writable else mmap.ACCESS_READ
    with open(source.path, "r+b" if source.writable else "rb", buffering=0) as file:
        memory = mmap.mmap(file.fileno(), source.size, access=access, offset=source.offset)
    memory.seek(position)
    return memory


def _view(
    memory: shm.Bytes, start: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...], writable: bool
) -> NDArray[Any]:
    array: NDArray[Any] = np.ndarray(shape, dtype, memory, start, strides)
    array.flags.writeable = writable
    return array


def _view_memmap(filename: Any, offset: int, mode: str, *layout: Any) -> NDArray[Any]:
    array = _view(*layout).view(np.memmap)
    vars(array).update(filename=filename, offset=offset, mode=mode)
    return array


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
def _spawning(portable: bool) -> Iterator[None]:
    context.set_spawning_popen(None if portable else _Spawner())  # type: ignore[arg-type]
    token = _leaving.set(portable)
    try:
        yield
    finally:
        _leaving.reset(token)
        context.set_spawning_popen(None)


def _dump(*values: Any, renew_locks: bool, gpus: bool, portable: bool) -> tuple[bytes, list[pickle.PickleBuffer]]:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file, buffers, renew_locks, gpus)
    with _spawning(portable):
        for value in values:
            pickler.dump(value)
        pickler.dump(list(pickler.copied_classes))
    data = file.getvalue()
    if portable and os.fsencode(os.path.dirname(files.path_to_descriptor(0))) in data:
        raise TypeError("it refers to a descriptor of this process")
    return data, buffers


def pack(
    preface: Any, job: Any, why: str, *, fork_failed: bool = False, gpus: bool = True, portable: bool = False
) -> int:
    """Write both to a new file and return its descriptor. ``why`` says why the job has to be pickled.

    ``gpus`` is whether the reader sees any, and ``portable`` whether it may be on another machine.
    If a ``fork_failed``, thread locks are replaced by new ones.
    """
    dump = functools.partial(_dump, renew_locks=fork_failed, gpus=gpus, portable=portable)
    try:
        data, buffers = dump(preface, job)
    except Refusal as error:
        raise NotPicklable(f"{blame.culprit(job, '', dump)} {error}") from None
    except Exception as error:
        other_way = 'pass executor="process"' if portable else "use no workers" if fork_failed else 'pass start="fork"'
        raise NotPicklable(
            f"{blame.culprit(job, '', dump)} cannot be pickled ({error}), and the workers need a copy of it because "
            f"{why}. Create it on first use instead of in __init__, or {other_way}."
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


def unpack(fd: int, start: int = 0, size: int | None = None) -> Iterator[Any]:
    """The preface and then the job, which is not unpickled until it is asked for. It may be part of a larger file.

    A job that holds JAX arrays comes as an ``Unopened``.
    """
    size, skipped = size or os.fstat(fd).st_size, start % shm.PAGE
    mapping = shm.Mapping(fd, start - skipped, whole_pages(skipped + size), shared=False)
    table_size = int.from_bytes(os.pread(fd, 8, start + size - 8), "little")
    table = pickle.loads(os.pread(fd, table_size, start + size - 8 - table_size))
    whole = mapping.view(skipped, size)
    *buffers, data = (whole[offset : offset + length] for offset, length in table)
    contents = _load(data, buffers)
    yield next(contents)
    with jax_arrays.postponed() as missed:
        try:
            job = next(contents)
        except Exception:
            if not missed:
                raise
            job = None  # It may be a stand-in's fault.
    if missed:
        job = Unopened(data, buffers).open() if job is None else Unopened(data, buffers)
    yield job


class Unopened:
    """A job that holds JAX arrays. Its modules are imported, and each worker is to open it after its fork."""

    def __init__(self, data: shm.Bytes, buffers: list[shm.Bytes]) -> None:
        self._contents = (data, buffers)

    def open(self) -> Any:
        _, job = _load(*self._contents)
        return job


def _load(data: shm.Bytes, buffers: list[shm.Bytes]) -> Iterator[Any]:
    unpickler = pickle.Unpickler(io.BytesIO(data.data), buffers=buffers)
    yield unpickler.load()
    with _borrowing_segments():
        job = unpickler.load()
    classes.remember_origins(unpickler.load())
    yield job


@contextlib.contextmanager
def _borrowing_segments() -> Iterator[None]:
    """Attaching to the consumer's shared memory would start a tracker here, which unlinks it when this process ends."""
    register = resource_tracker.register
    resource_tracker.register = lambda name, rtype: None if rtype == "shared_memory" else register(name, rtype)
    try:
        yield
    finally:
        resource_tracker.register = register
