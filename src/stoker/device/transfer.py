"""What the engine needs to know of a copy to a device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Transfer:
    """A batch's way to a device, in two halves, so that the first can run while the consumer is away."""

    send: Callable[[Any], Any]
    """Start the copy, on any thread. The batch's memory may be used again as soon as it returns."""
    receive: Callable[[Any], Any] = lambda sent: sent
    """Turn what ``send`` returned into the batch, on the thread that will use it."""
    check: Callable[[], None] = lambda: None
    """Raise if the calling thread cannot receive now."""
    set_up_thread: Callable[[], None] = lambda: None
    """Called once on a thread of stoker's own that is going to send."""

    def __call__(self, batch: Any) -> Any:
        return self.receive(self.send(batch))
