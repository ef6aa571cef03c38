"""``Block`` and ``HeteroBlock``: one layer's edges, as a few arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stoker.common.dtypes import as_tensor
from stoker.device import copies
from stoker.errors import require
from stoker.graph.layers import Frame, Layer
from stoker.graph.recipe import Recipe, Role
from stoker.graph.schema import EdgeType

_SIDES: tuple[Role, Role] = ("inputs", "seeds")


@dataclass(eq=False, repr=False, slots=True)
class Block:
    """One layer's sampled edges. The arrays are NumPy's, or those of the loader's ``device``.

    The edges into ``dst_nodes[i]`` come from ``src_nodes[indices[indptr[i]:indptr[i + 1]]]``.

    Attributes:
        src_nodes: The sources' ids in the graph. They start with ``dst_nodes``.
        dst_nodes: The destinations' ids in the graph. They are the next block's sources.
        indptr: Where each destination's edges start in ``indices``.
        indices: For each edge, its source's place in ``src_nodes``.
        edge_ids: The edges' ids in the graph, or None unless the loader was asked for them.
        srcdata: In the first block, the loader's ``features`` by name.
        dstdata: In the last block, the loader's ``labels`` by name.
        edata: The loader's ``edge_features`` by name.
    """

    src_nodes: Any
    dst_nodes: Any
    indptr: Any
    indices: Any
    edge_ids: Any = None
    srcdata: dict[str, Any] = field(default_factory=dict)
    dstdata: dict[str, Any] = field(default_factory=dict)
    edata: dict[str, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays, data included."""
        return _nbytes(self.src_nodes, self.dst_nodes, *self.srcdata.values(), *self.dstdata.values(), *self._own())

    def _own(self) -> tuple[Any, ...]:
        """The arrays that concern its edges alone."""
        return self.indptr, self.indices, self.edge_ids, *self.edata.values()

    def to_dgl(self) -> Any:
        """A ``DGLBlock`` with the same data, and the global ids under ``dgl.NID`` and ``dgl.EID``."""
        src, dst, srcdata, dstdata = (
            {"_N": each} for each in (self.src_nodes, self.dst_nodes, self.srcdata, self.dstdata)
        )
        return HeteroBlock(src, dst, srcdata, dstdata, {("_N", "_E", "_N"): self}).to_dgl()

    def to_pyg(self) -> Any:
        """A ``Data`` over the source nodes, of which the first ``batch_size`` are the destinations."""
        from torch_geometric.data import Data

        data = {
            **_tensors({**self.dstdata, **self.srcdata}),
            **self._pyg_edges(),
            "n_id": _tensor(self.src_nodes).long(),
        }
        return Data.from_dict({**data, "num_nodes": len(self.src_nodes), "batch_size": len(self.dst_nodes)})

    def to_torch_sparse(self, values: Any = None) -> Any:
        """A CSR matrix with a row for each destination, so that ``matrix @ x`` sums over neighbours.

        ``values`` has one number for each edge and defaults to ones. Those of parallel edges are added up.
        """
        torch, entries = require("torch", "torch"), self._edge_index().flip(0)
        values = torch.ones(len(self.indices), device=entries.device) if values is None else _tensor(values)
        if values.device != entries.device and (move := copies.transfer_to(entries.device)):
            values = move(values)
        shape = (len(self.dst_nodes), len(self.src_nodes))
        matrix = torch.sparse_coo_tensor(entries, values, shape, check_invariants=False)
        return matrix.coalesce().to_sparse_csr()

    def _pyg_edges(self) -> dict[str, Any]:
        ids = {} if self.edge_ids is None else {"e_id": _tensor(self.edge_ids).long()}
        return {**_tensors(self.edata), "edge_index": self._edge_index(), **ids}

    def _edge_index(self) -> Any:
        torch = require("torch", "torch")
        targets = torch.repeat_interleave(_tensor(self.indptr).long().diff(), output_size=len(self.indices))
        return torch.stack([_tensor(self.indices).long(), targets])

    def __repr__(self) -> str:
        return (
            f"Block({len(self.src_nodes)} -> {len(self.dst_nodes)} nodes, {len(self.indices)} edges, "
            f"srcdata={list(self.srcdata)}, dstdata={list(self.dstdata)}, edata={list(self.edata)})"
        )


@dataclass(eq=False, repr=False, slots=True)
class HeteroBlock:
    """One layer's sampled edges in a heterogeneous graph.

    ``src_nodes``, ``dst_nodes``, ``srcdata`` and ``dstdata`` are those of :class:`Block`, in dicts by node type.

    Attributes:
        edges: For every edge type, a :class:`Block` from its source type to its destination type. Between two node
            types the sources do not start with the destinations, so convert the whole ``HeteroBlock`` to PyG.
    """

    src_nodes: dict[str, Any]
    dst_nodes: dict[str, Any]
    srcdata: dict[str, dict[str, Any]]
    dstdata: dict[str, dict[str, Any]]
    edges: dict[EdgeType, Block]

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays, data included."""
        tables = (self.src_nodes, self.dst_nodes, *self.srcdata.values(), *self.dstdata.values())
        own = [array for table in tables for array in table.values()]
        return _nbytes(*own) + sum(_nbytes(*block._own()) for block in self.edges.values())

    def to_dgl(self) -> Any:
        """A ``DGLBlock`` with the same data, and the global ids under ``dgl.NID`` and ``dgl.EID``."""
        from stoker.graph import dgl_internals

        def frame(count: int, data: dict[str, Any], ids: Any) -> Any:
            return dgl_internals.frame(count, _tensors(data), _tensor(ids))

        def csc(block: Block) -> tuple[Any, Any, Any]:
            indices = _tensor(block.indices)
            numbers = require("torch", "torch").arange(len(indices), dtype=indices.dtype, device=indices.device)
            return _tensor(block.indptr), indices, numbers

        ntypes, etypes = sorted(self.src_nodes), sorted(self.edges)  # As in every graph that DGL makes.
        blocks = [self.edges[name] for name in etypes]
        src, dst = (
            [frame(len(nodes[name]), data[name], nodes[name]) for name in ntypes]
            for nodes, data in ((self.src_nodes, self.srcdata), (self.dst_nodes, self.dstdata))
        )
        edges = [frame(len(each.indices), each.edata, each.edge_ids) for each in blocks]
        return dgl_internals.GraphMaker(ntypes, etypes, blocks=True).block(list(map(csc, blocks)), src, dst, edges)

    def to_pyg(self) -> Any:
        """A ``HeteroData`` over the source nodes. The first ``batch_size`` of each type are its destinations."""
        from torch_geometric.data import HeteroData

        out = HeteroData()
        for name, nodes in self.src_nodes.items():
            out[name].update(_tensors({**self.dstdata[name], **self.srcdata[name]}), n_id=_tensor(nodes).long())
            out[name].update(num_nodes=len(nodes), batch_size=len(self.dst_nodes[name]))
        for edge_type, block in self.edges.items():
            out[edge_type].update(block._pyg_edges())
        return out

    def __repr__(self) -> str:
        nodes = ", ".join(f"{len(own)} -> {len(self.dst_nodes[name])} {name}" for name, own in self.src_nodes.items())
        return f"HeteroBlock({nodes}; {sum(len(each.indices) for each in self.edges.values())} edges)"


def _nbytes(*arrays: Any) -> int:
    return sum(int(array.nbytes) for array in arrays if array is not None)


def _tensor(array: Any) -> Any:
    return None if array is None else as_tensor(array)


def _tensors(data: dict[str, Any]) -> dict[str, Any]:
    return {name: _tensor(each) for name, each in data.items()}


def blocks_of(recipe: Recipe, layers: list[Layer], data: dict[Frame, dict[str, Any]]) -> list[Any]:
    def block(at: int, layer: Layer, kind: int, src: int, dst: int) -> Block:
        edges = layer.indptr[kind], layer.indices[kind], layer.edge_ids[kind]
        return Block(layer.src[src], layer.dst[dst], *edges, {}, {}, data.get((at, "edges", kind), {}))

    def typed(at: int, layer: Layer) -> HeteroBlock:
        srcdata, dstdata = ([data.get((at, role, kind), {}) for kind in range(recipe.kinds)] for role in _SIDES)
        edges = schema.named([block(at, layer, kind, *ends) for kind, ends in enumerate(schema.ends)], edges=True)
        return HeteroBlock(*[*map(schema.named, (layer.src, layer.dst, srcdata, dstdata)), edges])

    if (schema := recipe.schema).is_typed:
        return [typed(at, layer) for at, layer in enumerate(layers)]
    blocks = [block(at, layer, 0, 0, 0) for at, layer in enumerate(layers)]
    blocks[0].srcdata, blocks[-1].dstdata = data.get((0, "inputs", 0), {}), data.get((len(blocks) - 1, "seeds", 0), {})
    return blocks
