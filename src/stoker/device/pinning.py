"""Copies into page-locked memory, and the thread that makes them."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable

import torch

from stoker.common import torch_internals as internals
from stoker.device.transfer import Transfer
from stoker.system import cuda_driver


def transfer_for(device: torch.device) -> Transfer:
    """What ``pin_memory=True`` does under torch."""
    pin = functools.partial(internals.pin_memory, device=device.type)
    return Transfer(pin, set_up_thread=thread_setup(device))


def pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Also of one that is pinned already, which its owner might refill before the device has read it."""
    if type(tensor) is not torch.Tensor:
        return tensor.clone().pin_memory()
    pinned = torch.empty_like(tensor, pin_memory=True)
    if pinned.stride() != tensor.stride() or tensor.is_conj() or tensor.is_neg():
        return pinned.copy_(tensor)
    # On a thread that keeps its count of threads for a model, copy_ would start one on every core.
    ctypes.memmove(pinned.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return pinned


def thread_setup(device: torch.device) -> Callable[[], None]:
    """Call it on the consumer's thread, and its result on the thread that pins."""
    torch.get_num_threads()  # A thread takes the count that was set last, on any thread, when it first needs one.
    # DGL is built only for versions of torch from before torch.accelerator.
    set_device = torch.accelerator.set_device_index if hasattr(torch, "accelerator") else torch.cuda.set_device

    def set_up() -> None:
        # Threads that start later must not take this one's count, and only another thread can set theirs.
        restorer = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),), name="StokerThreads")
        torch.set_num_threads(1)  # Or each copy would start a thread on every core, beside the workers.
        restorer.start()
        restorer.join()
        set_device(device.index)  # A new thread would otherwise make a context on device 0.
        cuda_driver.ignore_captures()

    return set_up
