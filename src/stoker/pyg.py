"""The drop-in for ``torch_geometric.loader.NeighborLoader``. It needs neither pyg-lib nor torch-sparse."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader.utils import index_select
from torch_geometric.sampler import SamplerOutput

from stoker.common.checks import check_flag
from stoker.common.torch_internals import parts_of
from stoker.device import copies
from stoker.device.transfer import Transfer
from stoker.engine.options import AllOptions, takes
from stoker.graph import Graph, arrays, peers
from stoker.graph.arrays import Array
from stoker.graph.base import Build, is_host
from stoker.graph.dropin import DropIn, as_rows, say_the_move_can_go, stages, tensor_of
from stoker.graph.recipe import Column, Recipe, Role, checked_fanouts
from stoker.graph.sampler import Sample
from stoker.loader.order import Steps
from stoker.torch import transfers
from stoker.transport.tensors import is_tensor

__all__ = ["NeighborLoader"]

_SUBGRAPHS = ("directional", "bidirectional", "induced")


class NeighborLoader(DropIn):
    """PyG's loader, with ``max_batch_bytes``, ``plan()``, ``device``, ``seed``, ``shard`` and the engine options."""

    @takes(AllOptions)
    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        transform_sampler_output: Callable[[Any], Any] | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        batch_size: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        drop_last: bool = False,
        generator: Any = None,
        input_id: Any = None,
        max_batch_bytes: int | str | None = None,
        device: Any = None,
        seed: int | None = None,
        shard: Any = None,
        **kwargs: Any,
    ) -> None:
        if input_time is not None or time_attr is not None:
            raise peers.refusal("temporal sampling (time_attr, input_time)", "PyG's own loader")
        if "edge_label_index" in kwargs or "neg_sampling" in kwargs:
            raise peers.refusal("link sampling (edge_label_index, neg_sampling)", "PyG's LinkNeighborLoader")
        if neighbor_sampler is not None:
            raise peers.refusal("a sampler object (neighbor_sampler)", "PyG's own loader")
        if sampler is not None and shuffle:
            raise ValueError("sampler decides the order, so it cannot be combined with shuffle=True.")
        self.data = data
        self.num_neighbors = num_neighbors
        self.input_nodes = input_nodes
        self.input_id = input_id
        self.replace = replace
        self.subgraph_type = getattr(subgraph_type, "value", subgraph_type) if directed else "induced"
        self.disjoint = disjoint
        self.weight_attr = weight_attr
        self.transform_sampler_output = transform_sampler_output
        self.sampler = sampler
        self.generator = generator
        home = getattr(peers.pyg_edges(data)[0], "device", torch.device("cpu"))
        if home.type != "cpu":
            say_the_move_can_go("The graph", home, f'pass device="{home}"')
        self._moves_all = device is not None
        super().__init__(
            "PyG",
            batch_size,
            max_batch_bytes,
            kwargs,
            shuffle=False if shuffle is None else shuffle,
            seed=0 if seed is None and shard not in (None, False) else seed,  # Ranks must agree on the order.
            drop_last=drop_last,
            transform=transform,
            shard=shard,
            device=home if device is None else torch.device(device),
        )

    @property
    def _graph(self) -> Graph:
        """As in PyG, the edges are those that ``data`` had when the loader got it."""
        data = self.data
        return self._cached("edges", lambda: Graph.from_edges(*peers.pyg_edges(data), data.num_nodes or 0), data)

    def _draw_seed(self) -> int:
        return int(torch.randint(1 << 62, (), generator=self.generator, device="cpu"))

    def _rows(self, key: int) -> Array:
        if self.sampler is None:
            return super()._rows(key)
        with torch.random.fork_rng([]):  # So that a resumed epoch draws the same order.
            torch.default_generator.manual_seed(key)
            rows = [int(row) if isinstance(row, torch.Tensor) else row for row in self.sampler]
        return arrays.seed_ids(rows, len(self.source), "sampler, which gives places in input_nodes,")

    def _steps(self) -> Steps:
        return self._steps_over(len(self.source if self.sampler is None else self.sampler))

    def _read_seeds(self) -> Array:
        nodes, count = self.input_nodes, self._graph.num_nodes
        if isinstance(nodes, str) or (isinstance(nodes, (tuple, list)) and nodes and isinstance(nodes[0], str)):
            raise peers.refusal("heterogeneous sampling (input_nodes names a node type)", "PyG's own loader")
        seeds = arrays.seed_ids(range(count) if nodes is None else nodes, count, "input_nodes")
        if self.input_id is not None and len(self.input_id) != len(seeds):
            raise ValueError(f"input_id has {len(self.input_id)} entries, but there are {len(seeds)} input nodes.")
        return seeds

    def _read_recipe(self) -> Recipe:
        if isinstance(self.num_neighbors, Mapping):
            raise peers.refusal("heterogeneous sampling (num_neighbors by edge type)", "PyG's own loader")
        check_flag("replace", self.replace)
        check_flag("disjoint", self.disjoint)
        if self.subgraph_type not in _SUBGRAPHS or (self.disjoint and self.subgraph_type == "induced"):
            raise ValueError(
                f"subgraph_type must be one of {_SUBGRAPHS[: 3 - self.disjoint]}"
                f"{' with disjoint=True' * self.disjoint}, not {self.subgraph_type!r}."
            )
        edges = every_edge = self._graph._adjacency("in")
        if self.weight_attr is not None:
            if self.weight_attr not in self.data:
                raise ValueError(f"weight_attr names {self.weight_attr!r}, but the data has only {self.data.keys()}.")
            edges = self._weighted(edges, self.data[self.weight_attr], f"data.{self.weight_attr}")
        on_nodes, on_edges = peers.pyg_attributes(self.data)
        return Recipe(
            edges,
            checked_fanouts(self.num_neighbors, "num_neighbors", may_be_empty=True),
            np.dtype(np.int64),
            bool(self.replace),
            edge_ids=True,
            columns=(*self._columns(on_nodes, "inputs"), *self._columns(on_edges, "edges")),
            merged=True,
            disjoint=bool(self.disjoint),
            induced_by=every_edge if self.subgraph_type == "induced" else None,
            edge_copies=1 + (self.subgraph_type == "bidirectional"),
            tags_rows=self.input_id is not None or self.input_nodes is None or not arrays.is_mask(self.input_nodes),
        )

    def _columns(self, names: list[str], role: Role) -> list[Column]:
        columns, count = [], self._graph.num_edges if role == "edges" else self._graph.num_nodes
        # A subgraph that changes after sampling cannot have its data gathered ahead.
        is_final = self.subgraph_type != "bidirectional" and self.transform_sampler_output is None
        for name in names:
            value = self.data[name]
            plain = is_final and self.data.__cat_dim__(name, value) == 0 and len(value) == count
            columns.append(Column(name, role, _width(value, count), as_rows(value) if plain else None))
        return columns

    def _stages(self, recipe: Recipe) -> tuple[Transfer | None, Build]:
        pin = transfers.transfer_for(self) if is_host(self.device) else None
        move = None if is_host(self.device) else copies.transfer_to(self.device)
        model = copy.copy(self.data)
        gathered = [(each.name, model[each.name].dtype) for each in recipe.columns if each.array is not None]
        late = [each for each in recipe.columns if each.array is None]
        counts_nodes, has_node_ids, has_edge_ids = (name in model for name in ("num_nodes", "n_id", "e_id"))
        edges_into, transform, device = _edge_setter(model, move), self.transform, torch.device(self.device)
        both_ways, hook = self.subgraph_type == "bidirectional", self.transform_sampler_output
        homes = {value.device.type for _, value in model if torch.is_tensor(value)}
        moves = (self._moves_all or device.type not in homes) and homes | {device.type} != {"cpu"}
        input_id = None if self.input_id is None else torch.as_tensor(self.input_id).cpu()

        def prepare(sample: Sample) -> tuple[Any, Any]:
            edge_index, fields = _cut(sample, recipe)
            if input_id is not None:
                fields["input_id"] = input_id[fields["input_id"]]
            return (edge_index, fields), {} if input_id is None else {"input_id": fields["input_id"]}

        def build(sample: Sample, kept: Any = None, more: Any = None) -> Any:
            edge_index, on_host = kept or prepare(sample)[0]
            fields, place = on_host, device if move is None else sample.arrays[0].device
            if both_ways or hook is not None:
                edge_index = _reshape(edge_index, on_host, both_ways, hook)
                edge_index, fields = (edge_index, fields) if move is None else move((edge_index, fields))
            elif kept:
                edge_index, fields = _cut(sample, recipe)
                fields.update(more)
            out, nodes, edges = copy.copy(model), (on_host["n_id"], fields["n_id"]), (on_host["e_id"], fields["e_id"])
            for (name, dtype), rows in zip(gathered, sample.arrays[2:], strict=False):
                out[name] = tensor_of(rows, dtype)
            for name, role, *_ in late:
                out[name] = _selected(model, name, edges if role == "edges" else nodes)
            edges_into(out, edge_index, fields["n_id"], edges)
            if counts_nodes:
                out.num_nodes = fields["n_id"].shape[0]
            for name, value in fields.items():  # As in PyG, ids that the data has of its own win.
                if not ((name == "n_id" and has_node_ids) or (name == "e_id" and has_edge_ids)):
                    out[name] = value
            out = out.apply(lambda value: _moved(value, place, move)) if moves else out
            out = out if transform is None else transform(out)
            if pin is not None and isinstance(out, Data):  # What was pinned ahead is not copied again.
                return out.apply(lambda value: value if getattr(value, "is_cuda", None) is True else value.pin_memory())
            return out if pin is None else pin(out)

        return stages(move or pin, prepare, build)


def _moved(value: Any, device: Any, move: Transfer | None) -> Any:
    return move(value) if move is not None and torch.is_tensor(value) and value.is_cpu else value.to(device=device)


def _beside(value: Any, ids: tuple[Any, Any]) -> Any:
    """Of the ids on the host and those that were delivered, the ones that can index ``value``."""
    return ids[1].to(value.device) if torch.is_tensor(value) and not value.is_cpu else ids[0].cpu()


def _reshape(edge_index: Any, fields: dict[str, Any], both_ways: bool, hook: Callable[[Any], Any] | None) -> Any:
    """Pass a subgraph through PyG's own steps. It updates ``fields``, and returns the new edges."""
    counts = {name: fields[name] for name in ("batch", "num_sampled_nodes", "num_sampled_edges")}
    out = SamplerOutput(fields["n_id"], *edge_index, fields["e_id"], metadata=(fields["input_id"], None), **counts)
    out = out.to_bidirectional() if both_ways else out
    out = out if hook is None else hook(out)
    fields.update({name: getattr(out, name) for name in counts}, n_id=out.node, e_id=out.edge)
    fields.update(input_id=out.metadata[0], batch_size=len(out.metadata[0]))
    return torch.stack([out.row, out.col])


def _width(value: Any, count: int) -> int:
    """The bytes of a row. Of a sparse tensor, those of its fullest."""
    if not is_tensor(value) or value.layout is torch.strided:
        return int(getattr(value, "nbytes", 0)) // max(1, count)
    coo = value if value.is_sparse else value.to_sparse_coo()
    values, places = parts_of(coo)  # Entries that are not coalesced stay apart in a batch too.
    return int((places.nbytes + values.nbytes) // len(values) * places[0].bincount().max()) if len(values) else 0


def _cut(sample: Sample, recipe: Recipe) -> tuple[Any, dict[str, Any]]:
    words, sizes = sample.arrays[0], sample.sizes
    nodes, edges = sizes[-1]
    by_hop = None if recipe.induced_by else list(itertools.pairwise([(0, 0), *sizes]))
    return tensor_of(words[nodes : nodes + 2 * edges].reshape(2, edges)), {
        "n_id": tensor_of(words[:nodes]),
        "e_id": tensor_of(words[nodes + 2 * edges :]),
        "batch": tensor_of(sample.arrays[-1]) if recipe.disjoint else None,
        "num_sampled_nodes": by_hop and [after[0] - before[0] for before, after in by_hop],
        "num_sampled_edges": by_hop and [after[1] - before[1] for before, after in by_hop[1:]],
        "input_id": tensor_of(sample.arrays[1]),
        "batch_size": sizes[0][0],
    }


def _selected(data: Any, name: str, ids: tuple[Any, Any]) -> Any:
    """What the kernels cannot gather: lists, tensors on a GPU or with gradients, other axes."""
    value = data[name]
    if ids[0] is None:
        return None
    if isinstance(value, (list, tuple)):
        return [value[at] for at in ids[0].tolist()]
    return index_select(value, _beside(value, ids), data.__cat_dim__(name, value))


def _edge_setter(model: Any, move: Transfer | None) -> Callable[[Any, Any, Any, Any], None]:
    """A batch has its edges in the form that the data has them."""
    name = peers.matrix_name(model)
    has_list = name is None or "edge_index" in model
    values: Any = name and peers.entries(model[name])[2]

    def set_edges(out: Any, edge_index: Any, nodes: Any, edges: Any) -> None:
        if has_list:
            out["edge_index"] = edge_index
        if name is None:
            return
        entries, shape = edge_index.flip(0) if name == "adj_t" else edge_index, (len(nodes), len(nodes))
        own: Any = None if values is None else _moved(values[_beside(values, edges)], entries.device, move)
        if torch.is_tensor(model[name]):
            matrix = torch.sparse_coo_tensor(entries, own, shape + own.shape[1:], check_invariants=False)
            out[name] = matrix.coalesce().to_sparse(layout=model[name].layout)
        else:
            out[name] = type(model[name])(row=entries[0], col=entries[1], value=own, sparse_sizes=shape)

    return set_edges
