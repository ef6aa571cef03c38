"""Turn what users pass into NumPy arrays on the host, and check the ids that kernels will trust."""

from __future__ import annotations

import importlib
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import MissingExtra
from stoker.transport.tensors import is_tensor

Array = NDArray[Any]
INT32_LIMIT = 2**31 - 1


def id_dtype(count: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if count < INT32_LIMIT else np.int64)


def to_host(value: Any) -> Array:
    """A NumPy array in host memory. It is not copied if it is there already."""
    if not is_tensor(value):
        return np.asarray(value)
    tensor = value.detach().cpu().to_dense()
    if str(tensor.dtype) == "torch.bfloat16":
        return np.asarray(tensor.view(sys.modules["torch"].int16).numpy().view(bfloat16()))
    return np.asarray(tensor.numpy())


def bfloat16() -> np.dtype[Any]:
    try:
        return np.dtype(importlib.import_module("ml_dtypes").bfloat16)  # type: ignore[no-any-return]
    except ModuleNotFoundError:
        raise MissingExtra("NumPy has no bfloat16 without ml_dtypes. Install that, or use float16.") from None


def row_bytes(array_or_tensor: Any) -> int:
    return int(math.prod(array_or_tensor.shape[1:]) * array_or_tensor.itemsize)


def read_only(array: Array) -> Array:
    """numba would compile every kernel twice for a mix of writable and read-only arrays."""
    view = np.require(array, requirements=("C", "A")).view(np.ndarray)
    view.flags.writeable = False
    return view


def integers(values: Any, what: str) -> Array:
    array = to_host(values)
    if array.ndim != 1:
        got = f"an array of shape {array.shape}" if array.ndim else f"{values!r}"[:80]
        raise TypeError(f"{what} must be a one-dimensional array or list of ids, not {got}.")
    if not array.size:
        return np.empty(0, np.int64)
    if array.dtype.kind in "iu":
        return array
    if array.dtype.kind == "f" and not isinstance(values, (list, tuple)):
        odd = array[np.argmax(array != np.round(array))].item()
    else:
        items = values if isinstance(values, (list, tuple)) else array.tolist()
        others = [each for each in items if isinstance(each, bool) or not isinstance(each, numbers.Integral)]
        if not others:
            return np.array(items, object)  # Some may be too large for any dtype, which the range check will say.
        odd = others[0]
    raise TypeError(f"{what} must be integers, but holds {odd!r}. Convert it to an integer type.")


def in_range(ids: Array, count: int, what: str, dtype: Any, unit: str = "node") -> Array:
    low, high = (int(ids.min()), int(ids.max())) if ids.size else (0, -1)
    if low < 0 or high >= count:
        raise ValueError(
            f"{what} holds {low if low < 0 else high}, which is no {unit}: the graph has {count} {unit}s, "
            "numbered from 0."
        )
    return ids.astype(dtype, copy=False)


def joined(parts: Sequence[Array], dtype: np.dtype[Any], starts: Sequence[int] = ()) -> Array:
    """The parts end to end, each with its start added. A part that is alone and needs no change is not copied."""
    if len(parts) == 1 and not any(starts[:1]):
        return parts[0].astype(dtype, copy=False)
    shifted = [np.add(part, start, dtype=dtype) for part, start in zip(parts, starts, strict=False)]
    return np.concatenate([np.empty(0, dtype), *(shifted if starts else parts)], dtype=dtype)


def is_mask(values: Any) -> bool:
    return str(getattr(values, "dtype", None) or np.asarray(values).dtype) in ("bool", "torch.bool")


def seed_ids(values: Any, count: int, what: str, unit: str = "node") -> Array:
    """A private int64 copy of ids, or of those that a boolean mask selects."""
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    if is_mask(values):
        mask = to_host(values)
        if mask.shape != (count,):
            raise ValueError(f"{what} is a mask of shape {mask.shape}, but the graph has {count} {unit}s.")
        return np.flatnonzero(mask)
    return in_range(np.array(integers(values, what)), count, what, np.int64, unit)


def weights(values: Any, count: int, what: str, unit: str) -> Array:
    given = rows(values, count, what, f"{unit}s")
    if given.size != len(given) or (given.dtype.kind not in "biuf" and given.dtype.name != "bfloat16"):
        raise ValueError(f"{what} must hold one number for each {unit}, but is {given.dtype} of shape {given.shape}.")
    found = given.reshape(-1).astype(np.float64)
    if (bad := np.flatnonzero(~(np.isfinite(found) & (found >= 0)))).size:
        raise ValueError(f"{what} must be finite and not negative, but {unit} {bad[0]} has {found[bad[0]]}.")
    return found


def rows(value: Any, count: int, what: str, unit: str) -> Array:
    """``value`` as an array with one contiguous row for each node or edge."""
    array = to_host(value.toarray() if hasattr(value, "toarray") else value)
    if array.shape[:1] != (count,):
        raise ValueError(f"{what} has shape {array.shape}, but needs one row for each of the {count} {unit}.")
    if array.dtype.hasobject:
        raise TypeError(f"{what} holds Python objects. Convert it to an array of numbers.")
    return array if array[:1].flags.c_contiguous else np.ascontiguousarray(array)


def table(data: Any, count: int, what: str, unit: str) -> dict[str, Array]:
    if data is None:
        return {}
    if not isinstance(data, Mapping) or not all(isinstance(name, str) for name in data):
        raise TypeError(f'{what} must map names to arrays, as in {{"feat": array}}; got a {type(data).__name__}.')
    return {name: rows(value, count, f"{what}[{name!r}]", unit) for name, value in data.items()}
