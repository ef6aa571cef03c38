"""Copies to a CUDA device that overlap the trainer's kernels, and that the host never waits for.

    any thread      batch --copy--> pinned block --copy on the side stream--> device block, then an event
    the consumer    its current stream waits for the event, and is recorded as a user of the device block

torch's allocators do the rest: a pinned block is not handed out again until the copy from it has run, nor a device
block until each recorded stream has passed the point where it was freed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stoker.common import dtypes
from stoker.device import leaves, pinning
from stoker.device.transfer import Transfer
from stoker.errors import StokerError


class _Sent(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]
    """Those that are on their way."""
    copied: torch.cuda.Event
    is_whole: bool


@functools.cache
def side_stream(device: torch.device, kind: Callable[..., torch.cuda.Stream]) -> torch.cuda.Stream:
    """One for the life of the process, since the allocator keeps freed blocks for the stream that they were made on.

    ``kind`` is ``torch.cuda.Stream``, which is another class while a GPU is pretended.
    """
    # torch deals each priority's 32 streams in turn, so one of the usual priority could be the trainer's as well.
    return kind(device, priority=-1)


def transfer_to(device: torch.device, *, objects: bool, pins: bool) -> Transfer:
    """``device`` has an index."""
    side = side_stream(device, torch.cuda.Stream)

    def send(batch: Any) -> _Sent:
        tensors, left = [], []

        def leave(leaf: Any) -> Any:
            left.append(leaf)
            return leaf

        def pin(leaf: Any) -> Any:
            return leave(leaf.pin_memory() if pins and hasattr(leaf, "pin_memory") else leaf)

        def start(array: Any) -> Any:
            if not _can_go_ahead(tensor := dtypes.as_tensor(array)):
                return leave(tensor)
            tensors.append(pinning.pinned_copy(tensor).to(device, non_blocking=True))
            return tensors[-1]

        # Leaving the stream sets one on the current device, which makes a context there.
        with torch.cuda.device(device), torch.cuda.stream(side):
            batch = leaves.map_arrays(start, batch, pin if objects else None)
            return _Sent(batch, tensors, side.record_event(), not left)

    def receive(sent: _Sent) -> Any:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(sent.copied)
        for tensor in sent.tensors:
            tensor.record_stream(stream)
        move = functools.partial(leaves.move_object, device=device, is_pinned=pins)
        return sent.batch if sent.is_whole else leaves.map_arrays(move, sent.batch, move if objects else None)

    return Transfer(send, receive, _refuse_capture, pinning.thread_setup(device))


def is_dense(tensor: torch.Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or is_wrapper)


def _can_go_ahead(tensor: torch.Tensor) -> bool:
    """Only a dense tensor has ``record_stream``. Gradients, and data on a device, are tied to the consumer's stream."""
    return is_dense(tensor) and tensor.is_cpu and not tensor.requires_grad


def _refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise StokerError(
            "A batch was asked for while a CUDA graph is being captured, and a replay would not load another. "
            "Take each batch outside the capture, and pass it to the graph's input with static_input.copy_(batch)."
        )
