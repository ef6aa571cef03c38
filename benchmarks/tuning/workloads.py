"""The datasets. Storage is modelled by sleeping, so that every machine can run every case."""

import io
import mmap
import os
import random
import time
from typing import Any

import numpy as np

ENDLESS = 1 << 30
IO_SECONDS = 0.02
DISK_SECONDS = 0.005
DISK_DEPTH = 6
DISK_COLLAPSE = 0.5


class Endless:
    batch_size = 8

    def __len__(self) -> int:
        return ENDLESS


class Decode(Endless):
    """A 500 x 375 JPEG, decoded and shrunk with Pillow."""

    def __init__(self) -> None:
        from PIL import Image
        from skimage import data

        file = io.BytesIO()
        Image.fromarray(data.astronaut()).resize((500, 375)).save(file, "JPEG", quality=90)
        self.jpeg, self.open = file.getvalue(), Image.open

    def __getitem__(self, index: int) -> Any:
        return np.asarray(self.open(io.BytesIO(self.jpeg)).resize((64, 64))), index


class Remote(Endless):
    """A store that answers any number of readers in 20 ms."""

    def __getitem__(self, index: int) -> Any:
        time.sleep(IO_SECONDS)
        return np.zeros(16, np.float32), index


class SlowRemote(Remote):
    batch_size = 22


class Contended(Endless):
    """A disk whose total throughput falls with the square root of the readers past its queue depth."""

    batch_size = 4

    def __init__(self) -> None:
        self.reading = mmap.mmap(-1, 4096)

    def __getitem__(self, index: int) -> Any:
        slot = os.getpid() % len(self.reading)
        self.reading[slot] = 1
        readers = self.reading[:].count(1)
        time.sleep(DISK_SECONDS * max(1.0, readers / DISK_DEPTH) ** (1 + DISK_COLLAPSE))
        self.reading[slot] = 0
        return np.zeros(16, np.float32), index


class Tiny(Endless):
    batch_size = 32

    def __init__(self) -> None:
        self.rows = list(np.random.default_rng(0).random((64, 4), np.float32))

    def __getitem__(self, index: int) -> Any:
        return self.rows[index % 64], index


class HeavyTailed(Endless):
    """Computing for a Pareto-distributed time, up to 300 times the least. Each 1,024 samples sum to the same."""

    def __init__(self) -> None:
        self.rounds = [min(300, round((1 - (at + 0.5) / 1024) ** -0.8)) for at in range(1024)]
        random.Random(0).shuffle(self.rounds)

    def __getitem__(self, index: int) -> Any:
        for _ in range(self.rounds[index % 1024]):
            sum(range(8000))
        return np.zeros(16, np.float32), index


class Warming(Decode):
    """Each sample waits 20 ms for storage until the cache is warm; from then on there is only decoding."""

    def __init__(self) -> None:
        super().__init__()
        self.warm = mmap.mmap(-1, 1)

    def __getitem__(self, index: int) -> Any:
        if not self.warm[0]:
            time.sleep(IO_SECONDS)
        return super().__getitem__(index)
