"""When skipping bad samples has to stop."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from stoker.engine.counters import Counters
from stoker.engine.task import Skipped
from stoker.errors import TooManyFailures, warn

WINDOW = 100
"""Loading stops when more than half of the latest this many samples, or of a whole epoch, have failed."""


class SkipGuard:
    def __init__(self, counters: Counters | None, *, partial: bool) -> None:
        """With ``counters``, it also lists the skipped samples there, and warns of the first."""
        self._counters = counters
        self._total = 0
        self._partial = partial
        self._loaded = 0
        self._recent: deque[tuple[int, int]] = deque()
        self._bad = self._seen = 0
        self._last: Skipped | None = None

    def add(self, loaded: int, skipped: Sequence[Skipped] = ()) -> TooManyFailures | None:
        bad, seen = len(skipped), len(skipped) + loaded
        if bad and self._counters is not None:
            self._counters.add_skips(skipped)
            if not self._total:
                warn(
                    f"Skipped sample {skipped[0].sample}: {skipped[0].error}\n"
                    "All skipped samples are listed in loader.report() or stoker.map.report()."
                )
        self._total += bad
        self._loaded += loaded
        self._last = skipped[-1] if bad else self._last
        self._recent.append((bad, seen))
        self._bad, self._seen = self._bad + bad, self._seen + seen
        while self._seen - self._recent[0][1] >= WINDOW:
            old_bad, old_seen = self._recent.popleft()
            self._bad, self._seen = self._bad - old_bad, self._seen - old_seen
        return self._verdict(self._bad, self._seen, "the last") if bad and self._seen >= WINDOW else None

    def at_end(self) -> TooManyFailures | None:
        if self._partial:
            return None  # What was left of the epoch may be one bad sample.
        return self._verdict(self._total, self._total + self._loaded, "this epoch's")

    def _verdict(self, bad: int, seen: int, which: str) -> TooManyFailures | None:
        if self._last is None or 2 * bad <= seen:
            return None
        return TooManyFailures(
            f'{bad} of {which} {seen} samples failed, and on_error="skip" stops past 50%. '
            f"The latest was sample {self._last.sample}: {self._last.error}\n"
            "Check that the data is still there and readable."
        )
