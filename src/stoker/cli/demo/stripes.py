"""The demo with NumPy alone: a linear classifier of generated pictures, fed by a plain loop or by ``stoker.Loader``.

Its arguments are a row's name and the workload as JSON.
"""

from __future__ import annotations

import functools
import json
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

import stoker
from stoker.cli.demo.workload import Workload, train

CLASSES = 10
SIDE = 160
SHRINK = 4
FEATURES = (SIDE // SHRINK) ** 2 * 3
LEARNING_RATE = 0.05


def build(folder: Path, images: int, advance: Callable[[], None]) -> None:
    """Write a compressed file for each picture: noisy stripes, whose angle is the label."""
    rng = np.random.default_rng(0)
    y, x = np.indices((SIDE, SIDE), np.float32) / 5
    for number in range(images):
        angle = np.pi * (number % CLASSES) / CLASSES
        stripes = 100 + 20 * np.sin(x * np.cos(angle) + y * np.sin(angle) + rng.normal())
        pixels = stripes.astype(np.uint8)[..., None] + rng.integers(64, size=(SIDE, SIDE, 3), dtype=np.uint8)
        (folder / str(number)).write_bytes(zlib.compress(pixels.tobytes(), 1))
        advance()


class Stripes:
    """The order is drawn once, here, so that both rows see the same batches and must reach the same loss."""

    def __init__(self, work: Workload) -> None:
        self.folder = Path(work.folder)
        self.order = np.random.default_rng(work.seed % 2**64).permutation(work.images)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> tuple[NDArray[np.float32], int]:
        number = int(self.order[index])
        pixels = np.frombuffer(zlib.decompress((self.folder / str(number)).read_bytes()), np.uint8)
        rows = pixels.reshape(-1, SHRINK, SIDE * 3).mean(axis=1, dtype=np.float32).reshape(-1, SHRINK, 3)
        small = np.einsum("psc->pc", rows).ravel() / SHRINK
        return (small - small.mean()) / 128, number % CLASSES


class PlainLoop:
    def __init__(self, dataset: Stripes, batch_size: int) -> None:
        self.dataset, self.batch_size = dataset, batch_size

    def __iter__(self) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        indices = range(len(self.dataset))
        for start in indices[:: self.batch_size]:
            images, labels = zip(*(self.dataset[i] for i in indices[start : start + self.batch_size]), strict=True)
            yield np.stack(images), np.array(labels)


def _step(weights: NDArray[Any], images: NDArray[Any], labels: NDArray[Any]) -> float:
    """One step of softmax regression, in place. Returns the sum of the batch's losses."""
    scores = images @ weights
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    chances = odds / odds.sum(axis=1, keepdims=True)
    right = np.arange(len(labels)), labels
    loss = -np.log(chances[right]).sum()
    chances[right] -= 1
    weights -= LEARNING_RATE / len(labels) * (images.T @ chances)
    return float(loss)


def main(row: str, work: Workload) -> None:
    threadpool_limits(work.trainer_threads)
    loader: Iterable[Any] = PlainLoop(Stripes(work), work.batch_size)
    if row == "stoker":
        loader = stoker.Loader(Stripes(work), work.batch_size, workers=work.workers, persistent_workers=True)
    train(loader, work.epochs, functools.partial(_step, np.zeros((FEATURES, CLASSES), np.float32)))


if __name__ == "__main__":
    main(sys.argv[1], Workload(**json.loads(sys.argv[2])))
