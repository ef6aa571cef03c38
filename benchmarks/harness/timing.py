"""Time contenders by the same rules."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

PAGE = 4096
LEAD_IN = 0.25


def read(batch: Any) -> None:
    """Read one element from each 4 KiB page of every leaf. Every contender's consumer does just this.

    That makes a loader pay for pages that it has left unmapped. Reading every element would cost the consumer
    more than a good loader spends on the batch, and on few cores would measure the consumer.
    """
    if isinstance(batch, (tuple, list)):
        for part in batch:
            read(part)
    elif hasattr(batch, "keys"):
        for part in batch.values():
            read(part)
    else:
        array = batch if isinstance(batch, np.ndarray) else batch.numpy()
        array.ravel("K")[:: PAGE // array.itemsize].tobytes()


def rate(step: Callable[[], object], seconds: float, stride: int = 1) -> float:
    """Calls of ``step`` a second, after an untimed lead-in that drains what was prefetched.

    Workers tend to finish together, so the window spans a multiple of ``stride`` steps, the worker count.
    """

    def run(duration: float) -> float:
        steps, began = 0, time.perf_counter()
        while True:
            for _ in range(stride):
                step()
            steps += stride
            elapsed = time.perf_counter() - began
            if elapsed >= duration:
                return steps / elapsed

    run(seconds * LEAD_IN)
    return run(seconds)


def interleave(turns: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """Give each contender ``repeats`` turns, rotating who goes first, so that drift falls on all alike."""
    names = list(turns)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for repeat in range(repeats):
        for position in range(len(names)):
            name = names[(repeat + position) % len(names)]
            samples[name].append(turns[name]())
    return samples
