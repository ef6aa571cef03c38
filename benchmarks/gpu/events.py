"""Marks in a device's queue of work. The CPU has no queue, so its marks are the clock's."""

import time
from typing import Any

import torch


class HostEvent:
    def record(self) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "HostEvent") -> float:
        return 1000 * (later.time - self.time)


def mark(device: str) -> Any:
    # A thread that waits for a blocking event sleeps, and leaves its core to the workers.
    event = torch.cuda.Event(enable_timing=True, blocking=True) if device == "cuda" else HostEvent()
    event.record()
    return event


def busy_seconds(spans: list[tuple[Any, Any]]) -> float:
    spans[-1][1].synchronize()
    return sum(start.elapsed_time(end) for start, end in spans) / 1000
