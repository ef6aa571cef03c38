import itertools

import numpy as np
import pytest

from stoker.graph import Graph, NeighborLoader, arrays, sampler
from tests.graph.graphs import (
    HUB,
    ISOLATED,
    NODES,
    check_rules,
    edge_list,
    edges_into,
    fits,
    make_graph,
    rows_of,
    summary,
)


def load(seeds, fanouts, batch_size=32, graph=None, **options):
    return list(NeighborLoader(graph or make_graph(), seeds, fanouts, batch_size, edge_ids=True, **options))


def test_a_fanout_of_minus_one_takes_every_edge_once():
    for batch in load(range(NODES), [-1, -1, -1], shuffle=True, replace=True):
        check_rules(batch)
        for block in batch[2]:
            assert rows_of(block) == [edges_into(node) for node in block.dst_nodes]


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("weights", [None, "w"])
def test_each_block_has_its_own_fanout_and_the_last_is_the_seeds(replace, weights):
    fanouts = [40, 0, 3, 2]
    for batch in load(range(NODES), fanouts, replace=replace, weights=weights):
        check_rules(batch)
        for fanout, block in zip(fanouts, batch[2], strict=True):
            for node, row in zip(block.dst_nodes, rows_of(block), strict=True):
                degree = len(edges_into(node))
                assert len(row) == (fanout * bool(degree) if replace else min(fanout, degree))
                assert replace or len(set(row)) == len(row)


def test_out_edges_are_sampled_as_the_in_edges_of_the_reversed_graph():
    src, dst = edge_list()
    for batch in load(range(NODES), [2, -1], edge_dir="out"):
        check_rules(batch, dst, src)
        assert [sorted(row) for row in rows_of(batch[2][-1])] == [np.flatnonzero(src == n).tolist() for n in batch[1]]


def test_each_copy_of_a_repeated_seed_stays_and_gets_edges_of_its_own():
    (batch,) = load([HUB, ISOLATED, HUB, 3, HUB], [-1, 5])
    check_rules(batch)
    sampled, full = rows_of(batch[2][1]), rows_of(batch[2][0])
    assert batch[1].tolist() == [HUB, ISOLATED, HUB, 3, HUB]
    assert [len(sampled[at]) for at in (0, 1, 2, 4)] == [5, 0, 5, 5]
    assert len({frozenset(sampled[at]) for at in (0, 2, 4)}) == 3
    assert full[0] == full[2] == full[4] == edges_into(HUB)


def stars(count, degree):
    """Edge ``e`` leads into star ``e // degree``."""
    return Graph.from_edges(np.tile(np.arange(degree), count) + count, np.repeat(np.arange(count), degree))


def draws(degree, fanout, count=20_000, **options):
    (batch,) = load(range(count), [fanout], count, stars(count, degree), **options)
    return batch[2][0].edge_ids.reshape(count, fanout) % degree


@pytest.mark.parametrize(("degree", "fanout"), [(7, 3), (5, 4), (40, 1)])
def test_every_set_of_neighbours_is_equally_likely(degree, fanout):
    sets = list(map(frozenset, itertools.combinations(range(degree), fanout)))
    assert fits(list(map(frozenset, draws(degree, fanout).tolist())), dict.fromkeys(sets, 1 / len(sets)))


def test_draws_with_replacement_are_uniform_and_independent():
    chances = dict.fromkeys(itertools.product(range(3), repeat=4), 1 / 81)
    assert fits(list(map(tuple, draws(3, 4, replace=True).tolist())), chances)


def test_a_node_is_drawn_afresh_in_each_block_batch_and_epoch():
    loader = NeighborLoader(stars(1, 4), [0] * 400, [1, 1], edge_ids=True, workers=0)
    first, second = ([tuple(int(each.edge_ids[0]) for each in blocks) for _, _, blocks in loader] for _ in range(2))
    pairs = dict.fromkeys(itertools.product(range(4), repeat=2), 1 / 16)
    assert fits(first, pairs)
    assert fits([(one[0], other[0]) for one, other in zip(first, second, strict=True)], pairs)
    assert fits([(one[0], other[0]) for one, other in zip(first[::2], first[1::2], strict=True)], pairs)


@pytest.mark.parametrize("replace", [False, True])
def test_weighted_draws_follow_the_weights_and_never_take_a_zero(replace):
    weights = np.array([3.0, 0.0, 10.0, 1.0, 2.0])
    share = weights / weights.sum()
    chances = {
        (one, other): share[one] * share[other] / (1 if replace else 1 - share[one])
        for one, other in itertools.product((0, 2, 3, 4), repeat=2)
        if replace or one != other
    }
    assert fits(list(map(tuple, draws(5, 2, weights=np.tile(weights, 20_000), replace=replace).tolist())), chances)
    (batch,) = load([0], [-1], graph=stars(1, 5), weights=weights, replace=replace)
    assert sorted(batch[2][0].edge_ids) == [0, 2, 3, 4]


def test_weights_of_wildly_different_sizes_neither_stall_nor_lose_the_small_ones():
    picked = draws(5, 3, count=2000, weights=np.tile([1e308, 1e-200, 1e308, 1e-200, 1e-250], 2000))
    assert fits(list(map(frozenset, picked.tolist())), {frozenset({0, 2, 1}): 0.5, frozenset({0, 2, 3}): 0.5})


def test_batches_larger_than_the_first_scratch_are_the_same(monkeypatch):
    expected = summary(load(range(NODES), [-1, 4, 4]))
    monkeypatch.setattr(sampler, "_FIRST_ROOM", 1)
    assert summary(load(range(NODES), [-1, 4, 4])) == expected


def test_a_graph_with_more_edges_than_int32_holds_gives_the_same_batches(monkeypatch):
    expected = summary(load(range(NODES), [-1, 4]))
    monkeypatch.setattr(arrays, "INT32_LIMIT", 1000)
    graph = make_graph()
    assert (graph.indices.dtype, graph.indptr.dtype, graph.edge_ids.dtype) == (np.int32, np.int64, np.int64)
    assert summary(load(range(NODES), [-1, 4], graph=graph)) == expected


def test_rows_of_any_dtype_shape_and_layout_are_gathered():
    rng = np.random.default_rng(0)
    wide = rng.standard_normal((NODES, 4096), np.float32)
    data = {
        "streamed": wide,
        "columns": wide[:, 3:10],
        "fortran": np.asfortranarray(wide[:, :5]),
        "backwards": wide[::-1, :1],
        "cube": wide[:, :12].astype(np.float16).reshape(NODES, 3, 4),
        "broadcast": np.broadcast_to(np.arange(3), (NODES, 3)),
        "flag": wide[:, 0] > 0,
        "name": np.arange(NODES).astype(str),
        "nothing": wide[:, :0],
    }
    graph = make_graph()
    for inputs, seeds, blocks in load(range(NODES), [5, 5], 100, graph, features=data, labels="y", edge_features="w"):
        assert inputs.size * 4096 * 4 > 2 << 20
        for name, array in data.items():
            np.testing.assert_array_equal(blocks[0].srcdata[name], array[inputs], strict=True)
        assert np.array_equal(blocks[-1].dstdata["y"], graph.node_data["y"][seeds])
        assert all(np.array_equal(each.edata["w"], graph.edge_data["w"][each.edge_ids]) for each in blocks)
        assert not blocks[0].dstdata and not blocks[1].srcdata


def test_by_default_all_node_data_comes_and_no_edge_ids():
    (_, _, (first, last)), *_ = NeighborLoader(make_graph(), [1], [2, 2])
    assert list(first.srcdata) == list(last.dstdata) == ["x", "y"]
    assert first.edge_ids is None and first.edata == {}
    assert first.src_nodes.dtype == first.indices.dtype == first.indptr.dtype == np.int32
