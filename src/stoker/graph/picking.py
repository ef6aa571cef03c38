"""The kernels that choose a batch's nodes and edges.

Each hop makes four passes: count, pick, load, relabel. Apart, each is a simple loop whose cache misses overlap.
Subscripts are cast with ``u`` because numba tests every signed one for wrapping around.

A node's neighbours are a function of the key, the hop and the node, whatever else is in the batch. Splitting a batch
therefore redraws nothing, and cannot favour small samples. Saved states depend on every bit of this.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker.system.native import below, kernel, part, prefetch

OVER, GROW, DAMAGED = -1, -2, -3
REPLACE, MERGED, DISJOINT = 1, 2, 4
SLACK = 256
"""Room past the end of each list, for reading ahead and for runs."""
_RUN = 16
"""Runs of positions are written this many at once, however short: a loop of varying length mispredicts."""

u: Any = np.uint64
_wide: Any = np.int64
"""Also for constants: numba would compile a part again for each literal that it is called with."""
_STEP, _BY_NODE, _BY_COPY = u(0x9E3779B97F4A7C15), u(0xD1B54A32D192ED03), u(0x8CB92BA72F3D8DD7)
_FIRST, _SECOND, _MULTIPLIER = u(0xBF58476D1CE4E5B9), u(0x94D049BB133111EB), u(0xD1342543DE82EF95)
_NODES_AHEAD, _LABELS_AHEAD, _EDGES_AHEAD = 8, 48, 192


@part
def _mix(value: Any) -> Any:
    value = (value ^ value >> u(30)) * _FIRST
    value = (value ^ value >> u(27)) * _SECOND
    return value ^ value >> u(31)


@part
def _next(state: Any) -> Any:
    """A congruential step. Its high bits are good for the few draws that follow one well-mixed start."""
    return state * _MULTIPLIER + _STEP


@part
def _fetch(array: Any, index: int) -> None:
    prefetch(_wide(array.ctypes.data) + index * array.itemsize)


@part
def _count(indptr: Any, frontier: Any, fanout: int, replace: bool, offsets: Any) -> int:
    most, total = fanout if fanout >= 0 else 1 << 62, 0
    offsets[0] = 0
    for at in range(len(frontier)):
        node = frontier[at]
        degree = indptr[u(node + 1)] - indptr[u(node)]
        total += most * min(degree, 1) if replace else min(degree, most)
        offsets[u(at + 1)] = total
    return total


@part
def _pick_by_weight(cumulative: Any, replace: bool, state: Any, marks: Any, chosen: Any) -> None:
    """Weights ascend, and draws stop at the heaviest edge not yet taken. So no taken edge outweighs all the rest."""
    top, taken = len(cumulative) - 1, 0
    while taken < len(chosen):
        point, low, high = below(state, 1 << 53) * 2.0**-53 * cumulative[u(top)], 0, top
        while low < high:
            middle = (low + high) >> 1
            if cumulative[u(middle)] > point:
                high = middle
            else:
                low = middle + 1
        state = _next(state)
        if not marks[u(low)]:
            chosen[u(taken)], marks[u(low)] = low, not replace
            taken += 1
            while marks[u(top)]:
                top -= 1


@part
def _pick(
    indptr: Any,
    cumulative: Any,
    frontier: Any,
    first: int,
    repeats: int,
    replace: bool,
    key: Any,
    local: Any,
    marks: Any,
    offsets: Any,
    positions: Any,
) -> None:
    for at in range(len(frontier)):
        node, edge = frontier[at], offsets[at]
        _fetch(indptr, frontier[u(min(at + _NODES_AHEAD, len(frontier) - 1))])
        start, wanted = indptr[u(node)], offsets[u(at + 1)] - edge
        degree = indptr[u(node + 1)] - start
        if wanted == degree and not replace:
            for step in range(_RUN):
                positions[u(edge) + u(step)] = start + step
            for step in range(_RUN, wanted):
                positions[u(edge) + u(step)] = start + step
            continue
        place = first + at + 1  # A further copy of a seed has another label, and gets draws of its own.
        copy = place if place <= repeats and local[u(node)] != place else 0
        state = _mix(key + u(node) * _BY_NODE + u(copy) * _BY_COPY)
        if len(cumulative):
            _pick_by_weight(cumulative[start : start + degree], replace, state, marks, positions[edge : edge + wanted])
        elif replace:
            for step in range(wanted):
                positions[u(edge + step)], state = below(state, degree), _next(state)
        else:
            for step in range(wanted):  # Floyd's method: one draw for each edge, whatever the degree.
                last = degree - wanted + step
                drawn, state = below(state, last + 1), _next(state)
                drawn += (last - drawn) * marks[u(drawn)]
                positions[u(edge + step)], marks[u(drawn)] = drawn, 1
        for step in range(wanted):
            marks[u(positions[u(edge + step)])] = 0
            positions[u(edge + step)] += start


@part
def _load(indices: Any, positions: Any, sources: Any, num_nodes: int) -> bool:
    """False if an id is out of range, as it can be in a damaged file: opening one does not read it."""
    highest = u(0)
    for edge in range(len(sources)):
        _fetch(indices, positions[u(edge + _EDGES_AHEAD)])
        sources[edge] = node = indices[u(positions[edge])]
        highest = max(highest, u(_wide(node)))
    return bool(highest < u(num_nodes)) or not len(sources)


@part
def _relabel(sources: Any, local: Any, nodes: Any, count: int) -> int:
    """``local`` holds a node's place plus one, or 0. Whether a node is new cannot be predicted, so nothing branches."""
    for edge in range(len(sources)):
        _fetch(local, sources[u(edge + _LABELS_AHEAD)])
        node = sources[edge]
        label = local[u(node)]
        new = _wide(label == 0)
        nodes[u(count)] = node
        count += new
        label |= count & -new
        local[u(node)], sources[edge] = label, label - 1
    return count


@part
def _label(local: Any, nodes: Any, start: int, stop: int, keep: int) -> None:
    """Set the labels of these nodes, or clear them if ``keep`` is 0. Of several copies the first wins."""
    for at in range(stop - 1, start - 1, -1):
        local[u(nodes[u(at)])] = (at + 1) * keep


@part
def _relabel_trees(sources: Any, offsets: Any, local: Any, nodes: Any, count: int, trees: Any, hop: int) -> int:
    """Each seed has labels of its own. ``trees[level, seed]`` is where its nodes of that level start."""
    first = trees[hop, 0]
    trees[hop + 1, 0] = count
    for tree in range(trees.shape[1] - 1):
        for level in range(hop + 1):
            _label(local, nodes, trees[level, tree], trees[level, tree + 1], _wide(1))
        own = sources[offsets[trees[hop, tree] - first] : offsets[trees[hop, tree + 1] - first]]
        trees[hop + 1, tree + 1] = count = _relabel(own, local, nodes, count)
        for level in range(hop + 2):
            _label(local, nodes, trees[level, tree], trees[level, tree + 1], _wide(0))
    return count


@kernel
def sample(
    indptr: Any,
    indices: Any,
    cumulative: Any,
    fanouts: Any,
    mode: int,
    node_costs: Any,
    edge_cost: int,
    local: Any,
    marks: Any,
    nodes: Any,
    offsets: Any,
    positions: Any,
    sources: Any,
    sizes: Any,
    trees: Any,
    seeds: Any,
    key: int,
    limit: int,
) -> int:
    """The batch's bytes, or why it stopped. ``sizes[level]`` gets the nodes and edges so far, or the room needed."""
    count, spent = len(seeds), len(seeds) * node_costs[0]
    first = edges = rows = status = _wide(0)
    for at in range(count):
        nodes[at] = seeds[at]
    _label(local, nodes, _wide(0), count, _wide(not mode & DISJOINT))
    sizes[0, 0], sizes[0, 1] = count, 0
    for hop in range(len(fanouts)):
        frontier, own = nodes[first:count], offsets[rows:]
        replace = mode & REPLACE != 0 and fanouts[hop] >= 0
        found = _count(indptr, frontier, fanouts[hop], replace, own)
        spent += found * edge_cost
        rows += len(frontier) + 1
        room = max(rows + count, edges) + found + SLACK
        if spent > limit or room > len(nodes):
            status, sizes[0, 0] = OVER if spent > limit else GROW, room
            break
        picked, loaded, before = positions[edges:], sources[edges : edges + found], count
        repeats, own_key = count if mode & DISJOINT else len(seeds), _mix(u(key) + u(hop) * _STEP)
        _pick(indptr, cumulative, frontier, first, repeats, replace, own_key, local, marks, own, picked)
        if not _load(indices, picked, loaded, len(local)):
            status = DAMAGED
            break
        if mode & DISJOINT:
            count = _relabel_trees(loaded, own, local, nodes, count, trees, hop)
        else:
            count = _relabel(loaded, local, nodes, count)
        first, edges = before if mode & MERGED else 0, edges + found
        spent += (count - before) * node_costs[hop + 1]
        sizes[hop + 1, 0], sizes[hop + 1, 1] = count, edges
    _label(local, nodes, _wide(0), count, _wide(0))
    result: int = status or (OVER if spent > limit else spent)
    return result


@kernel
def induce(indptr: Any, indices: Any, local: Any, nodes: Any, offsets: Any, positions: Any, sources: Any) -> int:
    """The number of edges among ``nodes``, or why it stopped."""
    _label(local, nodes, _wide(0), len(nodes), _wide(1))
    edges = offsets[0] = status = 0
    for at in range(len(nodes)):
        start, stop = indptr[nodes[at]], indptr[nodes[at] + 1]
        if edges + stop - start >= len(sources):
            status = GROW
            break
        for position in range(start, stop):
            if not 0 <= indices[position] < len(local):
                status = DAMAGED
                continue
            label = local[indices[position]]
            positions[edges], sources[edges] = position, label - 1
            edges += label != 0
        offsets[at + 1] = edges
    _label(local, nodes, _wide(0), len(nodes), _wide(0))
    return status or edges
