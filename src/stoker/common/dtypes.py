"""Convert between torch's tensors and NumPy's arrays without a copy, whatever their type.

NumPy lacks bfloat16 and the 8-bit floats, which come from ``ml_dtypes`` where that is installed. Any other is a
record whose one field has the type's name and its bits, so that nothing computes with it by mistake.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common import exact, trees
from stoker.errors import require

_SHARED = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_BYTES = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"), 1),
    **dict.fromkeys(("qint8", "quint8", "quint4x2"), 1),
    **dict.fromkeys(("bfloat16", "bits16"), 2),
    **dict.fromkeys(("complex32", "bcomplex32", "qint32"), 4),
}


@functools.cache
def from_torch(name: str) -> np.dtype[Any] | None:
    name = name.removeprefix("torch.")
    if name in _SHARED:
        return np.dtype(name)
    if name not in _BYTES:
        return None
    if name.startswith(("bfloat", "float8")):
        try:
            kind: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
            return np.dtype(kind)
        except (ImportError, AttributeError):
            pass
    return np.dtype([(name, f"i{_BYTES[name]}")])


@functools.lru_cache(64)
def torch_only(dtype: np.dtype[Any]) -> str | None:
    """torch's name for a type that ``torch.from_numpy`` does not take."""
    name = dtype.names[0] if dtype.names and len(dtype.names) == 1 else dtype.name
    return name if _BYTES.get(name) == dtype.itemsize else None


def to_array(tensor: Any) -> NDArray[Any]:
    import torch

    dtype = from_torch(str(tensor.dtype))
    if dtype is None or tensor.is_quantized or tensor.layout is not torch.strided or not tensor.is_cpu:
        raise TypeError(f"a {tensor.dtype} tensor on {tensor.device} is not plain, dense CPU memory")
    tensor = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    if torch_only(dtype):
        tensor = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    array: NDArray[Any] = tensor.numpy().view(dtype)
    return array


def as_tensor(array: Any) -> Any:
    """A tensor as it is, or an array of numbers as a contiguous tensor. It is copied only if it has to be."""
    torch = sys.modules.get("torch") or require("torch", "torch")
    if isinstance(array, torch.Tensor):
        return array
    array = unmasked(array)
    return _from_numpy(np.require(array, array.dtype.newbyteorder("="), ("C", "W")))


def column_to_torch(column: Any) -> Any:
    """Numbers become a tensor and strings a list, as under torch's collate. Anything else stays as it is."""
    if isinstance(column, list):
        return [column_to_torch(each) if isinstance(each, np.ndarray) else each for each in column]
    if not isinstance(column, (np.ndarray, np.generic)):
        return column
    if column.dtype.kind in "biufc" or torch_only(column.dtype):
        return _from_numpy(unmasked(column))
    return column.tolist() if column.dtype.kind in "US" else column


def unmasked(array: Any) -> NDArray[Any]:
    if type(array) is not np.ndarray and exact.hides_values(array):
        raise ValueError(
            "An array has masked values, and a tensor or a JAX array has no mask to hide them. Return "
            "array.filled(value) in its place, and np.ma.getmaskarray(array) as a field of its own if you need it."
        )
    return np.asarray(array)


def unchanged(joined: Any, parts: Sequence[Any], what: str) -> Any:
    """``joined``, which torch made of these tensors or TensorDicts, unless it rounded integers to do so."""
    if trees.is_tensordict(joined):
        for key, leaf in joined.items(include_nested=True, leaves_only=True):
            if _may_round(leaf):
                unchanged(leaf, [part.get(key) for part in parts], f"{what}[{key!r}]")
    elif _may_round(joined):
        for part in parts:
            if part.dtype != joined.dtype and not _may_round(part):
                whole = part.cpu().to_dense()
                if whole.to(joined.dtype).flatten().tolist() != whole.flatten().tolist():
                    raise exact.mixed(what, [part.dtype, joined.dtype])
    return joined


def _may_round(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def _from_numpy(array: NDArray[Any]) -> Any:
    import torch

    if name := torch_only(array.dtype):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)
