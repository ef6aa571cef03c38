"""Every private name of DGL's that stoker uses. They are the same from 1.1 to 2.3.

``dgl.create_block`` and its feature setters check and copy so much that three blocks take longer than sampling them.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.graph.dgl_import import import_dgl

dgl = import_dgl()
_Column, _Frame = dgl.frame.Column, dgl.frame.Frame
_index, _FORMATS = dgl.heterograph_index, ["coo", "csr", "csc"]
DGLBlock = importlib.import_module("dgl.heterograph").DGLBlock  # The package has a function of that name too.


class GraphMaker:
    """Makes blocks or graphs of these types, which share the frames and arrays that it is given."""

    def __init__(self, ntypes: Sequence[str], etypes: Sequence[tuple[str, str, str]], *, blocks: bool) -> None:
        self._ends = [(ntypes.index(src), ntypes.index(dst) + len(ntypes) * blocks) for src, _, dst in etypes]
        self._metagraph = _metagraph(len(ntypes) * (1 + blocks), tuple(self._ends))
        self._tells_counts = len({end for ends in self._ends for end in ends}) == len(ntypes) * (1 + blocks)
        self._kind = DGLBlock if blocks else dgl.DGLGraph
        self._names = (list(ntypes), list(ntypes)) if blocks else list(ntypes), [name for _, name, _ in etypes]
        self._shared: dict[str, Any] | None = None
        """What DGL has worked out from the types."""

    def block(self, cscs: Sequence[tuple[Any, Any, Any]], src: list[Any], dst: list[Any], edges: list[Any]) -> Any:
        """Each edge type has ``indptr``, ``indices`` and the edges' numbers.

        DGL accepts an empty array for the numbers, but its CPU kernels then fail on some operations, such as GAT's.
        """
        nodes = src + dst
        relations = [
            _index.create_unitgraph_from_csr(2, nodes[a].num_rows, nodes[b].num_rows, *csc, _FORMATS, True)
            for (a, b), csc in zip(self._ends, cscs, strict=True)
        ]
        return self._joined(relations, nodes, edges)

    def graph(self, pairs: Sequence[Sequence[Any]], nodes: list[Any], edges: list[Any]) -> Any:
        relations = [
            _index.create_unitgraph_from_coo(1 + (a != b), nodes[a].num_rows, nodes[b].num_rows, *pair, _FORMATS)
            for (a, b), pair in zip(self._ends, pairs, strict=True)
        ]
        return self._joined(relations, nodes, edges)

    def _joined(self, relations: list[Any], nodes: list[Any], edges: list[Any]) -> Any:
        counts = None if self._tells_counts else dgl.utils.toindex([each.num_rows for each in nodes], "int64")
        whole = _index.create_heterograph_from_relations(self._metagraph, relations, counts)
        if self._shared is None:
            typed = vars(self._kind(whole, *self._names, nodes, edges))
            self._shared = {**typed, "_graph": None, "_node_frames": None, "_edge_frames": None}
        made = self._kind.__new__(self._kind)
        vars(made).update(self._shared, _graph=whole, _node_frames=nodes, _edge_frames=edges)
        return made


@functools.lru_cache(16)
def _metagraph(count: int, ends: tuple[tuple[int, int], ...]) -> Any:
    return dgl.graph_index.from_coo(count, [src for src, _ in ends], [dst for _, dst in ends], True)


def frame(rows: int, data: dict[str, Any], ids: Any) -> Any:
    """``data`` has tensors, or columns from ``selector``."""
    made = _Frame(num_rows=rows)
    for name, value in (data if ids is None else {**data, dgl.NID: ids}).items():
        made._columns[name] = value if isinstance(value, _Column) else _Column(value)
    return made


def batched_indices(indices: Any, batch_size: Any, drop_last: bool, shuffle: bool) -> Any:
    tensor = dgl.backend.tensor
    ids = {name: tensor(own) for name, own in indices.items()} if isinstance(indices, Mapping) else tensor(indices)
    return dgl.dataloading.dataloader.TensorizedDataset(ids, batch_size, drop_last, shuffle, False)


def structure_of(graph: Any) -> Any:
    """An object that is replaced whenever the graph's edges change."""
    return graph._graph


def columns(graph: Any) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Each node type's and edge type's. Reading ``ndata`` would set off the copies that ``graph.to`` has put off."""
    nodes, edges = (
        [
            {name: each for name, each in own._columns.items() if isinstance(each, _Column) and name != dgl.NID}
            for own in frames
        ]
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
