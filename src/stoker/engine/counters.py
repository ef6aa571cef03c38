"""What the engine measures, always. Tuning and reports read it; nothing here decides anything."""

from __future__ import annotations

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.engine.task import Kind, Outcome, Skipped, Task, describe

NAMED_SKIPS = 10_000
_SLOWEST_KEPT = 10
_EVENTS_KEPT = 1000


class Event(NamedTuple):
    batch: int
    """How many batches had been delivered."""
    kind: str
    text: str


@dataclass(slots=True)
class Counters:
    """Totals over a loader's life. Times are in seconds."""

    batches: int = 0
    waited: float = 0.0
    """The consumer's time waiting for a batch, or loading it inline."""
    overhead: float = 0.0
    """The consumer's other time inside the loader."""
    stepped: float = 0.0
    """The consumer's time between one batch and asking for the next."""
    sampler: float = 0.0
    tasks: int = 0
    samples: int = 0
    wall: float = 0.0
    wall_squares: float = 0.0
    cpu: float = 0.0
    cpu_in_consumer: float = 0.0
    runqueue: float = 0.0
    fetch: float = 0.0
    transport: float = 0.0
    finishing: float = 0.0
    """Pinning and device copies."""
    moved_bytes: int = 0
    typical_wall: float = 0.0
    """A moving mean over recent tasks."""
    last_wall: float = 0.0
    peak_wall: float = 0.0
    """The slowest task since the tuner last looked."""
    batch_bytes: int = 0
    """The size of recent batches: it rises at once and falls slowly."""
    deaths: int = 0
    skips: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    slowest: list[tuple[float, str]] = field(default_factory=list)
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=_EVENTS_KEPT))

    def note(self, kind: str, text: str) -> None:
        self.events.append(Event(self.batches, kind, text))

    def add(self, task: Task, outcome: Outcome) -> None:
        if outcome.kind != Kind.BATCH:
            return
        wall, cpu, runqueue, fetch, transport, samples, slowest, position = outcome.timing
        self.tasks += 1
        self.samples += samples
        self.wall += wall
        self.wall_squares += wall * wall
        self.cpu += cpu
        self.runqueue += runqueue
        self.fetch += fetch
        self.transport += transport
        self.moved_bytes += outcome.size
        self.typical_wall += (wall - self.typical_wall) / min(self.tasks, 16)
        self.last_wall = wall
        if wall > self.peak_wall:
            self.peak_wall = wall
        self.batch_bytes = max(outcome.size, self.batch_bytes - (self.batch_bytes >> 5))
        if position >= 0 and (len(self.slowest) < _SLOWEST_KEPT or slowest > self.slowest[0][0]):
            keep = heapq.heappush if len(self.slowest) < _SLOWEST_KEPT else heapq.heappushpop
            keep(self.slowest, (slowest, describe(task.draw.indices, position)))

    def add_skips(self, skipped: tuple[Skipped, ...]) -> None:
        self.skips += len(skipped)
        self.skipped += skipped[: NAMED_SKIPS - len(self.skipped)]
