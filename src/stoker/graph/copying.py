"""The kernels that write a batch out: its structure into one array, and rows of features into theirs."""

from __future__ import annotations

from typing import Any

from stoker.graph.picking import u
from stoker.system.native import kernel, part
from stoker.system.rows import gather_part


@part
def _copy(target: Any, source: Any) -> int:
    for at in range(len(source)):
        target[at] = source[at]
    return len(source)


@part
def _targets(out: Any, offsets: Any, sizes: Any) -> int:
    """Each edge's destination: count where each node's edges end, then sum. No loop depends on a degree."""
    edges, first, row = sizes[-1, 1], 0, 0
    for edge in range(edges):
        out[edge] = 0
    for hop in range(len(sizes) - 1):
        for at in range(sizes[hop, 0] - first):
            end = sizes[hop, 1] + offsets[u(row + at + 1)]
            if end < edges:
                out[u(end)] += 1
        first, row = sizes[hop, 0], row + sizes[hop, 0] - first + 1
    total = 0
    for edge in range(edges):
        total += out[edge]
        out[edge] = total
    return int(edges)


@kernel
def write(
    edge_ids: Any,
    merged: bool,
    nodes: Any,
    offsets: Any,
    positions: Any,
    sources: Any,
    sizes: Any,
    out: Any,
    numbers: Any,
    columns: Any,
) -> bool:
    """Fill ``out`` with the nodes; the offsets and sources, or if ``merged`` the sources and targets; and the edge ids
    if there is room. Each row of ``columns`` names a stretch of ``out`` and the arguments to gather by it."""
    at, edges, rows = _copy(out, nodes[: sizes[-1, 0]]), sizes[-1, 1], 0
    for hop in range(0 if merged else len(sizes) - 1):
        rows += sizes[hop, 0] + 1
    at += _copy(out[at:], offsets[:rows])
    at += _copy(out[at:], sources[:edges])
    if merged:
        at += _targets(out[at:], offsets, sizes)
    ids = out[at:]
    for edge in range(len(ids)):
        ids[edge] = edge_ids[u(positions[edge])]
    for at in range(len(numbers)):
        numbers[at] = at
    intact = True
    for row in range(0, len(columns), 7):
        job = columns[row:]
        intact &= gather_part(out[job[0] : job[1]], job[2], job[3], job[4], job[5], job[6])
    return intact
