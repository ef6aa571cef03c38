"""``Block``: one layer's edges, as a few arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker.common.dtypes import as_tensor
from stoker.device import copies
from stoker.errors import require
from stoker.graph.recipe import Recipe
from stoker.graph.sampler import Sample


@dataclass(eq=False, repr=False, slots=True)
class Block:
    """The edges into ``dst_nodes[i]`` come from ``src_nodes[indices[indptr[i]:indptr[i + 1]]]``.

    ``src_nodes`` starts with ``dst_nodes``. The arrays are NumPy's, or those of the loader's ``device``.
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
        """Of all its arrays, data included."""
        ids = (self.src_nodes, self.dst_nodes, self.indptr, self.indices, self.edge_ids)
        data = (*self.srcdata.values(), *self.dstdata.values(), *self.edata.values())
        return sum(int(array.nbytes) for array in (*ids, *data) if array is not None)

    def to_dgl(self) -> Any:
        """A ``DGLBlock`` with the same data, and the global ids under ``dgl.NID`` and ``dgl.EID``."""
        from stoker.graph import dgl_internals

        frames = (
            dgl_internals.frame(count, {name: _tensor(each) for name, each in data.items()}, _tensor(ids))
            for count, data, ids in (
                (len(self.src_nodes), self.srcdata, self.src_nodes),
                (len(self.dst_nodes), self.dstdata, self.dst_nodes),
                (len(self.indices), self.edata, self.edge_ids),
            )
        )
        indices = _tensor(self.indices)
        numbers = require("torch", "torch").arange(len(indices), dtype=indices.dtype, device=indices.device)
        return dgl_internals.block((_tensor(self.indptr), indices, numbers), *frames)

    def to_pyg(self) -> Any:
        """A ``Data`` over the source nodes, of which the first ``batch_size`` are the destinations."""
        from torch_geometric.data import Data

        data = {name: _tensor(each) for name, each in {**self.dstdata, **self.srcdata, **self.edata}.items()}
        data.update(edge_index=self._edge_index(), n_id=_tensor(self.src_nodes).long())
        if self.edge_ids is not None:
            data["e_id"] = _tensor(self.edge_ids).long()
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

    def _edge_index(self) -> Any:
        torch = require("torch", "torch")
        targets = torch.repeat_interleave(_tensor(self.indptr).long().diff(), output_size=len(self.indices))
        return torch.stack([_tensor(self.indices).long(), targets])

    def __repr__(self) -> str:
        return (
            f"Block({len(self.src_nodes)} -> {len(self.dst_nodes)} nodes, {len(self.indices)} edges, "
            f"srcdata={list(self.srcdata)}, dstdata={list(self.dstdata)}, edata={list(self.edata)})"
        )


def _tensor(array: Any) -> Any:
    return None if array is None else as_tensor(array)


def cutter(recipe: Recipe) -> Callable[[Sample], tuple[Any, Any, list[Block]]]:
    """A function that cuts a sample's arrays into views, as ``(input_nodes, output_nodes, blocks)``."""
    gathered = [(column.name, column.role) for column in recipe.columns if column.array is not None]

    def cut(sample: Sample) -> tuple[Any, Any, list[Block]]:
        (words, seeds, *columns), sizes = sample.arrays, sample.sizes
        (count, first), (row, edges), blocks = sizes[0], sizes[-1], []
        ids = len(words) - edges
        sources, dst = ids - edges * recipe.edge_ids, words[:count]
        for nodes, last in sizes[1:]:
            src, edge_ids = words[:nodes], words[ids + first : ids + last] if recipe.edge_ids else None
            blocks.append(
                Block(src, dst, words[row : row + count + 1], words[sources + first : sources + last], edge_ids)
            )
            row, count, first, dst = row + count + 1, nodes, last, src
        for (name, role), column in zip(gathered, columns, strict=False):
            if role == "inputs":
                blocks[-1].srcdata[name] = column
            elif role == "seeds":
                blocks[0].dstdata[name] = column
            else:
                for hop, block in enumerate(blocks):
                    block.edata[name] = column[sizes[hop][1] : sizes[hop + 1][1]]
        return dst, seeds, blocks[::-1]

    return cut
