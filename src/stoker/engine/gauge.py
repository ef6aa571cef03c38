"""Follow the workers' private memory without spending more than a percent of the consumer's time on it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from stoker.system import proc

_WORKERS_A_LOOK = 4
_TIME_SHARE = 0.0007
"""Of the consumer's time, for the cheap readings and again for the exact ones."""
_SETTLED_TASKS = 3


class Gauged(Protocol):
    index: int
    pid: int
    completed: int


W = TypeVar("W", bound=Gauged)


@dataclass
class WorkerMemory:
    private: int
    anonymous: int
    """The cheap figure, whose changes stand in for those of ``private`` between exact readings."""
    baseline: int
    previous: int
    looked: float = 0.0
    measured: float = 0.0

    def shift(self, error: int) -> None:
        """Correct the level, which is no growth."""
        self.private, self.baseline = max(0, self.private + error), max(0, self.baseline + error)
        self.previous += error


class Gauge(Generic[W]):
    def __init__(self) -> None:
        self.readings: dict[W, WorkerMemory] = {}
        self.mean = 0
        self._newborn = 0
        self._next_look = self._next_exact = 0.0
        self._inherited: int | None = None
        """The anonymous bytes that were not private, at the last exact reading."""

    def look(self, workers: Sequence[W], *, closely: bool) -> list[W]:
        """Update the few readings that are oldest, if it is time, and return their workers."""
        if time.monotonic() < self._next_look and not closely:
            return []
        started = time.thread_time()
        self.readings = {worker: self.readings[worker] for worker in workers if worker in self.readings}
        working = [worker for worker in workers if worker.pid and worker.completed]
        working.sort(key=lambda worker: self.readings[worker].looked if worker in self.readings else 0.0)
        chosen = working[:_WORKERS_A_LOOK]
        for worker in chosen:
            self._update(worker)
        self._next_look = time.monotonic() + (time.thread_time() - started) / _TIME_SHARE
        if chosen and time.monotonic() >= self._next_exact:
            self._measure(min(chosen, key=lambda worker: self.readings[worker].measured))
        if self.readings:
            self.mean = sum(reading.private for reading in self.readings.values()) // len(self.readings)
        return chosen

    def estimate(self, worker: W) -> tuple[int, int, bool]:
        """Its private bytes, how many came after its first tasks, and whether they follow from a sibling's."""
        reading, anonymous = self.readings.get(worker), proc.anonymous_memory(worker.pid)
        if reading is None:
            return 0 if self._inherited is None else max(0, anonymous - self._inherited), 0, True
        private = max(0, reading.private + anonymous - reading.anonymous)
        return private, max(0, private - reading.baseline), not reading.measured

    def _update(self, worker: W) -> None:
        anonymous = proc.anonymous_memory(worker.pid)
        reading = self.readings.setdefault(worker, WorkerMemory(self._newborn, anonymous, self._newborn, self._newborn))
        reading.previous = reading.private
        reading.private = max(0, reading.private + anonymous - reading.anonymous)
        reading.anonymous, reading.looked = anonymous, time.monotonic()
        if worker.completed <= _SETTLED_TASKS:
            reading.baseline = reading.private

    def _measure(self, worker: W) -> None:
        reading, started = self.readings[worker], time.thread_time()
        error = proc.private_memory(worker.pid) - reading.private
        if reading.measured:
            reading.private += error
        else:
            reading.shift(error)
            self._newborn = reading.baseline
        first, self._inherited = self._inherited is None, reading.anonymous - reading.private
        for sibling in self.readings.values() if first else ():  # They began at 0, for want of any figure.
            sibling.shift(sibling.anonymous - self._inherited - sibling.private)
        reading.measured = time.monotonic()
        self._next_exact = reading.measured + (time.thread_time() - started) / _TIME_SHARE
