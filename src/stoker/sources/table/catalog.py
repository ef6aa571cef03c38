"""List a table's columns without opening them, choose some by name, and open those that are in a dict."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common import dtypes, exact
from stoker.common.trees import is_tensor_collection
from stoker.sources.table.columns import Column, DenseColumn, MaskedColumn, ObjectColumn
from stoker.transport.tensors import is_tensor

Key = tuple[Any, ...]
Opener = Callable[[], Column]
BatchShapes = dict[Key, tuple[int, ...]]
"""For each group that is a TensorDict: its batch size after the first dimension."""
_NAMES_SHOWN = 40


def name_of(key: Key) -> str:
    return ".".join(map(str, key))


def choose(keys: Iterable[Key], wanted: Iterable[Any] | None) -> list[Key]:
    """A name is a key, a tuple of keys, or keys joined by dots or slashes. A group's name chooses all in it."""
    keys, chosen = list(keys), list[Key]()
    if wanted is None:
        return keys
    by_path: dict[Key, list[Key]] = {(): keys}
    by_text: dict[Key, list[Key]] = {}
    for key in keys:
        for end in range(1, len(key) + 1):
            by_path.setdefault(key[:end], []).append(key)
            for mark in "./":
                by_text.setdefault((mark.join(map(str, key[:end])),), []).append(key)
    for name in wanted:
        path = tuple(name) if isinstance(name, (tuple, list)) else (name,)
        if not (found := by_path.get(path) or by_text.get(path)):
            names = ", ".join(map(name_of, keys[:_NAMES_SHOWN])) + (", ..." if len(keys) > _NAMES_SHOWN else "")
            raise ValueError(f"The table has no column {name!r}. It has {names}.")
        chosen += found
    return list(dict.fromkeys(chosen))


def leaves_of(data: Any, shapes: BatchShapes, prefix: Key = ()) -> dict[Key, Any]:
    """The arrays, tensors and lists in a nested dict or a TensorDict. Its batch sizes are added to ``shapes``."""
    if is_tensor_collection(data):
        shapes[prefix] = tuple(data.batch_size[1:])
    leaves: dict[Key, Any] = {}
    for name, value in data.items():
        if is_tensor_collection(value) and sys.modules["tensordict"].utils.is_non_tensor(value):
            value = value.tolist()
        leaves.update(leaves_of(value, shapes, (*prefix, name)) if is_group(value) else {(*prefix, name): value})
    return leaves


def is_group(value: Any) -> bool:
    return isinstance(value, Mapping) or is_tensor_collection(value)


def column_of(key: Key, value: Any) -> Column:
    try:
        if is_tensor(value):
            if value.is_nested:
                return ObjectColumn.of([dtypes.to_array(row) for row in value.unbind()])
            value = dtypes.to_array(value)
        is_list = isinstance(value, (list, tuple, range))
        if (array := _numbers(value) if is_list else exact.as_array(value, f"The column {name_of(key)}")) is None:
            return ObjectColumn.of(value)
        if not array.ndim:
            raise TypeError(f"it is a single {type(value).__name__}, which has no rows")
    except TypeError as error:
        raise TypeError(f"The column {name_of(key)} cannot be read: {error}. Leave it out with columns=.") from None
    if array.dtype.hasobject or array.dtype.kind == "T":
        return ObjectColumn.of(array)
    return MaskedColumn(array) if exact.hides_values(array) else DenseColumn(np.asarray(array))


def _numbers(values: Any) -> NDArray[Any] | None:
    """None unless one array of numbers holds them. Strings would all be padded to the longest on the way."""
    first = values
    while isinstance(first, (list, tuple, range)) and len(first):
        first = first[0]
    if not isinstance(first, numbers.Number) and (isinstance(first, (str, bytes)) or not hasattr(first, "__array__")):
        return None
    try:
        array = exact.stack(values, "")
    except ValueError:
        return None
    return None if array.dtype.kind in "OUS" else array
