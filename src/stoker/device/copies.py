"""Copy a finished batch to a torch device, or to a JAX device or sharding."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.common import dtypes, exact, trees
from stoker.errors import require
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
    return lambda batch: _map_arrays(batch, lambda array: dtypes.as_tensor(array).to(target))


def _cuda_mover(torch: Any, device: Any) -> Mover:
    """Copies run on a stream of their own, so that they overlap the trainer's kernels."""
    side, consumer = torch.cuda.Stream(device), torch.cuda.current_stream(device)

    def move_one(array: Any) -> Any:
        tensor = dtypes.as_tensor(array)
        moved = (tensor.pin_memory() if tensor.is_cpu else tensor).to(device, non_blocking=True)
        moved.record_stream(consumer)
        return moved

    def move(batch: Any) -> Any:
        with torch.cuda.device(device), torch.cuda.stream(side):
            moved = _map_arrays(batch, move_one)
        side.synchronize()
        return moved

    return move


def _to_jax(jax: Any, array: Any, device: Any) -> Any:
    array = dtypes.to_array(array) if is_tensor(array) else dtypes.unmasked(array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "iu" and not exact.holds(narrow := jax.dtypes.canonicalize_dtype(array.dtype), array):
        raise ValueError(
            f"An array has integers from {array.min()} to {array.max()}, which JAX would wrap around into {narrow}. "
            'Call jax.config.update("jax_enable_x64", True), or leave that field out.'
        )
    try:
        if getattr(device, "is_fully_addressable", True):
            return jax.device_put(array, device)
        return jax.make_array_from_process_local_data(device, array)
    except ValueError as error:
        raise ValueError(
            f"An array of shape {array.shape} does not fit device=: {error}\n"
            "If it is from an epoch's smaller last batch, pass drop_last=True."
        ) from error


def _map_arrays(batch: Any, function: Callable[[Any], Any]) -> Any:
    return trees.map_leaves(lambda leaf: function(leaf) if _is_numeric(leaf) else leaf, batch)


def _is_numeric(leaf: Any) -> bool:
    """Strings, dates and other objects have no place on a device and stay as they are."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "biufc" or leaf.dtype.name == "bfloat16"
    return is_tensor(leaf)
