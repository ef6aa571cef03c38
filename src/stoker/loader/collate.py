"""``Loader``'s default collate: samples of any nesting become one batch of the same nesting."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common import dtypes, exact, trees
from stoker.system import shm, streaming
from stoker.transport import arena, tensors

_SCALARS = (bool, int, float, complex, np.generic)


def collate(samples: Sequence[Any], path: str = "") -> Any:
    first = samples[0]
    if type(first) is np.ndarray:
        return stack(samples, path)
    if type(first) in (dict, tuple):  # The commonest, ahead of the slower tests.
        return trees.join(collate, samples, path)
    if isinstance(first, (str, bytes)):
        return list(samples)
    if isinstance(first, _SCALARS):
        batch = exact.alike(samples)
        return _numbers(samples, path) if batch is None else batch
    if not trees.is_container(first):
        return _other(samples, path)
    if trees.is_tensordict(first):
        return dtypes.unchanged(sys.modules["torch"].stack(list(samples)), samples, _name(path))
    return trees.join(collate, samples, path)


def _name(path: str) -> str:
    return f"The field {path}" if path else "The sample"


def stack(arrays: Sequence[Any], path: str = "") -> NDArray[Any]:
    batch = stack_alike(arrays) if set(map(type, arrays)) == {np.ndarray} else None
    return exact.stack(arrays, _name(path)) if batch is None else batch


def stack_alike(arrays: Sequence[NDArray[Any]]) -> NDArray[Any] | None:
    """None unless all have one shape and dtype. ``np.stack`` spends most of its time checking that in Python."""
    shape, dtype = arrays[0].shape, arrays[0].dtype
    try:
        if len(set(map(len, arrays)) if shape else {(each.shape, each.dtype) for each in arrays}) > 1:
            return None
        batch = arena.empty((len(arrays), *shape), dtype)
        if _bypasses_cache(arrays):
            streaming.stack(shm.address_of(batch), map(shm.address_of, arrays), arrays[0].nbytes)
        elif shape:
            np.concatenate(arrays, out=batch.reshape(len(arrays) * shape[0], *shape[1:]), casting="no")
        else:
            batch[:] = arrays
    except (TypeError, ValueError):
        return None
    return batch


def _bypasses_cache(arrays: Sequence[NDArray[Any]]) -> bool:
    first = arrays[0]
    if not (streaming.pays_for(len(arrays), first.nbytes) and arena.reuses_memory()) or first.dtype.hasobject:
        return False
    model = (np.ndarray, first.shape, first.dtype)
    return all((type(each), each.shape, each.dtype) == model and each.flags.c_contiguous for each in arrays)


def stack_tensors(samples: Sequence[Any], out: Any) -> Any:
    """``torch.stack``, into a contiguous tensor that is made for the first sample."""
    torch, first = sys.modules["torch"], samples[0]
    if streaming.pays_for(len(samples), first.nbytes) and arena.reuses_memory():
        model = (torch.Tensor, first.shape, first.dtype, torch.strided)
        alike = all((type(each), each.shape, each.dtype, each.layout) == model for each in samples)
        if alike and all(map(_can_copy_bytewise, samples)):
            streaming.stack(out.data_ptr(), (each.data_ptr() for each in samples), first.nbytes)
            return out
    return torch.stack(samples, out=out)


def _can_copy_bytewise(tensor: Any) -> bool:
    has_more = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized
    return bool(tensor.is_cpu and tensor.is_contiguous() and not has_more and tensor.data_ptr())


def _numbers(samples: Sequence[Any], path: str) -> NDArray[Any]:
    batch = exact.stack(samples, _name(path))
    if batch.dtype.kind in "OUS" and not all(isinstance(each, _SCALARS) for each in samples):
        raise TypeError("Numbers cannot be collated with values of another type.")
    return batch


def _other(samples: Sequence[Any], path: str) -> Any:
    first, torch = samples[0], sys.modules.get("torch")
    if first is None:
        if len(set(map(type, samples))) > 1:
            raise ValueError("The samples of a batch must have the same structure.")
        return None
    if torch is not None and isinstance(first, torch.Tensor):
        if first.is_cpu and all(each.dtype == first.dtype and not each.requires_grad for each in samples):
            return stack_tensors(samples, tensors.empty((len(samples), *first.shape), first.dtype))
        return dtypes.unchanged(torch.stack(samples), samples, _name(path))
    if hasattr(first, "__array__") or hasattr(first, "__array_interface__"):
        return stack(list(map(exact.as_array, samples, itertools.repeat(_name(path)))), path)
    raise TypeError(
        f"{_name(path)} is a {type(first).__name__}, which cannot be collated. "
        "Turn it into an array with transform=, or pass collate=."
    )
