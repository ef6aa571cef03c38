"""A torch loader's ``device``, and its ``pin_memory`` with torch's rules for when that is off."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from stoker.device import copies, pinning
from stoker.device.transfer import Transfer
from stoker.torch.count import WorkerCount


def transfer_for(loader: Any) -> Transfer | None:
    if isinstance(loader.num_workers, WorkerCount) and (device := loader.num_workers.device) is not None:
        return copies.transfer_to(device, objects=True)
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
    return pinning.transfer_for(torch.device(accelerator.type, torch.accelerator.current_device_index()))


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)
