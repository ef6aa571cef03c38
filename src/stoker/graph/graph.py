"""``Graph``: a directed graph in CSC form, with arrays of data for its nodes and edges."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.common.checks import check_count
from stoker.graph import adjacency, arrays, ogb, peers, store
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import Array
from stoker.system import limits


class Graph:
    """Make one with a ``from_`` method or ``load``.

    The edges into node ``n`` come from ``indices[indptr[n]:indptr[n + 1]]``. ``edge_ids`` gives each one's place in
    the list that the graph was made from, which is also its row in ``edge_data``. Data is shared, not copied.
    """

    def __init__(self, edges: Adjacency, node_data: Any = None, edge_data: Any = None) -> None:
        if not isinstance(edges, Adjacency):
            raise TypeError("Make a graph with Graph.from_edges(src, dst), another from_ method, or Graph.load.")
        self._edges = {"in": edges}
        self.node_data = arrays.table(node_data, self.num_nodes, "node_data", "nodes")
        self.edge_data = arrays.table(edge_data, self.num_edges, "edge_data", "edges")

    @classmethod
    def from_edges(
        cls,
        src: Any,
        dst: Any,
        num_nodes: int | None = None,
        node_data: Mapping[str, Any] | None = None,
        edge_data: Mapping[str, Any] | None = None,
    ) -> Graph:
        """Edge ``i`` goes from ``src[i]`` to ``dst[i]``. The node count defaults to the rows of ``node_data``, or
        without that to the largest id plus one."""
        src, dst = arrays.integers(src, "src"), arrays.integers(dst, "dst")
        if len(src) != len(dst):
            raise ValueError(f"src has {len(src)} ids and dst {len(dst)}, but each edge needs one of both.")
        if num_nodes is None:
            num_nodes = _rows_of(node_data) or 1 + max(int(src.max(initial=0)), int(dst.max(initial=0))) - (
                not len(src)
            )
        check_count("num_nodes", num_nodes, 0)
        _check_size(int(num_nodes))
        dtype = arrays.id_dtype(num_nodes)
        src, dst = arrays.in_range(src, num_nodes, "src", dtype), arrays.in_range(dst, num_nodes, "dst", dtype)
        return cls(adjacency.from_edges(src, dst, int(num_nodes)), node_data, edge_data)

    @classmethod
    def from_scipy(cls, matrix: Any, node_data: Mapping[str, Any] | None = None) -> Graph:
        """Entry ``(i, j)`` is an edge from ``i`` to ``j``. The values become ``edge_data["weight"]``."""
        if not hasattr(matrix, "tocoo"):
            raise TypeError(f"from_scipy takes a scipy.sparse matrix, not a {type(matrix).__name__}.")
        if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"An adjacency matrix must be square, but this one has shape {matrix.shape}.")
        entries = matrix.tocoo()
        return cls.from_edges(entries.row, entries.col, matrix.shape[0], node_data, {"weight": entries.data})

    @classmethod
    def from_dgl(cls, graph: Any) -> Graph:
        """With its ``ndata`` and ``edata``. A graph on a GPU is copied to the host."""
        src, dst = peers.dgl_edges(graph)
        host = graph.cpu()
        return cls.from_edges(src, dst, graph.num_nodes(), dict(host.ndata), dict(host.edata))

    @classmethod
    def from_pyg(cls, data: Any) -> Graph:
        """With its node and edge attributes that are arrays."""
        src, dst = peers.pyg_edges(data)
        return cls.from_edges(src, dst, data.num_nodes, *peers.pyg_arrays(data))

    @classmethod
    def from_ogb(cls, folder: str | os.PathLike[str], undirected: bool | None = None) -> Graph:
        """From a downloaded node-prediction dataset, or its ``raw`` folder.

        ``undirected`` adds each edge's reverse. By default it does so where OGB does, going by the folder's name.
        """
        return cls.from_edges(*ogb.read(Path(folder).expanduser(), undirected))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """An interrupted save leaves the graph that was there before."""
        node_data = arrays.table(self.node_data, self.num_nodes, "node_data", "nodes")
        edge_data = arrays.table(self.edge_data, self.num_edges, "edge_data", "edges")
        store.save(Path(folder).expanduser(), self._edges["in"], node_data, edge_data)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Graph:
        """Every array is memory-mapped, read-only."""
        return cls(*store.load(Path(folder).expanduser()))

    @property
    def indptr(self) -> Array:
        return self._edges["in"].indptr

    @property
    def indices(self) -> Array:
        return self._edges["in"].indices

    @property
    def edge_ids(self) -> Array:
        return self._edges["in"].edge_ids

    @property
    def num_nodes(self) -> int:
        return len(self.indptr) - 1

    @property
    def num_edges(self) -> int:
        return len(self.indices)

    def _adjacency(self, edge_dir: str) -> Adjacency:
        if edge_dir not in ("in", "out"):
            raise ValueError(f'edge_dir must be "in" or "out", not {edge_dir!r}.')
        if edge_dir not in self._edges:
            self._edges[edge_dir] = adjacency.turned(self._edges["in"])
        return self._edges[edge_dir]

    def __repr__(self) -> str:
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"node_data={list(self.node_data)}, edge_data={list(self.edge_data)})"
        )


def _rows_of(node_data: Any) -> int:
    values = node_data.values() if isinstance(node_data, Mapping) else ()
    shapes = [each.shape if hasattr(each, "shape") else (len(each),) for each in values if hasattr(each, "__len__")]
    return next((int(shape[0]) for shape in shapes if len(shape)), 0)


def _check_size(num_nodes: int) -> None:
    if num_nodes * 8 > limits.memory_budget().limit:
        raise ValueError(
            f"Ids up to {num_nodes - 1} need an index of {num_nodes} nodes, which does not fit in memory. "
            "If the ids have gaps, number them from 0 first, as numpy.unique(..., return_inverse=True) does."
        )
