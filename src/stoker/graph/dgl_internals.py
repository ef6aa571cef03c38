"""Every private name of DGL's that stoker uses. They are the same from 1.1 to 2.3.

``dgl.create_block`` and its feature setters check and copy so much that three blocks take longer than sampling them.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from stoker.graph.dgl_import import import_dgl

dgl = import_dgl()
_Column, _Frame = dgl.frame.Column, dgl.frame.Frame
DGLBlock = importlib.import_module("dgl.heterograph").DGLBlock  # The package has a function of that name too.


@functools.cache
def _metagraph() -> Any:
    return dgl.graph_index.from_coo(2, [0], [1], True)


def block(csc: tuple[Any, Any, Any], src: Any, dst: Any, edges: Any, ntype: str = "_N", etype: str = "_E") -> Any:
    """A block that shares these frames and arrays: ``indptr``, ``indices`` and the edges' numbers.

    DGL accepts an empty array for the numbers, but its CPU kernels then fail on some operations, such as GAT's.
    """
    index, formats = dgl.heterograph_index, ["coo", "csr", "csc"]
    relation = index.create_unitgraph_from_csr(2, src.num_rows, dst.num_rows, *csc, formats, True)
    whole = index.create_heterograph_from_relations(_metagraph(), [relation], None)
    return DGLBlock(whole, ([ntype], [ntype]), [etype], [src, dst], [edges])


def frame(rows: int, data: dict[str, Any], ids: Any) -> Any:
    """``data`` has tensors, or columns from ``selector``."""
    made = _Frame(num_rows=rows)
    for name, value in (data if ids is None else {**data, dgl.NID: ids}).items():
        made._columns[name] = value if isinstance(value, _Column) else _Column(value)
    return made


def structure_of(graph: Any) -> Any:
    """An object that is replaced whenever the graph's edges change."""
    return graph._graph


def columns(graph: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The nodes' and the edges'. Reading ``ndata`` instead would set off the copies that ``graph.to`` has put off."""
    nodes, edges = (
        {name: each for name, each in frames[0]._columns.items() if isinstance(each, _Column) and name != dgl.NID}
        for frames in (graph._node_frames, graph._edge_frames)
    )
    return nodes, edges


def stored(column: Any) -> Any:
    """The column's tensor where it is now, even if it is marked for another device."""
    if column.index is None and column.deferred_dtype is None:
        return column.storage
    # A subgraph's rows are gathered once and kept by the column, as when the script reads them.
    device, column.device = column.device, None
    try:
        return column.data
    finally:
        column.device = device


class _Selection(_Column):  # type: ignore[misc,valid-type]
    """Rows that are gathered when first read, as DGL's are, but by a faster function."""

    index: Any
    gather: Callable[[], Any] | None = None

    @property
    def data(self) -> Any:
        gather = self.__dict__.pop("gather", None)
        if gather is not None and self.index is not None:
            self.storage, self.index = gather(), None
        return super().data

    @data.setter
    def data(self, value: Any) -> None:
        _Column.data.fset(self, value)

    def clone(self) -> Any:
        """``block.to`` and ``local_scope`` clone every column."""
        column = _Selection(self.storage, self.scheme, self.index, self.device, self.deferred_dtype)
        if self.index is not None:
            column.gather = self.gather
        return column


def selector(tensor: Any, device: Any) -> Callable[[Any, Callable[[], Any]], Any]:
    """``select(ids, gather)`` is a column that will have those rows of ``tensor``, on ``device``.

    Those of a host tensor come from ``gather``.
    """
    scheme, on_host = dgl.frame.infer_scheme(tensor), tensor.is_cpu
    target: Any = None if tensor.device == device else (device, {})

    def select(ids: Any, gather: Callable[[], Any]) -> Any:
        column = _Selection(tensor, scheme, ids, target)
        column.gather = gather if on_host else None
        return column

    return select
