import pickle

import numpy as np
import pytest
import torch

pytest.importorskip("stoker.dgl", exc_type=ImportError)

import stoker
from stoker.dgl import DataLoader, MultiLayerFullNeighborSampler, NeighborSampler, dgl
from stoker.graph import Graph, NeighborLoader, dgl_features
from tests.graph.graphs import HUB, NODES, edge_list, make_graph
from tests.support import run_script

pytestmark = pytest.mark.filterwarnings("ignore:Dataloader CPU affinity")
SEEDS = torch.arange(NODES).flip(0)


def dgl_graph(idtype=torch.int64):
    own, graph = make_graph(), dgl.graph(tuple(map(torch.tensor, edge_list())), num_nodes=NODES, idtype=idtype)
    graph.ndata.update({name: torch.tensor(each) for name, each in own.node_data.items()})
    graph.edata["w"] = torch.tensor(own.edge_data["w"])
    return graph


def global_edges(block):
    src, dst = (each.long() for each in block.edges())
    ids = (block.edata[dgl.EID], block.srcdata[dgl.NID][src], block.dstdata[dgl.NID][dst])
    return sorted(torch.stack(ids, 1).tolist())


def assert_has_its_graphs_data(graph, block):
    for own, parent in ((block.srcdata, graph.ndata), (block.dstdata, graph.ndata), (block.edata, graph.edata)):
        assert set(own) == {*parent, dgl.NID}
        assert all(torch.equal(own[name], parent[name][own[dgl.NID].long()]) for name in parent)


@pytest.mark.parametrize("idtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("prefetch", [False, True])
def test_full_neighbour_batches_equal_dgls(idtype, prefetch):
    graph = dgl_graph(idtype)
    names = {"prefetch_node_feats": ["x"], "prefetch_labels": ["y"], "prefetch_edge_feats": ["w"]} if prefetch else {}
    fused = idtype == torch.int64  # With int32 ids, DGL 1.1.3's fused sampler loses nodes after its first batch.
    arguments = (graph, SEEDS.to(idtype), MultiLayerFullNeighborSampler(3, fused=fused, **names))
    ours, theirs = DataLoader(*arguments, batch_size=32), dgl.dataloading.DataLoader(*arguments, batch_size=32)
    assert len(ours) == len(theirs)
    for (inputs, seeds, blocks), (their_inputs, their_seeds, their_blocks) in zip(ours, theirs, strict=True):
        assert torch.equal(seeds, their_seeds) and torch.equal(inputs[: len(seeds)], seeds)
        assert torch.equal(inputs.sort().values, their_inputs.sort().values) and inputs.dtype == idtype
        for block, other in zip(blocks, their_blocks, strict=True):
            assert (type(block), block.idtype, block.canonical_etypes) == (type(other), idtype, other.canonical_etypes)
            assert (block.num_src_nodes(), block.num_dst_nodes()) == (other.num_src_nodes(), other.num_dst_nodes())
            assert global_edges(block) == global_edges(other)
            assert_has_its_graphs_data(graph, block)


def test_native_blocks_from_a_dgl_graph_convert_to_what_dgl_samples():
    graph = dgl_graph()
    theirs = dgl.dataloading.DataLoader(graph, SEEDS, MultiLayerFullNeighborSampler(2), batch_size=50)
    ours = NeighborLoader(Graph.from_dgl(graph), SEEDS, [-1, -1], 50, edge_features="w")
    for (inputs, _, blocks), (_, _, their_blocks) in zip(ours, theirs, strict=True):
        converted = [each.to_dgl() for each in blocks]
        assert list(map(global_edges, converted)) == list(map(global_edges, their_blocks))
        assert torch.equal(converted[0].srcdata["x"], graph.ndata["x"][inputs])
        assert torch.equal(converted[1].edata["w"], graph.edata["w"][blocks[1].edge_ids])


def test_a_gnn_gives_its_full_graph_output_and_gradients_reach_learnt_features():
    torch.manual_seed(0)
    graph, layers = dgl_graph(), [dgl.nn.SAGEConv(16, 8, "mean"), dgl.nn.GATConv(8, 4, 1, allow_zero_in_degree=True)]
    x = graph.ndata["x"].requires_grad_()
    expected = layers[1](graph, layers[0](graph, x))
    (expected_gradient,) = torch.autograd.grad(expected.sum(), x)
    sampler = MultiLayerFullNeighborSampler(2, prefetch_node_feats=["x"])
    for _, seeds, blocks in DataLoader(graph, SEEDS, sampler, batch_size=100, max_batch_bytes="50kB"):
        out = layers[1](blocks[1], layers[0](blocks[0], blocks[0].srcdata["x"]))
        torch.testing.assert_close(out, expected[seeds])
        out.sum().backward()
    torch.testing.assert_close(x.grad, expected_gradient)


def test_the_samplers_options_are_followed():
    graph = dgl_graph()
    graph.edata["odd"] = torch.arange(graph.num_edges()) % 2 == 1

    def blocks(*arguments, **options):
        return next(iter(DataLoader(graph, [HUB], NeighborSampler(*arguments, **options))))[2]

    assert blocks([15, 5])[1].num_edges() == 5
    assert blocks([500], replace=True)[0].num_edges() == 500
    assert blocks([-1], edge_dir="out")[0].num_edges() == graph.out_degrees(HUB)
    masked = blocks([-1], mask="odd")[0].edata[dgl.EID].tolist()
    assert sorted(masked) == [edge for edge in graph.in_edges(HUB, "eid").sort().values.tolist() if edge % 2]


def test_each_epoch_sees_the_graph_as_it_is_then():
    graph = dgl_graph()
    loader = DataLoader(graph, [HUB], NeighborSampler([-1], prob="w", prefetch_node_feats=["x"]))
    before = next(iter(loader))[2][0].num_edges()
    graph.ndata["x"] = torch.randn(NODES, 3).bfloat16()
    graph.ndata["strided"] = torch.randn(4, NODES).T
    graph.add_edges([1], [HUB], {"w": torch.ones(1, dtype=torch.float64)})
    (block,) = next(iter(loader))[2]
    assert block.num_edges() == before + 1
    assert_has_its_graphs_data(graph, block.to("cpu"))
    graph.edata["w"].zero_()
    assert next(iter(loader))[2][0].num_edges() == 0


def test_a_subgraphs_features_are_copied_out_of_its_parent_once():
    graph = dgl_graph().subgraph(SEEDS[100:])
    loader = DataLoader(graph, range(50), NeighborSampler([2], prob="w"), batch_size=50)
    before = dgl_features.tensors_of(graph)
    inputs, _, (block,) = next(iter(loader))
    assert torch.equal(block.srcdata["x"], dgl_graph().ndata["x"][SEEDS[100:][inputs]])
    assert before["inputs"][0]["x"] is graph.ndata["x"] and before["edges"][0]["w"] is graph.edata["w"]


def test_the_limit_counts_what_a_script_may_read_and_the_plan_says_so(capsys):
    loader = DataLoader(dgl_graph(), SEEDS, NeighborSampler([4, 4]), batch_size=64, seed=0, max_batch_bytes=12_000)
    plan, batches = loader.plan(), list(loader)
    sizes = [
        sum(each.nbytes for each in (*dict(blocks[0].srcdata).values(), *dict(blocks[1].dstdata).values()))
        + sum(each.nbytes for block in blocks for each in (*dict(block.edata).values(), *block.adj_tensors("csc")))
        + 2 * blocks[0].dstdata[dgl.NID].nbytes
        for *_, blocks in batches
    ]
    assert max(sizes) == plan.bytes.worst <= 12_000
    assert torch.equal(torch.cat([seeds for _, seeds, _ in batches]), SEEDS)
    assert "gathered only as the batch is used: 'w', 'x', 'y'" in capsys.readouterr().out
    assert "where the graph has them: 'w', 'x', 'y'" in plan.host


def test_numpys_seed_decides_the_order_and_a_state_overrides_it():
    def order(batches):
        return [(seeds.tolist(), inputs.tolist()) for inputs, seeds, _ in batches]

    def make():
        return DataLoader(dgl_graph(), SEEDS, NeighborSampler([2]), batch_size=50, shuffle=True, num_workers=2)

    loader, resumed = make(), make()
    np.random.seed(1)
    first, second = order(loader), order(loader)
    np.random.seed(1)
    again = make()
    assert order([next(iter(again))]) == first[:1] != second[:1]
    resumed.load_state_dict(again.state_dict())
    assert order(resumed) == first[1:]


def test_seeds_are_shared_out_only_with_use_ddp(monkeypatch):
    monkeypatch.setattr(stoker.loader.ranks, "current", lambda: stoker.loader.ranks.Shard(1, 3))
    arguments = (dgl_graph(), SEEDS, NeighborSampler([2]))
    assert [len(list(DataLoader(*arguments, batch_size=10, use_ddp=ddp))) for ddp in (False, True)] == [30, 10]


class Custom(NeighborSampler):
    def sample_blocks(self, *arguments):
        raise AssertionError


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"graph": dgl.create_block(([0], [0]))}, "from a block"),
        ({"indices": {"user": SEEDS}}, "node type 'user'"),
        ({"graph_sampler": NeighborSampler([{"buys": 2}])}, "edge type 'buys'"),
        ({"graph_sampler": dgl.dataloading.as_edge_prediction_sampler(Custom([2]))}, "Custom"),
        ({"graph_sampler": dgl.dataloading.ShaDowKHopSampler([2])}, "ShaDowKHopSampler"),
        ({"graph_sampler": Custom([2])}, "Custom"),
        ({"graph_sampler": NeighborSampler([2], prefetch_labels=["label"])}, "prefetch_labels names 'label'"),
        ({"indices": torch.tensor([NODES])}, f"indices holds {NODES}"),
        ({"collate_fn": print}, "collate_fn"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(change, named):
    with pytest.raises((NotImplementedError, ValueError), match=named):
        DataLoader(**{"graph": dgl_graph(), "indices": SEEDS, "graph_sampler": NeighborSampler([2]), **change})


def test_a_graph_that_says_it_was_moved_is_accepted_with_advice():
    class Moved(dgl.DGLGraph):
        device, edges = torch.device("cuda", 0), dgl_graph().edges

    graph = dgl_graph()
    graph.__class__ = Moved
    with pytest.warns(stoker.StokerWarning, match='need not be.*pass device="cuda:0"'):
        loader = DataLoader(graph, SEEDS, NeighborSampler([2]), device="cpu", batch_size=100)
    assert len(list(loader)) == 3


@pytest.mark.gpu
def test_a_graph_and_seeds_on_the_gpu_give_blocks_there(dgl_with_cuda):
    graph = dgl_graph().to("cuda")
    with pytest.warns(stoker.StokerWarning, match="need not be"):
        loader = DataLoader(graph, SEEDS.cuda(), NeighborSampler([2, 2], prefetch_labels=["y"]), batch_size=100)
    for inputs, _, blocks in loader:
        assert inputs.is_cuda and blocks[0].device.type == "cuda"
        assert_has_its_graphs_data(graph, blocks[1])


def test_a_dgl_that_wants_setuptools_old_copy_of_packaging_imports_and_others_get_no_stand_in(tmp_path):
    (tmp_path / "dgl.py").write_text("import os\nexec(os.environ['IMPORTS'])")
    source = """
        import os, sys
        from stoker.graph.dgl_import import import_dgl

        finders = list(sys.meta_path)
        os.environ["IMPORTS"] = "from packaging import version"
        import_dgl()
        assert "setuptools.extern" not in sys.modules and sys.meta_path == finders
        del sys.modules["dgl"]
        os.environ["IMPORTS"] = "from setuptools.extern.packaging import version"
        assert import_dgl().version.parse("2.13") > import_dgl().version.parse("2.9")
    """
    run_script(tmp_path, source)


def test_dataset_is_made_once_an_epoch_and_follows_the_attributes():
    loader = DataLoader(dgl_graph(), seeds := list(range(8)), NeighborSampler([2]), batch_size=4, workers=0)
    assert len({id(each) for each in [loader.dataset for _ in loader]}) == 1
    loader.batch_size = 2
    assert len(loader.dataset) == 4
    seeds += [8, 9]
    assert [len(loader.dataset) for _ in loader] == [5] * 5
    loader.indices = [3]
    assert [each.tolist() for each in loader.dataset] == [[3]]
    assert len(pickle.loads(pickle.dumps(loader)).dataset) == 1
