"""torch tensors as raw memory. torch is imported only where a tensor has been met."""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import pickle
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.common.torch_internals import typed_storage, untyped_storage
from stoker.system import shm
from stoker.transport import arena

if TYPE_CHECKING:
    import torch

_NUMPY_DTYPES = {each.name: each for each in map(np.dtype, ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"))}


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """``torch.empty`` for a batch: in a worker, what is written here reaches the consumer with no copy."""
    import torch

    memory = arena.allocate(math.prod(shape) * dtype.itemsize)
    return torch.empty(shape, dtype=dtype, device="cpu") if memory is None else over(memory, dtype, shape)


def over(memory: Any, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] = ()) -> torch.Tensor:
    """A tensor whose storage is exactly ``memory``, so that saving it writes nothing else."""
    import torch

    tensor = torch.frombuffer(memory, dtype=dtype)
    return tensor.as_strided_(shape, strides) if strides else tensor.resize_(tuple(shape))


def reduce_tensor(tensor: torch.Tensor) -> Any:
    import torch

    if tensor.is_cuda and not (tensor.requires_grad or tensor.__dict__):
        return torch.Tensor.to, (tensor.cpu(), tensor.device)  # Pickling a slice would copy all that it is a slice of.
    if (
        not tensor.is_cpu
        or tensor.layout is not torch.strided
        or tensor.is_quantized
        or tensor.is_nested
        or tensor.requires_grad
        or tensor.__dict__
    ):
        return tensor.__reduce_ex__(5)  # type: ignore[no-untyped-call]
    strides: tuple[int, ...] = ()
    if tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        if tensor.is_conj() or tensor.is_neg() or not _fills_its_span(tensor):
            tensor = empty(tensor.shape, tensor.dtype).copy_(tensor)
        else:
            strides = tensor.stride()
    size = tensor.nbytes
    layout = (_name_of(tensor.dtype), tuple(tensor.shape), strides)
    if 0 < size < arena.SMALL and not strides and layout[0] in _NUMPY_DTYPES:
        return tensor_through_numpy, (bytearray(ctypes.string_at(tensor.data_ptr(), size)), *layout[:2])
    if size < arena.SMALL:
        return copy_tensor, (ctypes.string_at(tensor.data_ptr(), size), *layout)
    return view_tensor, (pickle.PickleBuffer(_bytes(tensor.data_ptr(), size, tensor).data), *layout)


def _fills_its_span(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a contiguous one with its axes permuted, as channels-last is."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def _bytes(address: int, size: int, owner: Any) -> shm.Bytes:
    # Tensor.numpy() would refuse bfloat16 and leave the user's tensor unable to resize.
    return np.asarray(shm.RawMemory(address, size, owner)) if size else np.empty(0, np.uint8)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_through_numpy(data: bytearray, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    """A third of the time of ``copy_tensor``, which counts for batches of many small fields."""
    tensor: torch.Tensor = (sys.modules.get("torch") or importlib.import_module("torch")).from_numpy(
        np.ndarray(shape, _NUMPY_DTYPES[dtype], data)
    )
    return tensor


def copy_tensor(data: bytes, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    import torch

    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor.as_strided_(shape, strides) if strides else tensor


def view_tensor(memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    import torch

    return over(memory, getattr(torch, dtype), shape, strides)


def reduce_storage(storage: Any) -> Any:
    """For the tensors that pickle through their storage: subclasses, and all that a job holds."""
    raw = untyped_storage(storage)
    if raw.device.type != "cpu":
        return storage.__reduce__()
    # Newer dtypes, such as uint16 and float8, pickle an untyped storage, but are rebuilt from a typed one.
    return view_storage, (storage_bytes(raw), "uint8" if raw is storage else _name_of(storage.dtype))


def storage_bytes(raw: torch.UntypedStorage) -> shm.Bytes:
    return _bytes(raw.data_ptr(), raw.nbytes(), raw)


def view_storage(memory: shm.Bytes, dtype: str) -> Any:
    import torch

    raw = (torch.frombuffer(memory, dtype=torch.uint8) if memory.size else torch.empty(0)).untyped_storage()
    return typed_storage(raw, getattr(torch, dtype))
