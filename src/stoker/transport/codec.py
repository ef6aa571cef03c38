"""A result as a small pickle plus extents of the arena, and back."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import NotPicklable
from stoker.system import shm
from stoker.transport import arena, blame, classes, tensors
from stoker.transport.arena import Arena, Extent

_LARGEST_INLINE = 16 << 10
"""A longer pickle travels in the arena too, so that a worker seldom waits for room in its socket."""


def _reduce_array(array: NDArray[Any]) -> Any:
    dtype = array.dtype
    if dtype.hasobject or not array.nbytes:
        return array.__reduce__()
    order = "F" if array.flags.fnc else "C"
    name = dtype.char if dtype.isbuiltin == 1 and dtype.kind in "biufc" else dtype
    flat = array.T if order == "F" else array
    if array.nbytes < arena.SMALL:
        return view_array, (bytearray(flat.tobytes()), name, array.shape, order)
    if not (flat.flags.c_contiguous and flat.flags.writeable):
        copy = arena.empty(flat.shape, dtype)
        copy[...] = flat
        flat = copy
    return view_array, (pickle.PickleBuffer(flat.reshape(-1).view(np.uint8).data), name, array.shape, order)


def view_array(memory: Any, dtype: Any, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, memory, order=order)


def _reduce_memmap(array: NDArray[Any]) -> Any:
    return _reduce_array(array.view(np.ndarray))


@functools.lru_cache(maxsize=1)
def _reducers(torch: Any, _registered: int) -> dict[type, Callable[[Any], Any]]:
    table = {**copyreg.dispatch_table, np.ndarray: _reduce_array, np.memmap: _reduce_memmap}
    if torch is not None:
        table[torch.Tensor] = tensors.reduce_tensor
        table[torch.TypedStorage] = table[torch.UntypedStorage] = tensors.reduce_storage
    return table


class _NamelessPickler(pickle.Pickler):
    """Slower, but it also sends classes that the consumer has and cannot import by name."""

    def reducer_override(self, obj: Any) -> Any:
        return classes.reduce_nameless(obj)


def set_aside(buffers: list[pickle.PickleBuffer], buffer: pickle.PickleBuffer, least: int = arena.SMALL) -> bool:
    """A pickler's ``buffer_callback`` that keeps large buffers out of the pickle."""
    small = buffer.raw().nbytes < least
    if not small:
        buffers.append(buffer)
    return small


def _dump(value: Any, kind: type[pickle.Pickler], keep: Callable[[pickle.PickleBuffer], Any] | None) -> bytes:
    file = io.BytesIO()
    pickler = kind(file, 5, buffer_callback=keep)
    pickler.dispatch_table = _reducers(sys.modules.get("torch"), len(copyreg.dispatch_table))
    pickler.dump(value)
    return file.getvalue()


def dumps(value: Any, kind: type[pickle.Pickler] = _NamelessPickler) -> bytes:
    """One self-contained pickle, for the same program's other process."""
    return _dump(value, kind, None)


class Encoder:
    def __init__(self, memory: Arena, kind: type[pickle.Pickler] = pickle.Pickler) -> None:
        self._arena = memory
        self._kind = kind

    def encode(self, box: list[Any]) -> tuple[bytes | None, list[Extent]]:
        """Take the result out of ``box``, so that any reference to it that remains is the job's own."""
        data, buffers = self._pickle(box.pop())
        places = [self._place(buffer) for buffer in buffers]
        del buffers
        extents = [self._arena.hand_over(each) if isinstance(each, arena.Loan) else each for each in places]
        if len(data) <= _LARGEST_INLINE:
            return data, extents
        return None, [*extents, self._arena.store(np.frombuffer(data, np.uint8))]

    def _pickle(self, value: Any) -> tuple[bytes, list[pickle.PickleBuffer]]:
        buffers: list[pickle.PickleBuffer] = []
        try:
            data = _dump(value, self._kind, functools.partial(set_aside, buffers))
        except (OSError, MemoryError):
            raise
        except Exception as error:
            if self._kind is _NamelessPickler:
                raise NotPicklable(
                    f"The batch cannot leave its worker: {blame.culprit(value, 'batch', dumps)} cannot be "
                    f"pickled ({error}). Leave it out of the sample, or return plain data in its place."
                ) from None
        else:
            return data, buffers
        self._kind = _NamelessPickler
        return self._pickle(value)

    def _place(self, buffer: pickle.PickleBuffer) -> arena.Loan | Extent:
        data = np.frombuffer(buffer.raw(), np.uint8)
        return self._arena.claim(data) or self._arena.store(data)


def decode(data: bytes | None, views: list[shm.Bytes]) -> Any:
    if data is None:
        return pickle.loads(views[-1].data, buffers=views[:-1])
    return pickle.loads(data, buffers=views)
