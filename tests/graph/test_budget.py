import json
import re

import numpy as np
import pytest

import stoker
from examples.graphsage.citations import generate
from stoker.graph import Graph, NeighborLoader
from tests.graph.graphs import HUB, NODES, check_rules, edges_into, make_graph, nbytes, rows_of, summary


def loader(limit=21_000, fanouts=(-1,), seeds=range(NODES), batch_size=64, **options):
    options = {"shuffle": True, "edge_features": "w", **options}
    return NeighborLoader(make_graph(), seeds, fanouts, batch_size, max_batch_bytes=limit, **options)


def seeds_of(*epochs):
    return [seed for epoch in epochs for _, seeds, _ in epoch for seed in seeds.tolist()]


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"weights": "w"}])
def test_no_batch_is_over_the_limit_and_every_seed_comes_once_in_its_place(options):
    whole, parts = (list(loader(limit, [2, 3, 2], **options)) for limit in (None, 9000))
    assert max(map(nbytes, parts)) <= 9000 < min(map(nbytes, whole))
    assert seeds_of(parts) == seeds_of(whole)
    for batch in parts:
        check_rules(batch)


def test_the_limit_is_exact_to_the_byte():
    size = nbytes(next(iter(loader(None, [3, 3], range(20)))))
    assert [len(list(loader(limit, [3, 3], range(20)))) for limit in (size, size - 1)] == [1, 2]


def test_splitting_redraws_nothing():
    def neighbours(batches):
        return [
            dict(zip(each.dst_nodes.tolist(), rows_of(each), strict=True)) for *_, blocks in batches for each in blocks
        ]

    outer, inner = neighbours(loader(None, [2, 2], range(64)))
    parts = neighbours(loader(3000, [2, 2], range(64)))
    assert len(parts) > 8
    assert {node: row for part in parts[::2] for node, row in part.items()} == outer
    assert {node: row for part in parts[1::2] for node, row in part.items()} == inner


@pytest.mark.parametrize(("world", "count"), [(2, NODES), (3, 200), (4, 131)])
def test_ranks_split_in_step_and_repeat_no_seed(world, count):
    ranks = [list(loader(5000, [4, 4], range(count), 16, shard=(rank, world))) for rank in range(world)]
    assert len({len(rank) for rank in ranks}) == 1
    assert len(ranks[0]) > len(loader(None, [4, 4], range(count), 16, shard=(0, world)))
    assert sorted(seeds_of(*ranks)) == list(range(count))
    assert max(nbytes(batch) for rank in ranks for batch in rank) <= 5000


def test_a_rank_that_a_split_leaves_without_a_seed_gets_an_empty_batch():
    limit = nbytes(next(iter(loader(None, seeds=[HUB]))))
    ranks = [list(loader(limit, seeds=[HUB, 1, 2], shuffle=False, shard=(rank, 2))) for rank in range(2)]
    assert [[seeds.tolist() for _, seeds, _ in rank] for rank in ranks] == [[[HUB], [2]], [[1], []]]
    check_rules(ranks[1][1])


@pytest.mark.parametrize("shard", [None, (1, 2)])
def test_a_state_resumes_between_any_two_parts(shard):
    def make():
        return loader(5000, [4, 4], range(100), 16, shard=shard, workers=1)

    original, states, batches = make(), [], []
    for batch in original:
        batches.append(batch)
        states.append(json.loads(json.dumps(original.state_dict())))
    assert sum(bool(state["loader"]["order"]["ends"]) for state in states) > 5
    for done, state in enumerate(states, 1):
        resumed = make()
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert summary(resumed) == summary(batches[done:])


@pytest.mark.parametrize(("world", "limit"), [(1, 5000), (3, 5000), (2, None), (2, 4000)])
def test_a_state_between_parts_resumes_at_another_world_size_or_limit(world, limit):
    before = [loader(5000, [4, 4], batch_size=16, shard=(rank, 2)) for rank in range(2)]
    first = [[next(iter(each))] for each in before]
    state = before[0].state_dict()
    assert state["loader"]["order"]["ends"]
    after = [loader(limit, [4, 4], batch_size=16, shard=(rank, world)) for rank in range(world)]
    for each in after:
        each.load_state_dict(state)
    rest = list(map(list, after))
    assert sorted(seeds_of(*first, *rest)) == list(range(NODES))
    assert max(len(seeds) for rank in rest for _, seeds, _ in rank) <= 16


def test_a_seed_that_cannot_fit_is_named_with_fanouts_that_do():
    with pytest.raises(ValueError, match=f"Seed {HUB} alone needs .* max_batch_bytes is 6,000") as caught:
        list(loader(6000, [2, -1], [0, HUB]))
    fanouts = json.loads(re.search(r"fanouts (\[.*?\])", str(caught.value))[1])
    assert fanouts[0] == 2 < fanouts[1] < len(edges_into(HUB))
    assert len(seeds_of(loader(6000, fanouts))) == NODES
    with pytest.raises(ValueError, match="not even a fanout of 1"):
        list(loader(50, seeds=[HUB]))


def test_every_rank_hears_of_a_seed_that_cannot_fit():
    for rank in range(2):
        with pytest.raises(ValueError, match=f"Seed {HUB} alone"):
            list(loader(6000, shard=(rank, 2)))


@pytest.mark.parametrize("world", [1, 2])
def test_such_a_seed_can_be_skipped(world):
    loaders = [loader(6000, shard=(rank, world), on_error="skip") for rank in range(world)]
    with pytest.warns(stoker.StokerWarning, match=f"Skipped sample {HUB}"):
        ranks = list(map(list, loaders))
    assert sorted(seeds_of(*ranks)) == [node for node in range(NODES) if node != HUB]
    assert len({len(rank) for rank in ranks}) == 1
    assert [each["sample"] for one in loaders for each in one.report().skipped] == [str(HUB)]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_skipping_it_without_padding_keeps_the_other_ranks_seeds():
    ranks = [loader(6000, seeds=range(30), shard=(rank, 3), on_error="skip", pad=False) for rank in range(3)]
    assert sorted(seeds_of(*ranks)) == [node for node in range(30) if node != HUB]


def test_there_is_no_length_if_batches_may_be_split():
    with pytest.raises(TypeError, match=r"plan\(\).batches"):
        len(loader())
    assert len(loader("1GB")) == 5


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"seeds": [HUB] * 40}])
@pytest.mark.parametrize("fanouts", [[-1, -1], [1], [200, 2], [0, 3]])
def test_no_batch_exceeds_the_ceiling_that_lets_measuring_be_skipped(fanouts, options):
    for batch_size in (1, 40):
        unlimited = loader(None, fanouts, batch_size=batch_size, workers=0, **{"seeds": range(40), **options})
        assert loader(max(map(nbytes, unlimited)) - 1, fanouts, batch_size=batch_size, **options)._prepare()[1]


def test_the_plan_of_a_short_epoch_is_that_epoch(capsys):
    planned = loader(9000, [3, 3], device="meta")
    plan = planned.plan()
    batches = list(planned)
    sizes = list(map(nbytes, batches))
    assert (plan.batches, plan.bytes, plan.split_share) == (len(sizes), (round(np.median(sizes)), max(sizes)), 1)
    assert plan.hops[0].edges.worst == max(len(blocks[1].indices) for *_, blocks in batches)
    assert plan.hops[1].nodes.worst == max(len(inputs) for inputs, *_ in batches)
    assert plan.features.worst == plan.hops[1].nodes.worst * (16 * 4 + 8)
    assert plan.hops[0].bytes.worst == max(blocks[1].nbytes - len(seeds) * 72 for _, seeds, blocks in batches)
    assert json.loads(json.dumps(plan.to_dict()))["hops"][0]["edges"]["worst"] == plan.hops[0].edges.worst
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("hop 2", "'x' (18.8 KiB)", "copied to meta", "graph is never copied"))


def test_the_plan_warns_when_few_seeds_reach_much_and_when_one_cannot_fit():
    with pytest.warns(stoker.StokerWarning, match=r"4 seed\(s\) reach \d+ nodes, which is \d+% of the graph"):
        assert loader(None, [-1] * 3, batch_size=4).plan().reach > 0.8
    with pytest.warns(stoker.StokerWarning, match=f"Seed {HUB} alone"):
        loader(6000).plan()
    assert loader(None, [2], batch_size=4).plan().warnings == []


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize(
    ("fanouts", "batch_size", "limit"), [([-1] * 3, 4, None), ([5, 5], 8, None), ([5, 5], 16, "40kB")]
)
def test_the_plans_median_is_within_a_tenth_of_a_long_skewed_epochs(fanouts, batch_size, limit):
    graph = Graph.from_edges(**generate(0.05))
    long = NeighborLoader(graph, range(graph.num_nodes), fanouts, batch_size, True, max_batch_bytes=limit, workers=0)
    plan, sizes = long.plan(), list(map(nbytes, long))
    assert plan.bytes.median == pytest.approx(np.median(sizes), rel=0.1)
    assert plan.batches == pytest.approx(len(sizes), rel=0.1)
    assert plan.bytes.worst <= max(sizes)
