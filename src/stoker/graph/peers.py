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


def dgl_edges(graph: Any) -> tuple[Any, Any]:
    """Sources and destinations, in the order of the edges' ids."""
    if type(graph).__name__ == "DistGraph":
        raise refusal("distributed graphs (DistGraph)", "DGL's own loader")
    if not _is(graph, "dgl", "DGLGraph"):
        raise TypeError(f"Expected a DGLGraph, not a {type(graph).__name__}.")
    if len(graph.ntypes) != 1 or len(graph.etypes) != 1:
        raise refusal(
            f"heterogeneous graphs (this one has node types {graph.ntypes} and edge types {graph.etypes})",
            "dgl.to_homogeneous or DGL's own loader",
        )
    src, dst = graph.edges(order="eid")
    return src, dst


def pyg_edges(data: Any) -> tuple[Any, Any]:
    kinds = {kind.__name__ for kind in type(data).__mro__}
    if "HeteroData" in kinds:
        raise refusal("heterogeneous graphs (HeteroData)", "to_homogeneous() or PyG's own loader")
    if "TemporalData" in kinds:
        raise refusal("temporal graphs (TemporalData)", "PyG's own loader")
    if isinstance(data, tuple):
        raise refusal("remote backends (a FeatureStore and a GraphStore)", "PyG's own loader")
    if not _is(data, "torch_geometric.data", "Data"):
        raise TypeError(f"Expected a torch_geometric.data.Data, not a {type(data).__name__}.")
    if (name := matrix_name(data)) is not None:
        rows, columns, _ = entries(data[name])
        return (columns, rows) if name == "adj_t" else (rows, columns)
    if data.edge_index is None:
        return [], []
    if tuple(data.edge_index.shape[:-1]) != (2,):
        raise ValueError(f"edge_index must have shape (2, edges), not {tuple(data.edge_index.shape)}.")
    return data.edge_index[0], data.edge_index[1]


def matrix_name(data: Any) -> str | None:
    """The sparse matrix that holds the edges, which PyG prefers to ``edge_index``."""
    return next((name for name in ("adj", "adj_t") if name in data), None)


def entries(matrix: Any) -> tuple[Any, Any, Any]:
    """Rows, columns and values of a torch sparse tensor or of torch-sparse's."""
    if not is_tensor(matrix):
        return tuple(matrix.coo())
    coo = matrix.to_sparse_coo().coalesce()
    return coo.indices()[0], coo.indices()[1], coo.values()


def pyg_attributes(data: Any) -> tuple[list[str], list[str]]:
    names = [name for name in data.to_dict() if name not in STRUCTURE]
    return list(filter(data.is_node_attr, names)), list(filter(data.is_edge_attr, names))


def pyg_arrays(data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    node_data, edge_data = (
        {name: _rows_first(data, name) for name in names if is_tensor(data[name]) or type(data[name]) is np.ndarray}
        for names in pyg_attributes(data)
    )
    if (name := matrix_name(data)) is not None and (values := entries(data[name])[2]) is not None:
        edge_data.setdefault("weight", values)
    return node_data, edge_data


def _rows_first(data: Any, name: str) -> Any:
    axis = data.__cat_dim__(name, data[name])
    return data[name].swapaxes(0, axis) if axis else data[name]
