"""How many batches may be under way, as pure arithmetic.

A trainer that is not waiting has the tuner's depth under way, or ``prefetch_factor`` for each worker, and more if they
are small and quick. While it waits for one slow batch, the other workers go on. The memory budget bounds both.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from stoker.engine.counters import Counters

_QUEUED_SECONDS = 0.004
"""Work that each worker should have in hand, to cover the time that the consumer takes to send more."""
_LONGEST_QUEUE = 16
_UNQUEUED_SECONDS = 0.05
_NEGLIGIBLE_BYTES = 16 << 20
_STRETCH_BYTES = 1 << 30
_STRETCH_BATCHES = 4096


@dataclass
class Pacing:
    """The depth is modest while the trainer is fed, and stretches while it waits for one slow task."""

    depth: int
    budget: int
    """Bytes for batches that are under way."""
    strict: bool
    """True if the user set the budget, so that not even the first batches may gamble with it."""
    long_tasks: bool = False
    """True if a task may take so long that another had better wait for whichever worker comes free."""

    def window(self, workers: int, counters: Counters, waited: float | None) -> tuple[int, int]:
        """How many tasks may be undelivered in all, and unfinished at one worker.

        ``waited`` is how long the consumer has been waiting for this batch, or None if it is not.
        """
        size = counters.batch_bytes
        if not counters.tasks:
            return (1 if self.strict else self.depth), 1 if self.long_tasks else -(-self.depth // workers)
        queue = min(_LONGEST_QUEUE, max(2, math.ceil(_QUEUED_SECONDS / (counters.typical_wall or 1.0))))
        negligible = _NEGLIGIBLE_BYTES // (size + 1)
        depth = max(self.depth, min(queue * workers, negligible))
        if waited is None:
            queue = max(queue, -(-depth // workers))
        else:
            # Large batches stretch only for a real straggler: each one more costs memory for good.
            room = _STRETCH_BYTES // (size + 1) if waited >= self.patience(counters) else negligible
            depth = max(depth, min(room, _STRETCH_BATCHES))
        if self.long_tasks:
            queue = 1 if max(counters.typical_wall, counters.last_wall) > _UNQUEUED_SECONDS else 2
        return max(1, min(depth, self.budget // (size + 1))), queue

    def patience(self, counters: Counters) -> float:
        return 3 * min(counters.last_wall, counters.typical_wall)
