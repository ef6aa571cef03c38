"""The drop-in for ``dgl.dataloading.DataLoader``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from stoker.common.units import format_bytes, parse_size
from stoker.device import copies
from stoker.device.transfer import Transfer
from stoker.engine.options import AllOptions, takes
from stoker.graph import Graph, arrays, dgl_internals, dgl_links, fanouts, peers
from stoker.graph.base import Build, is_host
from stoker.graph.dgl_batches import BlockBuilder
from stoker.graph.dgl_features import Features, History, tensors_of
from stoker.graph.dgl_internals import dgl
from stoker.graph.dropin import DropIn, as_rows, stages, warn_unless_on_host
from stoker.graph.graph import adjacency_of
from stoker.graph.links import LinkSeeds
from stoker.graph.loader import check_named
from stoker.graph.recipe import Column, Recipe, Role
from stoker.graph.sampler import Sampler
from stoker.graph.seeds import NodeSeeds, SampleTask, Seeds
from stoker.torch import transfers

__all__ = [
    "DataLoader",
    "MultiLayerFullNeighborSampler",
    "NeighborSampler",
    "as_edge_prediction_sampler",
    "negative_sampler",
]

NeighborSampler = dgl.dataloading.NeighborSampler
MultiLayerFullNeighborSampler = dgl.dataloading.MultiLayerFullNeighborSampler
as_edge_prediction_sampler = dgl.dataloading.as_edge_prediction_sampler
negative_sampler = dgl.dataloading.negative_sampler
_EdgeSampler = dgl.dataloading.EdgePredictionSampler

_PREFETCH: dict[Role, str] = {
    "inputs": "prefetch_node_feats",
    "seeds": "prefetch_labels",
    "edges": "prefetch_edge_feats",
}
_MOST_AHEAD = 256_000_000
"""The bytes of data that a batch may take along unasked, if ``max_batch_bytes`` does not say."""


class DataLoader(DropIn):
    """A drop-in for ``dgl.dataloading.DataLoader``, which yields DGL's own blocks and graphs.

    It adds ``max_batch_bytes`` and ``seed``, and has the methods of :class:`stoker.graph.NeighborLoader`, such as
    ``plan()`` and ``state_dict()``. Each epoch reads the graph's edges and the attributes afresh, except that
    ``num_workers``, ``use_ddp``, ``ddp_seed`` and ``use_uva`` only choose the first ``workers``, ``shard``, ``seed``
    and ``device``.

    Workers gather the data in the sampler's ``prefetch_`` lists. Other data is gathered when the script first reads it,
    with the values that it has then, as in DGL. If batches go to a device or are pinned, one thread sends what the
    script has read in one batch ahead with the following ones: up to 256 MB a batch, or what ``max_batch_bytes``
    leaves. That stops for a tensor that the script changes. If the thread cannot keep up, name the data in the lists.

    Differences from DGL:

    - The random samples, and the order of new nodes and of edges, are not DGL's.
    - Each copy of a repeated seed gets its own edges, and an edge of weight 0 is never taken.
    - ``edge_dir="out"`` keeps the seeds as destinations, with each edge type turned round.
    - ``enable_cpu_affinity()`` has no effect.

    Args:
        graph: A homogeneous or heterogeneous ``DGLGraph``. One on a GPU has its edges copied to the host, with a
            warning. A ``DistGraph`` is refused.
        indices: The seed nodes or edges, or a dict of them by type.
        graph_sampler: A ``NeighborSampler`` or ``MultiLayerFullNeighborSampler``, with any of ``replace``, ``prob``,
            ``mask`` and ``edge_dir``. It may be inside ``as_edge_prediction_sampler``, with any ``exclude`` and
            negative sampler. Other samplers are refused. A negative sampler or ``exclude`` function of your own runs on
            the trainer's thread, a few batches ahead. torch's CPU generator is seeded for it, so a resume repeats its
            draws.
        device: Where batches are delivered. The default is the graph's device.
        use_ddp: Whether each rank takes its own share of the seeds.
        ddp_seed: The default of ``seed`` under ``use_ddp``.
        batch_size: Seeds in each batch.
        drop_last: Whether to leave out the seeds that would not fill a batch.
        shuffle: Whether each epoch takes the seeds in another order.
        use_prefetch_thread: False sends only the ``prefetch_`` lists ahead. Pass it if you write to the graph's data
            through ``.data``, NumPy or another process, which torch does not record.
        use_alternate_streams: Has no effect: copies to a GPU always have a CUDA stream of their own.
        pin_prefetcher: Has no effect: copies to a GPU always go through pinned memory.
        use_uva: Only makes ``"cuda"`` the default device.
        gpu_cache: Has no effect.
        max_batch_bytes: As in :class:`stoker.graph.NeighborLoader`. It counts the blocks, the edges of the graphs of
            pairs, and the data in each ``prefetch_`` list, or all the graph's data where that list is empty. It cannot
            be combined with a negative sampler or ``exclude`` function of your own.
        seed: With the epoch, it decides the order and the samples. Without it, each epoch draws one from NumPy's global
            generator and stores it in this attribute. ``dgl.seed`` has no effect.
        **kwargs: The engine options, see :class:`~stoker.engine.options.Options`, and these arguments of torch's
            loader. ``num_workers`` is a count of threads, and 0 lets stoker choose; ``workers=0`` uses none.
            ``pin_memory`` pins batches that stay on the host. ``prefetch_factor``, ``persistent_workers``,
            ``worker_init_fn``, ``multiprocessing_context``, ``in_order`` and ``generator`` have no effect. ``sampler``,
            ``batch_sampler`` and ``collate_fn`` are refused.
    """

    use_prefetch_thread: bool | None = None  # For loaders that were pickled without it.

    @takes(AllOptions)
    def __init__(
        self,
        graph: Any,
        indices: Any,
        graph_sampler: Any,
        device: Any = None,
        use_ddp: bool = False,
        ddp_seed: int = 0,
        batch_size: int = 1,
        drop_last: bool = False,
        shuffle: bool = False,
        use_prefetch_thread: bool | None = None,
        use_alternate_streams: bool | None = None,
        pin_prefetcher: bool | None = None,
        use_uva: bool = False,
        gpu_cache: Any = None,
        *,
        max_batch_bytes: int | str | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.graph = graph
        self.indices = indices
        self.graph_sampler = graph_sampler
        self.use_ddp = use_ddp
        self.ddp_seed = ddp_seed
        self.use_uva = use_uva
        self.use_alternate_streams = use_alternate_streams
        self.pin_prefetcher = pin_prefetcher
        self.use_prefetch_thread = use_prefetch_thread
        _block_sampler(graph_sampler)
        self._host_graph()
        warn_unless_on_host(graph.device)
        if device is None:
            device = "cuda" if use_uva else graph.device
        kwargs.pop("generator", None)  # DGL shuffles with NumPy's.
        super().__init__(
            "DGL",
            batch_size,
            max_batch_bytes,
            kwargs,
            shuffle=shuffle,
            seed=ddp_seed if use_ddp and seed is None else seed,
            drop_last=drop_last,
            shard="auto" if use_ddp else None,
            device=torch.device(device),
        )

    @property
    def dataset(self) -> Any:
        """DGL's own view of ``indices`` in batches. The loader does not read it."""
        # Scripts ask for its length at every step. ``source`` is another object once the seeds were read afresh.
        cut = self.batch_size, self.drop_last, self.shuffle
        return self._cached(
            "dataset", lambda: dgl_internals.batched_indices(self.indices, *cut), self.indices, self.source, version=cut
        )

    def _draw_seed(self) -> int:
        return int(np.random.randint(1 << 62))

    def _host_graph(self) -> Graph:
        graph = self.graph
        edges = dgl_internals.structure_of(graph)
        return self._cached(
            "graph", lambda: Graph(adjacency_of(peers.dgl_edges(graph), peers.dgl_counts(graph))), edges
        )

    def _read_seeds(self, recipe: Recipe) -> Seeds:
        sampler = self.graph_sampler
        if not isinstance(sampler, _EdgeSampler):
            return NodeSeeds(recipe, recipe.schema.numbered(self.indices, "indices"), "indices")
        if self.max_batch_bytes is not None and dgl_links.runs_user_code(sampler):
            raise ValueError(
                "max_batch_bytes cannot bound batches that depend on a negative sampler or an exclude function of "
                "your own. Leave it out, or use one of DGL's negative samplers and a named exclude."
            )
        labels = self._columns(sampler.prefetch_labels, "edges", "prefetch_labels")
        return self._translator(recipe).seeds(self.indices, labels, self.batch_size or 1)

    def _translator(self, recipe: Recipe) -> dgl_links.Translator:
        edges = self._host_graph()._adjacency("in")
        return dgl_links.Translator(self.graph_sampler, edges, self._edge_lists(edges), recipe)

    def _user_code(self, sampler: Sampler) -> Callable[[SampleTask], Any] | None:
        if not isinstance(sampler.seeds, LinkSeeds) or not dgl_links.runs_user_code(self.graph_sampler):
            return None
        by_type = isinstance(self.indices, Mapping)
        return self._translator(sampler.recipe).user_code(self.graph, sampler.seeds, by_type=by_type)

    def _read_recipe(self) -> Recipe:
        sampler, graph = _block_sampler(self.graph_sampler), self._host_graph()
        edges = graph._adjacency(sampler.edge_dir)
        if sampler.prob is not None:
            check_named(tables := tensors_of(self.graph)["edges"], sampler.prob, "The sampler's prob or mask")
            edges = self._weighted(edges, [each.get(sampler.prob) for each in tables], f"edata[{sampler.prob!r}]")
        columns = [
            each for role, name in _PREFETCH.items() for each in self._columns(getattr(sampler, name), role, name)
        ]
        layers = fanouts.checked(sampler.fanouts, graph._types, "fanouts")[::-1]
        dtype = np.dtype(np.int32 if self.graph.idtype == torch.int32 else np.int64)
        return Recipe(edges, layers, dtype, bool(sampler.replace), True, tuple(columns), numbers_edges=True)

    def _columns(self, prefetch: Any, role: Role, argument: str) -> list[Column]:
        """Where the sampler names none, the script may read any. Each is then counted, and gathered when read."""
        tables, what = tensors_of(self.graph)[role], f"The sampler's {argument}"
        if isinstance(prefetch, Mapping):
            by_type = self._host_graph()._types.numbered(prefetch, what, edges=role == "edges")
            wanted = [(name, [at]) for at, names in by_type.items() for name in names]
        else:
            wanted = [(name, list(range(len(tables)))) for name in prefetch]
        for name, types in wanted:
            check_named([tables[at] for at in types], name, what)
        return [
            Column(name, role, arrays.row_bytes(tables[at][name]), as_rows(tables[at][name]) if wanted else None, at)
            for name, types in wanted or [(name, [at]) for at, table in enumerate(tables) for name in table]
            for at in types
            if name in tables[at]
        ]

    def _also_sent(self) -> str:
        if is_host(self.device) or self.use_prefetch_thread is False:
            return ""
        room = f"up to {format_bytes(_MOST_AHEAD)} a batch" if self.max_batch_bytes is None else "within the limit"
        return f" Once the script reads data that the sampler does not prefetch, that goes ahead too, {room}."

    def _stages(self, sampler: Sampler) -> tuple[Transfer | None, Build]:
        move = transfers.transfer_for(self) if is_host(self.device) else copies.transfer_to(self.device)
        history, limit = self._cached("reads", History), parse_size(self.max_batch_bytes, "max_batch_bytes")
        builder = BlockBuilder(
            self.graph,
            sampler,
            Features(self.graph, history, move, goes_ahead=self.use_prefetch_thread is not False),
            room=lambda sample: _MOST_AHEAD if limit is None else limit - sample.nbytes,
            names_seeds=isinstance(self.indices, Mapping),
            has_negatives=getattr(self.graph_sampler, "negative_sampler", None) is not None,
        )
        return stages(move, builder.prepare, builder.build)


def _block_sampler(sampler: Any) -> Any:
    """The sampler, or the one inside a sampler for edges."""

    def is_plain(kind: type, *methods: str) -> bool:
        return isinstance(sampler, kind) and all(
            getattr(type(sampler), name) is getattr(kind, name) for name in methods
        )

    if is_plain(_EdgeSampler, "sample"):
        sampler = sampler.sampler
    if not is_plain(NeighborSampler, "sample", "sample_blocks"):
        name = type(sampler).__name__
        what = "temporal sampling" if "temporal" in name.lower() else "this sampler"
        raise peers.refusal(
            f"{what} ({name}), only NeighborSampler and MultiLayerFullNeighborSampler", "DGL's own loader"
        )
    return sampler
