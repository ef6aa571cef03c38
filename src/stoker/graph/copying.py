"""The kernels that write a batch out: its structure into one array, and rows of features into theirs."""

from __future__ import annotations

from typing import Any

from stoker.graph.picking import DST, FIRST_EDGE, u
from stoker.system.native import kernel, part
from stoker.system.rows import gather_part


@part
def _copy(target: Any, source: Any) -> int:
    for at in range(len(source)):
        target[at] = source[at]
    return len(source)


@part
def _targets(out: Any, offsets: Any, first: int) -> int:
    """Each edge's destination: count where each node's edges end, then sum. No loop depends on a degree."""
    for edge in range(len(out)):
        out[edge] = 0
    for at in range(1, len(offsets)):
        if offsets[at] < len(out):
            out[u(offsets[at])] += 1
    for edge in range(len(out)):
        first += out[edge]
        out[edge] = first
    return len(out)


@part
def _ids(out: Any, edge_ids: Any, positions: Any, first: int) -> int:
    for edge in range(len(out)):
        out[edge] = edge_ids[u(positions[edge])] - first
    return len(out)


@kernel
def write(
    edge_ids: Any,
    edge_types: Any,
    merged: bool,
    with_ids: bool,
    nodes: Any,
    offsets: Any,
    positions: Any,
    sources: Any,
    sizes: Any,
    starts: Any,
    out: Any,
    numbers: Any,
    columns: Any,
) -> bool:
    """Fill ``out`` with each type's nodes. Then for each edge type add all hops' offsets and sources, or if ``merged``
    their sources and targets, and last any ids. Each row of ``columns`` names a stretch of ``out`` and the arguments
    to gather by it."""
    at, hops = 0, len(sizes) - 1
    for kind in range(len(nodes)):
        at += _copy(out[at:], nodes[kind][: sizes[-1, kind]])
    for each in range(len(edge_types)):
        dst, edges = edge_types[each, DST], len(nodes) + each
        for hop in range(0 if merged else hops):
            at += _copy(out[at:], offsets[starts[hop, each, 0] :][: sizes[hop, dst] + 1])
        for hop in range(hops):
            at += _copy(out[at:], sources[starts[hop, each, 1] :][: sizes[hop + 1, edges] - sizes[hop, edges]])
        for hop in range(hops if merged else 0):
            first, own = sizes[hop - 1, dst] if hop else 0, out[at:][: sizes[hop + 1, edges] - sizes[hop, edges]]
            at += _targets(own, offsets[starts[hop, each, 0] :][: sizes[hop, dst] - first + 1], first)
        for hop in range(hops if with_ids else 0):
            own = out[at:][: sizes[hop + 1, edges] - sizes[hop, edges]]
            at += _ids(own, edge_ids, positions[starts[hop, each, 1] :], edge_types[each, FIRST_EDGE])
    for at in range(len(numbers)):
        numbers[at] = at
    intact = True
    for row in range(0, len(columns), 7):
        job = columns[row:]
        intact &= gather_part(out[job[0] : job[1]], job[2], job[3], job[4], job[5], job[6])
    return intact
