"""Heterogeneous graphs and edge prediction, beside DGL's own loader."""

import itertools

import pytest
import torch

pytest.importorskip("stoker.dgl", exc_type=ImportError)

from stoker.dgl import DataLoader, NeighborSampler, as_edge_prediction_sampler, dgl, negative_sampler
from stoker.graph import Graph, NeighborLoader
from tests.graph.graphs import BOUGHT, BUYS, COUNTS, FOLLOWS, contents, is_uniform, typed_data, typed_edges
from tests.graph.test_dgl import dgl_graph

pytestmark = pytest.mark.filterwarnings("ignore:Dataloader CPU affinity")
REVERSE_IDS = {FOLLOWS: torch.arange(90) ^ 1}


def dgl_typed(idtype=torch.int64, only=None):
    edges = {name: tuple(torch.tensor(own)) for name, own in typed_edges().items()}
    graph, (node_data, edge_data) = dgl.heterograph(edges, COUNTS, idtype=idtype), typed_data()
    for view, tables in ((graph.nodes, node_data), (graph.edges, edge_data)):
        for name, table in tables.items():
            view[name].data.update({key: torch.tensor(each) for key, each in table.items()})
    return graph if only is None else graph.edge_type_subgraph(only)


def full(layers=2, **options):
    """With int32 ids, DGL 1.1.3's fused sampler loses nodes after its first batch."""
    return NeighborSampler([-1] * layers, fused=False, **options)


def by_global_id(value):
    """All that a batch says, whatever the order of its nodes and edges."""
    if isinstance(value, (list, tuple)):
        return list(map(by_global_id, value))
    if isinstance(value, dict):
        return {name: by_global_id(each) for name, each in value.items()}
    if torch.is_tensor(value):
        return value.dtype, sorted(value.tolist())

    def rows(data, *more):
        return sorted(data), sorted(zip(*(data[name].tolist() for name in sorted(data)), *more, strict=True))

    src, dst = (value.srcnodes, value.dstnodes) if value.is_block else (value.nodes, value.nodes)
    found = [type(value), value.idtype, value.ntypes, value.canonical_etypes]
    found += [rows(side[name].data) for side in (src, dst) for name in sorted(set(value.ntypes))]
    for name in value.canonical_etypes:
        ends = zip((src[name[0]], dst[name[2]]), value.edges(etype=name), strict=True)
        found.append(rows(value.edges[name].data, *(side.data[dgl.NID][ids.long()].tolist() for side, ids in ends)))
    return found


def assert_equals_dgls(graph, indices, sampler, batch_size=16):
    ours, theirs = (
        kind(graph, indices, sampler, batch_size=batch_size) for kind in (DataLoader, dgl.dataloading.DataLoader)
    )
    assert len(ours) == len(theirs) == len(ours.dataset) and contents(ours.dataset) == contents(theirs.dataset)
    for batch, other in zip(ours, theirs, strict=True):
        assert by_global_id(batch) == by_global_id(other)
        if len(batch) > 3 or not isinstance(batch[1], dgl.DGLGraph):
            continue
        for name in graph.ntypes:  # The model's output has a row for each node of the graph of pairs.
            assert torch.equal(batch[1].nodes[name].data[dgl.NID], batch[-1][-1].dstnodes[name].data[dgl.NID])


PREFETCH = {
    "prefetch_node_feats": {"user": ["x"]},
    "prefetch_labels": {"item": ["y"]},
    "prefetch_edge_feats": {BUYS: ["w"]},
}


@pytest.mark.parametrize(
    ("idtype", "options"), [(torch.int64, {}), (torch.int32, PREFETCH), (torch.int64, {"prob": "w"})]
)
def test_full_batches_of_nodes_equal_dgls_for_each_type(idtype, options):
    seeds = {"user": torch.arange(40).flip(0), "item": torch.arange(30), "alone": torch.tensor([1])}
    assert_equals_dgls(dgl_typed(idtype), {name: ids.to(idtype) for name, ids in seeds.items()}, full(3, **options))


def test_so_do_those_of_a_bipartite_graph_and_of_one_with_a_single_node_type():
    assert_equals_dgls(dgl_typed(only=[BUYS]), {"item": torch.arange(30)}, full())
    pairs = tuple(torch.tensor(typed_edges()[FOLLOWS]))
    graph = dgl.heterograph({FOLLOWS: pairs, ("user", "blocks", "user"): (pairs[0][:9], pairs[1][-9:])})
    assert_equals_dgls(graph, torch.arange(30), full())
    assert_equals_dgls(dgl_graph(), {"_N": torch.arange(30)}, full())


def test_fanouts_by_edge_type_give_dgls_counts():
    graph = dgl_typed()
    sampler = NeighborSampler([{**dict.fromkeys(graph.etypes, 1), "buys": 3, "follows": 0}], fused=False)
    arguments = (graph, {"user": torch.arange(40), "item": torch.arange(30)}, sampler)
    ours, theirs = (
        next(iter(kind(*arguments, batch_size=70)))[2][0] for kind in (DataLoader, dgl.dataloading.DataLoader)
    )
    for name in graph.etypes:
        assert torch.equal(ours.in_degrees(etype=name), theirs.in_degrees(etype=name))


def test_native_blocks_of_a_dgl_graph_convert_to_what_dgl_samples():
    graph, seeds = dgl_typed(torch.int32), {"item": torch.arange(9, dtype=torch.int32)}
    ((*_, blocks),) = NeighborLoader(Graph.from_dgl(graph), seeds, [-1], 9, edge_features="w")
    assert by_global_id(blocks[0].to_dgl()) == by_global_id(full(1).sample(graph, seeds)[2][0])


class EveryThird:
    """A negative sampler of the user's own, which draws nothing."""

    def __call__(self, graph, edges):
        if not isinstance(edges, dict):
            return edges % 7, edges % 3
        return {
            BOUGHT: (torch.tensor([29]), torch.tensor([39])),
            **{name: (ids % 7, ids % 3) for name, ids in edges.items()},
        }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"exclude": "self", "prefetch_labels": ["w"]},
        {"exclude": "reverse_id", "reverse_eids": torch.arange(1106).flip(0)},
        {"exclude": "reverse_id", "reverse_eids": torch.where(torch.arange(991) % 11 == 0, torch.arange(991) + 1, -1)},
        {"exclude": torch.arange(0, 1106, 2)},
        {"exclude": lambda edges: edges + 5, "negative_sampler": EveryThird()},
    ],
)
def test_full_batches_of_edges_equal_dgls(options):
    assert_equals_dgls(dgl_graph(), torch.arange(0, 1000, 11), as_edge_prediction_sampler(full(), **options), 32)


@pytest.mark.parametrize(
    ("types", "options"),
    [
        ([BUYS, FOLLOWS], {"exclude": "self", "prefetch_labels": {BUYS: ["w"]}}),
        ([BUYS, BOUGHT], {"exclude": "reverse_types", "reverse_etypes": {"buys": "rev_buys", "rev_buys": "buys"}}),
        ([FOLLOWS], {"exclude": "reverse_id", "reverse_eids": REVERSE_IDS}),
        ([BUYS], {"exclude": lambda edges: {BOUGHT: edges[BUYS]}, "negative_sampler": EveryThird()}),
    ],
)
def test_full_batches_of_typed_edges_equal_dgls(types, options):
    edges = {name: torch.arange(50, 90) for name in types}
    assert_equals_dgls(dgl_typed(), edges, as_edge_prediction_sampler(full(), **options), 25)


def test_so_do_those_of_a_bipartite_graph_with_int32_ids():
    graph, sampler = dgl_typed(torch.int32, [BUYS]), as_edge_prediction_sampler(full(), exclude="self")
    assert_equals_dgls(graph, {BUYS: torch.arange(100, 142, dtype=torch.int32)}, sampler)


def negatives(graph, name, sampler, count, batch_size):
    sampler = as_edge_prediction_sampler(NeighborSampler([0]), negative_sampler=sampler)
    for _, *graphs, _ in DataLoader(graph, {name: [0] * count}, sampler, batch_size=batch_size, seed=0):
        ends = [zip(name[::2], each.edges(etype=name), strict=True) for each in graphs]
        ids = [[graphs[1].nodes[kind].data[dgl.NID][own].tolist() for kind, own in each] for each in ends]
        yield [list(zip(*each, strict=True)) for each in ids]


def test_negatives_for_each_source_are_uniform_and_in_dgls_order():
    graph = dgl_typed()
    ((links, drawn),) = negatives(graph, BUYS, negative_sampler.Uniform(3), 1000, 1000)
    assert is_uniform(drawn, itertools.product([links[0][0]], range(30))) and len(drawn) == 3000
    sampler = as_edge_prediction_sampler(full(), negative_sampler=negative_sampler.Uniform(2))
    ((_, pairs, others, _),) = DataLoader(graph, {BUYS: range(9)}, sampler, batch_size=9)
    assert torch.equal(others.edges(etype=BUYS)[0], pairs.edges(etype=BUYS)[0].repeat_interleave(2))


@pytest.mark.parametrize(("loops", "replace"), [(False, False), (True, True)])
def test_global_negatives_are_uniform_over_the_pairs_that_are_not_edges(loops, replace):
    edges = [(0, 1), (1, 2), (2, 2), (4, 0)]
    graph = dgl.heterograph({BUYS: ([0], [0]), FOLLOWS: tuple(map(list, zip(*edges, strict=True)))})
    batches = [
        drawn for _, drawn in negatives(graph, FOLLOWS, negative_sampler.GlobalUniform(2, not loops, replace), 900, 3)
    ]
    possible = [pair for pair in itertools.product(range(5), repeat=2) if pair not in edges]
    assert is_uniform([*itertools.chain(*batches)], [(src, dst) for src, dst in possible if loops or src != dst])
    assert all(len(set(each)) == 6 for each in batches) != replace


def test_a_complete_graph_has_no_global_negatives():
    graph = dgl.heterograph({FOLLOWS: ([0, 1], [1, 0])})
    assert [drawn for _, drawn in negatives(graph, FOLLOWS, negative_sampler.GlobalUniform(2), 1, 1)] == [[]]


def test_a_negative_sampler_of_the_users_draws_the_same_after_a_resume_and_not_on_another_rank():
    def make(**options):
        sampler = as_edge_prediction_sampler(
            full(1), negative_sampler=lambda _, edges: tuple(torch.randint(300, (2, 9)))
        )
        return DataLoader(dgl_graph(), range(40), sampler, batch_size=10, seed=0, **options)

    loader, resumed, other = make(), make(), make()
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert contents([first, *resumed]) == contents(make())
    loader.shard, other.shard = (0, 2), (1, 2)
    loader.set_epoch(0)
    ids = [batch[2].ndata[dgl.NID][batch[2].edges()[0]].tolist() for each in (loader, other) for batch in each]
    assert len(set(map(tuple, ids))) == 4
    with pytest.raises(ValueError, match="max_batch_bytes cannot bound"):
        make(max_batch_bytes="1MB")


def test_a_typed_model_scores_links_as_on_the_whole_graph():
    torch.manual_seed(0)
    graph, widths = dgl_typed(only=[BUYS, BOUGHT, FOLLOWS]), {"user": 4, "item": 6}
    layers = {name: dgl.nn.SAGEConv((widths[src], widths[dst]), 3, "mean") for src, name, dst in graph.canonical_etypes}
    model, score = dgl.nn.HeteroGraphConv(layers), dgl.function.u_dot_v("h", "h", "score")
    graph.ndata["h"] = model(graph, graph.ndata["x"])
    graph.apply_edges(score, etype=BUYS)
    for _, pairs, (block,) in DataLoader(graph, {BUYS: range(142)}, as_edge_prediction_sampler(full(1)), batch_size=50):
        expected = pairs.edges[BUYS].data["score"]
        pairs.ndata["h"] = model(block, block.srcdata["x"])
        pairs.apply_edges(score, etype=BUYS)
        torch.testing.assert_close(pairs.edges[BUYS].data["score"], expected)
        pairs.edges[BUYS].data["score"].sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "reverse"}, "exclude must be"),
        ({"exclude": "reverse_id"}, "needs reverse_eids"),
        ({"exclude": "reverse_id", "reverse_eids": REVERSE_IDS}, "a reverse for 0 edges"),
        ({"exclude": "reverse_types", "reverse_etypes": {"buys": "tags"}}, "a reverse for 25 edges"),
        ({"exclude": "reverse_id", "reverse_eids": {BUYS: torch.full([142], 142)}}, "reverse_eids holds 142"),
        ({"exclude": {BUYS: torch.tensor([142])}}, "exclude holds 142"),
        ({"prefetch_labels": {BUYS: ["label"]}}, "prefetch_labels names 'label'"),
        ({"negative_sampler": negative_sampler.Uniform(0.5)}, "whole number"),
        ({"negative_sampler": lambda *_: {BUYS: ([0], [30])}}, "30, which is no 'item' node"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        list(DataLoader(dgl_typed(), {BUYS: [30]}, as_edge_prediction_sampler(full(), **options)))
