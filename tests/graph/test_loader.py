import json
import pickle

import numpy as np
import pytest
import torch

import stoker
from stoker.graph import Graph, NeighborLoader
from tests.graph.graphs import NODES, check_rules, make_graph, summary
from tests.support import run_script


def loader(seeds=range(NODES), fanouts=(3, 3), batch_size=32, graph=None, **options):
    return NeighborLoader(graph or make_graph(), seeds, fanouts, batch_size, **{"edge_ids": True, **options})


def seeds_of(batches):
    return [seed for _, seeds, _ in batches for seed in seeds.tolist()]


def test_seeds_come_in_order_unless_shuffled_and_then_anew_each_epoch():
    assert seeds_of(loader([9, 2, 5], batch_size=2)) == [9, 2, 5]
    shuffled = loader(shuffle=True)
    first, second = seeds_of(shuffled), seeds_of(shuffled)
    assert sorted(first) == sorted(second) == list(range(NODES))
    assert first != second != seeds_of(loader(shuffle=True, seed=1))
    shuffled.set_epoch(0)
    assert seeds_of(shuffled) == first
    assert (len(shuffled), len(loader(drop_last=True)), len(list(loader(drop_last=True)))) == (10, 9, 9)
    assert shuffled.report().batches == 30


def test_a_seed_gives_the_batches_that_saved_states_rely_on():
    (_, seeds, blocks), *_ = loader(fanouts=[2], batch_size=3, shuffle=True, seed=5)
    assert (seeds.tolist(), blocks[0].edge_ids.tolist()) == ([222, 159, 69], [790, 130, 38, 769, 1039])


@pytest.mark.parametrize(
    "options",
    [{"workers": 3}, {"workers": 2, "executor": "process"}, {"workers": 1, "start": "clean"}],
    ids=["threads", "fork", "clean"],
)
def test_batches_do_not_depend_on_the_workers(options, tmp_path):
    make_graph(256).save(tmp_path)
    graph = Graph.load(tmp_path)
    common = {"graph": graph, "shuffle": True, "max_batch_bytes": 120_000}
    with loader(**common, **options) as parallel:
        batches = list(parallel)
    assert len(batches) > 10
    assert summary(batches) == summary(loader(**common, workers=0))
    assert all(np.array_equal(blocks[0].srcdata["x"], graph.node_data["x"][inputs]) for inputs, _, blocks in batches)


@pytest.mark.parametrize("make", [np.array, torch.tensor, list])
def test_a_boolean_mask_names_its_nodes(make):
    assert seeds_of(loader(make([node % 100 == 1 for node in range(NODES)]))) == [1, 101, 201]


@pytest.mark.parametrize("seeds", [[], np.empty(0), torch.empty(0), np.zeros(NODES, bool), range(0)])
def test_no_seeds_make_an_empty_epoch(seeds):
    empty = loader(seeds, shuffle=True)
    assert (len(empty), list(empty), empty.plan().bytes.worst) == (0, [], 0)
    assert list(loader(seeds, max_batch_bytes=100)) == []


@pytest.mark.parametrize(
    ("seeds", "error", "named"),
    [
        ([1, -4], ValueError, "holds -4"),
        ([NODES], ValueError, f"holds {NODES}"),
        (np.array([2**32 + 1]), ValueError, "holds 4294967297"),
        (np.array([2**64 - 1], np.uint64), ValueError, "holds 18446744073709551615"),
        ([1, 2**70], ValueError, f"holds {2**70}"),
        ([1, 2.5], TypeError, "holds 2.5"),
        (torch.tensor([1.0, 2.5]), TypeError, "holds 2.5"),
        (np.array([3.0]), TypeError, "holds 3.0"),
        (np.array([1, np.nan]), TypeError, "holds nan"),
        ([1, "a"], TypeError, "holds 'a'"),
        ([1, None], TypeError, "holds None"),
        (5, TypeError, "not 5"),
        ([[1, 2]], TypeError, r"shape \(1, 2\)"),
        ([True, False], ValueError, r"mask of shape \(2,\)"),
    ],
)
def test_a_bad_seed_is_refused_by_its_value(seeds, error, named):
    with pytest.raises(error, match=named):
        loader(seeds)


def test_seeds_that_change_are_checked_again_and_do_not_reach_a_running_epoch():
    seeds = np.arange(NODES)
    changing = loader(seeds, workers=0)
    running = iter(changing)
    seeds[-1] = 10**9
    assert seeds_of(running) == list(range(NODES))
    with pytest.raises(ValueError, match="holds 1000000000"):
        iter(changing)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"fanouts": [3, -2]}, "fanouts"),
        ({"fanouts": []}, "fanouts"),
        ({"fanouts": 5}, "fanouts"),
        ({"fanouts": [1.5]}, "fanouts"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": None}, "batch_size"),
        ({"max_batch_bytes": "lots"}, "max_batch_bytes"),
        ({"features": "feat"}, r"'feat'.*\['x', 'y'\]"),
        ({"labels": {"y": np.zeros(3)}}, "one row for each of the 300 nodes"),
        ({"features": np.zeros(NODES)}, "must map names to arrays"),
        ({"weights": "nope"}, "'nope'"),
        ({"weights": np.r_[1.0, -2.0, np.ones(1104)]}, "edge 1 has -2.0"),
        ({"weights": np.full(1106, np.nan)}, "edge 0 has nan"),
        ({"weights": np.ones((1106, 2))}, "one number for each edge"),
        ({"edge_dir": "both"}, "edge_dir"),
        ({"graph": "graph"}, "Graph.from_edges"),
        ({"workers": -1}, "workers"),
        ({"transform": print}, "unexpected keyword argument 'transform'"),
    ],
)
def test_a_bad_argument_fails_at_construction(options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        loader(**options)


def test_a_state_resumes_exactly_and_later_epochs_follow():
    original = loader(shuffle=True, seed=3)
    batches = iter(original)
    next(batches), next(batches)
    state = json.loads(json.dumps(original.state_dict()))
    resumed = pickle.loads(pickle.dumps(loader(shuffle=True)))
    resumed.load_state_dict(state)
    assert summary(resumed) == summary(batches)
    assert summary(resumed) == summary(original)


@pytest.mark.parametrize("other", [{"seeds": range(NODES)[::-1]}, {"fanouts": [3, 4]}, {"batch_size": 8}])
def test_a_state_of_another_loader_is_refused(other):
    with pytest.raises(stoker.StateError, match="was saved with"):
        loader(**other).load_state_dict(loader().state_dict())


def test_ranks_share_out_the_seeds_and_stay_in_step():
    ranks = [list(loader(range(97), shuffle=True, shard=(rank, 3))) for rank in range(3)]
    assert sorted(seeds_of(batch for rank in ranks for batch in rank)) == list(range(97))
    assert [len(rank) for rank in ranks] == [2, 2, 2]
    short = [[seeds_of(loader([4, 5], shard=(rank, 3), pad=pad)) for rank in range(3)] for pad in (True, False)]
    assert short == [[[4], [5], [4]], [[4], [5], []]]


def test_a_kept_batch_does_not_change():
    graph = make_graph(2048)
    kept = [batch for at, batch in enumerate(loader(graph=graph, batch_size=8, workers=2)) if at % 5 == 0]
    for batch in kept:
        check_rules(batch)
        assert np.array_equal(batch[2][0].srcdata["x"], graph.node_data["x"][batch[0]])


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_device_gets_each_batch_and_the_graph_stays(device):
    graph = make_graph()
    for on_host, (inputs, seeds, blocks) in zip(loader(), loader(graph=graph, device=device), strict=True):
        arrays = [inputs, seeds, blocks[0].indptr, blocks[1].edge_ids, blocks[0].srcdata["x"]]
        assert {each.device.type for each in arrays} == {device}
        assert [each.nbytes for each in blocks] == [each.nbytes for each in on_host[2]]
        assert device == "meta" or summary([(inputs, seeds, blocks)]) == summary([on_host])
    assert type(graph.node_data["x"]) is type(graph.indices) is np.ndarray


def test_it_needs_no_framework_and_delivers_to_jax(tmp_path):
    run_script(
        tmp_path,
        """
        import sys
        from stoker.graph import Graph, NeighborLoader

        graph = Graph.from_edges([1, 2], [0, 0], node_data={"x": [0.5, 1.5, 2.5]})
        assert len(list(NeighborLoader(graph, [0], [-1], max_batch_bytes=100))) == 1
        assert not {"torch", "jax", "dgl"} & set(sys.modules)

        import jax

        ((_, _, (block,)),) = NeighborLoader(graph, [0], [-1], device=jax.devices()[0])
        assert isinstance(block.indices, jax.Array) and block.srcdata["x"].tolist() == [0.5, 1.5, 2.5]
        """,
    )
