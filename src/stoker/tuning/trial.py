"""Judge whether a change of setting paid."""

from __future__ import annotations

import math
from dataclasses import dataclass

from stoker.tuning.estimate import trainer_need
from stoker.tuning.evidence import Evidence, noise

# More workers must earn their memory: about 3% more throughput for twice the count.
_PRICE_OF_WORKERS = 0.04
_PRICE_OF_THREADS = 0.1
# Taking workers off their cores seldom helps, so a small gain is more likely noise.
_PRICE_OF_IDLE_CORES = 0.02


@dataclass(frozen=True)
class Verdict:
    paid: bool
    gain: float
    """Throughput after the change over throughput before it."""


@dataclass(frozen=True)
class Trial:
    """A change under test, with the setting to go back to and what was measured there."""

    workers: int
    threads: int
    before: Evidence
    spread: float
    """How uneven tasks have been so far. A few tasks understate it, since the slow ones are rare."""

    def judge(self, after: Evidence, workers: int) -> Verdict | None:
        """Decide as soon as the difference stands out from the noise, or when waiting longer is too dear."""
        error = noise(self.before, after, self.spread)
        gain = _gain(self.before, after, error)
        if self.workers and after.is_ample and not after.starved and trainer_need(after) <= workers:
            return Verdict(True, gain)
        margin = math.log(gain) - self._price(workers)
        # A short look also catches the machine's own swings, which the spread of tasks doesn't show.
        swing = 0.08 if after.is_ample else 0.25
        clear = abs(margin) > 2.5 * error + swing and (margin < 0 or self._is_credible(after))
        enough = max(24, 3 * workers, min(6 * self.before.total.tasks, 150 * self.spread**2, 200))
        if clear or (after.total.seconds >= 1.5 and after.total.tasks >= enough):
            # Among uneven tasks a tie goes to the larger pool, which is the side that the estimate is on.
            doubt = math.copysign(max(0.0, error - 0.05), workers - self.workers) if workers else 0.0
            return Verdict(margin + doubt > 0, gain)
        return None

    def _price(self, workers: int) -> float:
        """The log of the gain that the change must bring."""
        if workers == self.workers:
            return _PRICE_OF_THREADS
        if not workers or not self.workers:
            return 0.0
        if workers < self.workers and self.before.blocked_share < 0.2:
            return _PRICE_OF_IDLE_CORES
        return _PRICE_OF_WORKERS * math.log(workers / self.workers)

    def _is_credible(self, after: Evidence) -> bool:
        """Quick tasks finish first, so early good news counts only if none got slower."""
        return after.is_ample or after.service < 1.15 * self.before.service


def _gain(before: Evidence, after: Evidence, error: float) -> float:
    if not before.workers or not after.workers:
        # Unlike throughput, this leaves out the trainer's step and its noise.
        return before.loader_cost / after.loader_cost
    if all(seen.total.seconds > 20 * seen.wall and seen.wait_share > 0.1 for seen in (before, after)):
        gain = (after.total.tasks / after.total.seconds) / (before.total.tasks / before.total.seconds)
    else:
        # Long tasks finish in waves, so counting them over a short time misleads. Their duration doesn't.
        gain = (after.workers / after.wall) / (before.workers / before.wall)
    return gain * _luck(before, after, error)


def _luck(before: Evidence, after: Evidence, error: float) -> float:
    """How much heavier the later tasks happened to be, going by their CPU time, as far as chance explains."""
    if min(before.cpu / before.service, after.cpu / after.service) < 0.2:
        return 1.0
    return math.exp(max(-2.5 * error, min(2.5 * error, math.log(after.cpu / before.cpu))))
