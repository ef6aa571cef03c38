"""Run the kernels for one recipe: two calls a batch, one that picks it and one that writes it out."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from stoker.graph import adjacency, copying, picking
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import INT32_LIMIT, Array, read_only
from stoker.graph.recipe import Recipe, Sizes, dot
from stoker.graph.seeds import SampleTask, Seeds, Start
from stoker.system.rows import gather_rows
from stoker.system.shm import address_of
from stoker.transport import arena

NO_LIMIT = 2**62
_FIRST_ROOM = 1 << 16
_NO_TREES = np.empty((0, 0, 0), np.int64)


class Sample(NamedTuple):
    """A batch as it leaves the worker. Few arrays make few allocations, and few copies to a device."""

    arrays: list[Any]
    """The structure, the seeds' own, the gathered columns, and last any edge numbers or each type's tree numbers."""
    first_column: int
    sizes: Sizes
    places: list[int]
    """Of each type in the structure."""
    nbytes: int

    @property
    def seeds(self) -> list[Any]:
        return self.arrays[1 : self.first_column]

    @property
    def columns(self) -> list[Any]:
        return self.arrays[self.first_column :]


class Measure(NamedTuple):
    sizes: Sizes
    seeds: int
    """Or links."""
    seed_bytes: int
    nbytes: int


class Scratch:
    """One thread's working memory. Pages that it never touches cost nothing, so a large graph costs no time."""

    def __init__(self, edges: Adjacency) -> None:
        self.local = np.zeros(edges.num_nodes, np.int32)
        self.marks = np.zeros(edges.max_degree, np.uint8)
        self.trees = _NO_TREES
        self._edges = edges
        self.grow(_FIRST_ROOM)

    def grow(self, room: int) -> None:
        if room >= INT32_LIMIT:
            raise ValueError(
                f"A batch would have over {INT32_LIMIT} nodes or edges. Set max_batch_bytes, or lower the fanouts."
            )
        edges, self.room = self._edges, min(2 * room, INT32_LIMIT)
        self.lists: list[Array] = [np.empty((len(edges.schema.nodes), self.room), edges.indices.dtype)]
        """The nodes, offsets, positions and sources."""
        self.lists += [np.empty(self.room, dtype) for dtype in (np.int32, edges.indptr.dtype, edges.indices.dtype)]


class Workspace:
    """A pool of idle ``Scratch``. It is kept between epochs, and a copy for another process starts empty."""

    def __init__(self, edges: Adjacency) -> None:
        self.edges = edges
        self.idle: deque[Scratch] = deque()

    def take(self) -> Scratch:
        try:
            return self.idle.pop()
        except IndexError:
            return Scratch(self.edges)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workspace, (self.edges,)


def _for_kernels(edges: Adjacency) -> tuple[Array, ...]:
    schema = edges.schema
    rows = zip(schema.ends, schema.row_starts, schema.edge_starts, strict=False)
    edge_types = np.array([(*ends, row, edge) for ends, row, edge in rows], np.int64).reshape(-1, 4)
    graph = map(read_only, (edges.indptr, edges.indices, edges.edge_ids))  # A pickle may have lost that.
    return *graph, np.array(schema.node_starts, np.int64), edge_types


class Sampler:
    """Samples batches for one recipe. Several threads may call it at once."""

    def __init__(self, recipe: Recipe, seeds: Seeds, workspace: Workspace) -> None:
        self.recipe, self.seeds = recipe, seeds
        self._workspace = workspace
        self._shape = hops, types = len(recipe.fanouts), len(recipe.schema.edges)
        mode = recipe.replace * picking.REPLACE | recipe.merged * picking.MERGED | recipe.disjoint * picking.DISJOINT
        edge_costs = np.array(recipe.edge_costs, np.int64) * (recipe.induced_by is None)
        self._arguments: tuple[Any, ...] = (
            *_for_kernels(recipe.edges),
            read_only(recipe.edges.cumulative),
            np.array(recipe.fanouts, np.int64).reshape(hops, types),
            mode,
            np.array(recipe.node_costs, np.int64),
            edge_costs,
        )
        self._written: tuple[Any, ...] = _for_kernels(recipe.induced_by or recipe.edges)
        self._nothing = np.empty(0, recipe.dtype)
        self._columns = [
            (role, kind, array.shape[1:], array.dtype, (address_of(array), array.strides[0], width, len(array)))
            for _, role, width, array, kind in recipe.columns
            if array is not None
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, (self.recipe, self.seeds, self._workspace)  # Addresses mean nothing in another process.

    def ceiling(self, count: int) -> int:
        """Bytes that no batch of this many seeds exceeds."""
        nodes, nbytes = self.seeds.most(count)
        return nbytes + self.recipe.ceiling(nodes, self.recipe.fanouts)

    def measure(self, task: SampleTask, limit: int = NO_LIMIT) -> Measure | None:
        """None if the batch is over ``limit``, which is known before that much work is done."""
        scratch, start = self._workspace.take(), self.seeds.start(task, gathers=False)
        picked = self._pick(scratch, start, task.key, limit)
        self._workspace.idle.append(scratch)
        return picked and Measure(picked[0].tolist(), len(task.rows), start.nbytes, picked[2])

    def sample(self, task: SampleTask) -> Sample:
        recipe, scratch, start = self.recipe, self._workspace.take(), self.seeds.start(task)
        picked = self._pick(scratch, start, task.key, NO_LIMIT)
        assert picked is not None
        (reached, starts, _), kinds = picked, recipe.kinds
        sizes = reached.tolist()
        places, last = recipe.places(sizes), sizes[-1]
        arrays, jobs = [arena.empty((places[-1],), recipe.dtype), *start.arrays], []
        for role, kind, shape, dtype, source in self._columns:
            count = last[kinds + kind] if role == "edges" else sizes[0][kind] if role == "seeds" else last[kind]
            first = places[kinds + kind + 1] - count if role == "edges" else places[kind]
            arrays.append(arena.empty((count, *shape), dtype))
            jobs += [first, first + count, address_of(arrays[-1]), *source]
        if recipe.induced_by is not None:
            reached = np.array([last[:kinds] + [0] * self._shape[1], last], np.int64)
        if recipe.numbers_edges:
            added = [max(map(operator.sub, b[kinds:], a[kinds:]), default=0) for a, b in itertools.pairwise(sizes)]
            arrays.append(arena.empty((max(added),), recipe.dtype))
        numbers = arrays[-1] if recipe.numbers_edges else self._nothing
        inputs: tuple[Any, ...] = (self._written[2], self._written[4], recipe.merged, recipe.edge_ids, *scratch.lists)
        outputs: tuple[Any, ...] = (reached, starts, arrays[0], numbers, np.array(jobs, np.int64))
        if not copying.write(*inputs, *outputs):
            raise adjacency.damaged()
        if recipe.disjoint:
            trees = np.tile(np.arange(len(start.nodes)) if start.trees is None else start.trees, len(sizes))
            arrays += [np.repeat(trees, np.diff(own).reshape(-1)) for own in scratch.trees]
        self._workspace.idle.append(scratch)
        return Sample(arrays, 1 + len(start.arrays), sizes, places, sum([array.nbytes for array in arrays]))

    def _pick(self, scratch: Scratch, start: Start, key: int, limit: int) -> tuple[Array, Array, int] | None:
        """The kernels' ``sizes`` and ``starts``, and the batch's bytes."""
        recipe, (hops, types), fixed = self.recipe, self._shape, self.recipe.fixed_cost + start.nbytes
        sizes, starts = np.empty((hops + 1, recipe.kinds + types), np.int64), np.empty((hops or 1, types, 2), np.int64)
        shape = recipe.disjoint and (recipe.kinds, hops + 1, len(start.nodes) + 1)
        scratch.trees = np.zeros(shape, np.int64) if shape else _NO_TREES
        room, spent = len(start.nodes) + picking.SLACK, picking.GROW
        while spent == picking.GROW:
            if room > scratch.room:
                scratch.grow(room)
            working: tuple[Any, ...] = (scratch.local, scratch.marks, *scratch.lists, sizes, starts, scratch.trees)
            batch: tuple[Any, ...] = (start.nodes, start.excluded, key, limit - fixed)
            spent = picking.sample(*self._arguments, *working, *batch)
            room = int(sizes[0, 0])
        if spent >= 0 and recipe.induced_by is not None:
            sizes[:, recipe.kinds :] = 0
            status = self._induce(scratch, sizes[-1], starts[0], start)
            spent += dot(sizes[-1, recipe.kinds :].tolist(), recipe.edge_costs)
            spent = status or (picking.OVER if spent + fixed > limit else spent)
        if spent == picking.DAMAGED:
            raise adjacency.damaged()
        return None if spent == picking.OVER else (sizes, starts, spent + fixed)

    def _induce(self, scratch: Scratch, sizes: Array, starts: Array, start: Start) -> int:
        while True:
            working: tuple[Any, ...] = (scratch.local, *scratch.lists, sizes, starts, start.excluded)
            if (status := picking.induce(*self._written, *working)) != picking.GROW:
                return status
            nodes = scratch.lists[0][:, : sizes[: self.recipe.kinds].max()]
            scratch.grow(scratch.room)
            scratch.lists[0][:, : nodes.shape[1]] = nodes


def gather(array: Array, ids: Array) -> Array:
    """``array[ids]``, in recycled memory."""
    out = arena.empty((len(ids), *array.shape[1:]), array.dtype)
    ids = np.require(ids, np.int64, ("C", "A", "W"))
    if not gather_rows(ids, address_of(out), address_of(array), array.strides[0], array[:1].nbytes, len(array)):
        raise IndexError(f"An id is out of range for an array of {len(array)} rows.")
    return out
