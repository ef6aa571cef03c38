"""PyG's own loader needs pyg-lib or torch-sparse, so ``pyg_cases`` compares with that. Here its utilities do."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import ImbalancedSampler
from torch_geometric.nn import GraphSAGE, SAGEConv
from torch_geometric.utils import k_hop_subgraph, subgraph, to_torch_csr_tensor, to_undirected

import stoker
from stoker.graph import Graph, sampler
from stoker.graph import NeighborLoader as BlockLoader
from stoker.pyg import NeighborLoader
from tests.graph.graphs import HUB, NODES, edge_list, edges_into, make_graph

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def pyg_data(**extra):
    graph = make_graph()
    tensors = {name: torch.tensor(each) for name, each in {**graph.node_data, **graph.edge_data}.items()}
    return Data(edge_index=torch.tensor(np.array(edge_list())), **tensors, **extra)


def assert_is_cut_from(data, batch):
    assert type(batch) is Data and batch.validate()
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    assert torch.equal(batch.x, data.x[batch.n_id]) and torch.equal(batch.y, data.y[batch.n_id])
    assert torch.equal(batch.w, data.w[batch.e_id])


def reached(data, seeds, hops):
    nodes, _, _, edges = k_hop_subgraph(seeds, hops, data.edge_index, num_nodes=NODES, directed=True)
    return nodes.tolist(), edges.nonzero().flatten().tolist()


def test_full_neighbour_batches_are_pygs_k_hop_subgraphs_in_the_order_of_the_hops():
    data, seeds = pyg_data(), torch.arange(NODES).flip(0)
    for batch in NeighborLoader(data, [-1] * 3, seeds, batch_size=7):
        own = seeds[batch.input_id]
        assert_is_cut_from(data, batch)
        assert torch.equal(batch.n_id[: batch.batch_size], own)
        assert (sum(batch.num_sampled_nodes), sum(batch.num_sampled_edges)) == (batch.num_nodes, batch.num_edges)
        for hops in (1, 2, 3):
            nodes, edges = sum(batch.num_sampled_nodes[: hops + 1]), sum(batch.num_sampled_edges[:hops])
            assert (sorted(batch.n_id[:nodes].tolist()), sorted(batch.e_id[:edges].tolist())) == reached(
                data, own, hops
            )


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}, {"max_batch_bytes": "45kB"}])
def test_a_gnn_gives_its_full_graph_output(options):
    torch.manual_seed(0)
    data, model = pyg_data(), GraphSAGE(16, 8, 2)
    expected = model(data.x, data.edge_index)
    for batch in NeighborLoader(data, [-1, -1], [*range(NODES), HUB, HUB], batch_size=100, shuffle=True, **options):
        counts = (batch.get("num_sampled_nodes"), batch.get("num_sampled_edges"))
        out = model(batch.x, batch.edge_index, None, None, None, None, *counts)
        torch.testing.assert_close(out[: batch.batch_size], expected[batch.n_id[: batch.batch_size]])


def test_the_first_number_is_the_seeds_and_each_node_is_expanded_once():
    data = pyg_data()
    for batch in NeighborLoader(data, [5, 2], batch_size=10):
        assert_is_cut_from(data, batch)
        fanouts = np.repeat([5, 2, 0], batch.num_sampled_nodes)
        expected = np.minimum(fanouts, [len(edges_into(node)) for node in batch.n_id.tolist()])
        assert batch.edge_index[1].tolist() == np.repeat(np.arange(batch.num_nodes), expected).tolist()
    assert next(iter(NeighborLoader(data, [400], [HUB], replace=True))).num_edges == 400
    assert next(iter(NeighborLoader(data, [], [HUB]))).n_id.tolist() == [HUB]
    data.w[edges_into(HUB)[3:]] = 0
    assert sorted(next(iter(NeighborLoader(data, [9], [HUB], weight_attr="w"))).e_id.tolist()) == edges_into(HUB)[:3]


def test_disjoint_gives_each_seed_a_tree_of_its_own(monkeypatch):
    monkeypatch.setattr(sampler, "_FIRST_ROOM", 1)
    data, seeds = pyg_data(), [HUB, 3, 299, HUB, 6]
    (batch,) = NeighborLoader(data, [-1, -1], seeds, disjoint=True, batch_size=5)
    assert_is_cut_from(data, batch)
    assert torch.equal(*batch.batch[batch.edge_index]) and batch.batch[:5].tolist() == list(range(5))
    for tree, seed in enumerate(seeds):
        nodes, edges = batch.n_id[batch.batch == tree], batch.e_id[batch.batch[batch.edge_index[0]] == tree]
        assert (sorted(nodes.tolist()), sorted(edges.tolist())) == reached(data, [seed], 2)


def test_induced_has_all_edges_among_its_nodes_and_bidirectional_each_both_ways(monkeypatch):
    monkeypatch.setattr(sampler, "_FIRST_ROOM", 1)
    data = pyg_data()
    kinds = ("directional", "induced", "bidirectional")
    loaders = [NeighborLoader(data, [2, 2], batch_size=30, seed=0, subgraph_type=kind) for kind in kinds]
    for plain, induced, both_ways in zip(*loaders, strict=True):
        assert_is_cut_from(data, induced)
        assert torch.equal(plain.n_id, induced.n_id) and torch.equal(plain.x, both_ways.x)
        among = subgraph(plain.n_id, data.edge_index, num_nodes=NODES, return_edge_mask=True)[2]
        assert sorted(induced.e_id.tolist()) == among.nonzero().flatten().tolist()
        assert sorted(both_ways.edge_index.T.tolist()) == to_undirected(plain.edge_index).T.tolist()
        assert torch.equal(both_ways.w, data.w[both_ways.e_id])


def test_attributes_of_every_kind_follow_their_nodes_and_edges():
    learnt = torch.randn(NODES, 2, requires_grad=True)
    others = {"names": list(map(str, range(NODES))), "array": np.arange(NODES), "half": torch.arange(NODES).bfloat16()}
    data = pyg_data(learnt=learnt, pair_index=torch.arange(NODES).repeat(2, 1), title="toy", num_nodes=NODES, **others)
    keys = set(data.keys())
    for batch in NeighborLoader(data, [2], batch_size=100, transform=lambda batch: batch.update({"seen": True})):
        ids = batch.n_id
        assert batch.names == list(map(str, ids.tolist())) and torch.equal(batch.array, ids)
        assert torch.equal(batch.half, data.half[ids]) and torch.equal(batch.pair_index, ids.repeat(2, 1))
        assert (batch.title, batch.num_nodes, batch.seen, batch.learnt.requires_grad) == ("toy", len(ids), True, True)
    assert set(data.keys()) == keys


def test_sparse_features_stay_sparse_and_count_against_the_limit():
    data = pyg_data()
    dense = data.x.relu()
    data.x = dense.to_sparse()
    for batch in NeighborLoader(data, [2], range(60), batch_size=60, max_batch_bytes=5000):
        assert torch.equal(batch.x.to_dense(), dense[batch.n_id])
        assert batch.x._indices().nbytes + batch.x._values().nbytes <= 5000


def test_input_id_is_the_place_in_the_list_or_the_node_of_a_mask():
    def ids(*arguments, **options):
        return next(iter(NeighborLoader(pyg_data(), [1], *arguments, batch_size=2, **options))).input_id.tolist()

    assert ids([50, 40]) == [0, 1]
    assert ids(torch.arange(NODES) > 100) == [101, 102]
    assert ids([50, 40], input_id=torch.tensor([8, 9])) == [8, 9]
    assert ids([50, 40, 30], sampler=[2, 0]) == [2, 0]


def test_edges_may_be_a_property_of_a_subclass():
    class Computed(Data):
        @property
        def edge_index(self):
            return torch.tensor([[1, 2], [0, 0]])

    assert next(iter(NeighborLoader(Computed(x=torch.ones(3, 1)), [-1]))).n_id.tolist() == [0, 1, 2]


def test_a_sparse_adjacency_matrix_stays_one():
    data, conv = pyg_data(), SAGEConv(16, 4)
    sparse = Data(x=data.x, adj_t=to_torch_csr_tensor(data.edge_index.flip(0), size=NODES))
    expected = conv(sparse.x, sparse.adj_t)
    for batch in NeighborLoader(sparse, [-1], batch_size=100):
        assert batch.adj_t.layout == torch.sparse_csr and "edge_index" not in batch
        torch.testing.assert_close(conv(batch.x, batch.adj_t)[:100], expected[batch.n_id[:100]])


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}])
def test_the_limit_counts_every_tensor_and_the_plan_agrees(options):
    loader = NeighborLoader(pyg_data(), [4, 4], batch_size=64, seed=0, max_batch_bytes=9000, **options)
    plan, batches = loader.plan(), list(loader)
    sizes = [sum(value.nbytes for _, value in batch if torch.is_tensor(value)) for batch in batches]
    assert max(sizes) == plan.bytes.worst <= 9000 and len(sizes) == plan.batches > 5
    assert torch.cat([batch.input_id for batch in batches]).tolist() == list(range(NODES))


@pytest.mark.parametrize("by_sampler", [False, True])
def test_torchs_seed_decides_the_order_and_a_state_overrides_it(by_sampler):
    def make():
        order = {"sampler": ImbalancedSampler(pyg_data(), num_samples=200)} if by_sampler else {"shuffle": True}
        return NeighborLoader(pyg_data(), [2], batch_size=50, num_workers=1, persistent_workers=True, **order)

    def order(batches):
        return [batch.n_id.tolist() for batch in batches]

    loader, again, resumed = make(), make(), make()
    torch.manual_seed(1)
    first, second = order(loader), order(loader)
    torch.manual_seed(1)
    assert order([next(iter(again))]) == first[:1] != second[:1] and len(first) == len(loader)
    resumed.load_state_dict(again.state_dict())
    assert order(resumed) == first[1:]


def test_native_blocks_from_pyg_data_convert_back():
    data, conv = pyg_data(), SAGEConv(16, 4)
    expected = conv(data.x, data.edge_index)
    for _, seeds, (block,) in BlockLoader(Graph.from_pyg(data), range(NODES), [-1], 100, edge_features="w"):
        batch = block.to_pyg()
        assert_is_cut_from(data, batch)
        torch.testing.assert_close(conv(batch.x, batch.edge_index)[: batch.batch_size], expected[seeds])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"data": HeteroData()}, "any node type"),
        ({"input_nodes": ("paper", None)}, "a Data has no node types"),
        ({"time_attr": "y"}, "temporal sampling"),
        ({"edge_label_index": torch.zeros(2, 1)}, "link sampling"),
        ({"data": (None, None)}, "FeatureStore"),
        ({"batch_sampler": [[0]]}, "batch_sampler"),
        ({"subgraph_type": "induced", "disjoint": True}, "with disjoint=True"),
        ({"weight_attr": "weight"}, "weight_attr names 'weight'"),
        ({"input_nodes": torch.tensor([-1])}, "input_nodes holds -1"),
        ({"data": Data(x=torch.zeros(2, 1), edge_index=torch.tensor([[0], [2]]))}, "dst holds 2"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(change, named):
    with pytest.raises((NotImplementedError, ValueError), match=named):
        NeighborLoader(**{"data": pyg_data(), "num_neighbors": [2], **change})


def test_device_gets_every_tensor_of_a_batch():
    batch = next(iter(NeighborLoader(pyg_data(scale=torch.ones(1)), [2], batch_size=9, device="meta")))
    assert {value.device.type for _, value in batch if torch.is_tensor(value)} == {"meta"} and batch.batch_size == 9


@pytest.mark.gpu
def test_data_and_seeds_on_the_gpu_give_batches_there():
    data = pyg_data().cuda()
    with pytest.warns(stoker.StokerWarning, match="need not be"):
        loader = NeighborLoader(data, [2, 2], torch.arange(NODES).cuda(), batch_size=100)
    for batch in loader:
        assert batch.x.is_cuda
        assert_is_cut_from(data, batch)
    with pytest.warns(stoker.StokerWarning, match="need not be"):
        assert next(iter(NeighborLoader(data, [2], device="cpu"))).x.is_cpu
