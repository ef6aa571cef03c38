"""Make PyG's own ``Data`` or ``HeteroData`` of a sample. A ``Data`` is the case of one node type and one edge type."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader.utils import index_select
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from stoker.device.transfer import Transfer
from stoker.graph import peers
from stoker.graph.dropin import tensor_of
from stoker.graph.recipe import Recipe
from stoker.graph.sampler import Sample

_NODE_FIELDS = {"n_id": "node", "batch": "batch", "num_sampled_nodes": "num_sampled_nodes"}
_EDGE_FIELDS = {"e_id": "edge", "num_sampled_edges": "num_sampled_edges"}
"""Their names in a batch, and in PyG's sampler output."""


class Subgraph(NamedTuple):
    """The fields of each type. ``metadata`` describes the seeds, as in PyG's sampler output."""

    nodes: list[dict[str, Any]]
    edges: list[dict[str, Any]]
    metadata: tuple[Any, ...]


class SeedFields:
    """What a batch says of its seeds."""

    def look_up(self, seeds: list[Any]) -> dict[str, Any]:
        """Whatever needs the sample's own arrays on the host."""
        raise NotImplementedError

    def metadata(self, seeds: list[Any], found: dict[str, Any]) -> tuple[Any, ...]:
        raise NotImplementedError

    def assign(self, out: Any, metadata: tuple[Any, ...]) -> None:
        raise NotImplementedError


def _store(out: Any, name: Any) -> Any:
    return out if name is None else out[name]


@dataclass
class NodeFields(SeedFields):
    type: str | None
    input_id: Any

    def look_up(self, seeds: list[Any]) -> dict[str, Any]:
        return {} if self.input_id is None else {"input_id": self.input_id[seeds[0]]}

    def metadata(self, seeds: list[Any], found: dict[str, Any]) -> tuple[Any, ...]:
        return found.get("input_id", seeds[0]), None

    def assign(self, out: Any, metadata: tuple[Any, ...]) -> None:
        own = _store(out, self.type)
        own["input_id"], own["batch_size"] = metadata[0], metadata[0].shape[0]


@dataclass
class LinkFields(NodeFields):
    type: Any
    edge_label: Any = None
    mode: str | None = None
    amount: int = 0

    def look_up(self, seeds: list[Any]) -> dict[str, Any]:
        found, (rows, ends) = super().look_up(seeds), seeds
        if self.edge_label is not None:
            found["edge_label"] = self.edge_label.index_select(0, rows.to(self.edge_label.device))
        if self.mode == "binary":
            own = found.get("edge_label", torch.ones(rows.shape[0], device="cpu"))
            found["edge_label"] = torch.cat([own, own.new_zeros((ends.shape[0] // 2 - rows.shape[0], *own.shape[1:]))])
        return found

    def metadata(self, seeds: list[Any], found: dict[str, Any]) -> tuple[Any, ...]:
        input_id, ends, count = found.get("input_id", seeds[0]), seeds[1], seeds[0].shape[0]
        if self.mode != "triplet":
            return input_id, ends.view(2, ends.shape[0] // 2), found.get("edge_label"), None
        return (
            input_id,
            ends[:count],
            ends[count : 2 * count],
            ends[2 * count :].view(count, self.amount).squeeze(-1),
            None,
        )

    def assign(self, out: Any, metadata: tuple[Any, ...]) -> None:
        own, (src, _, dst) = _store(out, self.type), self.type or (None, None, None)
        own["input_id"], own["edge_label_time"] = metadata[0], None
        if self.mode != "triplet":
            own["edge_label_index"], own["edge_label"] = metadata[1:3]
            return
        own["edge_label_index"], _store(out, src)["src_index"] = None, metadata[1]
        _store(out, dst)["dst_pos_index"], _store(out, dst)["dst_neg_index"] = metadata[2:4]


@dataclass
class DataBuilder:
    """``prepare`` runs on the thread that sends batches, if there is one, and ``build`` on the trainer's."""

    data: Any
    """A shallow copy that is this epoch's own."""
    recipe: Recipe
    seeds: SeedFields
    both_ways: bool
    hook: Callable[[Any], Any] | None
    transform: Callable[[Any], Any] | None
    device: Any
    moves_all: bool
    move: Transfer | None
    pin: Transfer | None

    def __post_init__(self) -> None:
        data = self.data
        self._nodes, self._edges = data.node_stores, data.edge_stores
        self._gathered = [(each, self._store_of(each)[each.name].dtype) for each in self.recipe.gathered]
        self._late = [each for each in self.recipe.columns if each.array is None]
        self._node_names, self._edge_names = list(map(set, self._nodes)), list(map(set, self._edges))
        self._setters = [
            _edge_setter(self._edges[kind], kind, ends, self.move, always=isinstance(data, Data))
            for kind, ends in enumerate(self.recipe.schema.ends)
        ]
        homes = {value.device.type for store in data.stores for value in store.values() if torch.is_tensor(value)}
        self._moves = (self.moves_all or self.device.type not in homes) and homes | {self.device.type} != {"cpu"}

    def _store_of(self, column: Any) -> Any:
        return (self._edges if column.role == "edges" else self._nodes)[column.type]

    def prepare(self, sample: Sample) -> tuple[Any, Any]:
        seeds = list(map(tensor_of, sample.seeds))
        found = self.seeds.look_up(seeds)
        return self._cut(sample, self.seeds.metadata(seeds, found)), found

    def build(self, sample: Sample, kept: Subgraph | None = None, found: Any = None) -> Any:
        own = on_host = kept or self.prepare(sample)[0]
        if self.both_ways or self.hook is not None:
            own = on_host = self._reshaped(on_host)
            own = own if self.move is None else self.move(own)
        elif kept:
            own = self._cut(sample, self.seeds.metadata(sample.seeds, found))
        out = copy.copy(self.data)
        nodes, edges = out.node_stores, out.edge_stores
        for (column, dtype), rows in zip(self._gathered, sample.columns, strict=False):
            (edges if column.role == "edges" else nodes)[column.type][column.name] = tensor_of(rows, dtype)
        for name, role, _, _, kind in self._late:
            if role == "edges":
                ids = on_host.edges[kind]["e_id"], own.edges[kind]["e_id"]
                edges[kind][name] = self._selected(self._edges[kind], name, ids)
            else:
                ids = on_host.nodes[kind]["n_id"], own.nodes[kind]["n_id"]
                nodes[kind][name] = self._selected(self._nodes[kind], name, ids)
        for kind, fields in enumerate(own.nodes):
            if "num_nodes" in self._node_names[kind]:
                nodes[kind]["num_nodes"] = fields["n_id"].shape[0]
            _fill(nodes[kind], self._node_names[kind], fields, "n_id")
        for kind, fields in enumerate(own.edges):
            self._setters[kind](edges[kind], own, on_host)
            _fill(edges[kind], self._edge_names[kind], fields, "e_id")
        self.seeds.assign(out, own.metadata)
        return self._finished(out, self.device if self.move is None else sample.arrays[0].device)

    def _finished(self, out: Any, device: Any) -> Any:
        out = out.apply(lambda value: _moved(value, device, self.move)) if self._moves else out
        out = out if self.transform is None else self.transform(out)
        if self.pin is not None and isinstance(out, (Data, HeteroData)):  # What was pinned ahead is not copied again.
            return out.apply(lambda value: value if getattr(value, "is_cuda", None) is True else value.pin_memory())
        return out if self.pin is None else self.pin(out)

    def _cut(self, sample: Sample, metadata: tuple[Any, ...]) -> Subgraph:
        recipe, words, places = self.recipe, sample.arrays[0], sample.places
        nodes: list[dict[str, Any]] = []
        edges: list[dict[str, Any]] = []
        for column, counts in enumerate(zip(*sample.sizes, strict=True)):
            start, stop, total = places[column], places[column + 1], counts[-1]
            by_hop = None if recipe.induced_by else [b - a for a, b in itertools.pairwise((0, *counts))]
            if column < recipe.kinds:
                trees = tensor_of(sample.arrays[column - recipe.kinds]) if recipe.disjoint else None
                nodes.append({"n_id": tensor_of(words[start:stop]), "batch": trees, "num_sampled_nodes": by_hop})
            else:
                edge_index, ids = words[start : stop - total].reshape(2, total), words[stop - total : stop]
                edges.append(
                    {
                        "edge_index": tensor_of(edge_index),
                        "e_id": tensor_of(ids),
                        "num_sampled_edges": by_hop and by_hop[1:],
                    }
                )
        return Subgraph(nodes, edges, metadata)

    def _reshaped(self, own: Subgraph) -> Subgraph:
        """Pass a subgraph through PyG's own steps."""
        schema = self.recipe.schema

        def packed(values: list[Any], *, edges: bool) -> Any:
            return None if any(each is None for each in values) else schema.named(values, edges=edges)

        def unpacked(value: Any, name: Any) -> Any:
            return value.get(name) if schema.is_typed and value is not None else value

        fields = {
            theirs: packed([each[ours] for each in own.nodes], edges=False) for ours, theirs in _NODE_FIELDS.items()
        }
        fields |= {
            theirs: packed([each[ours] for each in own.edges], edges=True) for ours, theirs in _EDGE_FIELDS.items()
        }
        row, col = (packed([each["edge_index"][end] for each in own.edges], edges=True) for end in range(2))
        out = (HeteroSamplerOutput if schema.is_typed else SamplerOutput)(
            row=row, col=col, metadata=own.metadata, **fields
        )
        out = out.to_bidirectional() if self.both_ways else out
        out = out if self.hook is None else self.hook(out)
        nodes, edges = (
            [{ours: unpacked(getattr(out, theirs), name) for ours, theirs in names.items()} for name in types]
            for names, types in ((_NODE_FIELDS, schema.nodes), (_EDGE_FIELDS, schema.edges))
        )
        none = torch.empty(0, dtype=torch.long, device="cpu")  # PyG takes a type that a hook has removed as empty.
        for each in nodes:
            each["n_id"] = none if each["n_id"] is None else each["n_id"]
        for name, each in zip(schema.edges, edges, strict=True):
            row, col = unpacked(out.row, name), unpacked(out.col, name)
            each["edge_index"] = none.view(2, 0) if row is None else torch.stack([row, col])
            each["e_id"] = none if row is None else each["e_id"]
        return Subgraph(nodes, edges, tuple(out.metadata))

    def _selected(self, store: Any, name: str, ids: tuple[Any, Any]) -> Any:
        """What the kernels cannot gather: lists, tensors on a GPU or with gradients, other axes."""
        value = store[name]
        if ids[0] is None:
            return None
        if isinstance(value, (list, tuple)):
            return [value[at] for at in ids[0].tolist()]
        return index_select(value, _beside(value, ids), self.data.__cat_dim__(name, value, store))


def _fill(store: Any, had: set[str], fields: dict[str, Any], ids: str) -> None:
    """As in PyG, ids that the data has of its own win, and None removes an attribute."""
    for name, value in fields.items():
        if name != "edge_index" and (name != ids if name in had else value is not None):
            store[name] = value


def _moved(value: Any, device: Any, move: Transfer | None) -> Any:
    return move(value) if move is not None and torch.is_tensor(value) and value.is_cpu else value.to(device=device)


def _beside(value: Any, ids: tuple[Any, Any]) -> Any:
    """Of the ids on the host and those that were delivered, the ones that can index ``value``."""
    return ids[1].to(value.device) if torch.is_tensor(value) and not value.is_cpu else ids[0].cpu()


def _edge_setter(
    model: Any, kind: int, ends: tuple[int, int], move: Transfer | None, *, always: bool
) -> Callable[[Any, Subgraph, Subgraph], None]:
    """A batch has its edges in the form that the data has them. With ``always``, as a list if it has none."""
    name = peers.matrix_name(model)
    has_list = (name is None and always) or "edge_index" in model
    values: Any = name and peers.entries(model[name])[2]

    def set_edges(out: Any, delivered: Subgraph, on_host: Subgraph) -> None:
        edge_index = delivered.edges[kind]["edge_index"]
        if has_list:
            out["edge_index"] = edge_index
        if name is None:
            return
        shape = tuple(delivered.nodes[end]["n_id"].shape[0] for end in ends)
        edges = on_host.edges[kind]["e_id"], delivered.edges[kind]["e_id"]
        entries, shape = (edge_index.flip(0), shape[::-1]) if name == "adj_t" else (edge_index, shape)
        own: Any = None if values is None else _moved(values[_beside(values, edges)], entries.device, move)
        if torch.is_tensor(model[name]):
            matrix = torch.sparse_coo_tensor(entries, own, shape + own.shape[1:], check_invariants=False)
            out[name] = matrix.coalesce().to_sparse(layout=model[name].layout)
        else:
            out[name] = type(model[name])(row=entries[0], col=entries[1], value=own, sparse_sizes=shape)

    return set_edges
