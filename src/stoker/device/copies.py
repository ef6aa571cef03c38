"""Read ``device=``, and choose the way there."""

from __future__ import annotations

import functools
import sys
from typing import Any

from stoker.common import dtypes, exact
from stoker.device import leaves
from stoker.device.transfer import Transfer
from stoker.errors import require
from stoker.transport.tensors import is_tensor


def check(device: Any) -> None:
    """It starts no driver, so a process that has only made its loader can still fork ranks."""
    if device is None or is_jax(device):
        return
    torch = require("torch", "torch") if isinstance(device, str) else sys.modules.get("torch")
    if torch is None or not isinstance(device, (str, torch.device)):
        raise TypeError(f"device must be a torch device or its name, or a JAX device or sharding, not {device!r}.")
    try:
        torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from None


def is_jax(device: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(device, (jax.Device, jax.sharding.Sharding))


def transfer_to(device: Any, *, objects: bool = False, pins: bool = False) -> Transfer | None:
    """``"cuda"`` is the calling thread's current device. With ``objects``, whatever has a ``to`` moves too.

    With ``pins``, such an object is first asked to pin itself, if it is going to a GPU.
    """
    check(device)
    if device is None:
        return None
    if is_jax(device):
        return Transfer(functools.partial(leaves.map_arrays, lambda array: _to_jax(sys.modules["jax"], array, device)))
    try:
        target = sys.modules["torch"].empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device={device!r} cannot be used: {error}") from None
    if target.type == "cuda":
        from stoker.device import cuda

        return cuda.transfer_to(target, objects=objects, pins=pins)
    other = functools.partial(leaves.move_object, device=target) if objects else None
    return Transfer(lambda batch: leaves.map_arrays(lambda array: dtypes.as_tensor(array).to(target), batch, other))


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
