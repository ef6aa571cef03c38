"""The doctor's view of Grain's own ``DataLoader``, through its public names: waits, and its workers from outside."""

from __future__ import annotations

import multiprocessing.context
import os
import time
from typing import Any

import grain

from stoker.cli.doctor.stacks import EnableDumpsWhenUnpickled
from stoker.cli.doctor.stock import StockLoader, StockWorker, advance, by_owner
from stoker.cli.doctor.watch import Watcher
from stoker.explain.subject import Subject
from stoker.system import load

_READING_SECONDS = 0.1


class GrainLoader(StockLoader):
    def __init__(self, watcher: Watcher, loader: Any) -> None:
        super().__init__(watcher, "Grain's loader")
        self._count = loader.multiprocessing_options.num_workers
        self._others: set[int | None] = set()
        self._read_at = self._cpu = 0.0
        self.follow(loader)

    def begin(self, subject: Subject) -> None:
        super().begin(subject)
        self._others, self.workers, self._read_at = _children(), [], 0.0

    def collect(self) -> None:
        """Tasks cannot be seen, so the workers count as always busy. That is true while the trainer waits."""
        if len(self.workers) < self._count:
            pids = sorted(filter(None, _children() - self._others))[: self._count]
            self.workers, self.start = [StockWorker(index, pid, 1) for index, pid in enumerate(pids)], "spawn"
            self._read_at = 0.0
        now = time.monotonic()
        if now - self._read_at >= _READING_SECONDS:
            usages = [load.usage(pid) for pid in [each.pid for each in self.workers] or [os.getpid()]]
            cpu = sum(each.user + each.kernel for each in usages)
            if self._read_at and cpu >= self._cpu:
                self.counters.wall += len(usages) * (now - self._read_at)
                self.counters.cpu += cpu - self._cpu
            self._read_at, self._cpu = now, cpu


def _children() -> set[int | None]:
    return {child.pid for child in multiprocessing.active_children()}


def attach(watcher: Watcher) -> None:
    def iterate(plain: Any, loader: Any) -> Any:
        watched = by_owner.get(loader) or GrainLoader(watcher, loader)
        watched.begin(Subject({f"loader.{name}": part for name, part in vars(loader).items()}, stock=True))
        watched.follow(iterator := plain(loader))
        return iterator

    def start(plain: Any, process: Any) -> Any:
        """Grain's loader takes no function to start a worker with, but a spawned process unpickles this object."""
        process.stoker_doctor = EnableDumpsWhenUnpickled(watcher.folder)
        return plain(process)

    watcher.intercept(multiprocessing.context.SpawnProcess, "start", start)
    watcher.intercept(grain.DataLoader, "__iter__", iterate)
    watcher.intercept(grain.DataLoaderIterator, "__next__", advance)
