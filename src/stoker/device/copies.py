"""Copy a finished batch to a torch device, or to a JAX device or sharding."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stoker.errors import require
from stoker.loader.collate import is_tensordict, rebuild
from stoker.transport.tensors import is_tensor

Mover = Callable[[Any], Any]


def mover_for(device: Any) -> Mover | None:
    """Call it on the consumer's thread, whose current CUDA device and stream it notes."""
    if device is None:
        return None
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(device, (jax.Device, jax.sharding.Sharding)):
        return lambda batch: _map_arrays(batch, lambda array: _to_jax(jax, array, device))
    torch = require("torch", "torch") if isinstance(device, str) else sys.modules.get("torch")
    if torch is None or not isinstance(device, (str, torch.device)):
        raise TypeError(f"device must be a torch device or its name, or a JAX device or sharding, not {device!r}.")
    try:
        target = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from None
    if target.type == "cuda":
        return _cuda_mover(torch, target)
    return lambda batch: _map_arrays(batch, lambda array: as_tensor(torch, array).to(target))


def _cuda_mover(torch: Any, device: Any) -> Mover:
    """Copies run on a stream of their own, so that they overlap the trainer's kernels."""
    side, consumer = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def move_one(array: Any) -> Any:
        tensor = as_tensor(torch, array)
        moved = (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)
        moved.record_stream(consumer)
        return moved

    def move(batch: Any) -> Any:
        with torch.cuda.device(device), torch.cuda.stream(side):
            moved = _map_arrays(batch, move_one)
        side.synchronize()
        return moved

    return move


def as_tensor(torch: Any, array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array
    array = np.require(array, array.dtype.newbyteorder("="), ("C", "W"))
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _to_jax(jax: Any, array: Any, device: Any) -> Any:
    if not isinstance(array, (np.ndarray, np.generic)):
        is_bfloat16 = str(array.dtype) == "torch.bfloat16"
        array = (
            array.view(sys.modules["torch"].int16).numpy().view(jax.numpy.bfloat16) if is_bfloat16 else array.numpy()
        )
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    try:
        if getattr(device, "is_fully_addressable", True):
            return jax.device_put(array, device)
        return jax.make_array_from_process_local_data(device, array)
    except ValueError as error:
        raise ValueError(
            f"An array of shape {array.shape} does not fit device=: {error}\n"
            "If it is from an epoch's smaller last batch, pass drop_last=True."
        ) from error


def _map_arrays(value: Any, function: Callable[[Any], Any]) -> Any:
    """Strings, dates and other objects have no place on a device and stay as they are."""
    if isinstance(value, (np.ndarray, np.generic)):
        return function(value) if value.dtype.kind in "biufc" or value.dtype.name == "bfloat16" else value
    if is_tensor(value):
        return function(value)
    if is_tensordict(value):
        return value.apply(function, device=None)
    if isinstance(value, Mapping):
        return rebuild(value, {key: _map_arrays(part, function) for key, part in value.items()})
    if isinstance(value, (list, tuple)):
        return rebuild(value, [_map_arrays(part, function) for part in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return rebuild(value, {name: _map_arrays(getattr(value, name), function) for name in names})
    return value
