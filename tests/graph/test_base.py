"""What the graph loaders do alike."""

import pytest
import torch

pytest.importorskip("stoker.dgl", exc_type=ImportError)

from stoker import dgl, pyg
from stoker.graph import Graph, NeighborLoader
from tests.graph.graphs import NODES, contents, edge_list, make_graph
from tests.graph.test_dgl import dgl_graph
from tests.graph.test_pyg import pyg_data

SEEDS = torch.arange(24)
COMMON = {"batch_size": 6, "seed": 0}


def native(**options):
    return NeighborLoader(**{"graph": make_graph(), "seeds": SEEDS, "fanouts": [2, 2], **COMMON, **options})


def for_dgl(**options):
    arguments = {"graph": dgl_graph(), "indices": SEEDS, "graph_sampler": dgl.NeighborSampler([2, 2])}
    return dgl.DataLoader(**{**arguments, **COMMON, **options})


def for_pyg(**options):
    return pyg.NeighborLoader(
        **{"data": pyg_data(), "num_neighbors": [2, 2], "input_nodes": SEEDS, **COMMON, **options}
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("limit", [None, 3000])
@pytest.mark.parametrize("make", [native, for_dgl, for_pyg])
def test_a_batch_whose_build_raises_comes_again_after_a_resume(make, limit, workers, monkeypatch):
    def failing_stages(sampler):
        (transfer, build), built = stages(sampler), []

        def fail_at_the_third(sample):
            if len(built) == 2:
                raise MemoryError
            built.append(sample)
            return build(sample)

        return transfer, fail_at_the_third

    loader, resumed, whole = (make(shuffle=True, max_batch_bytes=limit, workers=workers) for _ in range(3))
    stages = loader._stages
    monkeypatch.setattr(loader, "_stages", failing_stages)
    with loader:
        batches = iter(loader)
        got = [next(batches), next(batches)]
        with pytest.raises(MemoryError):
            next(batches)
        resumed.load_state_dict(loader.state_dict())
    assert contents([*got, *resumed]) == contents(whole)


def test_a_batch_whose_transform_raises_comes_again_after_a_resume():
    with for_pyg(transform=lambda batch: batch if batch.n_id[0] != 6 else 1 / 0) as loader:
        with pytest.raises(ZeroDivisionError):
            list(loader)
        loader.transform = None
        loader.load_state_dict(loader.state_dict())
        assert [int(batch.n_id[0]) for batch in loader] == [6, 12, 18]


def shared_changes():
    return {"batch_size": 5, "shuffle": True, "seed": 1, "drop_last": True, "max_batch_bytes": 2500}


def native_changes():
    graph = make_graph(8)
    return {
        "graph": Graph.from_edges(*edge_list()[::-1], NODES, graph.node_data, graph.edge_data),
        "seeds": range(30, 54),
        "fanouts": [3, 2],
        "features": "x",
        "labels": "y",
        "edge_ids": True,
        "edge_features": "w",
        "replace": True,
        "weights": "w",
        "edge_dir": "out",
        **shared_changes(),
        "max_batch_bytes": 1000,
        "shard": (1, 2),
        "device": "cpu",
    }


def dgl_changes():
    return {
        "graph": dgl_graph().reverse(copy_edata=True),
        "indices": SEEDS + 30,
        "graph_sampler": dgl.NeighborSampler([3, 1], prob="w"),
        **shared_changes(),
    }


def pyg_changes():
    data = pyg_data()
    data.edge_index = data.edge_index.flip(0)
    return {
        "data": data,
        "input_nodes": SEEDS + 30,
        "input_id": SEEDS + 100,
        "num_neighbors": [3, 1],
        "replace": True,
        "weight_attr": "w",
        "disjoint": True,
        **shared_changes(),
        "shard": (1, 2),
        "subgraph_type": "bidirectional",
        "transform": lambda batch: batch.update({"seen": True}),
    }


@pytest.mark.parametrize("options", [{"workers": 2}, {"workers": 1, "executor": "process"}], ids=["threads", "process"])
@pytest.mark.parametrize(
    ("make", "changes"), [(native, native_changes), (for_dgl, dgl_changes), (for_pyg, pyg_changes)]
)
def test_each_attribute_that_changes_takes_effect_in_the_next_epoch(make, changes, options):
    with make(**options) as loader:
        loader.persistent_workers = True
        last, arguments = contents(loader), {}
        for name, value in changes().items():
            arguments[name] = value
            setattr(loader, name, value)
            loader.set_epoch(0)
            before, last = last, contents(loader)
            assert before != last == contents(make(**arguments, workers=0)), name


def test_a_pyg_loader_whose_device_changes_moves_all_of_each_batch():
    loader = for_pyg(data=pyg_data(overall=torch.ones(3)))
    assert next(iter(loader)).overall.is_cpu
    loader.device = "meta"
    assert {value.device.type for _, value in next(iter(loader)) if torch.is_tensor(value)} == {"meta"}


def test_a_clean_starts_kept_template_serves_no_stale_job():
    with native(workers=1, start="clean") as loader:
        first = contents(loader)
        loader.seeds, loader.fanouts = range(30, 54), [3]
        loader.set_epoch(0)
        assert first != contents(loader) == contents(native(seeds=range(30, 54), fanouts=[3], workers=0))
