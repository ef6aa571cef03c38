"""The drop-ins for PyG's ``NeighborLoader`` and ``LinkNeighborLoader``. They need neither pyg-lib nor torch-sparse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch_geometric.loader.utils import get_input_nodes
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling, NodeSamplerInput

from stoker.device.transfer import Transfer
from stoker.engine.options import AllOptions, takes
from stoker.graph import arrays, exclusion, links, negatives, peers
from stoker.graph.links import LinkSeeds
from stoker.graph.negatives import Candidates, Negatives
from stoker.graph.pyg_base import PygLoader, edge_type, row_width
from stoker.graph.pyg_batches import LinkFields, NodeFields
from stoker.graph.recipe import Column, Recipe
from stoker.graph.schema import Schema
from stoker.graph.seeds import NodeSeeds
from stoker.torch import transfers

__all__ = ["LinkNeighborLoader", "NeighborLoader"]


class _Loader(PygLoader):
    """``stoker.graph`` is below ``stoker.torch`` in the layers, and so cannot import its pinning."""

    def _pinner(self) -> Transfer | None:
        return transfers.transfer_for(self)


class NeighborLoader(_Loader):
    """A drop-in for PyG's ``NeighborLoader``, which yields PyG's own ``Data`` or ``HeteroData``.

    It needs neither pyg-lib nor torch-sparse, and has the methods of :class:`stoker.graph.NeighborLoader`, such as
    ``plan()`` and ``state_dict()``. Arguments that are not listed below mean what they do in PyG. Temporal sampling,
    remote backends and ``neighbor_sampler`` are refused. Each epoch reads the attributes, the seeds and the data
    afresh, but the edges only if ``loader.data`` is another object.

    Workers gather the node and edge attributes. Lists, and tensors that are on a GPU or have gradients, are gathered
    in ``next()``, where both transforms run too. ``transform_sampler_output`` gets host tensors.

    Differences from PyG:

    - The random samples, and the order of new nodes and of edges, are not PyG's.
    - Each copy of a repeated seed gets its own edges, and an edge of weight 0 is never taken.
    - ``node_sampler`` only tells ``num_neighbors``, ``num_nodes``, ``replace`` and ``disjoint``.
    - ``loader(index)`` makes one batch as in PyG, but each call reads all seeds again.
    - ``enable_cpu_affinity()`` has no effect.

    Args:
        data: A ``Data`` or ``HeteroData``, with ``edge_index`` or ``adj_t``. One on a GPU has its edges copied to the
            host, with a warning.
        max_batch_bytes: As in :class:`stoker.graph.NeighborLoader`. It counts every node and edge attribute, with each
            edge twice under ``"bidirectional"``. It does not count what a transform adds.
        device: Where batches are delivered. The default is the device of the data's edges.
        seed: With the epoch, it decides the order and the samples. Without it, each epoch draws one from ``generator``
            or torch's global generator and stores it in this attribute. With ``shard``, the default is 0.
        shard: ``"auto"`` or ``(rank, world_size)`` gives each rank its share of the seeds. Use it in place of a
            ``DistributedSampler``, under which ranks would split different batches and fall out of step.
        **kwargs: The engine options, see :class:`~stoker.engine.options.Options`, and these arguments of torch's
            loader. ``num_workers`` is a count of threads, and 0 lets stoker choose; ``workers=0`` uses none.
            ``pin_memory`` pins batches that stay on the host. ``prefetch_factor``, ``persistent_workers``,
            ``worker_init_fn``, ``multiprocessing_context`` and ``in_order`` have no effect. ``batch_sampler`` and
            ``collate_fn`` are refused.
    """

    input_time = None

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
            raise peers.refusal("link sampling (edge_label_index, neg_sampling) here", "stoker.pyg.LinkNeighborLoader")
        self.input_nodes = input_nodes
        super().__init__(locals())

    @property
    def node_sampler(self) -> Any:
        return self._settings()

    @property
    def input_data(self) -> Any:
        kind, nodes, input_id = get_input_nodes(self.data, self.input_nodes, self.input_id)
        return NodeSamplerInput(input_id, nodes, input_type=kind)

    def _input_nodes(self) -> tuple[str | None, Any]:
        nodes, is_typed = self.input_nodes, self._edges.schema.is_typed
        nodes = (nodes, None) if isinstance(nodes, str) else nodes
        names_type = isinstance(nodes, (tuple, list)) and len(nodes) == 2 and isinstance(nodes[0], str)
        if names_type != is_typed:
            form = "a node type, or (node type, ids)" if is_typed else "ids or a mask, since a Data has no node types"
            raise ValueError(f"input_nodes must be {form}.")
        return (nodes[0], nodes[1]) if is_typed else (None, nodes)

    def _read_seeds(self, recipe: Recipe) -> NodeSeeds:
        name, nodes = self._input_nodes()
        kind = 0 if name is None else recipe.schema.node_type(name, "input_nodes")
        tags_rows = self.input_id is not None or nodes is None or not arrays.is_mask(nodes)
        given = {kind: range(recipe.schema.node_counts[kind]) if nodes is None else nodes}
        found = NodeSeeds(recipe, given, "input_nodes", tags_rows=tags_rows)
        self._checked_input_id(len(found.source), "input nodes")
        return found

    def _seed_fields(self) -> NodeFields:
        return NodeFields(self._input_nodes()[0], self._checked_input_id(len(self.source), "input nodes"))


class LinkNeighborLoader(_Loader):
    """A drop-in for PyG's ``LinkNeighborLoader``, with all that :class:`NeighborLoader` adds and its differences.

    ``max_batch_bytes`` also counts the links and their labels. ``link_sampler`` tells what ``node_sampler`` does there.

    Args:
        neg_sampling: Binary or triplet, with or without weights. A ``NegativeSampling`` with a ``sample`` of your own
            is refused.
        exclude: Removes a batch's own links from its edges, as in :class:`stoker.graph.LinkLoader`. PyG cannot do that.
        reverse_types: As in :class:`stoker.graph.LinkLoader`.
    """

    @takes(AllOptions)
    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Any = None,
        edge_label_time: Any = None,
        replace: bool = False,
        subgraph_type: Any = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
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
        exclude: Literal["self", "reverse"] | None = None,
        reverse_types: Any = None,
        **kwargs: Any,
    ) -> None:
        if edge_label_time is not None or time_attr is not None:
            raise peers.refusal("temporal sampling (time_attr, edge_label_time)", "PyG's own loader")
        self.edge_label_index = edge_label_index
        self.edge_label = edge_label
        self.neg_sampling = NegativeSampling.cast(
            ("binary", neg_sampling_ratio) if neg_sampling_ratio else neg_sampling
        )
        self.exclude = exclude
        self.reverse_types = reverse_types
        super().__init__(locals())

    @property
    def link_sampler(self) -> Any:
        return self._settings()

    @property
    def input_data(self) -> Any:
        kind, pairs = self._pairs()
        return EdgeSamplerInput(self.input_id, pairs[0], pairs[1], self._labels(len(pairs[0])), input_type=kind)

    @property
    def _mode(self) -> Any:
        return self.neg_sampling and NegativeSampling.cast(self.neg_sampling).mode.value

    def _pairs(self) -> tuple[Any, Any]:
        given, schema = self.edge_label_index, self._edges.schema
        name, pairs = (given, None) if _is_type(given) else (None, given)
        if isinstance(pairs, (tuple, list)) and len(pairs) == 2 and _is_type(pairs[0]):
            name, pairs = pairs
        if (name is not None) != schema.is_typed:
            form = "an edge type, or (edge type, pairs)" if schema.is_typed else "pairs, since a Data has no edge types"
            raise ValueError(f"edge_label_index must be {form}.")
        name = name and edge_type(schema, name)
        if pairs is None and name is not None:
            schema.edge_type(name, "edge_label_index")
        return name, peers.pyg_edges(self.data)[name or (None, None, None)] if pairs is None else pairs

    def _labels(self, count: int) -> Any:
        if self.edge_label is None:
            return None
        if self._mode == "triplet":
            raise ValueError("edge_label cannot be combined with triplets. Use dst_pos_index and dst_neg_index.")
        labels = torch.as_tensor(self.edge_label)
        if labels.shape[:1] != (count,):
            raise ValueError(f"edge_label has shape {tuple(labels.shape)}, but there are {count} links.")
        # As in PyG, 0 is kept for the negatives.
        return labels + 1 if self._mode == "binary" and labels.numel() and labels.min() == 0 else labels

    def _is_replaced(self, column: Column) -> bool:
        if column.name not in ("edge_label_index", "edge_label_time", "edge_label"):
            return False
        name = self._pairs()[0]
        is_own = name is None or (column.role == "edges" and list(self._edges.schema.edges)[column.type] == name)
        return is_own and (column.name != "edge_label" or self._mode != "triplet")

    def _read_seeds(self, recipe: Recipe) -> LinkSeeds:
        (name, pairs), schema = self._pairs(), recipe.schema
        own = links.pair_list(schema, name or (None, None, None), pairs, "edge_label_index")
        self._checked_input_id(own.length, "links")
        labels = self._labels(own.length)
        width = torch.ones(1).nbytes * (self._mode == "binary") if labels is None else row_width(labels, own.length)
        own = own._replace(
            negatives=self._negatives(schema, own.ends),
            columns=(Column("edge_label", "links", width),),
            negative_width=width,
        )
        excluded = exclusion.by_pair(schema, [own.name], self.exclude, self.reverse_types)
        keeps_reverses = self.exclude == "self" or None in (self.reverse_types or {}).values()
        if keeps_reverses and self.subgraph_type == "bidirectional":
            raise ValueError('A bidirectional subgraph turns reverse edges into the links. Pass exclude="reverse".')
        return LinkSeeds(recipe, [own], excluded, excluded and excluded.described)

    def _negatives(self, schema: Schema, ends: tuple[int, int]) -> Negatives | None:
        if (theirs := NegativeSampling.cast(self.neg_sampling)) is None:
            return None
        if type(theirs).sample is not NegativeSampling.sample:
            raise peers.refusal(f"a negative sampler of your own ({type(theirs).__name__})", "PyG's own loader")
        amount = negatives.checked_amount(theirs.amount, self._mode, "neg_sampling's amount", self.batch_size or 1)
        src, dst = (
            Candidates.weighted(schema.node_counts[kind], getattr(theirs, name), name, schema.unit(kind))
            for kind, name in zip(ends, ("src_weight", "dst_weight"), strict=True)
        )
        return Negatives(self._mode, amount, src, dst)

    def _seed_fields(self) -> LinkFields:
        count, amount = len(self.source), self.neg_sampling and NegativeSampling.cast(self.neg_sampling).amount
        input_id = self._checked_input_id(count, "links")
        return LinkFields(self._pairs()[0], input_id, self._labels(count), self._mode, int(amount or 0))


def _is_type(value: Any) -> bool:
    parts = value if isinstance(value, (tuple, list)) else [value]
    return 1 <= len(parts) <= 3 and all(isinstance(each, str) for each in parts)
