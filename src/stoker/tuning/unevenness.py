"""Track how much task times vary, which sets both the depth and the evidence that a verdict needs."""

from __future__ import annotations

import math

from stoker.tuning.messages import Window

_MAX_TAIL = 128.0


class Unevenness:
    """Running figures over the last few hundred tasks, whatever the setting was.

    Attributes:
        tail: How many mean task times the slowest task may take; at least 2.
        spread: The standard deviation of task times over their mean.
    """

    def __init__(self) -> None:
        self.tail = 2.0
        self.spread = 0.0
        self._tasks = self._wall = self._squares = self._stalled = 0.0

    def restart(self) -> None:
        """Task times are about to shift as a whole, which is not unevenness."""
        self._tasks = self._wall = self._squares = self._stalled = 0.0

    def note(self, window: Window) -> None:
        kept = 0.5 ** (window.tasks / 200)
        self._tasks = kept * self._tasks + window.tasks
        self._wall = kept * self._wall + window.task_wall
        self._squares = kept * self._squares + window.task_wall_squares
        # A task that holds up delivery reports its time only when it is too late to make room.
        self._stalled = 0.0 if window.batches else self._stalled + window.waited
        if self._tasks < 4 or self._wall <= 0:
            return
        mean = self._wall / self._tasks
        slowest = 1.5 * max(window.slowest_task, self._stalled + mean * bool(self._stalled)) / mean
        # Slow tasks are rare, so they are remembered for thousands of tasks.
        self.tail = min(_MAX_TAIL, max(2.0, slowest, self.tail * 0.5 ** (window.tasks / 4000)))
        spread = math.sqrt(max(0.0, self._squares / self._tasks / mean**2 - 1))
        self.spread = max(spread, kept * self.spread)
