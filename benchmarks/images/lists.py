"""What a list of names and a label file cost. These run in a contender's process."""

import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.images.data import DATABASE, LABELS, key

STRINGS = 5_000_000
WORKERS = 4
READS = 200_000


class Names:
    def __init__(self, library: str) -> None:
        from stoker.sources import SharedList

        self.items = (SharedList if library == "stoker" else list)(map(key, range(STRINGS)))
        self.order = np.random.default_rng(0).permutation(STRINGS)
        self.turn = 0

    def growth(self) -> float:
        """The most MB of private memory that a forked worker gains over its share of a shuffled epoch."""
        context = multiprocessing.get_context("fork")
        gains, barrier = context.RawArray("d", WORKERS), context.Barrier(WORKERS)
        workers = [context.Process(target=self._work, args=(at, gains, barrier)) for at in range(WORKERS)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            if worker.exitcode:
                raise RuntimeError(f"A worker ended with {worker.exitcode}.")
        return max(gains)

    def _work(self, number: int, gains: Any, barrier: Any) -> None:
        barrier.wait()
        before = psutil.Process().memory_full_info().uss
        for batch in np.array_split(self.order[number::WORKERS], 1000):
            [self.items[index] for index in batch.tolist()]
        gains[number] = (psutil.Process().memory_full_info().uss - before) / 1e6
        barrier.wait()

    def read(self) -> float:
        """Microseconds for a random read, of items that the last turn left out of the cache."""
        self.turn = (self.turn + READS) % STRINGS
        items, indices = self.items, self.order[self.turn : self.turn + READS].tolist()
        began = time.perf_counter()
        for index in indices:
            items[index]
        return (time.perf_counter() - began) / READS * 1e6


class Opening:
    """One opening, since a second would reuse the first's heap."""

    def __init__(self, library: str, folder: Path) -> None:
        from stoker.sources import Images

        def by_hand() -> list[tuple[str, int]]:
            with (folder / LABELS).open() as file:
                return [(name, int(label)) for name, label in map(str.split, file)]

        self.open = (lambda: Images(folder / DATABASE, folder / LABELS)) if library == "stoker" else by_hand

    def measure(self) -> tuple[float, float]:
        """Seconds, and MB by which the peak of resident memory rose."""
        Path("/proc/self/clear_refs").write_text("5")
        before, began = _peak(), time.perf_counter()
        self.opened = self.open()
        return time.perf_counter() - began, _peak() - before


def _peak() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith("VmHWM"))
