"""The objects that run inside a contender's process and take its measurements."""

import gc
import multiprocessing
import random
import statistics
import time
import warnings
from contextlib import ExitStack
from typing import Any

from benchmarks.harness import rate, read
from benchmarks.harness.timing import LEAD_IN
from benchmarks.loaders.contenders import LOADERS, Setting, loader_class
from benchmarks.loaders.workloads import Workload

COUNTER_SPACING = 16  # A cache line or more for each process.
EPOCH_BATCHES = 8


class Consumer:
    """Holds one dataset, and one loader over it at a time."""

    def __init__(self, library: str, workload: Workload) -> None:
        warnings.filterwarnings("ignore", "This DataLoader will create")  # The sweep goes past the cores.
        self.library = library
        self.workload = workload
        self.dataset = workload.dataset()
        self.cleanup = ExitStack()

    def start(self, setting: Setting) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self.cleanup.close()


class Stream(Consumer):
    """A training loop with no model."""

    def start(self, setting: Setting) -> None:
        self.close()
        self.stride = max(1, setting.count)
        loader = LOADERS[self.library](self.library, self.workload, self.dataset, setting)
        self.batches = iter(self.cleanup.enter_context(loader))
        self.advance(self.stride)

    def step(self) -> None:
        # As in a for loop, the last batch lives until the next has come.
        self.batch = next(self.batches)
        read(self.batch)

    def advance(self, batches: int) -> None:
        for _ in range(batches):
            self.step()

    def rest(self, seconds: float) -> None:
        time.sleep(seconds)

    def measure(self, seconds: float) -> float:
        """Batches a second."""
        return rate(self.step, seconds, self.stride)

    def close(self) -> None:
        self.batches = self.batch = None
        super().close()
        gc.collect()  # torch stops its workers only when the iterator is collected.


class Bare(Consumer):
    """The ceiling: forked processes that load samples and throw them away."""

    def start(self, setting: Setting) -> None:
        self.close()
        context = multiprocessing.get_context("fork")
        self.loaded = context.RawArray("q", setting.count * COUNTER_SPACING)
        for number in range(setting.count):
            process = context.Process(target=self._load, args=[number * COUNTER_SPACING], daemon=True)
            process.start()
            self.cleanup.callback(process.join)
            self.cleanup.callback(process.kill)

    def _load(self, slot: int) -> None:
        import torch

        torch.set_num_threads(1)
        while True:
            self.dataset[random.randrange(len(self.dataset))]
            self.loaded[slot] += 1

    def measure(self, seconds: float) -> float:
        """Batches' worth of samples a second."""
        time.sleep(seconds * LEAD_IN)
        before, began = sum(self.loaded), time.perf_counter()
        time.sleep(seconds)
        return (sum(self.loaded) - before) / (time.perf_counter() - began) / self.workload.batch_size


class Epochs(Consumer):
    """Short epochs, each with new workers."""

    def start(self, setting: Setting) -> None:
        self.close()
        size = self.workload.batch_size
        self.loader: Any = loader_class(self.library)(
            self.dataset, size, sampler=range(EPOCH_BATCHES * size), num_workers=setting.workers
        )
        if self.library == "stoker":
            self.cleanup.enter_context(self.loader)
        self._epoch()

    def _epoch(self) -> float:
        began = time.perf_counter()
        batches = iter(self.loader)
        read(next(batches))
        waited = time.perf_counter() - began
        for batch in batches:
            read(batch)
        return waited

    def measure(self, seconds: float) -> float:
        """Median milliseconds from ``iter()`` until the first batch has been read."""
        deadline = time.perf_counter() + seconds
        waits = [self._epoch()]
        while time.perf_counter() < deadline:
            waits.append(self._epoch())
        return 1000 * statistics.median(waits)
