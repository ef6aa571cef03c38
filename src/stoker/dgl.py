"""The drop-in for ``dgl.dataloading.DataLoader``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stoker.common.units import format_bytes, parse_size
from stoker.device import copies
from stoker.device.transfer import Transfer
from stoker.engine.options import AllOptions, takes
from stoker.graph import Graph, arrays, block, dgl_internals, peers
from stoker.graph.arrays import Array
from stoker.graph.base import Build, is_host
from stoker.graph.dgl_features import Features, History, tensors_of
from stoker.graph.dgl_internals import dgl
from stoker.graph.dropin import DropIn, as_rows, say_the_move_can_go, stages, tensor_of
from stoker.graph.recipe import Column, Recipe, Role, checked_fanouts
from stoker.graph.sampler import Sample
from stoker.torch import transfers

__all__ = ["DataLoader", "MultiLayerFullNeighborSampler", "NeighborSampler"]

NeighborSampler = dgl.dataloading.NeighborSampler
MultiLayerFullNeighborSampler = dgl.dataloading.MultiLayerFullNeighborSampler

_PREFETCH: dict[Role, str] = {
    "inputs": "prefetch_node_feats",
    "seeds": "prefetch_labels",
    "edges": "prefetch_edge_feats",
}
_MOST_AHEAD = 256_000_000
"""The bytes of data that a batch may take along unasked, if ``max_batch_bytes`` does not say."""


class DataLoader(DropIn):
    """DGL's loader for node batches, with ``max_batch_bytes``, ``plan()``, ``seed`` and the engine options.

    ``use_prefetch_thread=False`` keeps data that the sampler does not prefetch from going to ``device`` ahead of time.
    ``use_alternate_streams``, ``pin_prefetcher`` and ``gpu_cache`` have no effect: every batch is finished on the host,
    and copied to a GPU through pinned memory, on a stream of its own.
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
        self.use_uva = use_uva
        self.use_prefetch_thread = use_prefetch_thread
        _check_sampler(graph_sampler)
        self._host_graph()
        if graph.device.type != "cpu":
            say_the_move_can_go("The graph", graph.device, f'pass device="{graph.device}"')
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

    @contextlib.contextmanager
    def enable_cpu_affinity(self, *_: Any, **__: Any) -> Iterator[None]:
        """Has no effect: there are no worker processes to keep apart from the trainer's threads."""
        yield

    def _draw_seed(self) -> int:
        return int(np.random.randint(1 << 62))

    def _host_graph(self) -> Graph:
        graph, structure = self.graph, dgl_internals.structure_of(self.graph)
        return self._cached("edges", lambda: Graph.from_edges(*peers.dgl_edges(graph), graph.num_nodes()), structure)

    def _read_seeds(self) -> Array:
        if isinstance(self.indices, Mapping):
            raise peers.refusal("heterogeneous sampling (indices is a dict by node type)", "DGL's own loader")
        return arrays.seed_ids(self.indices, self.graph.num_nodes(), "indices")

    def _read_recipe(self) -> Recipe:
        sampler, tensors = _check_sampler(self.graph_sampler), tensors_of(self.graph)
        edges = self._host_graph()._adjacency(sampler.edge_dir)
        if sampler.prob is not None:
            weights = _named(tensors["edges"], sampler.prob, "prob or mask")
            edges = self._weighted(edges, weights, f"edata[{sampler.prob!r}]")
        columns = []
        for role, argument in _PREFETCH.items():
            # Where the sampler names none, the script may read any. Each is then counted, and gathered when read.
            names = _names(getattr(sampler, argument))
            for name in names or tensors[role]:
                tensor = _named(tensors[role], name, argument)
                columns.append(Column(name, role, arrays.row_bytes(tensor), as_rows(tensor) if names else None))
        fanouts = checked_fanouts(sampler.fanouts, "fanouts")[::-1]
        dtype = np.dtype(np.int32 if self.graph.idtype == torch.int32 else np.int64)
        return Recipe(edges, fanouts, dtype, bool(sampler.replace), True, tuple(columns), numbers_edges=True)

    def _also_sent(self) -> str:
        if is_host(self.device) or self.use_prefetch_thread is False:
            return ""
        room = f"up to {format_bytes(_MOST_AHEAD)} a batch" if self.max_batch_bytes is None else "within the limit"
        return f" Once the script reads data that the sampler does not prefetch, that goes ahead too, {room}."

    def _stages(self, recipe: Recipe) -> tuple[Transfer | None, Build]:
        move = transfers.transfer_for(self) if is_host(self.device) else copies.transfer_to(self.device)
        graph, cut, limit = self.graph, block.cutter(recipe), parse_size(self.max_batch_bytes, "max_batch_bytes")
        tensors, types = tensors_of(graph), (graph.ntypes[0], graph.etypes[0])
        history = self._cached("history", History)
        features = Features(graph, history, move, goes_ahead=self.use_prefetch_thread is not False)

        def prepare(sample: Sample) -> tuple[Any, Any]:
            on_host = cut(sample._replace(arrays=sample.arrays[:2]))[2]  # Only the ids.
            snapshots, rows = features.gather_ahead(on_host, _MOST_AHEAD if limit is None else limit - sample.nbytes)
            return (on_host, snapshots), rows

        def build(sample: Sample, kept: Any = None, rows: Any = None) -> Any:
            (_, seeds, cuts), numbers = cut(sample), sample.arrays[-1]
            on_host, snapshots = kept or (cuts, {})
            nodes = [*(tensor_of(each.src_nodes) for each in cuts), tensor_of(seeds)]
            ahead = {key: (snapshot, rows[key]) for key, snapshot in snapshots.items()}
            columns = features.deliver(nodes[0].device, on_host, ahead)

            def frame(at: int, role: Role, ids: Any, gathered: dict[str, Any]) -> Any:
                data = columns(at, role, ids)
                for name, each in gathered.items():
                    data[name] = tensor_of(each, tensors[role][name].dtype)
                return dgl_internals.frame(ids.shape[0], data, ids)

            blocks = [
                dgl_internals.block(
                    (tensor_of(each.indptr), tensor_of(each.indices), tensor_of(numbers[: len(each.indices)])),
                    frame(at, "inputs", nodes[at], each.srcdata),
                    frame(at, "seeds", nodes[at + 1], each.dstdata),
                    frame(at, "edges", tensor_of(each.edge_ids), each.edata),
                    *types,
                )
                for at, each in enumerate(cuts)
            ]
            return nodes[0], nodes[-1], blocks

        return stages(move, prepare, build)


def _check_sampler(sampler: Any) -> Any:
    kind = type(sampler)
    if isinstance(sampler, dgl.dataloading.EdgePredictionSampler):
        raise peers.refusal("link sampling (as_edge_prediction_sampler)", "DGL's own loader")
    if not isinstance(sampler, NeighborSampler) or any(
        getattr(kind, name) is not getattr(NeighborSampler, name) for name in ("sample", "sample_blocks")
    ):
        what = "temporal sampling" if "temporal" in kind.__name__.lower() else "this sampler"
        raise peers.refusal(
            f"{what} ({kind.__name__}), only NeighborSampler and MultiLayerFullNeighborSampler", "DGL's own loader"
        )
    if isinstance(sampler.fanouts, (list, tuple)) and any(isinstance(each, Mapping) for each in sampler.fanouts):
        raise peers.refusal("heterogeneous sampling (fanouts by edge type)", "DGL's own loader")
    return sampler


def _names(prefetch: Any) -> list[str]:
    """A graph with one type may still list them by type."""
    return [name for names in prefetch.values() for name in names] if isinstance(prefetch, Mapping) else list(prefetch)


def _named(tensors: dict[str, Any], name: str, argument: str) -> Any:
    if name not in tensors:
        raise ValueError(f"The sampler's {argument} names {name!r}, but the graph has only {list(tensors)}.")
    return tensors[name]
