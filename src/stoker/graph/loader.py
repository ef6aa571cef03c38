"""``NeighborLoader``: mini-batches of blocks, by DGL's rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from stoker.common.checks import check_flag
from stoker.device import copies
from stoker.device.transfer import Transfer
from stoker.engine.options import AllOptions, takes
from stoker.graph import arrays, block, fanouts, layers
from stoker.graph.base import Build, GraphLoader, is_host
from stoker.graph.graph import Graph
from stoker.graph.recipe import Column, Recipe, Role
from stoker.graph.sampler import Sample, Sampler
from stoker.graph.seeds import NodeSeeds, Seeds

if TYPE_CHECKING:
    from typing_extensions import Unpack

Names = str | Sequence[str] | Mapping[Any, Any]


class NeighborLoader(GraphLoader):
    """Sample the neighbours of seed nodes, and yield ``(input_nodes, output_nodes, blocks)``.

    ``blocks`` has a :class:`Block` for each layer: ``blocks[0]`` feeds the first, and ``blocks[-1]`` ends at the seeds.
    As in DGL, every destination is sampled afresh in every block, and no self loops are added.

    For a heterogeneous graph, ``seeds``, ``input_nodes`` and ``output_nodes`` are dicts by node type, and each block is
    a :class:`HeteroBlock`. In ``features``, ``labels``, ``edge_features`` and ``weights``, a name stands for every type
    that has it, and a dict by type chooses for each.

    ``set_epoch``, ``state_dict``, ``load_state_dict``, ``report`` and ``close`` are those of :class:`stoker.Loader`.
    The arguments are attributes, read afresh by each epoch.

    Args:
        graph: A :class:`Graph`.
        seeds: Node ids, or a boolean mask over the nodes. Each copy of a repeated seed gets its own edges.
        fanouts: How many neighbours each destination of ``blocks[i]`` gets, so ``[15, 10, 5]`` gives each seed 5.
            -1 takes all. In a heterogeneous graph a number holds for each edge type; or give a dict by edge type for
            a layer, or a dict of lists.
        batch_size: Seeds in each of this rank's batches.
        shuffle: Whether each epoch takes the seeds in another order.
        seed: With the epoch, it decides the order and the samples.
        device: Where each finished batch is copied, up to two ahead. The graph never is. ``"cuda"`` is the device that
            is current at ``iter()``, ``"cpu"`` gives torch tensors, and None gives NumPy arrays.
        max_batch_bytes: A limit on the sum of a batch's ``nbytes``, in bytes or as a size like ``"64MB"``. A larger
            batch is halved until each part fits. A seed that is too large alone raises a ``ValueError`` on every
            rank, or is left out under ``on_error="skip"``. If batches may be split, ``len(loader)`` raises a
            ``TypeError``, because a trainer that trusts too low a count drops seeds.
        features: Names in ``graph.node_data``, or a dict of arrays, for ``blocks[0].srcdata``. None means all node
            data, and ``()`` none.
        labels: The same for ``blocks[-1].dstdata``.
        edge_features: The same from ``graph.edge_data``, for each block's ``edata``. They imply ``edge_ids``.
        edge_ids: Whether blocks have ``edge_ids``.
        replace: Whether a neighbour may be drawn again. A node that has any edge then gets exactly its fanout.
        weights: A name in ``graph.edge_data``, or an array, which is read once. An edge of weight 0 is never taken.
            An edge type without weights is sampled uniformly.
        edge_dir: ``"out"`` samples the graph with its edges reversed, under their own ids. Blocks then name each edge
            type ``(destination, name, source)``.
        drop_last: As in :class:`stoker.Loader`.
        shard: As in :class:`stoker.Loader`.
        pad: As in :class:`stoker.Loader`. Without it, a rank that a split leaves with no seed gets no empty batch.
        **options: The engine options, see :class:`~stoker.engine.options.Options`. Workers are threads by default.
    """

    _seeds_have_edge_ids = False

    @takes(AllOptions)
    def __init__(
        self,
        graph: Graph,
        seeds: Any,
        fanouts: Sequence[Any] | Mapping[Any, Sequence[int]],
        batch_size: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        device: Any = None,
        max_batch_bytes: int | str | None = None,
        *,
        features: Names | None = None,
        labels: Names | None = None,
        edge_features: Names | None = (),
        edge_ids: bool = False,
        replace: bool = False,
        weights: Any = None,
        edge_dir: Literal["in", "out"] = "in",
        drop_last: bool = False,
        shard: Literal["auto", False] | tuple[int, int] | None = "auto",
        pad: bool = True,
        **options: Unpack[AllOptions],
    ) -> None:
        self.graph = graph
        self.seeds = seeds
        self.fanouts = fanouts
        self.features = features
        self.labels = labels
        self.edge_features = edge_features
        self.edge_ids = edge_ids
        self.replace = replace
        self.weights = weights
        self.edge_dir = edge_dir
        order = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last, "shard": shard, "pad": pad}
        super().__init__(batch_size, max_batch_bytes, options, device=device, **order)

    def _read_seeds(self, recipe: Recipe) -> Seeds:
        return NodeSeeds(recipe, recipe.schema.numbered(self.seeds, "seeds"), "seeds")

    def _read_recipe(self) -> Recipe:
        graph = checked_graph(self.graph)
        check_flag("edge_ids", self.edge_ids)
        check_flag("replace", self.replace)
        edges = graph._adjacency(self.edge_dir)
        if self.weights is not None:
            edges = self._weighted(edges, self._weights(), "weights")
        on_edges = self._columns("edge_features", "edges")
        columns = (*self._columns("features", "inputs"), *self._columns("labels", "seeds"), *on_edges)
        edge_ids = bool(self.edge_ids or on_edges)
        dtype = np.promote_types(
            edges.indices.dtype, edges.edge_ids.dtype if edge_ids or self._seeds_have_edge_ids else np.int32
        )
        hops = fanouts.checked(self.fanouts, graph._types, "fanouts")[::-1]
        return Recipe(edges, hops, dtype, bool(self.replace), edge_ids, columns)

    def _weights(self) -> list[Any]:
        """The graph's own objects, so that an array that stays the same is read once."""
        schema = self.graph._types
        tables = schema.numbered(self.graph.edge_data, "edge_data", edges=True)
        if isinstance(self.weights, str):
            check_named(list(tables.values()), self.weights, "weights")
            return [tables.get(at, {}).get(self.weights) for at in range(len(schema.edges))]
        given = schema.numbered(self.weights, "weights", edges=True)
        for at, own in given.items():
            if isinstance(own, str):
                check_named([tables.get(at, {})], own, "weights")
                given[at] = tables[at][own]
        return [given.get(at) for at in range(len(schema.edges))]

    def _columns(self, argument: str, role: Role) -> list[Column]:
        schema, wanted, on_edges = self.graph._types, getattr(self, argument), role == "edges"
        tables, columns = self.graph._tables("edge_data" if on_edges else "node_data"), []
        if wanted is None:
            by_type: dict[int, Any] = dict(enumerate(tables))
        elif isinstance(wanted, (str, list, tuple)):
            names = _names(tables, wanted, argument)
            by_type = {at: [name for name in names if name in table] for at, table in enumerate(tables)}
        else:
            by_type = schema.numbered(wanted, argument, edges=on_edges)
        for at, own in by_type.items():
            if isinstance(own, (str, list, tuple)):
                own = {name: tables[at][name] for name in _names([tables[at]], own, argument)}
            count, unit = (schema.edge_counts if on_edges else schema.node_counts)[at], schema.unit(at, edges=on_edges)
            for name, array in arrays.table(own, count, argument, f"{unit}s").items():
                columns.append(Column(name, role, arrays.row_bytes(array), array, at))
        return columns

    def _seed_cutter(self, sampler: Sampler) -> Callable[[Sample], Any]:
        seeds, names = sampler.seeds, list(sampler.recipe.schema.nodes)
        assert isinstance(seeds, NodeSeeds)
        if not sampler.recipe.schema.is_typed:
            return lambda sample: sample.arrays[1]
        return lambda sample: {names[kind]: own for kind, own in zip(seeds.types, sample.seeds, strict=True)}

    def _stages(self, sampler: Sampler) -> tuple[Transfer | None, Build]:
        recipe, move, seeds_of = sampler.recipe, copies.transfer_to(self.device), self._seed_cutter(sampler)

        def cut(sample: Sample) -> Any:
            return layers.cut(recipe, sample), layers.gathered(recipe, sample), seeds_of(sample)

        def join(parts: Any) -> tuple[Any, Any, list[Any]]:
            blocks = block.blocks_of(recipe, parts[0], parts[1])
            return blocks[0].src_nodes, parts[2], blocks

        if move is not None and copies.is_jax(self.device):  # JAX would compile a slice for each new shape.
            return Transfer(lambda sample: move(cut(sample))), join
        if move is not None and is_host(self.device):
            return None, lambda sample: join(move(cut(sample)))
        return move, lambda sample: join(cut(sample))


def checked_graph(graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must be a stoker.graph.Graph, not a {type(graph).__name__}. "
            "Make one with Graph.from_edges, from_edge_types, from_scipy, from_dgl or from_pyg."
        )
    return graph


def check_named(tables: Sequence[Mapping[str, Any]], name: Any, argument: str) -> None:
    if not isinstance(name, str) or not any(name in table for table in tables):
        known = list(dict.fromkeys(each for table in tables for each in table))
        raise ValueError(f"{argument} names {name!r}, but the graph's data for it has only {known}.")


def _names(tables: Sequence[Mapping[str, Any]], wanted: str | Sequence[str], argument: str) -> Sequence[str]:
    names = [wanted] if isinstance(wanted, str) else wanted
    for name in names:
        check_named(tables, name, argument)
    return names
