"""What PyG's loaders of nodes and of links share: everything but their seeds."""

from __future__ import annotations

import copy
import types
from typing import Any

import numpy as np
import torch
from torch_geometric.sampler.base import NumNeighbors

from stoker.common.checks import check_flag
from stoker.common.torch_internals import parts_of
from stoker.device import copies
from stoker.device.transfer import Transfer
from stoker.graph import arrays, fanouts, peers
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import Array
from stoker.graph.base import Build, is_host
from stoker.graph.dropin import DropIn, as_rows, stages, torch_seeded, warn_unless_on_host
from stoker.graph.graph import adjacency_of
from stoker.graph.pyg_batches import DataBuilder, SeedFields
from stoker.graph.recipe import Column, Recipe, Role
from stoker.graph.sampler import Sampler
from stoker.graph.schema import Schema
from stoker.graph.seeds import SampleTask
from stoker.loader.order import Steps
from stoker.transport.tensors import is_tensor

_SUBGRAPHS = ("directional", "bidirectional", "induced")


class PygLoader(DropIn):
    def __init__(self, given: dict[str, Any]) -> None:
        """``given`` is the subclass's ``locals()``, which spares each from passing on some twenty shared arguments."""
        if given["neighbor_sampler"] is not None:
            raise peers.refusal("a sampler object (neighbor_sampler)", "PyG's own loader")
        if given["sampler"] is not None and given["shuffle"]:
            raise ValueError("sampler decides the order, so it cannot be combined with shuffle=True.")
        self.data = given["data"]
        self.num_neighbors = given["num_neighbors"]
        self.input_id = given["input_id"]
        self.replace = given["replace"]
        self.disjoint = given["disjoint"]
        self.weight_attr = given["weight_attr"]
        self.transform_sampler_output = given["transform_sampler_output"]
        self.filter_per_worker = given["filter_per_worker"]
        self.sampler = given["sampler"]
        self.generator = given["generator"]
        kind, device, seed = given["subgraph_type"], given["device"], given["seed"]
        self.subgraph_type = getattr(kind, "value", kind) if given["directed"] else "induced"
        homes = [getattr(src, "device", None) for src, _ in peers.pyg_edges(self.data).values()]
        home = next((each for each in homes if isinstance(each, torch.device)), torch.device("cpu"))
        warn_unless_on_host(home)
        self._moves_all = device is not None
        super().__init__(
            "PyG",
            given["batch_size"],
            given["max_batch_bytes"],
            given["kwargs"],
            shuffle=False if given["shuffle"] is None else given["shuffle"],
            seed=0 if seed is None and given["shard"] not in (None, False) else seed,  # Ranks must agree on the order.
            drop_last=given["drop_last"],
            transform=given["transform"],
            shard=given["shard"],
            device=home if device is None else torch.device(device),
        )

    @property
    def dataset(self) -> range:
        """As in PyG, the places in the list of seeds."""
        return range(len(self._current()[0].seeds.source))

    def __call__(self, index: Any) -> Any:
        """One batch of the seeds at these places, whatever its size."""
        sampler = self._prepare()[0]
        rows = arrays.seed_ids(index, len(self.source), "index, which gives places in the list of seeds,")
        transfer, build = self._stages(sampler)
        sample = sampler.sample(SampleTask(rows, self._draw_seed()))
        return build(sample if transfer is None else transfer(sample))

    def _seed_fields(self) -> SeedFields:
        raise NotImplementedError

    def _pinner(self) -> Transfer | None:
        raise NotImplementedError

    def _settings(self) -> Any:
        """What scripts read of PyG's sampler object."""
        given, edges = self.num_neighbors, self._edges
        return types.SimpleNamespace(
            num_neighbors=given if isinstance(given, NumNeighbors) else NumNeighbors(given),
            num_nodes=edges.schema.named(edges.schema.node_counts),
            replace=self.replace,
            disjoint=self.disjoint,
        )

    @property
    def _edges(self) -> Adjacency:
        """As in PyG, those that ``data`` had when the loader got it."""
        data = self.data
        return self._cached("structure", lambda: adjacency_of(peers.pyg_edges(data), peers.pyg_counts(data)), data)

    def _data(self) -> Any:
        """A shallow copy, whose stores are those of the edges' types."""
        data, schema = copy.copy(self.data), self._edges.schema
        if schema.is_typed:
            for name, store in (*data.node_items(), *data.edge_items()):
                if not len(store) and name not in schema.nodes and name not in schema.edges:
                    del data[name]  # Merely looking up a type makes an empty store for it.
            if data.metadata() != (list(schema.nodes), list(schema.edges)):
                raise ValueError(f"The data's types have changed to {data.metadata()}. Make a new loader for it.")
        return data

    def _checked_input_id(self, count: int, unit: str) -> Any:
        if self.input_id is not None and len(self.input_id) != count:
            raise ValueError(f"input_id has {len(self.input_id)} entries, but there are {count} {unit}.")
        return None if self.input_id is None else torch.as_tensor(self.input_id).cpu()

    def _draw_seed(self) -> int:
        return int(torch.randint(1 << 62, (), generator=self.generator, device="cpu"))

    def _rows(self, key: int) -> Array:
        if self.sampler is None:
            return super()._rows(key)
        with torch_seeded(key):
            rows = [int(row) if isinstance(row, torch.Tensor) else row for row in self.sampler]
        return arrays.seed_ids(rows, len(self.source), "sampler, which gives places in the list of seeds,")

    def _steps(self) -> Steps:
        return self._steps_over(len(self.source if self.sampler is None else self.sampler))

    def _read_recipe(self) -> Recipe:
        check_flag("replace", self.replace)
        check_flag("disjoint", self.disjoint)
        if self.subgraph_type not in _SUBGRAPHS or (self.disjoint and self.subgraph_type == "induced"):
            raise ValueError(
                f"subgraph_type must be one of {_SUBGRAPHS[: 3 - self.disjoint]}"
                f"{' with disjoint=True' * self.disjoint}, not {self.subgraph_type!r}."
            )
        edges = every_edge = self._edges
        data, schema = self._data(), edges.schema
        if self.weight_attr is not None:
            weights = [store.get(self.weight_attr) for store in data.edge_stores]
            if all(each is None for each in weights):
                raise ValueError(f"weight_attr names {self.weight_attr!r}, but the data has only {data.keys()}.")
            edges = self._weighted(edges, weights, f"data.{self.weight_attr}")
        given = self.num_neighbors
        if isinstance(given, NumNeighbors):
            given = given.get_values(list(schema.edges) if schema.is_typed else None)
        elif schema.is_typed and isinstance(given, dict):
            given = {edge_type(schema, name): own for name, own in given.items()}
        on_nodes, on_edges = peers.pyg_attributes(data)
        return Recipe(
            edges,
            fanouts.checked(given, schema, "num_neighbors", may_be_empty=True),
            np.dtype(np.int64),
            bool(self.replace),
            edge_ids=True,
            columns=(
                *self._columns(data.node_stores, on_nodes, schema.node_counts, "inputs"),
                *self._columns(data.edge_stores, on_edges, schema.edge_counts, "edges"),
            ),
            merged=True,
            disjoint=bool(self.disjoint),
            induced_by=every_edge if self.subgraph_type == "induced" else None,
            edge_copies=1 + (self.subgraph_type == "bidirectional"),
        )

    def _is_replaced(self, column: Column) -> bool:
        """Whether a batch has a value of its own for this attribute of the data."""
        return False

    def _columns(self, stores: list[Any], names: list[list[str]], counts: list[int], role: Role) -> list[Column]:
        columns = []
        # A subgraph that changes after sampling cannot have its data gathered ahead.
        is_final = self.subgraph_type != "bidirectional" and self.transform_sampler_output is None
        for kind, (store, own, count) in enumerate(zip(stores, names, counts, strict=True)):
            for name in own:
                value = store[name]
                plain = is_final and self.data.__cat_dim__(name, value, store) == 0 and len(value) == count
                columns.append(Column(name, role, row_width(value, count), as_rows(value) if plain else None, kind))
        return [column for column in columns if not self._is_replaced(column)]

    def _stages(self, sampler: Sampler) -> tuple[Transfer | None, Build]:
        pin, move = (self._pinner(), None) if is_host(self.device) else (None, copies.transfer_to(self.device))
        builder = DataBuilder(
            self._data(),
            sampler.recipe,
            self._seed_fields(),
            both_ways=self.subgraph_type == "bidirectional",
            hook=self.transform_sampler_output,
            transform=self.transform,
            device=torch.device(self.device),
            moves_all=self._moves_all,
            move=move,
            pin=pin,
        )
        return stages(move or pin, builder.prepare, builder.build)


def edge_type(schema: Schema, name: Any) -> Any:
    """The whole name. PyG also takes ``"source__name__target"``, the name alone, and ``(source, target)``."""
    parts = tuple(name.split("__") if isinstance(name, str) else name)
    if len(parts) == 2:
        between = [each for each in schema.edges if each[::2] == parts]
        return between[0] if len(between) == 1 else (parts[0], "to", parts[1])
    return list(schema.edges)[schema.edge_type(parts[0], "An edge type")] if len(parts) == 1 else parts


def row_width(value: Any, count: int) -> int:
    """The bytes of a row. Of a sparse tensor, those of its fullest."""
    if not is_tensor(value) or value.layout is torch.strided:
        return int(getattr(value, "nbytes", 0)) // max(1, count)
    coo = value if value.is_sparse else value.to_sparse_coo()
    values, places = parts_of(coo)  # Entries that are not coalesced stay apart in a batch too.
    return int((places.nbytes + values.nbytes) // len(values) * places[0].bincount().max()) if len(values) else 0
