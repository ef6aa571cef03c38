"""The limit, the plan, ranks, resuming and devices hold for typed nodes and for links, through every front door."""

import json
import pickle

import pytest
import torch

pytest.importorskip("stoker.dgl", exc_type=ImportError)

from stoker import dgl, pyg
from stoker.graph import LinkLoader, NeighborLoader
from tests.graph.graphs import BUYS, FOLLOWS, contents, make_graph, typed_graph
from tests.graph.test_cuda import no_waits
from tests.graph.test_dgl import dgl_graph
from tests.graph.test_dgl_types_and_links import dgl_typed
from tests.graph.test_pyg import pyg_data
from tests.graph.test_pyg_types_and_links import pyg_typed

ITEMS, LINKS, TWO = {"item": range(29)}, {BUYS: range(29)}, [2, 2]
pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning", "ignore:Synchronization debug mode")


def for_dgl(graph, indices, shard=None, **options):
    sampler = dgl.NeighborSampler(TWO)
    if indices is not ITEMS:
        sampler = dgl.as_edge_prediction_sampler(sampler, "self", negative_sampler=dgl.negative_sampler.Uniform(1))
    loader = dgl.DataLoader(graph, indices, sampler, **options)
    loader.shard = shard
    return loader


def native_bytes(batch):
    links = batch[1].values() if isinstance(batch[1], dict) else [batch[1]]
    return sum(block.nbytes for block in batch[2]) + sum(each.nbytes for each in links if hasattr(each, "src"))


def dgl_bytes(batch):
    """All that a script can read, but for the nodes of the graphs of pairs, which are the last block's."""
    _, *pairs, blocks = batch
    pairs = [each for each in pairs if hasattr(each, "edges")]
    tables = [blocks[0].srcnodes[name].data for name in blocks[0].srctypes]
    tables += [blocks[-1].dstnodes[name].data for name in blocks[-1].dsttypes]
    tables += [each.edges[name].data for each in (*blocks, *pairs) for name in each.canonical_etypes]
    arrays = [table[name] for table in tables for name in table]
    arrays += [each for block in blocks for name in block.canonical_etypes for each in block.adj_tensors("csc", name)]
    arrays += [each for graph in pairs for name in graph.canonical_etypes for each in graph.edges(etype=name)]
    return sum(each.nbytes for each in arrays) + 2 * 8 * blocks[0].num_dst_nodes()


def pyg_bytes(batch):
    return sum(value.nbytes for store in batch.stores for value in store.values() if torch.is_tensor(value))


KINDS = {
    "typed nodes": (lambda **more: NeighborLoader(typed_graph(), ITEMS, TWO, **more), lambda batch: batch[1]["item"]),
    "links": (
        lambda **more: LinkLoader(
            make_graph(2), range(29), TWO, negatives=0.7, exclude="self", link_labels="w", **more
        ),
        lambda batch: batch[1].ids,
    ),
    "typed links": (
        lambda **more: LinkLoader(
            typed_graph(), {FOLLOWS: [], **LINKS}, TWO, negatives=2, negative_mode="triplet", **more
        ),
        lambda batch: batch[1][BUYS].ids,
    ),
    "dgl typed nodes": (lambda **more: for_dgl(dgl_typed(), ITEMS, **more), lambda batch: batch[1]["item"]),
    "dgl links": (lambda **more: for_dgl(dgl_graph(), range(29), **more), lambda batch: batch[1].edata["_ID"]),
    "dgl typed links": (lambda **more: for_dgl(dgl_typed(), LINKS, **more), lambda batch: batch[1].edata["_ID"][BUYS]),
    "pyg typed nodes": (
        lambda **more: pyg.NeighborLoader(pyg_typed(), TWO, ("item", range(29)), disjoint=True, **more),
        lambda batch: batch["item"].input_id,
    ),
    "pyg links": (
        lambda **more: pyg.LinkNeighborLoader(
            pyg_data(), TWO, pyg_data().edge_index[:, :29], neg_sampling="binary", **more
        ),
        lambda batch: batch.input_id,
    ),
    "pyg typed links": (
        lambda **more: pyg.LinkNeighborLoader(
            pyg_typed(),
            TWO,
            (BUYS, pyg_typed()[BUYS].edge_index[:, :29]),
            neg_sampling="triplet",
            exclude="reverse",
            **more,
        ),
        lambda batch: batch[BUYS].input_id,
    ),
}


def make(kind, **options):
    return KINDS[kind][0](**{"batch_size": 8, "shuffle": True, "seed": 0, "workers": 0, **options})


def ids(kind, *epochs):
    return [each for epoch in epochs for batch in epoch for each in KINDS[kind][1](batch).tolist()]


def limit_for(kind):
    """One that splits most batches."""
    return make(kind).plan().bytes.median * 2 // 3


@pytest.mark.parametrize("kind", KINDS)
def test_the_plan_gives_the_bytes_of_the_batches_and_none_is_over_the_limit(kind, capsys):
    limit, size = limit_for(kind), {"dgl": dgl_bytes, "pyg": pyg_bytes}.get(kind[:3], native_bytes)
    loader = make(kind, max_batch_bytes=limit)
    plan, batches = loader.plan(), list(loader)
    assert max(map(size, batches)) == plan.bytes.worst <= limit and plan.batches == len(batches) > 4
    assert ids(kind, batches) == ids(kind, make(kind))
    assert ("links" in plan.to_dict()) == ("\nlinks " in capsys.readouterr().out) == kind.endswith("links")
    assert make(kind, max_batch_bytes=max(map(size, make(kind))) - 1)._prepare()[1]


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_split_in_step_and_a_state_between_parts_resumes(kind):
    options = {"max_batch_bytes": limit_for(kind), "workers": 1}
    ranks = [list(make(kind, shard=(rank, 3), **options)) for rank in range(3)]
    assert len({len(rank) for rank in ranks}) == 1 and sorted(ids(kind, *ranks)) == list(range(29))
    with make(kind, shard=(1, 3), **options) as loader:
        first, resumed = next(iter(loader)), make(kind, shard=(1, 3), **options)
        resumed.load_state_dict(state := json.loads(json.dumps(loader.state_dict())))
    assert state["loader"]["order"]["ends"] and contents([first, *resumed]) == contents(ranks[1])


@pytest.mark.parametrize("kind", KINDS)
def test_worker_processes_and_a_pickled_loader_give_the_same_batches(kind):
    with pickle.loads(pickle.dumps(make(kind, workers=1, executor="process"))) as loader:
        assert contents(loader) == contents(make(kind))


@pytest.mark.parametrize("kind", KINDS)
def test_batches_reach_a_gpu_unchanged_and_the_host_never_waits(kind, keep_busy, request):
    if kind.startswith("dgl"):
        request.getfixturevalue("dgl_with_cuda")
    batches, seen = iter(make(kind, device="cuda", workers=1)), []
    with no_waits():
        for batch in batches:
            keep_busy()
            seen.append(batch)
    torch.cuda.synchronize()
    assert all(KINDS[kind][1](batch).is_cuda for batch in seen)
    assert ids(kind, seen) == ids(kind, make(kind))
