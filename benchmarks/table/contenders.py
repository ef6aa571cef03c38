"""The objects that read the table, each in a process of its own."""

import itertools
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import stoker
from benchmarks.harness import read
from benchmarks.loaders.consumers import Stream
from benchmarks.loaders.contenders import Setting
from benchmarks.loaders.workloads import ENDLESS
from stoker.sources import Table


class Native(Stream):
    """``stoker.Loader``. The end of each epoch and the start of the next are timed too."""

    def start(self, setting: Setting) -> None:
        self.close()
        self.stride, size = max(1, setting.count), self.workload.batch_size
        loader = stoker.Loader(Table(self.workload.folder), size, True, drop_last=True, workers=setting.workers)
        self.batches = itertools.chain.from_iterable(itertools.repeat(self.cleanup.enter_context(loader)))
        self.advance(16)


class DropIn(Stream):
    """As the torch contender, with one endless epoch."""

    def start(self, setting: Setting) -> None:
        from torch.utils.data import RandomSampler

        from stoker.torch import DataLoader

        self.close()
        self.stride, table = max(1, setting.count), Table(self.workload.folder, tensordict=True)
        sampler = RandomSampler(table, num_samples=ENDLESS)
        loader = DataLoader(table, self.workload.batch_size, sampler=sampler, num_workers=setting.workers)
        self.batches = iter(self.cleanup.enter_context(loader))
        self.advance(16)


class Take(Stream):
    """The ceiling: threads share out the columns of each batch, which all go into one set of buffers."""

    def start(self, setting: Setting) -> None:
        self.close()
        self.stride, size = 1, self.workload.batch_size
        columns = [column.numpy() for column in self.dataset.data.values(True, True)]
        outs = [np.empty((size, *column.shape[1:]), column.dtype) for column in columns]
        order = np.random.default_rng(0).permutation(len(self.dataset) // size * size).reshape(-1, size)
        pool = self.cleanup.enter_context(ThreadPoolExecutor(setting.count))

        def gather(rows: np.ndarray) -> list[np.ndarray]:
            return list(pool.map(lambda column, out: np.take(column, rows, 0, out, "clip"), columns, outs))

        self.batches = map(gather, itertools.cycle(order))
        self.advance(16)


class Cold:
    """Each method drops the table's files from the page cache, reads them all, and returns GB a second."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = sorted(folder.rglob("*.memmap"))
        self.gigabytes = sum(path.stat().st_size for path in self.files) / 1e9

    def _cool(self) -> float:
        for path in self.files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._blocks_before = _blocks_read()
        return time.perf_counter()

    def _rate(self, began: float) -> float:
        seconds = time.perf_counter() - began
        if (_blocks_read() - self._blocks_before) * 512 < 0.95e9 * self.gigabytes:
            raise RuntimeError(f"{self.folder} stayed in memory. It is on tmpfs, or another process has it mapped.")
        return self.gigabytes / seconds

    def sequential(self) -> float:
        buffer, began = bytearray(1 << 20), self._cool()
        for path in self.files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return self._rate(began)

    def epoch(self, batch_size: int, options: dict[str, Any]) -> float:
        began = self._cool()
        with stoker.Loader(Table(self.folder, **options), batch_size, shuffle=True) as loader:
            for batch in loader:
                read(batch)
        return self._rate(began)


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
