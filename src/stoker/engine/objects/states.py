"""The shallow state of one object, which is cheap to take and to compare. None of the user's code is run."""

from __future__ import annotations

import array
import ctypes
import functools
import gc
import io
import itertools
import mmap
import operator
import sys
import types
import warnings
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from stoker.system import shm

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
_CONTAINERS = (dict, list, set, deque, tuple, frozenset)
_BYTES_AN_ITEM = 64
"""Reading so many bytes of an array takes about as long as comparing one item of a container."""
_LEAST_ITEMS = 64
_MOST_COLUMNS = 64
_WRAPPERS = (staticmethod, classmethod, property, types.MappingProxyType, type(functools.cache(len)))
_READINGS: dict[str, Callable[[Any], Any]] = {
    "_queue": operator.methodcaller("qsize"),
    "_hashlib": operator.methodcaller("digest"),
    "_blake2": operator.methodcaller("digest"),
    "xxhash": operator.methodcaller("digest"),
    "sqlite3": operator.attrgetter("total_changes"),
}
"""How to read native objects that have neither attributes nor items, by their module."""

T = TypeVar("T")


def per_class(function: Callable[..., T]) -> Callable[..., T]:
    """A cache by the first argument that does not keep it alive: a class may close over a model."""
    known: weakref.WeakKeyDictionary[type, dict[Any, T]] = weakref.WeakKeyDictionary()

    def cached(kind: type, *rest: Any) -> T:
        if (answers := known.get(kind)) is None:
            answers = known[kind] = {}
        if rest not in answers:
            answers[rest] = function(kind, *rest)
        return answers[rest]

    return cached


class Budget:
    """Shares out how many items are compared. No object gets more than half of what is left."""

    def __init__(self, items: int) -> None:
        self._left = items

    def grant(self, value: Any) -> int:
        kind, torch = type(value), sys.modules.get("torch")
        if torch is not None and issubclass(kind, torch.nn.Parameter):
            return _LEAST_ITEMS  # Training changes all of it.
        if issubclass(kind, np.ndarray) or _is_tensor(kind):
            wanted = value.nbytes // _BYTES_AN_ITEM + 1
        elif base := _container_type(kind):
            wanted = base.__len__(value)
        else:
            return max(_LEAST_ITEMS, self._left // 2 // _MOST_COLUMNS)
        granted = min(wanted, self._left // 2)
        self._left -= granted
        return max(_LEAST_ITEMS, granted)


def same(before: Any, after: Any) -> bool:
    """Numbers, text and tuples of them count by their value, and all else by its identity."""
    if before is after:
        return True
    kind = type(before)
    if kind is not type(after):
        return False
    if kind is tuple:
        return len(before) == len(after) and (all(map(operator.is_, before, after)) or all(map(same, before, after)))
    by_value = kind in ATOMS or issubclass(kind, np.generic) or kind is getattr(sys.modules.get("torch"), "device", 0)
    return by_value and bool(before == after)


def members_of(value: Any) -> Iterable[Any]:
    """The objects in a container, an iterator or a wrapper."""
    kind = type(value)
    if base := _container_type(kind):
        return dict.values(value) if base is dict else base.__iter__(value)
    if kind is np.ndarray and value.dtype.hasobject:
        return value.flat  # type: ignore[no-any-return]
    if kind is types.GeneratorType:
        return [each for each in gc.get_referents(value) if type(each) is not types.FunctionType]
    return gc.get_referents(value) if kind in _WRAPPERS or _is_native_iterator(kind) else ()


def contents_of(value: Any, items: int) -> tuple[Any, ...]:
    """All of its state but its attributes. Beyond so many ``items``, only its size and a part of it."""
    kind = type(value)
    if base := _container_type(kind):
        if base in (tuple, frozenset):
            return ()
        parts = (dict.keys(value), dict.values(value)) if base is dict else (base.__iter__(value),)
        return base.__len__(value), *(tuple(itertools.islice(part, items)) for part in parts)
    if issubclass(kind, np.ndarray):
        return _of_array(value, items)
    if _is_tensor(kind):
        return _of_tensor(value, items)
    if kind in (bytearray, array.array):
        return _of_array(np.frombuffer(value, np.uint8), items)
    if is_frame(kind):
        columns = [value] if value.ndim == 1 else [each for _, each in itertools.islice(value.items(), _MOST_COLUMNS)]
        return value.shape, *(_of_column(column, items) for column in columns)
    if issubclass(kind, io.IOBase):
        return _of_file(value)
    if kind is types.GeneratorType:
        frame = value.gi_frame
        return () if frame is None else (frame.f_lasti, *frame.f_locals.values())
    if _is_native_iterator(kind):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The pickling of itertools ends with Python 3.13.
            return (repr(value),) if kind is itertools.count else _positions(value.__reduce__()[1:])
    read = _READINGS.get(str(kind.__module__))
    return () if read is None else (read(value),)


def is_frame(kind: type) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(kind, (pandas.DataFrame, pandas.Series))


def _is_tensor(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


@per_class
def _container_type(kind: type) -> Any:
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def _is_native_iterator(kind: type) -> bool:
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


def _positions(reduced: Any) -> Any:
    """Pickling an iterator makes new lists and ranges of what is left."""
    if type(reduced) is tuple:
        return tuple(map(_positions, reduced))
    return len(reduced) if type(reduced) in (list, range) else reduced


def _of_file(file: Any) -> tuple[Any, ...]:
    if any(file is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)) or not file.seekable():
        return ()
    try:
        return (file.tell(),)
    except OSError:  # A text file refuses once next() has been called on it.
        return None, file.buffer.tell()


def _of_column(column: Any, items: int) -> tuple[Any, ...]:
    if isinstance(column.dtype, np.dtype):
        return _of_array(column.to_numpy(), items, always=True)
    return tuple(map(str, column.iloc[: min(items, 1024)].tolist()))


def _of_array(values: Any, items: int, *, always: bool = False) -> tuple[Any, ...]:
    if not always and (not values.flags.writeable or _is_shared(values)):
        return ()
    values, most = np.asarray(values), max(1, items * _BYTES_AN_ITEM // max(1, values.itemsize))
    if values.dtype.hasobject:
        return values.shape, tuple(values.flat[:items].tolist())
    flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
    parts = [flat[:most]]
    if values.size > most:
        parts += [flat[-_LEAST_ITEMS:], flat[np.arange(0, values.size, values.size // min(items, most, 1024))]]
    return values.shape, *(zlib.crc32(part.view(np.uint8)) for part in parts)


def _is_shared(values: Any) -> bool:
    """What a worker writes to a mapped file or to shared memory, all processes see."""
    if isinstance(values, np.memmap):
        return values.mode != "c"
    while (owner := values.obj if type(values) is memoryview else getattr(values, "base", None)) is not None:
        values = owner
    return isinstance(values, (mmap.mmap, ctypes.Array))


def _of_tensor(tensor: Any, items: int) -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.device.type != "cpu" or tensor.is_shared() or not tensor.numel():
        return ()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = shm.RawMemory(tensor.data_ptr(), (last + 1) * tensor.element_size(), tensor)
    return *tensor.shape, *_of_array(np.asarray(memory), items, always=True)
