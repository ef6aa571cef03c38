"""Read the edges and data out of DGL's and PyG's graphs, and refuse the kinds that stoker cannot sample."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from stoker.transport.tensors import is_tensor

STRUCTURE = ("edge_index", "adj_t", "adj", "num_nodes")
"""The attributes of a PyG ``Data`` that are the graph itself."""


def refusal(what: str, instead: str) -> NotImplementedError:
    return NotImplementedError(f"stoker does not support {what}. Use {instead} for that.")


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def dgl_edges(graph: Any) -> dict[Any, tuple[Any, Any]]:
    """Each edge type's sources and destinations, in the order of the edges' ids."""
    if type(graph).__name__ == "DistGraph":
        raise refusal("distributed graphs (DistGraph)", "DGL's own loader")
    if not _is(graph, "dgl", "DGLGraph"):
        raise TypeError(f"Expected a DGLGraph, not a {type(graph).__name__}.")
    if graph.is_block:
        raise refusal("sampling from a block", "dgl.block_to_graph")
    return {name: graph.edges(order="eid", etype=name) for name in graph.canonical_etypes}


def dgl_counts(graph: Any) -> dict[str, int]:
    return {name: graph.num_nodes(name) for name in graph.ntypes}


def is_hetero(data: Any) -> bool:
    return _is(data, "torch_geometric.data", "HeteroData")


def pyg_edges(data: Any) -> dict[Any, tuple[Any, Any]]:
    if _is(data, "torch_geometric.data", "TemporalData"):
        raise refusal("temporal graphs (TemporalData)", "PyG's own loader")
    if isinstance(data, tuple):
        raise refusal("remote backends (a FeatureStore and a GraphStore)", "PyG's own loader")
    if not _is(data, "torch_geometric.data", "Data") and not is_hetero(data):
        raise TypeError(f"Expected a torch_geometric.data.Data or HeteroData, not a {type(data).__name__}.")
    stores = data.edge_items() if is_hetero(data) else [((None, None, None), data)]
    return {name: _edges_of(store) for name, store in stores}


def _edges_of(store: Any) -> tuple[Any, Any]:
    if (name := matrix_name(store)) is not None:
        rows, columns, _ = entries(store[name])
        return (columns, rows) if name == "adj_t" else (rows, columns)
    if (edge_index := getattr(store, "edge_index", None)) is None:
        return [], []
    if tuple(edge_index.shape[:-1]) != (2,):
        raise ValueError(f"edge_index must have shape (2, edges), not {tuple(edge_index.shape)}.")
    return edge_index[0], edge_index[1]


def pyg_counts(data: Any) -> dict[Any, int]:
    if not is_hetero(data):
        return {None: data.num_nodes or 0}
    linked = [end for src, _, dst in data.edge_types for end in (src, dst)]
    # Merely looking up a type makes an empty store for it.
    found = {name: store.num_nodes if len(store) or name in linked else 0 for name, store in data.node_items()}
    unknown = [name for name in (*found, *linked) if found.get(name) is None]
    if unknown or not found:
        which = f"how many {unknown[0]!r} nodes it has" if unknown else "any node type"
        raise ValueError(f"The HeteroData does not tell {which}. Set data[node_type].num_nodes.")
    return found


def matrix_name(store: Any) -> str | None:
    """The sparse matrix that holds the edges, which PyG prefers to ``edge_index``."""
    return next((name for name in ("adj", "adj_t") if name in store), None)


def entries(matrix: Any) -> tuple[Any, Any, Any]:
    """Rows, columns and values of a torch sparse tensor or of torch-sparse's."""
    if not is_tensor(matrix):
        return tuple(matrix.coo())
    coo = matrix.to_sparse_coo().coalesce()
    return coo.indices()[0], coo.indices()[1], coo.values()


def pyg_attributes(data: Any) -> tuple[list[list[str]], list[list[str]]]:
    """The names in each node store that follow the nodes, and those in each edge store that follow the edges."""
    return (
        [[name for name in store if name not in STRUCTURE and store.is_node_attr(name)] for store in data.node_stores],
        [[name for name in store if name not in STRUCTURE and store.is_edge_attr(name)] for store in data.edge_stores],
    )


def pyg_arrays(data: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    def table(store: Any, names: list[str]) -> dict[str, Any]:
        arrays = {name: store[name] for name in names if is_tensor(store[name]) or type(store[name]) is np.ndarray}
        axes = {name: data.__cat_dim__(name, array, store) for name, array in arrays.items()}
        return {name: array.swapaxes(0, axes[name]) if axes[name] else array for name, array in arrays.items()}

    on_nodes, on_edges = pyg_attributes(data)
    node_data, edge_data = list(map(table, data.node_stores, on_nodes)), list(map(table, data.edge_stores, on_edges))
    for store, own in zip(data.edge_stores, edge_data, strict=True):
        if (name := matrix_name(store)) is not None and (values := entries(store[name])[2]) is not None:
            own.setdefault("weight", values)
    return node_data, edge_data
