"""``NeighborLoader``: mini-batches of blocks, by DGL's rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from stoker.common.checks import check_flag
from stoker.device import copies
from stoker.device.transfer import Transfer
from stoker.engine.options import AllOptions, takes
from stoker.graph import arrays, block
from stoker.graph.arrays import Array
from stoker.graph.base import Build, GraphLoader, is_host
from stoker.graph.graph import Graph
from stoker.graph.recipe import Column, Recipe, Role, checked_fanouts

if TYPE_CHECKING:
    from typing_extensions import Unpack

Names = str | Sequence[str] | Mapping[str, Any]


class NeighborLoader(GraphLoader):
    """Yield ``(input_nodes, output_nodes, blocks)``, with the first layer's block first and the seeds' last.

    Args:
        seeds: Node ids, or a boolean mask over the nodes.
        fanouts: Neighbours for each node of ``blocks[i]``, so the last is the seeds' own. -1 takes all.
        device: Each finished batch is copied there. The graph never is.
        max_batch_bytes: A batch whose blocks would have more ``nbytes`` in all is split.
        features: Names in ``graph.node_data``, or arrays by name, for ``blocks[0].srcdata``. None is all of it.
        labels: Likewise for ``blocks[-1].dstdata``.
        edge_features: Likewise from ``graph.edge_data``, for each block's ``edata``. They imply ``edge_ids``.
        edge_ids: Whether blocks have them.
        replace: Whether a neighbour may be drawn more than once.
        weights: A name in ``graph.edge_data``, or an array. An edge of weight 0 is never taken.
        edge_dir: ``"out"`` samples the graph with its edges reversed.

    The other arguments, and the engine options, are those of ``stoker.Loader``.
    """

    @takes(AllOptions)
    def __init__(
        self,
        graph: Graph,
        seeds: Any,
        fanouts: Sequence[int],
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

    def _read_seeds(self) -> Array:
        return arrays.seed_ids(self.seeds, self.graph.num_nodes, "seeds")

    def _read_recipe(self) -> Recipe:
        graph = checked_graph(self.graph)
        check_flag("edge_ids", self.edge_ids)
        check_flag("replace", self.replace)
        edges, weights = graph._adjacency(self.edge_dir), self.weights
        if weights is not None:
            weights = _named(graph.edge_data, weights, "weights") if isinstance(weights, str) else weights
            edges = self._weighted(edges, weights, "weights")
        on_edges = self._columns("edge_features", "edges")
        columns = (*self._columns("features", "inputs"), *self._columns("labels", "seeds"), *on_edges)
        edge_ids = bool(self.edge_ids or on_edges)
        dtype = np.promote_types(edges.indices.dtype, edges.edge_ids.dtype if edge_ids else np.int32)
        fanouts = checked_fanouts(self.fanouts, "fanouts")[::-1]
        return Recipe(edges, fanouts, dtype, bool(self.replace), edge_ids, columns)

    def _columns(self, argument: str, role: Role) -> list[Column]:
        graph, wanted = self.graph, getattr(self, argument)
        data, count, unit = (
            (graph.edge_data, graph.num_edges, "edges")
            if role == "edges"
            else (graph.node_data, graph.num_nodes, "nodes")
        )
        if isinstance(wanted, (str, list, tuple)):
            wanted = {name: _named(data, name, argument) for name in ([wanted] if isinstance(wanted, str) else wanted)}
        found = arrays.table(data if wanted is None else wanted, count, argument, unit)
        return [Column(name, role, arrays.row_bytes(array), array) for name, array in found.items()]

    def _stages(self, recipe: Recipe) -> tuple[Transfer | None, Build]:
        move, cut = copies.transfer_to(self.device), block.cutter(recipe)
        if move is None:
            return None, cut
        if copies.is_jax(self.device):  # JAX would compile a slice for each new shape.
            return Transfer(lambda sample: move(cut(sample))), lambda batch: batch
        return (None, lambda sample: move(cut(sample))) if is_host(self.device) else (move, cut)


def checked_graph(graph: Any) -> Graph:
    if not isinstance(graph, Graph):
        raise TypeError(
            f"graph must be a stoker.graph.Graph, not a {type(graph).__name__}. "
            "Make one with Graph.from_edges, from_scipy, from_dgl or from_pyg."
        )
    return graph


def _named(data: dict[str, Array], name: Any, argument: str) -> Array:
    if not isinstance(name, str) or name not in data:
        raise ValueError(f"{argument} names {name!r}, but the graph's data for it has only {list(data)}.")
    return data[name]
