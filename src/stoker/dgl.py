"""The drop-in for ``dgl.dataloading.DataLoader``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stoker.engine.options import AllOptions, takes
from stoker.graph import Graph, arrays, block, dgl_internals, peers
from stoker.graph.arrays import Array
from stoker.graph.base import Build
from stoker.graph.dgl_internals import dgl
from stoker.graph.dropin import DropIn, as_rows, say_the_move_can_go, tensor_of
from stoker.graph.recipe import Column, Recipe, Role, checked_fanouts
from stoker.graph.sampler import Sample, gather
from stoker.transport import arena
from stoker.transport.recycler import Recycler

__all__ = ["DataLoader", "MultiLayerFullNeighborSampler", "NeighborSampler"]

NeighborSampler = dgl.dataloading.NeighborSampler
MultiLayerFullNeighborSampler = dgl.dataloading.MultiLayerFullNeighborSampler

_PREFETCH: dict[Role, str] = {
    "inputs": "prefetch_node_feats",
    "seeds": "prefetch_labels",
    "edges": "prefetch_edge_feats",
}


class DataLoader(DropIn):
    """DGL's loader for node batches, with ``max_batch_bytes``, ``plan()``, ``seed`` and the engine options.

    ``use_prefetch_thread``, ``use_alternate_streams``, ``pin_prefetcher`` and ``gpu_cache`` have no effect: every
    batch is finished on the host, and copied to ``device`` ahead of time.
    """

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

    def _tensors(self) -> dict[Role, dict[str, Any]]:
        nodes, edges = (
            {name: dgl_internals.stored(each) for name, each in data.items()}
            for data in dgl_internals.columns(self.graph)
        )
        return {"inputs": nodes, "seeds": nodes, "edges": edges}

    def _read_recipe(self) -> Recipe:
        sampler, tensors = _check_sampler(self.graph_sampler), self._tensors()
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

    def _builder(self, recipe: Recipe) -> Build:
        cut, tensors, memory = block.cutter(recipe), self._tensors(), Recycler()
        types = (self.graph.ntypes[0], self.graph.etypes[0])
        selectors = {
            role: {name: self._selector(each, memory) for name, each in data.items()} for role, data in tensors.items()
        }

        def frame(role: Role, ids: Any, gathered: dict[str, Any]) -> Any:
            data = {name: select(ids) for name, select in selectors[role].items() if name not in gathered}
            for name, rows in gathered.items():
                data[name] = tensor_of(rows, tensors[role][name].dtype)
            return dgl_internals.frame(ids.shape[0], data, ids)

        def build(sample: Sample) -> Any:
            (_, seeds, cuts), numbers = cut(sample), sample.arrays[-1]
            nodes = [*(tensor_of(each.src_nodes) for each in cuts), tensor_of(seeds)]
            blocks = [
                dgl_internals.block(
                    (tensor_of(each.indptr), tensor_of(each.indices), tensor_of(numbers[: len(each.indices)])),
                    frame("inputs", nodes[at], each.srcdata),
                    frame("seeds", nodes[at + 1], each.dstdata),
                    frame("edges", tensor_of(each.edge_ids), each.edata),
                    *types,
                )
                for at, each in enumerate(cuts)
            ]
            return nodes[0], nodes[-1], blocks

        return build

    def _selector(self, tensor: Any, memory: Recycler) -> Any:
        rows: Any = as_rows(tensor)

        def gather_rows(ids: Any) -> Any:
            outer = arena.recycle_with(memory)
            try:
                return tensor_of(gather(rows, ids.cpu().numpy()), tensor.dtype)
            finally:
                arena.recycle_with(outer)

        return dgl_internals.selector(tensor, self.device, None if rows is None else gather_rows)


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
