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
    """After each step, print as JSON the images, seconds and seconds waited so far, and the epoch's mean loss.

    ``step`` returns the sum of a batch's losses. The clock includes starting the workers.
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
            print(json.dumps([seen, time.perf_counter() - began, waited, epoch_loss / epoch_images]), flush=True)
            asked = time.perf_counter()
