"""Fill a batch's arrays from their columns, on several threads if it is large."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.base import Rows
from stoker.sources.table.columns import ArrayColumn

_SHORTEST_MEAN_RUN = 128
"""A copy's call costs about as much as gathering this many narrow rows."""
_BYTES_FOR_A_THREAD = 2 << 20


def gather(columns: Sequence[ArrayColumn], rows: Rows, outs: Sequence[NDArray[Any]], threads: int) -> None:
    if not len(rows):
        return
    total = sum(out.nbytes for out in outs)
    threads = min(threads, total // _BYTES_FOR_A_THREAD)
    edges = _run_edges(rows)
    if threads <= 1:
        for column, out in zip(columns, outs, strict=True):
            _fill(column, rows, out, edges)
        return
    parts = []
    for column, out in sorted(zip(columns, outs, strict=True), key=lambda pair: -pair[0].row_bytes):
        size = -(-len(rows) // (1 + 4 * threads * out.nbytes // total))
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            own_edges = edges and (edges if size == len(rows) else _run_edges(rows[part]))
            parts.append((column, rows[part], out[part], own_edges))
    left = iter(parts)  # Each thread takes the next part that no other has.
    # Threads that last one batch cost 0.1 ms, and leave nothing to close, or for a fork to lose.
    with ThreadPoolExecutor(threads - 1, "StokerGather") as pool:
        helpers = [pool.submit(list, itertools.starmap(_fill, left)) for _ in range(threads - 1)]
        list(itertools.starmap(_fill, left))
    for helper in helpers:
        helper.result()


def _run_edges(rows: Rows) -> list[int] | None:
    """The positions that bound the runs of consecutive rows, if those are worth copying whole."""
    breaks = np.flatnonzero(rows[1:] != rows[:-1] + 1)
    return [0, *(breaks + 1).tolist(), len(rows)] if len(breaks) * _SHORTEST_MEAN_RUN <= len(rows) else None


def _fill(column: ArrayColumn, rows: Rows, out: NDArray[Any], edges: list[int] | None) -> None:
    if edges is None:
        column.take(rows, out)
    else:
        for start, stop in itertools.pairwise(edges):
            column.copy(int(rows[start]), out[start:stop])
