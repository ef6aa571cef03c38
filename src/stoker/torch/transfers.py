"""A torch loader's ``device``, and its ``pin_memory`` with torch's rules for when that is off."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from stoker.device import copies, pinning
from stoker.device.transfer import Transfer


def transfer_for(loader: Any) -> Transfer | None:
    # A WorkerCount carries it. A NumPy integer has a device too, in its class.
    if (device := getattr(loader.num_workers, "__dict__", {}).get("device")) is not None:
        return copies.transfer_to(device, objects=True, pins=loader.pin_memory)
    if not loader.pin_memory:
        return None
    if loader.pin_memory_device:
        _warn(f"pin_memory_device={loader.pin_memory_device!r} is deprecated: the current accelerator is used.")
    accelerator = _accelerator()
    if accelerator is None:
        _warn("'pin_memory' argument is set as true but no accelerator is found, so batches are not pinned.")
        return None
    if accelerator.type == "mps":
        _warn("'pin_memory' argument is set as true but not supported on MPS, so batches are not pinned.")
        return None
    return pinning.transfer_for(accelerator)


def _accelerator() -> torch.device | None:
    if not hasattr(torch, "accelerator"):  # DGL is built only for versions of torch from before it.
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if kind is None or kind.type == "mps":
        return kind
    return torch.device(kind.type, torch.accelerator.current_device_index())


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)
