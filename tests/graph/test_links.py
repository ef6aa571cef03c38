import itertools

import numpy as np
import pytest

import stoker
from stoker.graph import Graph, LinkLoader
from tests.graph.graphs import (
    BOUGHT,
    BUYS,
    FOLLOWS,
    HUB,
    NODES,
    check_rules,
    check_typed_rules,
    contents,
    edge_list,
    edges_into,
    is_uniform,
    make_graph,
    rows_of,
    typed_edges,
    typed_graph,
)

EDGES = len(edge_list()[0])


def loader(links=range(200), fanouts=(-1, -1), graph=None, **options):
    options = {"batch_size": 32, "edge_ids": True, "shuffle": True, "workers": 0, **options}
    return LinkLoader(graph or make_graph(), links, fanouts, **options)


@pytest.mark.parametrize(("mode", "amount"), [("binary", 0), ("binary", 1.5), ("triplet", 1), ("triplet", 3)])
def test_a_batch_ends_at_the_nodes_of_its_links_and_negatives_and_each_link_comes_once(mode, amount):
    (src, dst), weights, seen = edge_list(), make_graph().edge_data["w"], []
    for inputs, links, blocks in loader(range(100, 301), negatives=amount, negative_mode=mode, link_labels="w"):
        nodes, count = blocks[-1].dst_nodes, len(links.ids)
        check_rules((inputs, nodes, blocks))
        assert np.array_equal([nodes[links.src], nodes[links.dst]], [src[links.ids], dst[links.ids]])
        assert np.array_equal(links.labels, weights[links.ids])
        shapes = [(count, 1), (count, amount)] if mode == "triplet" else [(np.ceil(count * amount),)] * 2
        assert [links.negative_src.shape, links.negative_dst.shape] == shapes
        used = np.concatenate([links.src, links.dst, links.negative_src.ravel(), links.negative_dst.ravel()])
        assert np.unique(nodes[used]).tolist() == nodes.tolist()
        assert rows_of(blocks[-1]) == [edges_into(node) for node in nodes]
        seen += links.ids.tolist()
    assert sorted(seen) == list(range(100, 301)) != seen


def test_pairs_need_not_be_edges_and_their_labels_follow_their_places():
    pairs, labels = np.array([[299, 4, 4], [0, 299, 4]]), np.arange(6.0).reshape(3, 2)
    for given in (pairs, tuple(pairs), pairs.tolist()):
        ((_, links, blocks),) = loader(given, link_labels=labels)
        assert np.array_equal(blocks[-1].dst_nodes[np.stack([links.src, links.dst])], pairs[:, links.ids])
        assert np.array_equal(links.labels, labels[links.ids])
    ((_, links, _),) = loader(np.arange(EDGES) % 500 == 1, link_labels=labels)
    assert np.array_equal(links.labels, labels[links.ids // 500])


@pytest.mark.parametrize("exclude", ["self", "reverse"])
@pytest.mark.parametrize("options", [{}, {"edge_dir": "out"}, {"weights": "w"}, {"max_batch_bytes": "40kB"}])
def test_the_excluded_edges_and_no_others_are_missing(exclude, options):
    src, dst = edge_list()
    graph = Graph.from_edges(np.r_[src, dst[:500]], np.r_[dst, src[:500]], NODES, make_graph().node_data)
    graph.edge_data["w"], (src, dst) = np.ones(EDGES + 500), graph.edges()
    ends = (dst, src) if options.get("edge_dir") else (src, dst)
    for inputs, links, blocks in loader(range(0, EDGES, 3), graph=graph, exclude=exclude, negatives=1, **options):
        check_rules((inputs, blocks[-1].dst_nodes, blocks), *ends)
        gone = np.isin(src * NODES + dst, src[links.ids] * NODES + dst[links.ids])
        gone |= np.isin(dst * NODES + src, src[links.ids] * NODES + dst[links.ids]) & (exclude == "reverse")
        for block in blocks:
            assert sorted(block.edge_ids) == np.flatnonzero(np.isin(ends[1], block.dst_nodes) & ~gone).tolist()


@pytest.mark.parametrize("replace", [False, True])
def test_no_excluded_edge_is_ever_drawn(replace):
    links = edges_into(HUB)
    for _, batch, blocks in loader(links * 3, [40, 40], exclude="self", replace=replace, batch_size=100):
        sampled = np.concatenate([block.edge_ids for block in blocks])
        assert np.isin(sampled, links).any() and not np.isin(sampled, batch.ids).any()


def test_links_of_several_types_leave_out_their_own_reverses():
    edges, new = typed_edges(), ("tag", "suits", "user")
    given = {BUYS: range(142), "follows": edges[FOLLOWS][:, :30], new: ([0, 4], [39, 1])}
    wanted = {BUYS: edges[BUYS], FOLLOWS: edges[FOLLOWS], new: np.array(given[new])}
    for _, links, blocks in loader(
        given, graph=typed_graph(), exclude="reverse", negatives=2, link_labels={BUYS: range(142)}
    ):
        check_typed_rules(blocks)
        nodes, gone = blocks[-1].dst_nodes, {name: set() for name in edges}
        for name, own in links.items():
            pairs = np.stack([nodes[name[0]][own.src], nodes[name[2]][own.dst]])
            assert np.array_equal(pairs, wanted[name][:, own.ids]) and len(own.negative_dst) == 2 * len(own.ids)
            assert own.labels is None or np.array_equal(own.labels, own.ids)
            if name != new:
                gone[name].update(zip(*pairs, strict=True))
                gone[BOUGHT if name == BUYS else name].update(zip(*pairs[::-1], strict=True))
        for name, own in (each for block in blocks for each in block.edges.items()):
            kept = [at for at, pair in enumerate(zip(*edges[name], strict=True)) if pair not in gone[name]]
            assert sorted(own.edge_ids) == [at for at in kept if edges[name][1, at] in own.dst_nodes]


def test_a_reverse_type_that_is_not_named_for_it_must_be_given():
    back = ("item", "sold to", "user")
    graph = Graph.from_edge_types({BUYS: ([0], [0]), back: ([0], [0])})
    with pytest.raises(ValueError, match=r"Which of .*sold to.* is the reverse"):
        loader({BUYS: [0]}, graph=graph, exclude="reverse")
    for reverse, left in (("sold to", 0), (None, 1)):
        ((*_, blocks),) = loader({BUYS: [0]}, graph=graph, exclude="reverse", reverse_types={"buys": reverse})
        assert len(blocks[-1].edges[back].indices) == left


def test_between_nodes_of_one_type_too_and_it_may_be_given_either_way_round():
    back = ("user", "followed by", "user")
    graph = Graph.from_edge_types({FOLLOWS: ([0], [1]), back: ([1], [0])})
    with pytest.raises(ValueError, match="Which of"):
        loader({FOLLOWS: [0]}, graph=graph, exclude="reverse")
    for given in ({FOLLOWS: back}, {back: FOLLOWS}):
        ((*_, blocks),) = made = loader({FOLLOWS: [0]}, graph=graph, exclude="reverse", reverse_types=given)
        assert [len(each.indices) for each in blocks[-1].edges.values()] == [0, 0]
    with pytest.raises(stoker.StateError, match="exclude"):
        loader({FOLLOWS: [0]}, graph=graph, exclude="reverse", reverse_types={FOLLOWS: None}).load_state_dict(
            made.state_dict()
        )


def test_links_of_new_types_may_name_their_reverses():
    one, other, pair = ("user", "one", "item"), ("user", "other", "item"), ([1], [2])
    options = {"graph": typed_graph(), "exclude": "reverse", "reverse_types": {one: BOUGHT, other: None}}
    ((*_, blocks),) = loader({one: pair, other: pair}, **options)
    assert 141 in blocks[-1].edges[BUYS].edge_ids and 141 not in blocks[-1].edges[BOUGHT].edge_ids


def test_jax_gets_the_nodes_of_a_type_once_for_all_its_edge_types():
    jax = pytest.importorskip("jax")
    options = {"graph": typed_graph(), "negatives": 2, "negative_mode": "triplet", "batch_size": 9}
    ((_, links, blocks),) = loader({BUYS: range(9)}, device=jax.devices("cpu")[0], **options)
    ((_, expected, _),) = loader({BUYS: range(9)}, **options)
    assert blocks[0].edges[BUYS].src_nodes is blocks[0].edges[FOLLOWS].src_nodes
    assert isinstance(links[BUYS].src, jax.Array) and np.array_equal(
        links[BUYS].negative_dst, expected[BUYS].negative_dst
    )


def negatives_of(batches, name=BUYS):
    for _, links, blocks in batches:
        nodes, own = blocks[-1].dst_nodes, links[name]
        yield own.ids, nodes[name[0]][own.negative_src], nodes[name[2]][own.negative_dst]


def test_negatives_are_uniform_over_their_own_types_and_independent():
    graph = Graph.from_edge_types({BUYS: ([0] * 3000, [0] * 3000)}, {"user": 5, "item": 3})
    made = loader({BUYS: range(3000)}, [0], graph, negatives=1, batch_size=500, shuffle=False)
    first, second = (np.concatenate([each[1:] for each in negatives_of(made)], 1).tolist() for _ in range(2))
    assert is_uniform(list(zip(*first, strict=True)), itertools.product(range(5), range(3)))
    assert is_uniform(list(zip(first[0], second[0], strict=True)), itertools.product(range(5), repeat=2))
    assert is_uniform(list(zip(first[1][::2], first[1][1::2], strict=True)), itertools.product(range(3), repeat=2))
    made.negatives, made.negative_mode = 3, "triplet"
    triplets = [tuple(row) for *_, dst in negatives_of(made) for row in dst.tolist()]
    assert is_uniform(triplets, itertools.product(range(3), repeat=3))


def test_a_split_batch_keeps_its_negatives_and_the_limit_counts_them_exactly():
    def make(limit):
        options = {"negatives": 2, "negative_mode": "triplet", "batch_size": 142, "max_batch_bytes": limit}
        return list(loader({BUYS: range(142)}, [2], typed_graph(), link_labels="w", exclude="reverse", **options))

    ((_, links, blocks),) = whole = make(None)
    size = links[BUYS].nbytes + blocks[0].nbytes
    assert [len(make(limit)) for limit in (size, size - 1)] == [1, 2]
    parts = [np.concatenate(each) for each in zip(*negatives_of(make(size // 3)), strict=True)]
    assert contents(parts) == contents(next(negatives_of(whole)))


def test_a_link_that_cannot_fit_is_named_or_skipped():
    hub, other = edges_into(HUB)[0], edges_into(0)[0]
    with pytest.raises(ValueError, match=f"Link {hub} alone needs .* with which any link fits"):
        list(loader([other, hub], [-1], max_batch_bytes=5000))
    with pytest.warns(stoker.StokerWarning, match=f"Skipped sample {hub}"):
        kept = list(loader([other, hub], [-1], max_batch_bytes=5000, on_error="skip"))
    assert [links.ids.tolist() for _, links, _ in kept] == [[other]]


def test_asking_for_the_length_at_each_step_does_not_read_the_links_again():
    class Counted(list):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    made = loader(pairs := Counted(edge_list()), [1], batch_size=500)
    batches, reads = iter(made), pairs.reads
    assert (len(made), bool(made.state_dict()), pairs.reads) == (3, True, reads)
    made.batch_size = 600
    assert (len(made), len(list(batches))) == (2, 3) and pairs.reads > reads


@pytest.mark.parametrize("change", [{"negatives": 2}, {"exclude": "self"}, {"links": range(1, 201)}])
def test_a_state_is_refused_by_a_loader_of_other_links_or_negatives(change):
    with pytest.raises((ValueError, stoker.StokerError), match=r"negatives|exclude|checksum"):
        loader(**change).load_state_dict(loader().state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"links": [EDGES]}, f"{EDGES}, which is no edge"),
        ({"links": ([0], [NODES])}, f"{NODES}, which is no node"),
        ({"links": np.zeros((5, 2), int)}, r"shape \(2, links\)"),
        ({"links": ([0, 1], [0])}, "2 sources and 1 destinations"),
        ({"links": ([0], [0]), "link_labels": "w"}, "pairs have no edge data"),
        ({"link_labels": [1]}, "each of the 200 links"),
        ({"negatives": -1}, "0 or more"),
        ({"negatives": float("inf")}, "0 or more"),
        ({"negatives": True}, "number of negatives"),
        ({"negatives": 0.5, "negative_mode": "triplet"}, "whole number"),
        ({"negative_mode": "hard"}, "negative_mode must be"),
        ({"exclude": "reverse_id"}, "exclude must be"),
        ({"reverse_types": {}}, "reverse_types is for"),
        ({"graph": "typed", "links": {("user", "buy", "item"): ([0], [0])}, "exclude": "self"}, "nothing to leave out"),
        ({"graph": "typed"}, "dict by edge type"),
        ({"graph": "typed", "links": {BUYS: [0]}, "exclude": "reverse", "reverse_types": {BUYS: FOLLOWS}}, "cannot be"),
        ({"graph": "typed", "links": {BUYS: [0]}, "link_labels": {FOLLOWS: [1]}}, "link_labels names"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        loader(**{**change, "graph": typed_graph() if "graph" in change else None})
