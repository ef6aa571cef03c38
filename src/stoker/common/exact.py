"""Put values into one array without changing any: no integer is rounded, and no mask is dropped."""

from __future__ import annotations

import contextlib
import itertools
import operator
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_INTEGERS: set[type] = {bool, int, *(np.dtype(code).type for code in "?bhilqBHILQ")}
_NUMBERS: set[type] = {*_INTEGERS, float, complex, *(np.dtype(code).type for code in "efdgFDG")}
_DTYPES = {kind: np.dtype(kind) for kind in _NUMBERS}
_CODES = {bool: "?", int: "q", float: "d"}
_LISTS = {list, tuple, range}
_FAMILIES = {"U": "text", "T": "text", "S": "bytes", "M": "date", "m": "duration"}
_dtype_of, _layout_of = operator.attrgetter("dtype"), operator.attrgetter("dtype", "shape")
_WHOLE_FLOATS = np.array([2.0**53])
"""Every integer under this is a float64. As a scalar, NumPy would convert it to the narrower type of a batch."""


def is_masked(value: Any) -> bool:
    """Whether it is a masked array, even one that hides nothing. NumPy imports ``np.ma`` at its first use."""
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def hides_values(value: Any) -> bool:
    return is_masked(value) and any(np.ma.getmaskarray(value).tobytes())  # A record's mask has fields.


def holds(dtype: np.dtype[Any], array: NDArray[Any]) -> bool:
    """Whether every value that is not masked is the same in that type."""
    if array.dtype == dtype:
        return True
    if is_masked(array):
        array = np.ma.getdata(array) if array.dtype.names else np.ma.compressed(array)
    if not array.size:
        return True
    if dtype.kind == "O":
        return array.dtype.kind not in "mM"  # Nanoseconds would become plain integers.
    if _FAMILIES.get(array.dtype.kind) != _FAMILIES.get(dtype.kind):
        return False
    if dtype.names and array.dtype.names:
        return all(holds(dtype[name].base, array[name]) for name in dtype.names)
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        return np.iinfo(dtype).min <= int(array.min()) and int(array.max()) <= np.iinfo(dtype).max
    with np.errstate(all="ignore"):
        there = array.astype(dtype)
        there = there if array.dtype.kind == "c" else there.real
        if array.dtype.kind in "iu" and there.max().item() > np.iinfo(array.dtype).max:
            return False  # On ARM, the way back would stop at the largest integer.
        return bool(((there.astype(array.dtype) == array) | (array != array)).all())


def common_type(arrays: Sequence[NDArray[Any]], what: str) -> np.dtype[Any]:
    """NumPy's common type, except that integers stay integers. A ``ValueError`` if that would change a value."""
    kinds = list(dict.fromkeys(each.dtype for each in arrays))
    if len(kinds) == 1:
        return np.result_type(*kinds)
    with contextlib.suppress(TypeError, OverflowError):
        choices = [np.result_type(*kinds)]
        if choices[0].kind == "f" and all(kind.kind in "biu" for kind in kinds):
            choices = [np.dtype(np.int64), np.dtype(np.uint64)]
        groups = [[each.ravel() for each in arrays if each.dtype == kind] for kind in kinds]
        joined = [(np.ma.concatenate if any(map(is_masked, group)) else np.concatenate)(group) for group in groups]
        for dtype in choices:
            if all(holds(dtype, each) for each in joined):
                return dtype
    raise mixed(what, kinds)


def mixed(what: str, kinds: Sequence[Any]) -> ValueError:
    return ValueError(
        f"{what} mixes {' and '.join(map(str, kinds))}, and their common type would change some of the values. "
        "Convert them to one type that holds them."
    )


def room_for(
    arrays: Sequence[NDArray[Any]], shape: tuple[int, ...], what: str, empty: Callable[..., NDArray[Any]] = np.empty
) -> NDArray[Any]:
    """An array to copy these into. It has a mask if any of them does."""
    masked: list[Any] = [each for each in arrays if is_masked(each)]
    if not masked:
        return empty(shape, common_type(arrays, what))
    dtype = common_type([each for each in arrays if each is not np.ma.masked] or arrays, what)
    fills = (each.fill_value for each in masked if each is not np.ma.masked and each.dtype == dtype)
    with np.errstate(over="ignore"):  # NumPy's default fill is too large for float16.
        return np.ma.MaskedArray(np.zeros(shape, dtype), mask=True, fill_value=next(fills, None))


def stack(values: Sequence[Any], what: str) -> NDArray[Any]:
    """``np.stack``, of arrays, numbers or nested lists."""
    if not len(values):
        return np.empty(0)
    if (batch := alike(values)) is not None or (batch := _at_once(values, kinds := set(map(type, values)))) is not None:
        return batch
    if kinds <= _LISTS:
        shape = _only(set(zip(map(len, values))), what)
        flat = stack(list(itertools.chain.from_iterable(values)), what)
        return flat.reshape(len(values), *shape, *flat.shape[1:])
    arrays = [as_array(each, what) for each in values]
    batch = room_for(arrays, (len(arrays), *_only({each.shape for each in arrays}, what)), what)
    for at, each in enumerate(arrays):
        batch[at : at + 1] = each
    return batch


def alike(values: Sequence[Any]) -> NDArray[Any] | None:
    """None unless they are numbers of one type. ``struct`` reads Python's so quickly that it pays for the check."""
    kind, count = type(values[0]), len(values)
    if kind not in _DTYPES or operator.countOf(map(type, values), kind) < count:
        return None
    if kind not in _CODES:
        return np.fromiter(values, _DTYPES[kind], count)
    batch = np.empty(count, _DTYPES[kind])
    try:
        struct.pack_into(f"{count}{_CODES[kind]}", batch.data, 0, *values)
    except struct.error:
        return np.array(values, np.uint64) if min(values) >= 0 and max(values) < 1 << 64 else None
    return batch


def _at_once(values: Sequence[Any], kinds: set[type]) -> NDArray[Any] | None:
    """None unless one call of NumPy's is sure to keep them."""
    if len(kinds) == 1 and (kinds == {np.ndarray} or isinstance(values[0], np.generic)):
        first, layout = values[0], _layout_of if kinds == {np.ndarray} else _dtype_of
        is_even = operator.countOf(map(layout, values), layout(first)) == len(values) and not first.dtype.hasobject
        return np.array(values, first.dtype) if is_even else None
    others = kinds - _NUMBERS - {type(None)}
    if not all(issubclass(kind, int) for kind in others):
        return None
    batch = np.array(values)
    if batch.dtype.kind in "biuO":
        return batch
    return None if kinds - others <= _INTEGERS or (abs(batch) >= _WHOLE_FLOATS).any() else batch


def _only(shapes: set[Any], what: str) -> Any:
    if len(shapes) > 1:
        raise ValueError(f"{what} must have the same shape in all rows.")
    return shapes.pop()


def as_array(value: Any, what: str) -> NDArray[Any]:
    """``np.asarray``, except that masks stay, and that missing integers are masked rather than all made floats."""
    if type(value) is np.ndarray or is_masked(value):
        return value  # type: ignore[no-any-return]
    if isinstance(value, (list, tuple, range)):
        return stack(value, what)
    array = np.asarray(value)
    if array.dtype.kind not in "fO":
        return array
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    is_arrow = arrow and isinstance(value, (arrow.Array, arrow.ChunkedArray))
    if array.dtype.kind == "O":
        return np.fromiter(value.to_pylist(), object) if is_arrow and _lacks_integers(arrow, value) else array
    if pandas and isinstance(value, pandas.DataFrame) and any(kind.kind != "f" for kind in value.dtypes):
        return stack([column for _, column in value.items()], what).T
    if pandas and hasattr(value, "dropna") and array.ndim == 1 and value.dtype.kind != "f":
        present = np.asarray(value.dropna())
    elif is_arrow and value.null_count:
        present = np.asarray(value.drop_null())
    else:
        return array
    if present.dtype.kind not in "iu":
        return array
    whole = np.ma.MaskedArray(np.zeros(array.shape, present.dtype), mask=True)
    whole[~np.isnan(array)] = present
    return whole


def _lacks_integers(arrow: Any, array: Any) -> bool:
    """Whether an Arrow array has missing integers at any depth."""
    if isinstance(array, arrow.ChunkedArray):
        return any(_lacks_integers(arrow, chunk) for chunk in array.chunks)
    if not hasattr(array, "flatten"):
        return bool(arrow.types.is_integer(array.type) and array.null_count)
    inner = array.values if arrow.types.is_map(array.type) else array.flatten()
    return any(_lacks_integers(arrow, each) for each in (inner if isinstance(inner, list) else [inner]))
