"""``pin_memory=True``, with torch's rules for when it is off."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from stoker.common import torch_internals as internals


def pinner_for(loader: Any) -> Callable[[Any], Any] | None:
    if not loader.pin_memory:
        return None
    if loader.pin_memory_device:
        _warn(f"pin_memory_device={loader.pin_memory_device!r} is deprecated: the current accelerator is used.")
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None:
        _warn("'pin_memory' argument is set as true but no accelerator is found, so batches are not pinned.")
        return None
    if accelerator.type == "mps":
        _warn("'pin_memory' argument is set as true but not supported on MPS, so batches are not pinned.")
        return None
    index = torch.accelerator.current_device_index()

    def pin(batch: Any) -> Any:
        torch.accelerator.set_device_index(index)  # A new thread would otherwise make a context on device 0.
        return internals.pin_memory(batch, accelerator.type)

    return pin


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)
