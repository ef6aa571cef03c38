"""The scheduler's record of its workers: which exist, what each was given, and which has room. It is pure."""

from __future__ import annotations

import itertools
import sys
from dataclasses import dataclass, field

from stoker.engine.task import Task


@dataclass(eq=False, slots=True)
class Worker:
    id: int
    index: int
    """Its place among the workers, which its replacement takes over."""
    born: float = 0.0
    started: bool = True
    """False while its node is still waiting for the job."""
    eager: bool = False
    """True for the first workers, which get tasks before they are ready."""
    ready: bool = False
    retiring: bool = False
    begun: bool = False
    """True once it has been told of the present run."""
    pid: int = 0
    tasks: dict[int, Task] = field(default_factory=dict)
    """By ticket, oldest first."""
    tickets: int = 0
    completed: int = 0
    cancelled: int = 0
    """Tasks up to this ticket are no longer wanted."""
    cancelled_at: float | None = None
    """Set while it is still busy with such tasks."""

    def wanted(self) -> list[Task]:
        return [task for ticket, task in self.tasks.items() if ticket > self.cancelled and task.outcome is None]


class Roster:
    """Call ``refresh`` after changing a worker's flags."""

    def __init__(self, *, remote: bool) -> None:
        self.workers: dict[int, Worker] = {}
        self.size = 0
        self.ceiling = sys.maxsize
        """The first index that the job's init function could not start."""
        self.by_index: dict[int, Worker] = {}
        """Those that are not retiring."""
        self._remote = remote
        self._ids = itertools.count(1)
        self._available: list[Worker] = []

    def fill(self, now: float) -> list[Worker]:
        """New workers for the places that are vacant. One that is retiring keeps its place until it has gone."""
        taken = {worker.index for worker in self.workers.values()}
        new = [
            Worker(next(self._ids), index, now, started=not self._remote, eager=not taken)
            for index in range(self.size)
            if index not in taken
        ]
        self.workers.update((worker.id, worker) for worker in new)
        self.refresh()
        return new

    def refresh(self) -> None:
        self.by_index = {worker.index: worker for worker in self.workers.values() if not worker.retiring}
        free = [worker for worker in self.by_index.values() if worker.started and worker.cancelled_at is None]
        self._available = [worker for worker in free if worker.ready or worker.eager] or free

    def room(self, queue_limit: int) -> int:
        """How many tasks ``least_busy`` would place."""
        room = 0
        for worker in self._available:
            if len(worker.tasks) < queue_limit:
                room += queue_limit - len(worker.tasks)
        return room

    def least_busy(self, queue_limit: int) -> Worker | None:
        best = None
        for worker in self._available:
            if len(worker.tasks) < queue_limit:
                best, queue_limit = worker, len(worker.tasks)
                if not queue_limit:
                    break
        return best
