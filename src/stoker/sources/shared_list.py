"""A read-only list in one flat buffer, which workers read without making a copy of it."""

from __future__ import annotations

import io
import mmap
import operator
import os
import pickle
import types
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import context, reduction
from typing import Any, TypeVar, overload

import numpy as np

from stoker.errors import NotPicklable, StateError
from stoker.system import shm

T = TypeVar("T")

FORMAT = 1
# An item is UTF-8 unless it starts with one of these, which no UTF-8 text does.
_PICKLE = pickle.PROTO[0]
_PICKLE_WITH_CLASSES = 0x81
_WORTH_A_DESCRIPTOR = 1 << 20


class SharedList(Sequence[T]):
    """A read-only list that workers share, in place of each getting a copy.

    Reading a plain list writes its items' reference counts, so every forked worker slowly copies it. This one holds
    only bytes, in one buffer. Each read makes a new object, so changing an item leaves the list as it was, and an
    object that many items share is stored once for each. A slice is a plain list. Any loader can read it.

    Forked workers share the trainer's buffer. So do workers that ``multiprocessing`` spawns, if it has 1 MiB or more.
    With ``start="clean"``, all workers share one more copy. Grain's own loader, like any plain ``pickle``, makes a copy
    for each worker.

    Args:
        items: Any iterable. It is read one item at a time, so with a generator the plain list never exists. Strings are
            stored as UTF-8, and all else is pickled. Items may be of classes that the script defines.

    Raises:
        NotPicklable: An item cannot be pickled. The message gives its position.
    """

    __slots__ = ("__weakref__", "_buffer", "_classes", "_code", "_ends", "_fd", "_starts")

    def __init__(self, items: Iterable[T] = ()) -> None:
        buffer, offsets = bytearray(), array("Q", [0])
        classes: dict[Any, int] = {}
        item: Any
        for item in items:
            if type(item) is str:
                buffer += item.encode("utf-8", "surrogatepass")
            else:
                buffer += _pickled(item, len(offsets) - 1, classes)
            offsets.append(len(buffer))
        code = "I" if len(buffer) < 1 << 32 else "Q"
        buffer += bytes(-len(buffer) % 8)
        buffer += np.frombuffer(offsets, "Q").astype(code, copy=False).data
        self._attach(buffer, len(offsets) - 1, code, list(classes))

    def _attach(self, buffer: Any, length: int, code: Any, classes: list[Any]) -> None:
        self._buffer = memoryview(buffer).toreadonly()
        offsets = self._buffer[-(length + 1) * array(code).itemsize :].cast(code)
        self._starts, self._ends = offsets[:-1], offsets[1:]
        self._code, self._classes = code, classes
        self._fd: int | None = None

    @property
    def nbytes(self) -> int:
        """The size of the buffer, which is the items' bytes and 4 more for each, or 8 past 4 GiB."""
        return len(self._buffer)

    @property
    def buffer(self) -> memoryview:
        """The items' bytes and offsets."""
        return self._buffer

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: Any) -> Any:
        try:
            item = self._buffer[self._starts[index] : self._ends[index]].tobytes()
        except IndexError:
            raise IndexError(f"SharedList has {len(self)} items, and no item {index}.") from None
        except (TypeError, NotImplementedError):
            if isinstance(index, slice):
                return [self[each] for each in range(*index.indices(len(self)))]
            raise TypeError(f"SharedList takes an integer or a slice, not {type(index).__name__}.") from None
        if item.isascii():
            return item.decode()
        if item[0] == _PICKLE:
            return pickle.loads(item)
        if item[0] == _PICKLE_WITH_CLASSES:
            return _Unpickler(item[1:], self._classes).load()
        return item.decode("utf-8", "surrogatepass")

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, SharedList)):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"SharedList({len(self)} items)"

    def __reduce__(self) -> tuple[Any, ...]:
        # As an array, a clean start sends it out of band, in one copy for all workers.
        return _restore, (FORMAT, np.frombuffer(self._buffer, np.uint8), len(self), self._code, self._classes)

    def _reduce_for_multiprocessing(self) -> tuple[Any, ...]:
        """A worker that multiprocessing spawns maps the buffer, which moves to a shared file for that."""
        if context.get_spawning_popen() is None or self.nbytes < _WORTH_A_DESCRIPTOR:
            return self.__reduce__()
        if self._fd is None:
            fd = shm.create("list")
            weakref.finalize(self, os.close, fd)
            with open(fd, "wb", closefd=False) as file:
                file.write(self._buffer)
            self._attach(mmap.mmap(fd, 0, access=mmap.ACCESS_READ), len(self), self._code, self._classes)
            self._fd = fd
        return _map, (reduction.DupFd(self._fd), len(self), self._code, self._classes)


reduction.ForkingPickler.register(SharedList, SharedList._reduce_for_multiprocessing)


def _restore(version: int, *parts: Any) -> SharedList[Any]:
    if version > FORMAT:
        raise StateError(f"This SharedList was pickled in format {version}, and stoker reads {FORMAT}. Upgrade stoker.")
    items: SharedList[Any] = SharedList.__new__(SharedList)
    items._attach(*parts)
    return items


def _map(descriptor: Any, *parts: Any) -> SharedList[Any]:
    with open(descriptor.detach(), "rb") as file:
        return _restore(FORMAT, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), *parts)


def _pickled(item: Any, position: int, classes: dict[Any, int]) -> bytes:
    """A clean worker cannot import the script's classes, so those are kept beside the buffer and travel with it."""
    try:
        plain = pickle.dumps(item, 5)
        if b"__main__" not in plain:
            return plain
    except Exception:
        pass  # Its class may be a local one. If not, the second attempt says what is wrong.
    file = io.BytesIO()
    file.write(bytes([_PICKLE_WITH_CLASSES]))
    try:
        _Pickler(file, classes).dump(item)
    except Exception as error:
        raise NotPicklable(
            f"Item {position} of the SharedList, a {type(item).__name__}, cannot be pickled ({error}). "
            "Store what it is made from, such as a path, in its place."
        ) from error
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, classes: dict[Any, int]) -> None:
        super().__init__(file, 5)
        self._classes = classes

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, (type, types.FunctionType)) and (obj.__module__ == "__main__" or "<" in obj.__qualname__):
            return self._classes.setdefault(obj, len(self._classes))
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def persistent_load(self, number: int) -> Any:
        return self._classes[number]
