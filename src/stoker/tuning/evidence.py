"""Merge windows until they say something, and derive the figures that the rules use."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stoker.tuning.messages import Window
from stoker.tuning.unevenness import Unevenness

# The share of its time that a trainer may wait and still count as fed.
FED = 0.01
_TINY = 1e-9
_MAXIMA = ("workers", "slowest_task", "batch_bytes", "worker_bytes")
_FORK_SECONDS = 0.05


def merge(first: Window, second: Window) -> Window:
    other = vars(second)
    return Window(*[max(a, other[name]) if name in _MAXIMA else a + other[name] for name, a in vars(first).items()])


@dataclass(frozen=True)
class Evidence:
    """Windows measured at one setting, with at least one task and one batch. Times are per batch."""

    total: Window

    @property
    def workers(self) -> int:
        return self.total.workers

    @property
    def wall(self) -> float:
        return max(self.total.task_wall / self.total.tasks, _TINY)

    @property
    def cpu(self) -> float:
        return max(self.total.task_cpu / self.total.tasks, _TINY)

    @property
    def blocked(self) -> float:
        """Time in which a task wanted no core: I/O, locks, sleep."""
        return max(0.0, self.wall - self.cpu - self.total.task_runqueue / self.total.tasks)

    @property
    def service(self) -> float:
        """How long a task would take if it never had to wait for a core."""
        return min(self.wall, self.cpu + self.blocked)

    @property
    def step(self) -> float:
        """The time between batches if the consumer never waited."""
        return max((self.total.seconds - self.total.waited) / self.total.batches, _TINY)

    @property
    def loader_cost(self) -> float:
        """The consumer's time that a batch takes away from training."""
        return max((self.total.waited + self.total.overhead) / self.total.batches, _TINY)

    @property
    def wait_share(self) -> float:
        return self.total.waited / self.total.seconds

    @property
    def starved(self) -> bool:
        return self.wait_share > FED

    @property
    def blocked_share(self) -> float:
        return self.blocked / self.wall

    @property
    def runqueue_share(self) -> float:
        return self.total.task_runqueue / self.total.tasks / self.wall

    @property
    def worker_cores(self) -> float:
        return self.total.task_cpu / self.total.seconds

    @property
    def trainer_cores(self) -> float:
        return self.total.consumer_cpu / self.total.seconds

    @property
    def spread(self) -> float:
        """The standard deviation of task times over their mean."""
        return math.sqrt(max(0.0, self.total.task_wall_squares / self.total.tasks / self.wall**2 - 1))

    @property
    def is_ample(self) -> bool:
        """Whether this is enough for an ordinary decision: each worker has been heard, most twice."""
        tasks = max(8, min(2 * self.workers, self.workers + 16))
        return self.total.seconds >= 0.5 and self.total.tasks >= tasks


def noise(first: Evidence, second: Evidence, spread: float = 0.0) -> float:
    """The standard error of the log of the ratio between two mean task times."""
    return max(spread, first.spread, second.spread) * math.sqrt(1 / first.total.tasks + 1 / second.total.tasks)


class Collector:
    """Adds up windows, leaving out those that a gap or a change of setting has tainted."""

    def __init__(self) -> None:
        self.unevenness = Unevenness()
        self._total: Window | None = None
        self._in_gap = False
        self._stale_tasks = 0
        self._workers = 0
        self._patience = 0.0

    def gap(self) -> None:
        # What was collected before the gap stays, or short epochs would never add up to a decision.
        self._in_gap = True

    @property
    def settling(self) -> bool:
        """Whether the last change of setting is still taking effect."""
        return self._stale_tasks > 0 or self._patience > 0

    def clear(self) -> None:
        self._total = None

    def changed(self, old_workers: int, workers: int) -> None:
        """Start again once the pool has its new size and the tasks begun at the old one are done."""
        self.clear()
        self.unevenness.restart()
        # A long jump shows its effect at once. After a short step the new workers' first tasks, which ran
        # partly before the others had started, would tip the balance.
        self._stale_tasks = max(1, old_workers if workers >= 2 * old_workers else max(old_workers, workers))
        self._workers = workers
        self._patience = 1 + _FORK_SECONDS * abs(workers - old_workers)

    def add(self, window: Window) -> Evidence | None:
        """Return all that was collected since the last ``clear``, once that is worth a first look."""
        if self._is_tainted(window):
            return None
        self.unevenness.note(window)
        total = self._total = window if self._total is None else merge(self._total, window)
        if total.batches and total.tasks >= max(2, total.workers // 2) and total.seconds > 0:
            return Evidence(total)
        return None

    def _is_tainted(self, window: Window) -> bool:
        tainted = self._in_gap or self.settling
        self._in_gap = self._in_gap and not window.batches
        self._stale_tasks -= window.tasks
        # A pool that cannot reach its size, for want of processes say, is measured as it is.
        self._patience = 0.0 if window.workers == self._workers else self._patience - window.seconds
        return tainted
