"""Run the kernels for one recipe: two calls a batch, one that picks it and one that writes it out."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from stoker.graph import adjacency, copying, picking
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import INT32_LIMIT, Array, read_only
from stoker.graph.recipe import Recipe, Sizes
from stoker.system.rows import gather_rows
from stoker.system.shm import address_of
from stoker.transport import arena

NO_LIMIT = 2**62
_FIRST_ROOM = 1 << 16
_NO_TREES = np.empty((0, 0), np.int64)


class Sample(NamedTuple):
    """A batch as it leaves the worker. Few arrays make few allocations, and few copies to a device."""

    arrays: list[Any]
    """The structure, the seeds' tags, the gathered columns, and last any edge numbers or each node's tree."""
    sizes: Sizes
    nbytes: int


class Scratch:
    """One thread's working memory. Pages that it never touches cost nothing, so a large graph costs no time."""

    def __init__(self, edges: Adjacency) -> None:
        self.local = np.zeros(edges.num_nodes, np.int32)
        self.marks = np.zeros(edges.max_degree, np.uint8)
        self.trees = _NO_TREES
        self._dtypes = (edges.indices.dtype, np.int32, edges.indptr.dtype, edges.indices.dtype)
        self.grow(_FIRST_ROOM)

    def grow(self, room: int) -> None:
        if room >= INT32_LIMIT:
            raise ValueError(
                f"A batch would have over {INT32_LIMIT} nodes or edges. Set max_batch_bytes, or lower the fanouts."
            )
        self.room = min(2 * room, INT32_LIMIT)
        self.lists = [np.empty(self.room, dtype) for dtype in self._dtypes]
        """The nodes, offsets, positions and sources."""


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


class Sampler:
    """Samples batches for one recipe. Several threads may call it at once."""

    def __init__(self, recipe: Recipe, workspace: Workspace) -> None:
        self.recipe = recipe
        self._workspace = workspace
        edges = recipe.edges
        mode = recipe.replace * picking.REPLACE | recipe.merged * picking.MERGED | recipe.disjoint * picking.DISJOINT
        fanouts, costs = np.array(recipe.fanouts, np.int64), np.array(recipe.node_costs, np.int64)
        edge_cost = recipe.edge_cost if recipe.induced_by is None else 0
        graph = map(read_only, (edges.indptr, edges.indices, edges.cumulative))  # A pickle may have lost that.
        self._arguments: tuple[Any, ...] = (*graph, fanouts, mode, costs, edge_cost)
        self._edge_ids = read_only((recipe.induced_by or edges).edge_ids)
        self._nothing = np.empty(0, recipe.dtype)
        self._columns = [
            (role, array.shape[1:], array.dtype, (address_of(array), array.strides[0], width, len(array)))
            for _, role, width, array in recipe.columns
            if array is not None
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Sampler, (self.recipe, self._workspace)  # Addresses mean nothing in another process.

    def measure(self, seeds: Array, key: int, limit: int = NO_LIMIT) -> Sizes | None:
        """None if the batch is over ``limit``, which is known before that much work is done."""
        scratch = self._workspace.take()
        sizes = self._pick(scratch, seeds, key, limit)
        self._workspace.idle.append(scratch)
        return None if sizes is None else sizes.tolist()

    def sample(self, seeds: Array, rows: Array, key: int) -> Sample:
        recipe, scratch = self.recipe, self._workspace.take()
        reached = self._pick(scratch, seeds, key, NO_LIMIT)
        assert reached is not None
        sizes = reached.tolist()
        nodes, edges = sizes[-1]
        offsets = 0 if recipe.merged else sum([level[0] + 1 for level in sizes[:-1]])
        words = nodes + offsets + edges * (1 + recipe.merged + recipe.edge_ids)
        arrays = [arena.empty((words,), recipe.dtype), (rows if recipe.tags_rows else seeds).astype(recipe.dtype)]
        stretches, jobs = {"inputs": (0, nodes), "seeds": (0, len(seeds)), "edges": (words - edges, words)}, []
        for role, shape, dtype, source in self._columns:
            start, stop = stretches[role]
            arrays.append(arena.empty((stop - start, *shape), dtype))
            jobs += [start, stop, address_of(arrays[-1]), *source]
        if recipe.induced_by is not None:
            reached = np.array([[nodes, 0], [nodes, edges]], np.int64)
        if recipe.numbers_edges:
            arrays.append(arena.empty((max([b[1] - a[1] for a, b in itertools.pairwise(sizes)]),), recipe.dtype))
        numbers = arrays[-1] if recipe.numbers_edges else self._nothing
        outputs: tuple[Any, ...] = (reached, arrays[0], numbers, np.array(jobs, np.int64))
        if not copying.write(self._edge_ids, recipe.merged, *scratch.lists, *outputs):
            raise adjacency.damaged()
        if recipe.disjoint:
            arrays.append(np.repeat(np.tile(np.arange(len(seeds)), len(sizes)), np.diff(scratch.trees).reshape(-1)))
        self._workspace.idle.append(scratch)
        return Sample(arrays, sizes, sum([array.nbytes for array in arrays]))

    def _pick(self, scratch: Scratch, seeds: Array, key: int, limit: int) -> Array | None:
        recipe = self.recipe
        sizes = np.empty((len(recipe.fanouts) + 1, 2), np.int64)
        if recipe.disjoint:
            scratch.trees = np.tile(np.arange(len(seeds) + 1), (len(sizes), 1))
        room, spent, budget = len(seeds) + picking.SLACK, picking.GROW, limit - recipe.fixed_cost
        while spent == picking.GROW:
            if room > scratch.room:
                scratch.grow(room)
            working: tuple[Any, ...] = (
                scratch.local,
                scratch.marks,
                *scratch.lists,
                sizes,
                scratch.trees,
                seeds,
                key,
                budget,
            )
            spent = picking.sample(*self._arguments, *working)
            room = int(sizes[0, 0])
        if spent >= 0 and recipe.induced_by is not None:
            sizes[:, 1] = 0
            sizes[-1, 1] = edges = self._induce(scratch, recipe.induced_by, int(sizes[-1, 0]))
            spent = edges if edges < 0 else picking.OVER if spent + edges * recipe.edge_cost > limit else spent
        if spent == picking.DAMAGED:
            raise adjacency.damaged()
        return None if spent == picking.OVER else sizes

    def _induce(self, scratch: Scratch, graph: Adjacency, count: int) -> int:
        nodes = scratch.lists[0][:count]
        while (edges := picking.induce(graph.indptr, graph.indices, scratch.local, nodes, *scratch.lists[1:])) == (
            picking.GROW
        ):
            scratch.grow(scratch.room)
        scratch.lists[0][:count] = nodes
        return edges


def gather(array: Array, ids: Array) -> Array:
    """``array[ids]``, in recycled memory."""
    out = arena.empty((len(ids), *array.shape[1:]), array.dtype)
    ids = np.require(ids, np.int64, ("C", "A", "W"))
    if not gather_rows(ids, address_of(out), address_of(array), array.strides[0], array[:1].nbytes, len(array)):
        raise IndexError(f"An id is out of range for an array of {len(array)} rows.")
    return out
