"""A graph's edges as the kernels read them, and the variants that out-edges and weights need."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.graph import arrays
from stoker.graph.arrays import Array, read_only
from stoker.graph.schema import Schema
from stoker.system.native import kernel

_CHUNK = 1 << 22


class Adjacency(NamedTuple):
    """CSC: the edges of row ``n`` are at positions ``indptr[n]`` to ``indptr[n + 1]``.

    A row is a destination, under one edge type after the other. ``indices`` counts within the sources' type, and
    ``edge_ids`` counts on through all edge types.
    """

    indptr: Array
    indices: Array
    edge_ids: Array
    max_degree: int
    cumulative: Array = read_only(np.empty(0))
    """Running sums of each row's weights, or empty for uniform sampling."""
    types: Schema | None = None

    @property
    def schema(self) -> Schema:
        return self.types or Schema.untyped(len(self.indptr) - 1, len(self.indices))

    @property
    def num_nodes(self) -> int:
        return self.schema.node_starts[-1]

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + self.edge_ids.nbytes + self.cumulative.nbytes

    def spans(self) -> list[slice]:
        """The positions of each edge type."""
        return list(itertools.starmap(slice, itertools.pairwise(self.indptr[self.schema.row_starts].tolist())))

    def rows(self) -> Array:
        """Each position's."""
        count = len(self.indptr) - 1
        return np.repeat(np.arange(count, dtype=arrays.id_dtype(count)), np.diff(self.indptr))

    def check_ids(self) -> None:
        schema = self.schema
        for span, (src, _), edges in zip(
            self.spans(), schema.ends, itertools.pairwise(schema.edge_starts), strict=True
        ):
            for ids, (low, high) in ((self.indices[span], (0, schema.node_counts[src])), (self.edge_ids[span], edges)):
                if ids.size and not low <= ids.min() <= ids.max() < high:
                    raise damaged()


def damaged() -> ValueError:
    return ValueError("The graph's arrays are damaged: they hold an id that is out of range. Build or save it again.")


def of(indptr: Array, indices: Array, edge_ids: Array, types: Schema | None = None) -> Adjacency:
    """Kernels check the ids that they load, but trust ``indptr``."""
    most = 0
    for start in range(0, len(indptr) - 1, _CHUNK):
        offsets = indptr[start : start + _CHUNK + 1]
        if (offsets[1:] < offsets[:-1]).any():
            raise damaged()
        most = max(most, int(np.diff(offsets).max()))
    if indptr[0] != 0 or not indptr[-1] == len(indices) == len(edge_ids):
        raise damaged()
    if types is not None and len(indptr) != types.row_starts[-1] + 1:
        raise damaged()
    return Adjacency(read_only(indptr), read_only(indices), read_only(edge_ids), most, types=types)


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


def from_edges(lists: Sequence[tuple[Array, Array]], schema: Schema) -> Adjacency:
    """From each edge type's sources and destinations, which must be in range."""
    rows, count = schema.row_starts[-1], schema.edge_starts[-1]
    sources = arrays.joined([src for src, _ in lists], arrays.id_dtype(max(schema.node_counts, default=0)))
    targets = arrays.joined([dst for _, dst in lists], arrays.id_dtype(rows), schema.row_starts)
    indptr, order = np.zeros(rows + 1, arrays.id_dtype(count)), np.empty(count, arrays.id_dtype(count))
    _sort(read_only(targets), indptr, order)
    return of(indptr, sources[order], order, schema)


def edge_lists(edges: Adjacency) -> list[tuple[Array, Array]]:
    """Each edge type's sources and destinations, in the order of the edges' ids."""
    edges.check_ids()
    src, dst = np.zeros((2, len(edges.indices)), edges.indices.dtype)
    rows = edges.rows()
    for span, first in zip(edges.spans(), edges.schema.row_starts, strict=False):
        src[edges.edge_ids[span]], dst[edges.edge_ids[span]] = edges.indices[span], rows[span] - first
    return [(src[span], dst[span]) for span in edges.spans()]


def turned(edges: Adjacency) -> Adjacency:
    """The same edges, grouped by their sources."""
    edges.check_ids()
    rows, firsts = edges.rows(), edges.schema.row_starts
    lists = [(rows[span] - first, edges.indices[span]) for span, first in zip(edges.spans(), firsts, strict=False)]
    result = from_edges(lists, edges.schema.turned())
    return result._replace(edge_ids=read_only(edges.edge_ids[result.edge_ids]))


@kernel
def _accumulate(indptr: Any, weights: Any) -> None:
    """Node by node: one sum over the whole graph would lose small weights."""
    for node in range(len(indptr) - 1):
        for at in range(indptr[node] + 1, indptr[node + 1]):
            weights[at] += weights[at - 1]


def weighted(edges: Adjacency, values: Sequence[Any], what: str) -> Adjacency:
    """Without the edges of weight 0, and with each row's others in ascending order.

    ``values`` has each edge type's weights, or None where they are all the same.
    """
    schema = edges.schema
    parts = [
        np.ones(count) if own is None else arrays.weights(own, count, what, schema.unit(number, edges=True))
        for number, (own, count) in enumerate(zip(values, schema.edge_counts, strict=True))
    ]
    edges.check_ids()
    weights, targets = arrays.joined(parts, np.dtype(np.float64))[edges.edge_ids], edges.rows()
    kept = np.flatnonzero(weights)
    kept = kept[np.argsort(weights[kept], kind="stable")]
    indptr, order = np.zeros_like(edges.indptr), np.empty(len(kept), edges.indptr.dtype)
    _sort(read_only(targets[kept]), indptr, order)
    kept = kept[order]
    result = of(indptr, edges.indices[kept], edges.edge_ids[kept], schema)
    cumulative = weights[kept] / max(1.0, weights.max(initial=0.0) / 2.0**900)  # The sums must stay finite.
    _accumulate(result.indptr, cumulative)
    return result._replace(cumulative=read_only(cumulative))
