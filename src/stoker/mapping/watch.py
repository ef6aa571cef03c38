"""Watch a function from chunk to chunk, in the process that runs it."""

from __future__ import annotations

from time import perf_counter
from typing import Any, NamedTuple

from stoker.mapping.holdings import Holdings
from stoker.mapping.ties import Ties

_TIME_SHARE = 0.01


class Finding(NamedTuple):
    """Why a function needs one process."""

    text: str
    """What the function does, as the end of a sentence."""
    is_change: bool
    """True if its results may depend on the rows that it has mapped before."""


class Watch:
    """Make it just before the first chunk. With ``before_fork``, workers may yet be forked from this process."""

    def __init__(self, holders: dict[str, Any], *, before_fork: bool) -> None:
        self._holdings: Holdings | None = Holdings(holders, everything=before_fork)
        self._ties = Ties() if before_fork else None
        self._due = 0.0

    def look(self) -> Finding | None:
        """It looks after the first chunk, and then as often as it can afford, until it has found a change."""
        if self._holdings is None or (began := perf_counter()) < self._due:
            return None
        ties, self._ties = self._ties, None
        if (name := self._holdings.changed()) is not None:
            self._holdings = None
            return Finding(f"changes {name}", True)
        self._due = began + (perf_counter() - began) / _TIME_SHARE
        text = ties and ties.found(self._holdings.objects)
        return Finding(text, False) if text else None
