"""The order in which ``sort_by`` batches the rows of each window."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.mapping.chunks import Backlog

SortBy = str | Callable[[Any], Any]
Lengths = Callable[[int, int], Any]
"""The lengths of the rows from a start to a stop."""


class Length:
    """``sort_by`` as a function from a row to a number. Its name and attributes are part of a map's hash."""

    def __init__(self, sort_by: SortBy, *, forgiving: bool) -> None:
        self._key = operator.itemgetter(sort_by) if isinstance(sort_by, str) else sort_by
        self._forgiving = forgiving

    def __call__(self, row: Any) -> float:
        try:
            value = self._key(row)
        except Exception:
            if not self._forgiving:
                raise
            return 0.0  # The map's own function decides whether the row is skipped.
        if value is None or isinstance(value, numbers.Real) or getattr(value, "ndim", None) == 0:
            return float(value or 0)
        if not hasattr(value, "__len__"):
            raise TypeError(f"sort_by must give a number or something with a length, not {type(value).__name__}.")
        return float(len(value))


def longest_first(lengths: Sequence[float], start: int) -> list[int]:
    """A window's rows in this order, so that a batch too large for memory fails early and the last ones are quick."""
    return list((np.argsort(-np.asarray(lengths, np.float64), kind="stable") + start).tolist())


def sorted_order(backlog: Backlog, lengths: Lengths | None) -> Callable[[range], list[int] | None]:
    """A function from a chunk's places to the rows that stand there. It gives None if the map is not sorted."""
    if lengths is None or (window := backlog.partition.window) is None:
        return lambda _: None
    order = functools.lru_cache(1)(lambda at: longest_first(lengths(at, min(backlog.partition.rows, at + window)), at))

    def rows_at(places: range) -> list[int]:
        start = places.start // window * window
        return order(start)[places.start - start : places.stop - start]

    return rows_at
