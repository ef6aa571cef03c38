"""The datasets, which every contender gets unchanged. Only those that need a framework import one."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Remote, cached

# An epoch longer than any run, so that throughput is that of the steady state.
ENDLESS = 1 << 26
POOL = 64
SHORT_SLEEP = 0.0005
LONG_SLEEP = 300 * SHORT_SLEEP
SLOW_ONE_IN = 100


class Pool:
    """Ready-made samples, so that nearly all the work is the loader's."""

    def __init__(self, samples: list[Any]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, index: int) -> Any:
        return self.samples[index % POOL]


class Sleepy(Pool):
    """One sample in each hundred is slow, at a random place, so that no dealing order is favoured."""

    def __getitem__(self, index: int) -> Any:
        block, place = divmod(index, SLOW_ONE_IN)
        time.sleep(LONG_SLEEP if place == random.Random(block).randrange(SLOW_ONE_IN) else SHORT_SLEEP)
        return super().__getitem__(index)


@dataclass(frozen=True)
class Workload:
    """``self_batching`` datasets take a list of indices. Those in a ``folder`` are read in random order."""

    name: str
    batch_size: int
    folder: Path | None = None
    self_batching: bool = False

    def dataset(self) -> Any:
        rng = np.random.default_rng(0)
        match self.name:
            case "large":
                return Pool([(rng.random((3, 224, 224), np.float32), label) for label in range(POOL)])
            case "fields":
                return Pool([_fields(rng) for _ in range(POOL)])
            case "tensor-fields":
                import torch

                return Pool([{k: torch.from_numpy(v) for k, v in _fields(rng).items()} for _ in range(POOL)])
            case "tiny" | "slow":
                kind = Sleepy if self.name == "slow" else Pool
                return kind([(rng.random(4, np.float32), label) for label in range(POOL)])
            case "table":
                from examples.memmap_table.table import Table

                return Table(self.folder)
            case "lmdb":
                from benchmarks.loaders import imagenet

                return imagenet.dataset(self.folder)
        raise ValueError(f"No workload is named {self.name!r}.")

    def batches(self, size: int) -> Iterator[list[int]]:
        """An endless stream of index lists, for contenders that have no sampler of their own."""
        rng = np.random.default_rng()
        while True:
            order = rng.permutation(size).tolist() if self.folder else range(size)
            for start in range(0, size - self.batch_size + 1, self.batch_size):
                yield list(order[start : start + self.batch_size])


class Data:
    """Makes the data on disk. It runs as a remote object, which keeps torch out of the driver."""

    def table(self, rows: int) -> Path:
        from examples.memmap_table.table import make_table

        return _warm(cached(f"table-{rows}", lambda folder: make_table(folder, rows)))

    def lmdb(self, images: int) -> Path:
        from benchmarks.images.data import write_lmdb

        return _warm(cached(f"lmdb-{images}", lambda folder: write_lmdb(folder, images)))


@cache
def on_disk(name: str, size: int) -> Path:
    """The folder that ``Data``'s method ``name`` makes."""
    with Remote(f"{__name__}:Data") as data:
        return data.call(name, size)


def _fields(rng: np.random.Generator) -> dict[str, np.ndarray]:
    return {f"f{i}": rng.random(16, np.float32) for i in range(30)}


def _warm(folder: Path) -> Path:
    """Fill the page cache, or the first contender would pay for the disk."""
    buffer = bytearray(1 << 22)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return folder
