"""Check from chunk to chunk whether a function changes what it holds, in the process that runs it.

``Holdings`` decides what is compared. After the first chunk the checks get a small share of the time, so a change that
begins late may go unreported.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from stoker.engine.objects.holdings import Holdings
from stoker.mapping.fork_hazards import ForkHazards

_TIME_SHARE = 0.01
_FREE_SECONDS = 0.01
"""Checks may take this long in all before ``_TIME_SHARE`` limits them, so that a short map is watched to its end."""


class Finding(NamedTuple):
    """Why a function needs one process."""

    text: str
    """What the function does, as the end of a sentence."""
    is_change: bool
    """True if its results may depend on the rows that it has mapped before."""


class Watch:
    """Make it just before the first chunk. With ``before_fork``, workers may yet be forked from this process."""

    def __init__(self, holders: dict[str, Any], *, before_fork: bool) -> None:
        holdings = Holdings(holders, everything=before_fork)
        self._holdings: Holdings | None = holdings
        self._changed_at_once: str | None = None
        self._hazards = ForkHazards() if before_fork else None
        self._resets = [reset for _, value in holdings.objects for reset in _resets(value)] if before_fork else []
        self._due = perf_counter() - _FREE_SECONDS / _TIME_SHARE

    def check_after_first_call(self) -> None:
        """After the first call, since a state that goes round may be back where it began at the chunk's end."""
        assert self._holdings is not None
        self._changed_at_once = self._holdings.changed()

    def look(self) -> Finding | None:
        """It looks after the first chunk, and then as often as it can afford, until it has found a change."""
        if self._holdings is None or (began := perf_counter()) < self._due:
            return None
        hazards, self._hazards = self._hazards, None
        if (name := self._changed_at_once or self._holdings.changed()) is not None:
            self._holdings = None
            return Finding(f"changes {name}", True)
        self._due += (perf_counter() - began) / _TIME_SHARE
        if hazards is None:
            return None
        if text := hazards.found(self._holdings.objects):
            return Finding(text, False)
        for reset in self._resets:
            reset()
        return None


def _resets(value: Any) -> Iterator[Callable[[], Any]]:
    """Undo what these libraries note at each call. It is part of a map's hash, so a repeated call would start again."""
    kind, tokenizers = type(value), sys.modules.get("tokenizers")
    if tokenizers is not None and kind is tokenizers.Tokenizer:
        cut, padded = value.truncation, value.padding
        yield value.no_truncation if cut is None else functools.partial(value.enable_truncation, **cut)
        yield value.no_padding if padded is None else functools.partial(value.enable_padding, **padded)
    elif str(kind.__module__).startswith("albumentations.") and "params" in getattr(value, "__dict__", ()):
        yield functools.partial(setattr, value, "params", value.params)
