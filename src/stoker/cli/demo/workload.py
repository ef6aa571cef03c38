"""What each row of the demo's table does: the amount of work, and the timed training loop.

A row runs as a program, so that it inherits neither the heap nor the warm caches of the one before it.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    """The same for every row of the table."""

    folder: str
    images: int
    epochs: int
    batch_size: int
    workers: int
    trainer_threads: int
    seed: int


def train(loader: Iterable[Any], epochs: int, step: Callable[[Any, Any], float]) -> None:
    """Print running totals as a line of JSON after each ``step``, which returns the sum of a batch's losses.

    The clock includes starting the workers.
    """
    seen, waited = 0, 0.0
    began = asked = time.perf_counter()
    for _ in range(epochs):
        epoch_loss, epoch_images = 0.0, 0
        for images, labels in loader:
            waited += time.perf_counter() - asked
            epoch_loss += step(images, labels)
            seen += len(labels)
            epoch_images += len(labels)
            seconds = time.perf_counter() - began
            totals = {"images": seen, "seconds": seconds, "waited": waited, "loss": epoch_loss / epoch_images}
            print(json.dumps(totals), flush=True)
            asked = time.perf_counter()
