"""The kernels that choose a batch's nodes and edges.

Each hop makes four passes for each edge type: count, pick, load, relabel. Apart, each is a simple loop whose cache
misses overlap. Subscripts are cast with ``u`` because numba tests every signed one for wrapping around.

A node's neighbours are a function of the key, the hop, the edge type and the node, whatever else is in the batch.
Splitting a batch therefore redraws nothing, and cannot favour small samples. Saved states depend on every bit of this.

``node_starts``: Where each node type starts among the seeds' ids and in ``local``, and where the last ends.
``edge_types[type]``: Its source type, destination type, first row and first edge id.
``nodes[type]``: The nodes that were reached.
``sizes[level]``: How many nodes of each type were reached so far, and then how many edges of each type.
``starts[hop, type]``: Where that edge type's part of ``offsets`` starts, and its part of ``positions``.
``excluded``: The three fields of an ``Excluded``.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker.system.native import below, kernel, part, prefetch

OVER, GROW, DAMAGED = -1, -2, -3
REPLACE, MERGED, DISJOINT = 1, 2, 4
SRC, DST, FIRST_ROW, FIRST_EDGE = range(4)
SLACK = 256
"""Room past the end of each list, for reading ahead and for runs."""
_RUN = 16
"""Runs of positions are written this many at once, however short: a loop of varying length mispredicts."""

u: Any = np.uint64
_wide: Any = np.int64
"""Also for constants: numba would compile a part again for each literal that it is called with."""
_STEP, _BY_NODE, _BY_COPY = u(0x9E3779B97F4A7C15), u(0xD1B54A32D192ED03), u(0x8CB92BA72F3D8DD7)
_BY_TYPE = u(0xABC98388FB8FAC03)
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
def _has(keys: Any, key: int) -> bool:
    low, high = 0, len(keys) - 1
    while low < high:
        middle = (low + high) >> 1
        if keys[u(middle)] < key:
            low = middle + 1
        else:
            high = middle
    return bool(keys[u(low)] == key)


@part
def _drop(indices: Any, edge_ids: Any, excluded: Any, first_row: int, nodes: Any, offsets: Any, positions: Any) -> int:
    """Take the excluded edges out of those picked for these nodes, and count the rest."""
    keys, flags, stride = excluded
    start = dropped = 0
    for at in range(len(nodes)):
        row, stop = first_row + nodes[at], offsets[u(at + 1)]
        if flags[u(row & len(flags) - 1)]:
            for edge in range(start, stop):
                position = u(positions[u(edge)])
                if _has(keys, row * stride + indices[position] if stride else _wide(edge_ids[position])):
                    positions[u(edge)] = -1
                    dropped += 1
        offsets[u(at + 1)], start = stop - dropped, stop
    kept = 0
    for edge in range(start if dropped else 0):
        positions[u(kept)] = found = positions[edge]
        kept += found >= 0
    return start - dropped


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
def _label_all(node_starts: Any, local: Any, nodes: Any, counts: Any, keep: int) -> None:
    for kind in range(len(nodes)):
        _label(local[node_starts[kind] :], nodes[kind], _wide(0), counts[kind], keep)


@part
def _plant(node_starts: Any, seeds: Any, nodes: Any, counts: Any, trees: Any) -> None:
    """Sort the seeds by type. Where they get trees of their own, those keep the seeds' order."""
    for column in range(len(counts)):
        counts[column] = 0
    for at in range(len(seeds)):
        kind = 0
        while seeds[at] >= node_starts[u(kind + 1)]:
            kind += 1
        nodes[kind, counts[kind]] = seeds[at] - node_starts[kind]
        counts[kind] += 1
        for each in range(len(trees)):
            trees[each, 0, at + 1] = counts[each]


@part
def _relabel_trees(
    edge_types: Any, kind: int, starts: Any, offsets: Any, sources: Any, local: Any, nodes: Any, trees: Any, hop: int
) -> int:
    """Each seed has labels of its own. ``trees[type, level, seed]`` is where its nodes of that level start."""
    own = trees[kind]
    own[hop + 1, 0] = count = own[hop, -1]
    for tree in range(own.shape[1] - 1):
        for level in range(hop + 1):
            _label(local, nodes, own[level, tree], own[level, tree + 1], _wide(1))
        for each in range(len(edge_types)):
            if edge_types[each, SRC] == kind:
                grown, rows = trees[edge_types[each, DST], hop], offsets[starts[each, 0] :]
                found = sources[starts[each, 1] :][rows[grown[tree] - grown[0]] : rows[grown[tree + 1] - grown[0]]]
                count = _relabel(found, local, nodes, count)
        own[hop + 1, tree + 1] = count
        for level in range(hop + 2):
            _label(local, nodes, own[level, tree], own[level, tree + 1], _wide(0))
    return int(count)


@kernel
def sample(
    indptr: Any,
    indices: Any,
    edge_ids: Any,
    node_starts: Any,
    edge_types: Any,
    cumulative: Any,
    fanouts: Any,
    mode: int,
    node_costs: Any,
    edge_costs: Any,
    local: Any,
    marks: Any,
    nodes: Any,
    offsets: Any,
    positions: Any,
    sources: Any,
    sizes: Any,
    starts: Any,
    trees: Any,
    seeds: Any,
    excluded: Any,
    key: int,
    limit: int,
) -> int:
    """The batch's bytes, or why it stopped. If that is ``GROW``, ``sizes[0, 0]`` is the room needed."""
    kinds, excludes = len(nodes), len(excluded[0]) > 0
    edges = rows = status = spent = room = level = _wide(0)
    _plant(node_starts, seeds, nodes, sizes[0], trees)
    _label_all(node_starts, local, nodes, sizes[0], _wide(not mode & DISJOINT))
    for kind in range(kinds):
        spent += sizes[0, kind] * node_costs[0, kind]
    for hop in range(len(fanouts)):
        before, after = sizes[hop], sizes[hop + 1]
        for each in range(len(edge_types)):
            src, dst, first_row = edge_types[each, SRC], edge_types[each, DST], edge_types[each, FIRST_ROW]
            first, fanout = sizes[hop - 1, dst] if hop and mode & MERGED else 0, fanouts[hop, each]
            frontier, own, picked = nodes[dst][first : before[dst]], offsets[rows:], positions[edges:]
            starts[hop, each, 0], starts[hop, each, 1] = rows, edges
            rows, replace = rows + len(frontier) + 1, mode & REPLACE != 0 and fanout >= 0
            found = _count(indptr[first_row:], frontier, fanout, replace, own) if rows <= len(offsets) else 0
            room = max(rows, len(seeds) + edges + found) + SLACK
            over = spent + (0 if excludes else found * edge_costs[each]) > limit
            if over or room > len(offsets):
                status = OVER if over else GROW
                break
            repeats = before[dst] if mode & DISJOINT else sizes[0, dst]
            state, labels = _mix(u(key) + u(hop) * _STEP + u(each) * _BY_TYPE), local[node_starts[dst] :]
            _pick(indptr[first_row:], cumulative, frontier, first, repeats, replace, state, labels, marks, own, picked)
            if excludes:
                found = _drop(indices, edge_ids, excluded, first_row, frontier, own, picked)
            if not _load(indices, picked, sources[edges : edges + found], node_starts[src + 1] - node_starts[src]):
                status = DAMAGED
                break
            after[kinds + each] = before[kinds + each] + found
            edges, spent = edges + found, spent + found * edge_costs[each]
        if status:
            break
        for kind in range(kinds):
            count, labels, reached = before[kind], local[node_starts[kind] :], nodes[kind]
            if mode & DISJOINT:
                count = _relabel_trees(edge_types, kind, starts[hop], offsets, sources, labels, reached, trees, hop)
            for each in range(0 if mode & DISJOINT else len(edge_types)):
                if edge_types[each, SRC] == kind:
                    loaded = sources[starts[hop, each, 1] :][: after[kinds + each] - before[kinds + each]]
                    count = _relabel(loaded, labels, reached, count)
            after[kind] = count
            spent += (count - before[kind]) * node_costs[hop + 1, kind]
        level += 1
    _label_all(node_starts, local, nodes, sizes[level], _wide(0))
    if status == GROW:
        sizes[0, 0] = room
    result: int = status or (OVER if spent > limit else spent)
    return result


@kernel
def induce(
    indptr: Any,
    indices: Any,
    edge_ids: Any,
    node_starts: Any,
    edge_types: Any,
    local: Any,
    nodes: Any,
    offsets: Any,
    positions: Any,
    sources: Any,
    sizes: Any,
    starts: Any,
    excluded: Any,
) -> int:
    """Find all edges among the nodes that ``sizes`` counts, as one hop. 0, or why it stopped."""
    _label_all(node_starts, local, nodes, sizes, _wide(1))
    edges = rows = status = 0
    for each in range(len(edge_types)):
        src, dst, first_row = edge_types[each, SRC], edge_types[each, DST], edge_types[each, FIRST_ROW]
        labels, targets = local[node_starts[src] : node_starts[src + 1]], nodes[dst][: sizes[dst]]
        own, picked, found = offsets[rows:], positions[edges:], 0
        starts[each, 0], starts[each, 1] = rows, edges
        rows += len(targets) + 1
        if rows > len(offsets):
            status = GROW
            break
        own[0] = 0
        for at in range(len(targets)):
            start, stop = indptr[first_row + targets[at]], indptr[first_row + targets[at] + 1]
            if found + stop - start >= len(picked):
                status = GROW
                break
            for position in range(start, stop):
                if not 0 <= indices[position] < len(labels):
                    status = DAMAGED
                    continue
                picked[found] = position
                found += labels[indices[position]] != 0
            own[at + 1] = found
        if status:
            break
        if len(excluded[0]):
            found = _drop(indices, edge_ids, excluded, first_row, targets, own, picked)
        for edge in range(found):
            sources[edges + edge] = labels[indices[picked[edge]]] - 1
        sizes[len(nodes) + each] = found
        edges += found
    _label_all(node_starts, local, nodes, sizes, _wide(0))
    return status
