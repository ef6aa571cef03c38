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

from benchmarks.graph.workloads import Workload
from benchmarks.harness import rate, read

sys.path.append(str(Path(__file__).parents[2] / "src"))  # A peer's environment need not have stoker installed.
os.environ.setdefault("DGLBACKEND", "pytorch")
warnings.simplefilter("ignore")

COMPARED_BATCHES = 3


class Contender:
    """The consumer reads a batch's node ids, features and labels, and its edges where they are plain arrays."""

    def __init__(self) -> None:
        self.batches = iter(())
        self.stride = 1
        self._loader = None
        self._graph: tuple[object, object] = (None, None)

    def graph(self, workload: Workload):
        key = dataclasses.replace(workload, shape="")
        if self._graph[0] != key:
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

        return Graph.from_edges(*workload.edges(), workload.num_nodes, workload.node_data())

    def loader(self, workload: Workload, **options):
        from stoker.graph import NeighborLoader

        names = {"features": "x", "labels": "y"} if workload.features else {}
        return NeighborLoader(
            self.graph(workload), workload.seeds(), workload.fanouts, workload.batch_size, **names, **options
        )

    def leaves(self, batch) -> list:
        inputs, seeds, blocks = batch
        return [
            inputs,
            seeds,
            *[each.indices for each in blocks],
            *blocks[0].srcdata.values(),
            *blocks[-1].dstdata.values(),
        ]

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

        graph = self.dgl.graph(tuple(torch.from_numpy(workload.edges())), num_nodes=workload.num_nodes)
        graph.ndata.update({name: torch.from_numpy(each) for name, each in workload.node_data().items()})
        return graph

    def loader(self, workload: Workload, kind=None, **options):
        import torch

        names = {"prefetch_node_feats": ["x"], "prefetch_labels": ["y"]} if workload.features else {}
        sampler, seeds = (
            self.dgl.dataloading.NeighborSampler(workload.fanouts, **names),
            torch.from_numpy(workload.seeds()),
        )
        self.features = workload.features
        return (kind or self.kind())(self.graph(workload), seeds, sampler, batch_size=workload.batch_size, **options)

    def leaves(self, batch) -> list:
        inputs, seeds, blocks = batch
        return [inputs, seeds, blocks[0].srcdata["x"], blocks[-1].dstdata["y"]] if self.features else [inputs, seeds]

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
        from torch_geometric.loader import NeighborLoader

        return NeighborLoader

    def build(self, workload: Workload):
        import torch
        from torch_geometric.data import Data

        tensors = {name: torch.from_numpy(each) for name, each in workload.node_data().items()}
        return Data(edge_index=torch.from_numpy(workload.edges()), num_nodes=workload.num_nodes, **tensors)

    def loader(self, workload: Workload, kind=None, **options):
        import torch

        seeds, self.names = torch.from_numpy(workload.seeds()), ("n_id", "edge_index", *"xy" * workload.features)
        return (kind or self.kind())(
            self.graph(workload), workload.fanouts[::-1], seeds, batch_size=workload.batch_size, **options
        )

    def leaves(self, batch) -> list:
        return [batch[name] for name in self.names]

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
        from stoker.pyg import NeighborLoader

        return NeighborLoader
