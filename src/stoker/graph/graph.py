"""``Graph``: a directed graph in CSC form, with arrays of data for its nodes and edges."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.common.checks import check_choice, check_count
from stoker.graph import adjacency, arrays, ogb, peers, store
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import Array
from stoker.graph.schema import EdgeType, Schema
from stoker.system import limits


class Graph:
    """A directed graph with data for its nodes and edges. Make one with a ``from_`` method or :meth:`load`.

    The edges are held in compressed sparse column (CSC) form, in int32 where that fits: those into node ``n`` come from
    ``indices[indptr[n]:indptr[n + 1]]``. In a heterogeneous graph these arrays hold one edge type after the other.
    Data is shared with the arrays that you pass, and all workers use one copy.

    Attributes:
        node_data: Arrays by name, with a row for each node. A heterogeneous graph has such a dict for each type.
        edge_data: The same for edges, in the order in which you gave them.
    """

    def __init__(self, edges: Adjacency, node_data: Any = None, edge_data: Any = None) -> None:
        if not isinstance(edges, Adjacency):
            raise TypeError("Make a graph with Graph.from_edges(src, dst), another from_ method, or Graph.load.")
        self._edges = {"in": edges}
        self.node_data: dict[Any, Any] = edges.schema.named(_tables(edges.schema, node_data, "node_data"))
        self.edge_data: dict[Any, Any] = edges.schema.named(_tables(edges.schema, edge_data, "edge_data"), edges=True)

    @classmethod
    def from_edges(
        cls,
        src: Any,
        dst: Any,
        num_nodes: int | None = None,
        node_data: Mapping[str, Any] | None = None,
        edge_data: Mapping[str, Any] | None = None,
    ) -> Graph:
        """Make a homogeneous graph in which edge ``i`` goes from ``src[i]`` to ``dst[i]``.

        Args:
            src: Node ids, as an array, a tensor or a list. An id that is out of range or no integer is refused.
            dst: As many node ids.
            num_nodes: By default the number of rows in ``node_data``, or without that the largest id plus one.
            node_data: Arrays by name, with a row for each node.
            edge_data: Arrays by name, with a row for each edge.
        """
        edges = adjacency_of(
            {(None, None, None): (src, dst)}, {None: _rows_of(node_data) if num_nodes is None else num_nodes}
        )
        return cls(edges, node_data, edge_data)

    @classmethod
    def from_edge_types(
        cls,
        edges: Mapping[EdgeType, Any],
        num_nodes: Mapping[str, int] | None = None,
        node_data: Mapping[str, Mapping[str, Any]] | None = None,
        edge_data: Mapping[Any, Mapping[str, Any]] | None = None,
    ) -> Graph:
        """Make a heterogeneous graph.

        The nodes and edges of each type are numbered from 0, and a type may have none. Wherever an edge type is asked
        for later, its middle name will do if no other type has that name.

        Args:
            edges: A dict from each ``(source type, name, destination type)`` to ``(src, dst)``.
            num_nodes: A count for each node type, with the default of :meth:`from_edges`.
            node_data: For each node type, arrays by name.
            edge_data: For each edge type, arrays by name.
        """
        for what, given in (("edges", edges), ("num_nodes", num_nodes or {}), ("node_data", node_data or {})):
            if not isinstance(given, Mapping):
                raise TypeError(f"{what} must be a dict by type, not a {type(given).__name__}.")
        for name in edges:
            if not isinstance(name, tuple) or len(name) != 3 or not all(isinstance(each, str) for each in name):
                raise TypeError(f'An edge type must be three strings, as in ("user", "buys", "item"), not {name!r}.')
        counts: dict[Any, Any] = dict.fromkeys(name for src, _, dst in edges for name in (src, dst))
        counts.update({name: _rows_of(data) for name, data in (node_data or {}).items()})
        counts.update(num_nodes or {})
        if not counts or not all(isinstance(name, str) for name in counts):
            raise TypeError(f"A graph needs at least one node type, and each must be a string; got {list(counts)}.")
        return cls(adjacency_of(edges, counts), node_data, edge_data)

    @classmethod
    def from_scipy(cls, matrix: Any, node_data: Mapping[str, Any] | None = None) -> Graph:
        """Make a graph of a square sparse matrix, whose entry ``(i, j)`` is an edge from ``i`` to ``j``.

        The values become ``edge_data["weight"]``.
        """
        if not hasattr(matrix, "tocoo"):
            raise TypeError(f"from_scipy takes a scipy.sparse matrix, not a {type(matrix).__name__}.")
        if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
            raise ValueError(f"An adjacency matrix must be square, but this one has shape {matrix.shape}.")
        entries = matrix.tocoo()
        return cls.from_edges(entries.row, entries.col, matrix.shape[0], node_data, {"weight": entries.data})

    @classmethod
    def from_dgl(cls, graph: Any) -> Graph:
        """Make a graph of a ``DGLGraph``, with its ``ndata`` and ``edata``. One on a GPU is copied to the host."""
        edges, host = peers.dgl_edges(graph), graph.cpu()
        if len(graph.ntypes) == len(graph.etypes) == 1:
            src, dst = edges[graph.canonical_etypes[0]]
            return cls.from_edges(src, dst, graph.num_nodes(), dict(host.ndata), dict(host.edata))
        node_data = {name: dict(host.nodes[name].data) for name in graph.ntypes}
        edge_data = {name: dict(host.edges[name].data) for name in edges}
        return cls(adjacency_of(edges, peers.dgl_counts(graph)), node_data, edge_data)

    @classmethod
    def from_pyg(cls, data: Any) -> Graph:
        """Make a graph of a ``Data`` or a ``HeteroData``, with those of its attributes that are arrays."""
        edges = adjacency_of(peers.pyg_edges(data), peers.pyg_counts(data))
        node_data, edge_data = peers.pyg_arrays(data)
        return cls(edges, edges.schema.named(node_data), edges.schema.named(edge_data, edges=True))

    @classmethod
    def from_ogb(cls, folder: str | os.PathLike[str], undirected: bool | None = None) -> Graph:
        """Read a downloaded, homogeneous ``ogbn-`` dataset in CSV or binary form, without the ``ogb`` package.

        ``node_data`` gets ``feat``, ``label``, other node files such as ``year``, and ``train_mask``, ``valid_mask``
        and ``test_mask``. In a CSV file, titles, a header and ``#`` comments above the numbers are skipped. A row that
        is not numbers, and a column of pandas' row numbers, are refused.

        Args:
            folder: The dataset's folder, or the ``raw`` folder in it.
            undirected: Whether to add each edge's reverse. By default it does so where OGB does: if the folder's name
                contains ``products`` or ``proteins``.
        """
        return cls.from_edges(*ogb.read(Path(folder).expanduser(), undirected))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the graph and its data into a folder. An interrupted save leaves the graph that was there before."""
        store.save(Path(folder).expanduser(), self._edges["in"], self._tables("node_data"), self._tables("edge_data"))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Graph:
        """Open what :meth:`save` wrote. Every array is memory-mapped and read-only, so the graph may exceed RAM."""
        edges, node_data, edge_data = store.load(Path(folder).expanduser())
        return cls(edges, edges.schema.named(node_data), edges.schema.named(edge_data, edges=True))

    def edges(self, edge_type: EdgeType | str | None = None) -> tuple[Array, Array]:
        """Return ``(src, dst)`` in the order of the edges' ids. With several edge types, name one."""
        schema = self._types
        if edge_type is None and len(schema.edges) != 1:
            raise TypeError(f"edges() needs one of the graph's edge types, which are {list(schema.edges)}.")
        number = 0 if edge_type is None else schema.edge_type(edge_type, "edge_type")
        return adjacency.edge_lists(self._edges["in"])[number]

    @property
    def node_types(self) -> dict[str, int]:
        """The number of nodes of each type. It is empty for a homogeneous graph."""
        return dict(self._types.nodes) if self._types.is_typed else {}

    @property
    def edge_types(self) -> dict[EdgeType, int]:
        """The number of edges of each type. It is empty for a homogeneous graph."""
        return dict(self._types.edges) if self._types.is_typed else {}

    @property
    def indptr(self) -> Array:
        """Where each destination's edges start in ``indices``."""
        return self._edges["in"].indptr

    @property
    def indices(self) -> Array:
        """The edges' sources, grouped by destination."""
        return self._edges["in"].indices

    @property
    def edge_ids(self) -> Array:
        """For each entry of ``indices``, the edge's place in the list that you gave, and its row in ``edge_data``."""
        return self._edges["in"].edge_ids

    @property
    def num_nodes(self) -> int:
        """The number of nodes, of all types."""
        return self._edges["in"].num_nodes

    @property
    def num_edges(self) -> int:
        """The number of edges, of all types."""
        return len(self.indices)

    @property
    def _types(self) -> Schema:
        return self._edges["in"].schema

    def _tables(self, name: str) -> store.Tables:
        return _tables(self._types, getattr(self, name), name)

    def _adjacency(self, edge_dir: str) -> Adjacency:
        check_choice("edge_dir", edge_dir, ("in", "out"))
        if edge_dir not in self._edges:
            self._edges[edge_dir] = adjacency.turned(self._edges["in"])
        return self._edges[edge_dir]

    def __repr__(self) -> str:
        if self._types.is_typed:
            return f"Graph(node_types={self.node_types}, edge_types={self.edge_types})"
        return (
            f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"node_data={list(self.node_data)}, edge_data={list(self.edge_data)})"
        )


def adjacency_of(edges: Mapping[Any, Any], counts: Mapping[Any, int | None]) -> Adjacency:
    """From each edge type's sources and destinations. A node count that is None is the largest id plus one."""
    lists, largest = {}, dict.fromkeys(counts, -1)
    for name, pair in edges.items():
        of_type = f" of {name}" * (len(edges) > 1)
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"The edges{of_type} must be (src, dst), or an array of shape (2, edges).")
        src, dst = lists[name] = arrays.integers(pair[0], f"src{of_type}"), arrays.integers(pair[1], f"dst{of_type}")
        if len(src) != len(dst):
            raise ValueError(f"src{of_type} has {len(src)} ids and dst {len(dst)}, but each edge needs one of both.")
        for kind, ids in ((name[0], src), (name[2], dst)):
            if counts[kind] is None and len(ids):
                largest[kind] = max(largest[kind], int(ids.max()), 0)
    for kind, count in counts.items():
        check_count("num_nodes" + f"[{kind!r}]" * (kind is not None), 0 if count is None else count, 0)
    nodes = {kind: largest[kind] + 1 if count is None else int(count) for kind, count in counts.items()}
    _check_size(max(nodes.values()))
    schema = Schema(nodes, {name: len(src) for name, (src, _) in lists.items()})
    dtype = arrays.id_dtype(max(nodes.values()))

    def checked(name: Any, end: int, kind: int) -> Array:
        what = ("src", "dst")[end] + f" of {name}" * (len(edges) > 1)
        return arrays.in_range(lists[name][end], schema.node_counts[kind], what, dtype, schema.unit(kind))

    pairs = zip(lists, schema.ends, strict=True)
    return adjacency.from_edges([(checked(name, 0, src), checked(name, 1, dst)) for name, (src, dst) in pairs], schema)


def _tables(schema: Schema, data: Any, what: str) -> store.Tables:
    on_edges = what == "edge_data"
    given = {} if data is None else schema.numbered(data, what, edges=on_edges)
    return [
        arrays.table(
            given.get(at), count, what + f"[{name!r}]" * schema.is_typed, f"{schema.unit(at, edges=on_edges)}s"
        )
        for at, (name, count) in enumerate((schema.edges if on_edges else schema.nodes).items())
    ]


def _rows_of(node_data: Any) -> int | None:
    values = node_data.values() if isinstance(node_data, Mapping) else ()
    shapes = [each.shape if hasattr(each, "shape") else (len(each),) for each in values if hasattr(each, "__len__")]
    return next((int(shape[0]) for shape in shapes if len(shape)), 0) or None


def _check_size(num_nodes: int) -> None:
    if num_nodes * 8 > limits.memory_budget().limit:
        raise ValueError(
            f"Ids up to {num_nodes - 1} need an index of {num_nodes} nodes, which does not fit in memory. "
            "If the ids have gaps, number them from 0 first, as numpy.unique(..., return_inverse=True) does."
        )
