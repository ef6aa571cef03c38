"""Heterogeneous graphs, and their nodes through ``NeighborLoader``."""

import itertools
import json
import re

import numpy as np
import pytest

import stoker
from stoker.graph import Graph, NeighborLoader, layerwise, sampler, store
from tests.graph.graphs import (
    BOUGHT,
    BUYS,
    COUNTS,
    FOLLOWS,
    TAGS,
    check_typed_rules,
    contents,
    is_uniform,
    make_graph,
    rows_of,
    typed_edges,
    typed_graph,
)

SEEDS = {"item": range(30), "user": [5, 39, 5], "alone": [2], "nobody": []}


def loader(fanouts=(-1, -1), graph=None, seeds=SEEDS, **options):
    options = {"batch_size": 8, "edge_features": "w", "shuffle": True, "workers": 0, **options}
    return NeighborLoader(graph or typed_graph(), seeds, fanouts, **options)


@pytest.mark.parametrize("edge_dir", ["in", "out"])
def test_full_batches_have_every_edge_of_every_type_and_each_seed_comes_once(edge_dir, monkeypatch):
    monkeypatch.setattr(sampler, "_FIRST_ROOM", 1)
    edges = {name[::-1]: own[::-1] for name, own in typed_edges().items()} if edge_dir == "out" else typed_edges()
    batches = list(loader([-1] * 3, edge_dir=edge_dir))
    for inputs, seeds, blocks in batches:
        check_typed_rules(blocks, edges)
        assert inputs is blocks[0].src_nodes
        assert contents(seeds) == contents({name: blocks[-1].dst_nodes[name] for name in SEEDS})
        for name, own in (each for block in blocks for each in block.edges.items()):
            wanted = [np.flatnonzero(edges[name][1] == node).tolist() for node in own.dst_nodes]
            assert list(map(sorted, rows_of(own))) == wanted
    for name, seeds in SEEDS.items():
        assert sorted(np.concatenate([batch[1][name] for batch in batches])) == sorted(seeds)


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"weights": "w"}])
def test_each_edge_type_has_its_own_fanout_in_each_layer(options):
    first = {**dict.fromkeys(typed_edges(), 1), BUYS: 3, FOLLOWS: 0}
    by_layer = list(loader([first, 2], **options))
    assert contents(by_layer) == contents(loader({name[1]: [each, 2] for name, each in first.items()}, **options))
    for *_, blocks in by_layer:
        check_typed_rules(blocks)
        for block, fanouts in zip(blocks, (first, dict.fromkeys(first, 2)), strict=True):
            for name, own in block.edges.items():
                degrees = np.bincount(typed_edges()[name][1], minlength=40)[own.dst_nodes]
                expected = fanouts[name] * (degrees > 0) if "replace" in options else degrees.clip(max=fanouts[name])
                assert np.diff(own.indptr).tolist() == expected.tolist()


def test_edge_types_draw_independently():
    star = (np.tile(np.arange(3), 3000), np.repeat(np.arange(3000), 3))
    graph = Graph.from_edge_types({("a", "one", "b"): star, ("a", "other", "b"): star})
    ((*_, (block,)),) = NeighborLoader(graph, {"b": range(3000)}, [1], 3000, edge_ids=True)
    drawn = zip(*((own.edge_ids % 3).tolist() for own in block.edges.values()), strict=True)
    assert is_uniform(list(drawn), itertools.product(range(3), repeat=2))


def test_weights_are_for_the_types_that_have_them():
    weights = (np.arange(typed_edges()[BUYS].shape[1]) % 2).astype(float)
    ((*_, (block,)),) = loader([-1], weights={"buys": weights}, batch_size=100)
    assert sorted(block.edges[BUYS].edge_ids) == np.flatnonzero(weights).tolist()
    assert len(block.edges[TAGS].edge_ids) == 25


def test_data_is_chosen_by_name_or_by_type():
    graph, own = typed_graph(), np.arange(5)
    for inputs, seeds, (first, last) in loader(features={"user": "x", "tag": {"own": own}}, labels="y"):
        assert {name: list(data) for name, data in first.srcdata.items() if data} == {"user": ["x"], "tag": ["own"]}
        assert np.array_equal(first.srcdata["user"]["x"], graph.node_data["user"]["x"][inputs["user"]])
        assert np.array_equal(first.srcdata["tag"]["own"], inputs["tag"])
        assert np.array_equal(last.dstdata["item"]["y"], graph.node_data["item"]["y"][seeds["item"]])
        for block, name in itertools.product((first, last), (BUYS, FOLLOWS)):
            edges = block.edges[name]
            assert np.array_equal(edges.edata["w"], graph.edge_data[name]["w"][edges.edge_ids])


def test_a_saved_graph_keeps_its_types_and_only_then_has_the_later_version(tmp_path):
    graph = typed_graph()
    graph.node_data["tag"]["0/odd name"] = np.arange(5)
    versions = []
    for each in (make_graph(), graph):
        each.save(tmp_path)
        versions.append(json.loads((tmp_path / store.MANIFEST).read_text())["stoker_graph"])
    loaded = Graph.load(tmp_path)
    assert versions == [1, 2]
    assert loaded.node_types == COUNTS and list(loaded.edge_types) == list(typed_edges())
    assert np.array_equal(loaded.edges("rev_buys"), typed_edges()[BOUGHT])
    assert contents(loader([2, 2], loaded)) == contents(loader([2, 2], graph))


@pytest.mark.parametrize(
    ("old", "new"),
    [('"user",\n    40', '"user",\n    41'), ('"tag",\n    5', '"gat",\n    5'), ("142", "141"), ('"1/x"', '"9/x"')],
)
def test_a_manifest_whose_types_do_not_fit_its_arrays_is_refused(tmp_path, old, new):
    typed_graph().save(tmp_path)
    text = (tmp_path / store.MANIFEST).read_text()
    (tmp_path / store.MANIFEST).write_text(re.sub(rf"(?<=\s){old}", new, text, count=1))
    with pytest.raises(ValueError, match="is damaged"):
        Graph.load(tmp_path)


def test_node_counts_default_to_the_data_and_then_to_the_largest_id():
    graph = Graph.from_edge_types({BUYS: ([0, 2], [1, 4])}, node_data={"user": {"x": np.zeros(7)}, "tag": {"x": [1]}})
    assert graph.node_types == {"user": 7, "item": 5, "tag": 1} and (graph.num_nodes, graph.num_edges) == (13, 2)
    ((inputs, _, _),) = NeighborLoader(Graph.from_edge_types({}, {"user": 2}), [1], [2])
    assert inputs["user"].tolist() == [1]


def test_the_limit_is_exact_and_names_a_seed_with_fanouts_that_fit():
    def sizes(batches):
        return [sum(block.nbytes for block in blocks) for *_, blocks in batches]

    (size,) = sizes(loader(batch_size=100))
    assert [len(list(loader(batch_size=100, max_batch_bytes=limit))) for limit in (size, size - 1)] == [1, 2]
    fanouts = [{**dict.fromkeys(typed_edges(), -1), TAGS: 0}, -1]
    with pytest.raises(ValueError, match=r"Seed \('item', \d+\) alone") as caught:
        list(loader(fanouts, max_batch_bytes=1200))
    capped = eval(re.search(r"fanouts (\[.*\])", str(caught.value))[1])
    assert capped[0][TAGS] == 0 and max(sizes(loader(capped, max_batch_bytes=1200))) <= 1200


def test_a_state_is_refused_by_a_loader_with_other_types_of_seeds():
    with pytest.raises((ValueError, stoker.StokerError), match="checksum"):
        loader(seeds={"user": [1]}).load_state_dict(loader(seeds={"item": [1]}).state_dict())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Graph.from_edge_types({"buys": ([0], [0])}), "three strings"),
        (lambda: Graph.from_edge_types({BUYS: [[0, 1]] * 3}), r"must be \(src, dst\)"),
        (lambda: Graph.from_edge_types({BUYS: ([0], [3])}, {"item": 3}), "3, which is no 'item' node"),
        (lambda: Graph.from_edge_types(typed_edges(), edge_data={"sells": {}}), "edge type 'sells'"),
        (lambda: Graph.from_edge_types(typed_edges(), COUNTS, {"tag": {"x": [1]}}), "each of the 5 'tag' nodes"),
        (lambda: Graph.from_edge_types({BUYS: ([], []), ("a", "buys", "b"): ([], [])}).edges("buys"), "several"),
        (lambda: loader(seeds=[1]), "dict by node type"),
        (lambda: loader(seeds={"tag": [5]}), "5, which is no 'tag' node"),
        (lambda: loader(seeds={"paper": [0]}), "node type 'paper'"),
        (lambda: loader([{BUYS: 2}]), "no fanout for"),
        (lambda: loader({name: [2] * (1 + (name == BUYS)) for name in typed_edges()}), "as many layers"),
        (lambda: loader(features={"tag": "x"}), "features names 'x'"),
        (lambda: loader(weights={BUYS: [1.0]}), "each of the 142"),
        (lambda: layerwise(typed_graph(), [print], "x"), "homogeneous"),
    ],
)
def test_bad_input_is_refused_with_its_cause(make, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        make()
