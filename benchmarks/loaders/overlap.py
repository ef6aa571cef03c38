"""A trainer whose step is long enough to hide both a load and a device copy."""

import time

import torch

import stoker
from benchmarks.harness import read

LOAD, COPY, STEP = 0.005, 0.040, 0.060


class SlowToCopy(torch.Tensor):
    """It stands in for the device: a copy takes time, and leaves the GIL free."""

    def to(self, *_: object) -> torch.Tensor:
        time.sleep(COPY)
        return self.as_subclass(torch.Tensor)


def load(index: int) -> torch.Tensor:
    time.sleep(LOAD)
    return torch.full((1 << 16,), index).as_subclass(SlowToCopy)


class Trainer:
    def measure(self, seconds: float) -> float:
        """The longest wait of one epoch in milliseconds, but for its first batch, which no step comes before."""
        waits = []
        with stoker.Loader(range(2 + int(seconds / STEP)), None, transform=load, device="cpu", workers=1) as loader:
            batches = iter(loader)
            for _ in range(len(loader)):
                began = time.perf_counter()
                batch = next(batches)
                waits.append(time.perf_counter() - began)
                assert type(batch) is torch.Tensor
                read(batch)
                time.sleep(STEP)
        return 1000 * max(waits[1:])
