"""Follow the workers' private memory without spending more than a percent of the consumer's time on it."""

from __future__ import annotations

import time
from dataclasses import dataclass

from stoker.engine.process_worker import ProcessWorker
from stoker.system import proc

_WORKERS_A_LOOK = 4
_TIME_SHARE = 0.0007
"""Of the consumer's time, for the cheap readings and again for the exact ones."""
_SETTLED_TASKS = 3


@dataclass
class Reading:
    private: int
    anonymous: int
    """The cheap figure, whose changes stand in for those of ``private`` between exact readings."""
    baseline: int
    previous: int
    looked: float = 0.0
    measured: float = 0.0


class Gauge:
    def __init__(self) -> None:
        self.readings: dict[ProcessWorker, Reading] = {}
        self.mean = 0
        self._newborn = 0
        self._next_look = self._next_exact = 0.0

    def look(self, workers: list[ProcessWorker], *, closely: bool) -> list[ProcessWorker]:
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

    def _update(self, worker: ProcessWorker) -> None:
        anonymous = proc.anonymous_memory(worker.pid)
        reading = self.readings.setdefault(worker, Reading(self._newborn, anonymous, self._newborn, self._newborn))
        reading.previous = reading.private
        reading.private = max(0, reading.private + anonymous - reading.anonymous)
        reading.anonymous, reading.looked = anonymous, time.monotonic()
        if worker.completed <= _SETTLED_TASKS:
            reading.baseline = reading.private

    def _measure(self, worker: ProcessWorker) -> None:
        reading, started = self.readings[worker], time.thread_time()
        error = proc.private_memory(worker.pid) - reading.private
        reading.private += error
        if not reading.measured:
            reading.baseline, reading.previous = max(0, reading.baseline + error), reading.previous + error
            self._newborn = reading.baseline
        reading.measured = time.monotonic()
        self._next_exact = reading.measured + (time.thread_time() - started) / _TIME_SHARE
