"""The loop that runs in a contender's process."""

import collections
import gc
import itertools
import os
import resource
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness import read
from benchmarks.tuning import workloads


@dataclass
class Run:
    """For each batch, when it had been read and how long it was waited for. "auto" is timed from ``iter()``."""

    times: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    workers: int = 0
    decisions: list[str] = field(default_factory=list)

    def rate(self, start: float, end: float) -> float:
        return sum(start <= each < end for each in self.times) / (end - start)

    def steady_rate(self, start: float) -> float:
        """The slope of batches over time, which workers that finish in waves do not bias."""
        import numpy as np

        times = [each for each in self.times if each >= start]
        if len(times) < 3:
            return len(self.times) / self.times[-1]
        grid = np.linspace(times[0], times[-1], 2000)
        return float(np.polyfit(grid, np.searchsorted(times, grid, "right"), 1)[0])

    def wait_share(self, start: float) -> float:
        waited = sum(wait for at, wait in zip(self.times, self.waits, strict=True) if at >= start)
        return waited / (self.times[-1] - start)


@dataclass(frozen=True)
class Barrier:
    """A rank that was timed before the others had started their workers would have their cores too."""

    folder: str
    ranks: int

    def wait(self, batches: Iterator) -> None:
        """Reads on meanwhile, so that no batches pile up."""
        Path(self.folder, str(os.getpid())).touch()
        while len(os.listdir(self.folder)) < self.ranks:
            next(batches)


class Trainer:
    def __init__(self, dataset: str, step: float) -> None:
        self.dataset = getattr(workloads, dataset)()
        self.step = step

    def run(self, workers: int | str, seconds: float, warm_at: float, library: str, barrier: Barrier) -> Run:
        """A new loader, which knows nothing of earlier runs. ``warm_at`` is when the regime changes."""
        loader, run = self._loader(workers, library), Run()
        self._set_warm(warm_at <= 0)
        began = asked = time.perf_counter()
        batches = iter(loader)
        if workers != "auto":  # A fixed count is timed warm: every worker has started and been heard from.
            collections.deque(itertools.islice(batches, 2 * workers), 0)
            barrier.wait(batches)
            began = asked = time.perf_counter()
        for batch in batches:
            run.waits.append(time.perf_counter() - asked)
            read(batch)
            if self.step:
                time.sleep(self.step)
            asked = time.perf_counter()
            run.times.append(asked - began)
            self._set_warm(asked - began >= warm_at)
            if asked - began >= seconds:
                break
        if library == "stoker":
            report = loader.report()
            run.workers, run.decisions = report.workers, report.decisions
        del loader, batches
        gc.collect()
        if isinstance(self.dataset, workloads.Contended):
            self.dataset.reading[:] = bytes(len(self.dataset.reading))
        return run

    def _set_warm(self, warm: bool) -> None:
        if hasattr(self.dataset, "warm"):
            self.dataset.warm[0] = warm

    def _loader(self, workers: int | str, library: str):
        if library == "torch":
            from torch.utils.data import DataLoader

            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # Each worker costs it several descriptors.
            warnings.filterwarnings("ignore", "This DataLoader will create")
            return DataLoader(self.dataset, self.dataset.batch_size, num_workers=workers)
        import stoker

        return stoker.Loader(self.dataset, self.dataset.batch_size, workers=workers)
