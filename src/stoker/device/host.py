"""The way back from a CUDA device to the host, beside the kernels that are launched next.

    the producer    result --copy on its own stream--> device block, then an event
    any thread      waits for the event, device block --copy on the side stream--> pinned block, waits for that

The host waits for the kernels, not the side stream, on which every copy to the device would be held up as well.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from stoker.device import cuda


def can_come_back(tensors: Sequence[torch.Tensor]) -> bool:
    """True if all are dense, and on one CUDA device."""
    return all(each.is_cuda and cuda.is_dense(each) for each in tensors) and len({each.device for each in tensors}) == 1


def snapshot(tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Computation]:
    """Copies on the device that later kernels cannot overwrite, and the work that they await. It does not block."""
    return [each.detach().clone() for each in tensors], Computation(tensors[0].device)


class Computation:
    """What the calling thread has launched on a device so far.

    Each method makes that device current, since a thread that has chosen none would make a context on device 0.
    """

    def __init__(self, device: torch.device) -> None:
        self.has_ended = False
        self._device = device
        self._error: Exception | None = None
        with torch.cuda.device(device):
            # Without blocking=True, the thread that waits would spin on a core that the workers need.
            self._event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            self._event.record()

    def wait(self) -> None:
        """Until it has ended, well or not. A kernel's error is for ``fetch`` to raise."""
        if not self.has_ended:
            try:
                with torch.cuda.device(self._device):
                    self._event.synchronize()
            except Exception as error:
                self._error = error
            self.has_ended = True

    def fetch(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The snapshot, or views of it, in pinned memory. It returns once the copies have run."""
        self.wait()
        if self._error is not None:
            raise self._error
        with torch.cuda.device(self._device), torch.cuda.stream(cuda.side_stream(self._device, torch.cuda.Stream)):
            copies = [each.to("cpu", non_blocking=True) for each in tensors]  # torch pins the target of such a copy.
            torch.cuda.current_stream().record_event().synchronize()
        return copies
