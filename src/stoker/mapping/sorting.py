"""The order in which ``sort_by`` batches the rows of each window."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.mapping.chunks import Chunk, Grain

SortBy = str | Callable[[Any], Any]
Lengths = Callable[[int, int], Any]
"""The lengths of the rows from a start to a stop."""


class Length:
    """``sort_by`` as a function from a row to a number."""

    def __init__(self, sort_by: SortBy, *, forgiving: bool) -> None:
        self._key = operator.itemgetter(sort_by) if isinstance(sort_by, str) else sort_by
        self._forgiving = forgiving

    def __call__(self, row: Any) -> float:
        try:
            value = self._key(row)
        except Exception:
            if not self._forgiving:
                raise
            return 0.0  # Whether the row is skipped is for the map's own function to show.
        if value is None or isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0:
            return float(value or 0)
        if not hasattr(value, "__len__"):
            raise TypeError(f"sort_by must give a number or something with a length, not {type(value).__name__}.")
        return float(len(value))


def longest_first(lengths: Sequence[float], start: int) -> list[int]:
    """So that a batch too large for memory fails early, and the window ends on quick ones."""
    return list((np.argsort(-np.asarray(lengths, np.float64), kind="stable") + start).tolist())


class Cutter:
    """Makes the chunk for a range of places."""

    def __init__(self, grain: Grain, lengths: Lengths | None) -> None:
        self._grain = grain
        self._lengths = lengths
        self._start = -1
        self._order: list[int] = []

    def __call__(self, places: range) -> Chunk:
        window = self._grain.window
        if self._lengths is None or window is None:
            return Chunk(places.start, places.stop)
        start = places.start // window * window
        if start != self._start:
            self._order = longest_first(self._lengths(start, min(self._grain.rows, start + window)), start)
            self._start = start
        return Chunk(places.start, places.stop, self._order[places.start - start : places.stop - start])
