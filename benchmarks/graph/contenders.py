"""Each loader as a user would set it up. These run in processes of their own, the peers' under their own Python."""

import contextlib
import dataclasses
import functools
import io
import itertools
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

from benchmarks.graph.workloads import WRITES, WRITTEN, Workload
from benchmarks.harness import rate, read

sys.path.append(str(Path(__file__).parents[2] / "src"))  # A peer's environment need not have stoker installed.
os.environ.setdefault("DGLBACKEND", "pytorch")
warnings.simplefilter("ignore")

COMPARED_BATCHES = 3


def flat(value) -> list:
    if isinstance(value, (dict, list, tuple)):
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in flat(each)]
    return [value]


class Contender:
    """The consumer reads a batch's node ids, features and labels, and its edges where they are plain arrays."""

    def __init__(self) -> None:
        self.batches = iter(())
        self.stride = 1
        self._loader = None
        self._graph: tuple[object, object] = (None, None)

    def graph(self, workload: Workload):
        key = (dataclasses.replace(workload, shape=""), workload.typed)
        if self._graph[0] != key:
            self._graph = (None, None)
            self._graph = (key, self.build(workload))
        return self._graph[1]

    def start(self, workload: Workload, threads: int | None = None, workers: int = 0) -> None:
        self.close()
        if threads is not None:
            self.set_threads(threads)
        self._loader = loader = self.loader(
            workload, shuffle=True, **({"num_workers": workers, "persistent_workers": True} if workers else {})
        )
        self.batches, self.stride = (batch for _ in itertools.count() for batch in loader), max(1, workers)
        for _ in range(2 * self.stride):
            self.step()

    def step(self) -> None:
        read(self.leaves(next(self.batches)))

    def measure(self, seconds: float) -> float:
        return rate(self.step, seconds, self.stride)

    def set_threads(self, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)

    def close(self) -> None:
        # PyG keeps its workers in a reference cycle, and collecting that waits 5 s for each.
        workers = getattr(self._loader, "_iterator", None)
        if workers is not None:
            workers._shutdown_workers()
        self.batches, self._loader = iter(()), None


class Native(Contender):
    def build(self, workload: Workload):
        from stoker.graph import Graph

        if workload.typed:
            edges, node_data = workload.typed_graph()
            return Graph.from_edge_types(edges, node_data=node_data)
        return Graph.from_edges(*workload.edges(), workload.num_nodes, workload.node_data())

    def loader(self, workload: Workload, **options):
        from stoker.graph import LinkLoader, NeighborLoader

        kind, seeds = NeighborLoader, workload.seeds()
        if workload.links:
            kind, options = LinkLoader, {"negatives": 1, "exclude": "reverse", "features": "x", **options}
        elif workload.features:
            options = {"features": "x", "labels": "y", **options}
        seeds = {WRITES if workload.links else "paper": seeds} if workload.typed else seeds
        return kind(self.graph(workload), seeds, workload.fanouts, workload.batch_size, **options)

    def leaves(self, batch) -> list:
        inputs, seeds, blocks = batch
        edges = [own for each in blocks for own in (each.edges.values() if isinstance(inputs, dict) else [each])]
        seeds = [(own.src, own.dst, own.negative_dst) if hasattr(own, "src") else own for own in flat(seeds)]
        return flat([inputs, seeds, [each.indices for each in edges], blocks[0].srcdata, blocks[-1].dstdata])

    def nanoseconds_an_edge(self, seconds: float) -> float:
        self.measure(seconds / 4)
        edges, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            read(self.leaves(batch := next(self.batches)))
            edges += sum(len(each.indices) for each in batch[2])
        return elapsed * 1e9 / edges

    def planned_and_delivered(self, workload: Workload) -> tuple[int, float]:
        """Median bytes. The plan is made for another epoch than the one that is measured."""
        loader = self.loader(workload, shuffle=True)
        with contextlib.redirect_stdout(io.StringIO()):
            planned = loader.plan().bytes.median
        loader.set_epoch(1)
        return planned, statistics.median(sum(each.nbytes for each in blocks) for *_, blocks in loader)

    def under_a_limit(self, workload: Workload, limit: int, steps: int) -> dict[str, int]:
        loader = self.loader(workload, max_batch_bytes=limit, on_error="skip")
        loader.seeds = loader.seeds[: steps * workload.batch_size]
        sizes, delivered = [], []
        for _, seeds, blocks in loader:
            sizes.append(sum(each.nbytes for each in blocks))
            delivered += seeds.tolist()
        skipped = {int(each["sample"]) for each in loader.report().skipped}
        assert delivered == [seed for seed in loader.seeds.tolist() if seed not in skipped]
        return {
            "steps": -(-len(loader.seeds) // workload.batch_size),
            "batches": len(sizes),
            "over": sum(each > limit for each in sizes),
        }


class Dgl(Contender):
    @functools.cached_property
    def dgl(self):
        from stoker.graph.dgl_import import import_dgl

        return import_dgl()

    def version(self) -> str:
        return f"DGL {self.dgl.__version__}"

    def kind(self):
        return self.dgl.dataloading.DataLoader

    def set_threads(self, threads: int) -> None:
        super().set_threads(threads)
        self.dgl.utils.set_num_threads(threads)

    def build(self, workload: Workload):
        import torch

        if workload.typed:
            edges, node_data = workload.typed_graph()
            edges = {name: tuple(torch.from_numpy(own)) for name, own in edges.items()}
            graph = self.dgl.heterograph(edges, {name: len(own["x"]) for name, own in node_data.items()})
        else:
            graph = self.dgl.graph(tuple(torch.from_numpy(workload.edges())), num_nodes=workload.num_nodes)
            node_data = {"_N": workload.node_data()}
        for kind, own in node_data.items():
            graph.nodes[kind].data.update({name: torch.from_numpy(each) for name, each in own.items()})
        return graph

    def loader(self, workload: Workload, kind=None, **options):
        import torch

        graph, seeds, loading = self.graph(workload), torch.from_numpy(workload.seeds()), self.dgl.dataloading
        names = {"prefetch_node_feats": {name: ["x"] for name in graph.ntypes}} if workload.features else {}
        if workload.features and not workload.links:
            names["prefetch_labels"] = {"paper" if workload.typed else "_N": ["y"]}
        sampler, self.workload = loading.NeighborSampler(workload.fanouts, **names), workload
        if workload.links:
            if workload.typed:
                reverse = {"exclude": "reverse_types", "reverse_etypes": {WRITES: WRITTEN}}
            else:
                reverse = {"exclude": "reverse_id", "reverse_eids": torch.arange(graph.num_edges()).roll(len(seeds))}
            negatives = loading.negative_sampler.Uniform(1)
            sampler = loading.as_edge_prediction_sampler(sampler, negative_sampler=negatives, **reverse)
        seeds = {WRITES if workload.links else "paper": seeds} if workload.typed else seeds
        return (kind or self.kind())(graph, seeds, sampler, batch_size=workload.batch_size, **options)

    def leaves(self, batch) -> list:
        (inputs, *seeds, blocks), workload = batch, self.workload
        if workload.links:
            pairs = [each.edges(etype=WRITES if workload.typed else None) for each in seeds]
            return flat([inputs, pairs, blocks[0].srcdata["x"]])
        return flat([inputs, seeds, [blocks[0].srcdata["x"], blocks[-1].dstdata["y"]] if workload.features else []])

    def contents(self, batch) -> list:
        found = [batch[1]]
        for block in batch[2]:
            (src, dst), (ids, order) = block.edges(), block.edata[self.dgl.EID].sort()
            found += [ids, block.srcdata[self.dgl.NID][src[order]], block.dstdata[self.dgl.NID][dst[order]]]
        return [*found, batch[2][0].srcdata["x"][batch[0].argsort()]]


class Pyg(Contender):
    def version(self) -> str:
        import torch_geometric.typing

        assert torch_geometric.typing.WITH_PYG_LIB, "PyG is fastest with pyg-lib, which this Python lacks."
        return f"PyG {torch_geometric.__version__} with pyg-lib"

    def kind(self):
        import torch_geometric.loader

        return torch_geometric.loader

    def build(self, workload: Workload):
        import torch
        from torch_geometric.data import Data, HeteroData

        if workload.typed:
            (edges, node_data), data = workload.typed_graph(), HeteroData()
            for kind, own in [*node_data.items(), *((name, {"edge_index": own}) for name, own in edges.items())]:
                data[kind].update({name: torch.from_numpy(each) for name, each in own.items()})
            return data
        tensors = {name: torch.from_numpy(each) for name, each in workload.node_data().items()}
        return Data(edge_index=torch.from_numpy(workload.edges()), num_nodes=workload.num_nodes, **tensors)

    def loader(self, workload: Workload, kind=None, **options):
        import torch

        data, seeds, module = self.graph(workload), torch.from_numpy(workload.seeds()), kind or self.kind()
        kind, options = module.NeighborLoader, {"batch_size": workload.batch_size, **options}
        if workload.links:
            kind, options = module.LinkNeighborLoader, {"neg_sampling_ratio": 1.0, **options}
            seeds = (data[WRITES] if workload.typed else data).edge_index[:, seeds]
        seeds = (WRITES if workload.links else "paper", seeds) if workload.typed else seeds
        return kind(data, workload.fanouts[::-1], seeds, **options)

    def leaves(self, batch) -> list:
        names = ("n_id", "edge_index", "x", "y", "edge_label_index", "edge_label")
        return [store[name] for store in batch.stores for name in names if name in store]

    def contents(self, batch) -> list:
        import torch

        (ids, order), counts = batch.e_id.sort(), torch.tensor([*batch.num_sampled_nodes, *batch.num_sampled_edges])
        edges = batch.n_id[batch.edge_index[:, order]]
        return [batch.n_id[: batch.batch_size], batch.input_id, counts, ids, edges, batch.x[batch.n_id.argsort()]]


class DropIn:
    def differing(self, workload: Workload) -> int:
        """How many of the first batches differ from the peer's in seeds, edges by global id, or features."""
        pairs = zip(self.loader(workload), self.loader(workload, super().kind()), strict=True)
        return sum(
            not all(a.equal(b) for a, b in zip(self.contents(ours), self.contents(theirs), strict=True))
            for ours, theirs in itertools.islice(pairs, COMPARED_BATCHES)
        )


class StokerDgl(DropIn, Dgl):
    def kind(self):
        from stoker.dgl import DataLoader

        return DataLoader


class StokerPyg(DropIn, Pyg):
    def kind(self):
        import stoker.pyg

        return stoker.pyg
