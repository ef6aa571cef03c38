"""Remember which counts did worse, and choose the next one to try.

An estimate cannot foresee a disk or a memory bus that slows down under load. The search brackets the peak.
"""

from __future__ import annotations

import math

from stoker.tuning.evidence import Evidence, noise

_JUMP = 4.0
_STRIDE = 2.0
_NUDGE = 1.2
_RESOLUTION = 1.14
_FIRST_REST = 8.0
_LONGEST_REST = 240.0


class Search:
    """What trials have shown since the workload last changed."""

    def __init__(self) -> None:
        self.too_few: int | None = None
        self.too_many: int | None = None
        self.inline_lost = False
        self.threads_lost = False
        self._lightest: Evidence | None = None
        self._fewest = math.inf
        self._stride = _STRIDE
        self._rest = _FIRST_REST
        self._rested = 0.0

    def above(self, workers: int, wanted: int) -> int | None:
        """The next count to try on the way up to ``wanted``."""
        if self.too_many is None:
            # From a small pool even a long jump adds too few workers to swamp anything.
            stride = _JUMP if workers <= 4 and self._stride == _STRIDE else self._stride
            count = max(workers + 1, round(workers * stride))
        elif self.too_many > max(workers + 1, workers * _RESOLUTION):
            # Nearer than halfway, since too many workers can cost far more than too few.
            count = max(workers + 1, round(workers * (self.too_many / workers) ** 0.4))
        else:
            return None
        return min(count, wanted) if wanted > workers else None

    def below(self, seen: Evidence, workers: int, *, gently: bool) -> int | None:
        """The next lower count to try."""
        slowdown = self.slowdown(seen)
        stride = min(self._stride, _NUDGE if gently else _STRIDE)
        if slowdown is not None:
            # Past the knee, task times grow with between the first and the second power of the count.
            stride = max(1.1, slowdown**0.7)
        count = min(workers - 1, round(workers / stride))
        if self.too_few is None:
            return count or None
        if workers <= max(self.too_few + 1, self.too_few * _RESOLUTION):
            return None
        return min(workers - 1, max(count, round(math.sqrt(workers * self.too_few))))

    def is_past_the_peak(self, seen: Evidence) -> bool:
        """Whether fewer workers look more promising than more."""
        slowdown = self.slowdown(seen)
        if slowdown is None:
            # One worker a core may already swamp a disk, and then a trial of more would be very slow.
            swamping = seen.workers > 8 and seen.blocked_share > 0.5
            return swamping or (self.too_many is not None and seen.workers > 4)
        # Storage has its slow spells, so a slight slowdown counts only once more workers have done worse.
        return slowdown > (1.3 if self.too_many is None else 1.06)

    def slowdown(self, seen: Evidence) -> float | None:
        """How much longer tasks take than with fewer workers, if fewer were tried."""
        if self._lightest is None or self._fewest >= seen.workers:
            return None
        return seen.service / self._lightest.service / math.exp(2 * noise(self._lightest, seen))

    def record(self, before: Evidence, after: Evidence, old: int, new: int, *, paid: bool) -> None:
        """Narrow the bracket by the result of a trial that went from ``old`` workers to ``new``."""
        self._rested = 0.0
        fewer, more = (before, after) if old < new else (after, before)
        if self._lightest is None or _longest_service(fewer) < _longest_service(self._lightest):
            self._lightest = fewer
        self._fewest = min(self._fewest, old, new)
        if paid == (new > old):
            self.too_few = min(old, new)
        else:
            self.too_many = max(old, new)
        if paid:
            scaled = new > old and more.service < 1.15 * fewer.service
            self._stride = min(self._stride**2, _JUMP if scaled else _STRIDE)

    def moved_to(self, workers: int) -> None:
        """Drop the bounds that the limits or an estimate have pushed the count past."""
        if self.too_few is not None and workers <= self.too_few:
            self.too_few = None
        if self.too_many is not None and workers >= self.too_many:
            self.too_many = None

    def rest(self, seen: Evidence) -> None:
        """Let old verdicts expire, ever more slowly: noise may have decided them, or the disk be freer."""
        self._rested += min(1.0, seen.total.seconds, seen.total.seconds / seen.wall / 2)
        if self._rested >= self._rest:
            self.too_few = self.too_many = None
            self.inline_lost = self.threads_lost = False
            self._stride = _NUDGE
            self._rest = min(2 * self._rest, _LONGEST_REST)
            self._rested = 0.0


def _longest_service(seen: Evidence) -> float:
    """The most that the true mean may be, so that a few lucky tasks don't become the yardstick."""
    return seen.service * math.exp(2 * noise(seen, seen, 0.1))
