import numpy as np
import pytest
import scipy.sparse
import torch

from stoker.graph import NeighborLoader, layerwise
from tests.graph.graphs import NODES, edge_list, make_graph

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


def full_graph_output(graph, hops):
    src, dst = edge_list()
    matrix, x = scipy.sparse.csr_array((graph.edge_data["w"], (dst, src)), (NODES, NODES)), graph.node_data["x"]
    for _ in range(hops):
        x = np.tanh(matrix @ x + x)
    return x


def layer(block, x):
    x = torch.as_tensor(x).double()
    return torch.tanh(block.to_torch_sparse(block.edata["w"]) @ x + x[: len(block.dst_nodes)])


def test_a_network_on_full_neighbour_batches_gives_its_full_graph_output():
    graph = make_graph()
    expected = full_graph_output(graph, 3)
    for _, seeds, blocks in NeighborLoader(graph, [*range(NODES), 7, 7], [-1] * 3, 50, True, edge_features="w"):
        x = blocks[0].srcdata["x"]
        for block in blocks:
            x = layer(block, x)
        np.testing.assert_allclose(x, expected[seeds], atol=1e-9)


@pytest.mark.parametrize("mapped", [False, True])
def test_layerwise_inference_gives_it_too_one_hop_at_a_time(tmp_path, mapped):
    graph, seen = make_graph(), []

    def watched(block, x):
        seen.append((block.nbytes, len(block.dst_nodes), torch.is_grad_enabled()))
        return layer(block, x)

    options = {"folder": tmp_path / "out", "device": "cpu"} if mapped else {}
    features = graph.node_data["x"] if mapped else "x"
    out = layerwise(graph, [watched] * 3, features, max_batch_bytes=25_000, edge_features="w", **options)
    np.testing.assert_allclose(out, full_graph_output(graph, 3), atol=1e-9)
    sizes, nodes, gradients = zip(*seen, strict=True)
    assert max(sizes) <= 25_000 and sum(nodes) == 3 * NODES and not any(gradients)
    assert isinstance(out, np.memmap) == mapped and not list(tmp_path.glob("out/*"))


def test_a_layer_that_returns_its_sources_rows_is_told_so():
    with pytest.raises(ValueError, match=r"Layer 0 returned shape .* 10 destinations"):
        layerwise(make_graph(), [lambda block, x: x], "x", 10)
