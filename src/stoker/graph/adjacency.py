"""A graph's edges as the kernels read them, and the variants that out-edges and weights need."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from stoker.graph import arrays
from stoker.graph.arrays import Array, read_only
from stoker.system.native import kernel

_CHUNK = 1 << 22


class Adjacency(NamedTuple):
    """CSC: the edges into node ``n`` are at positions ``indptr[n]`` to ``indptr[n + 1]``."""

    indptr: Array
    indices: Array
    edge_ids: Array
    max_degree: int
    cumulative: Array = read_only(np.empty(0))
    """Running sums of each node's weights, or empty for uniform sampling."""

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + self.edge_ids.nbytes + self.cumulative.nbytes

    def targets(self) -> Array:
        return np.repeat(np.arange(self.num_nodes, dtype=self.indices.dtype), np.diff(self.indptr))

    def check_ids(self) -> None:
        for ids, count in ((self.indices, self.num_nodes), (self.edge_ids, len(self.edge_ids))):
            if ids.size and not 0 <= ids.min() <= ids.max() < count:
                raise damaged()


def damaged() -> ValueError:
    return ValueError("The graph's arrays are damaged: they hold an id that is out of range. Build or save it again.")


def of(indptr: Array, indices: Array, edge_ids: Array) -> Adjacency:
    """Kernels check the ids that they load, but trust ``indptr``."""
    most = 0
    for start in range(0, len(indptr) - 1, _CHUNK):
        offsets = indptr[start : start + _CHUNK + 1]
        if (offsets[1:] < offsets[:-1]).any():
            raise damaged()
        most = max(most, int(np.diff(offsets).max()))
    if indptr[0] != 0 or not indptr[-1] == len(indices) == len(edge_ids):
        raise damaged()
    return Adjacency(read_only(indptr), read_only(indices), read_only(edge_ids), most)


@kernel
def _sort(targets: Any, indptr: Any, order: Any) -> None:
    """A stable counting sort."""
    for edge in range(len(targets)):
        indptr[targets[edge]] += 1
    for node in range(1, len(indptr)):
        indptr[node] += indptr[node - 1]
    for edge in range(len(targets) - 1, -1, -1):
        indptr[targets[edge]] -= 1
        order[indptr[targets[edge]]] = edge


def from_edges(sources: Array, targets: Array, num_nodes: int) -> Adjacency:
    dtype = arrays.id_dtype(len(targets))
    indptr, order = np.zeros(num_nodes + 1, dtype), np.empty(len(targets), dtype)
    _sort(read_only(targets), indptr, order)
    return of(indptr, sources[order], order)


def turned(edges: Adjacency) -> Adjacency:
    """The same edges, grouped by their sources."""
    edges.check_ids()
    result = from_edges(edges.targets(), edges.indices, edges.num_nodes)
    return result._replace(edge_ids=read_only(edges.edge_ids[result.edge_ids]))


@kernel
def _accumulate(indptr: Any, weights: Any) -> None:
    """Node by node: one sum over the whole graph would lose small weights."""
    for node in range(len(indptr) - 1):
        for at in range(indptr[node] + 1, indptr[node + 1]):
            weights[at] += weights[at - 1]


def weighted(edges: Adjacency, values: Any, what: str) -> Adjacency:
    """Without the edges of weight 0, and with each node's others in ascending order."""
    given = arrays.rows(values, len(edges.indices), what, "edges")
    if given.size != len(given) or (given.dtype.kind not in "biuf" and given.dtype.name != "bfloat16"):
        raise ValueError(f"{what} must hold one number for each edge, but is {given.dtype} of shape {given.shape}.")
    weights = given.reshape(-1).astype(np.float64)
    if (bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))).size:
        raise ValueError(f"{what} must be finite and not negative, but edge {bad[0]} has {weights[bad[0]]}.")
    edges.check_ids()
    weights, targets = weights[edges.edge_ids], edges.targets()
    kept = np.flatnonzero(weights)
    kept = kept[np.argsort(weights[kept], kind="stable")]
    indptr, order = np.zeros_like(edges.indptr), np.empty(len(kept), edges.indptr.dtype)
    _sort(read_only(targets[kept]), indptr, order)
    kept = kept[order]
    result = of(indptr, edges.indices[kept], edges.edge_ids[kept])
    cumulative = weights[kept] / max(1.0, weights.max(initial=0.0) / 2.0**900)  # The sums must stay finite.
    _accumulate(result.indptr, cumulative)
    return result._replace(cumulative=read_only(cumulative))
