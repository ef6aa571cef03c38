"""Graph batches on CUDA. Tests that take ``keep_busy`` run on the stand-in, and on a real card where there is one."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from stoker import pyg
from stoker.graph import NeighborLoader, layerwise
from tests.device import stand_in as simulated
from tests.graph.graphs import NODES, make_graph
from tests.graph.test_pyg import pyg_data
from tests.support import wait_until

SEEDS = range(60)
PYG = {
    "plain": {},
    "inline": {"workers": 0},
    "disjoint": {"disjoint": True, "input_id": torch.arange(60) * 2},
    "bidirectional": {"subgraph_type": "bidirectional"},
    "hook": {"transform_sampler_output": lambda out: out},
}


def native(**options):
    return NeighborLoader(make_graph(), SEEDS, [3, 3], 10, edge_features="w", **options)


def for_pyg(**options):
    """With attributes that are gathered at delivery, and one of the whole graph."""
    late = {"names": list(map(str, range(NODES))), "array": np.arange(NODES), "strided": torch.eye(3, NODES).T}
    return pyg.NeighborLoader(pyg_data(overall=torch.ones(3), **late), [3, 3], SEEDS, batch_size=10, seed=0, **options)


def tensors(batch):
    if isinstance(batch, Data):
        return [value for _, value in sorted(batch) if torch.is_tensor(value)]
    inputs, seeds, (first, last) = batch
    return [inputs, seeds, first.indptr, last.indices, first.srcdata["x"], last.dstdata["y"], first.edata["w"]]


def values(batches):
    return [[each.cpu().tolist() for each in batch] for batch in batches]


@contextlib.contextmanager
def no_waits():
    """The host must not wait for the card in here."""
    if torch.cuda.Stream is simulated.Stream:
        before = len(simulated._card.waits)
        yield
        assert simulated._card.waits[before:] == []
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", ["native", *PYG])
def test_batches_reach_a_busy_stream_unchanged_and_the_host_never_waits(keep_busy, name):
    make = native if name == "native" else lambda **more: for_pyg(**PYG[name], **more)
    batches, stream, seen = iter(make(device="cuda")), torch.cuda.Stream(), []
    with no_waits(), torch.cuda.stream(stream):
        for batch in batches:
            keep_busy()
            seen.append([each.clone() for each in tensors(batch)])
    stream.synchronize()
    assert all(each.is_cuda for batch in seen for each in batch)
    assert values(seen) == values(map(tensors, make(device="cpu")))


@pytest.mark.parametrize("make", [native, for_pyg])
def test_cuda_is_touched_by_iter_alone_and_means_the_device_that_is_current_then(stand_in, make):
    loader = make(device="cuda")
    assert "copied to cuda" in loader.plan().device and len(loader) == 6 and not stand_in.touched
    torch.cuda.set_device(3)
    batches = iter(loader)
    torch.cuda.set_device(1)
    assert {str(each.device) for batch in batches for each in tensors(batch)} == {"cuda:3"}


def test_layerwise_gives_on_the_device_what_it_gives_on_the_host(keep_busy):
    def layer(block, x):
        keep_busy()
        return x[: len(block.dst_nodes)] * 2

    graph = make_graph()
    assert np.array_equal(layerwise(graph, [layer, layer], "x", 100, "cuda"), graph.node_data["x"] * 4)


@pytest.mark.parametrize("name", PYG)
def test_pin_memory_pins_every_tensor_of_a_pyg_batch_also_those_of_its_transform(keep_busy, name):
    def make(**more):
        return for_pyg(transform=lambda batch: batch.update({"twice": batch.x * 2}), **PYG[name], **more)

    batches = list(map(tensors, make(pin_memory=True)))
    assert all(each.is_pinned() for batch in batches for each in batch)
    assert values(batches) == values(map(tensors, make()))


def test_pinning_is_done_on_the_thread_before_the_batch_is_asked_for(stand_in, monkeypatch):
    allocate, threads = stand_in.allocate, []
    monkeypatch.setattr(stand_in, "allocate", lambda like: threads.append(threading.current_thread()) or allocate(like))
    batches = iter(pyg.NeighborLoader(pyg_data(), [3], SEEDS, batch_size=10, num_workers=1, pin_memory=True))
    wait_until(lambda: threads)
    assert all(batch.x.is_pinned() for batch in batches)
    assert threading.current_thread() not in threads


def test_a_torch_as_old_as_dgls_builds_need_pins_and_copies(stand_in, monkeypatch):
    monkeypatch.delattr(torch, "accelerator")
    assert all(batch.x.is_pinned() for batch in for_pyg(pin_memory=True, num_workers=1))
    assert all(inputs.is_cuda for inputs, _, _ in native(device="cuda", workers=1))


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_without_an_accelerator_pinning_is_off_with_torchs_warning():
    with pytest.warns(UserWarning, match="'pin_memory' argument is set as true but no accelerator is found"):
        assert not any(batch.x.is_pinned() for batch in for_pyg(pin_memory=True))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_learnt_features_and_a_sparse_adjacency_matrix_arrive(device):
    data, learnt = pyg_data(), torch.ones(NODES, 2, requires_grad=True)
    matrix = torch.sparse_coo_tensor(data.edge_index.flip(0), data.w, (NODES, NODES)).coalesce().to_sparse_csr()
    arguments = (Data(x=learnt, adj_t=matrix), [3], SEEDS)
    (batch,), (expected,) = (pyg.NeighborLoader(*arguments, batch_size=60, seed=0, device=to) for to in (device, None))
    assert batch.adj_t.device.type == batch.x.device.type == device
    assert torch.equal(batch.adj_t.cpu().to_dense(), expected.adj_t.to_dense())
    batch.x.sum().backward()
    assert learnt.grad[:, 0].nonzero().flatten().tolist() == sorted(batch.n_id.tolist())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_block_converts_where_it_is(device):
    block, expected = (next(iter(native(device=each)))[2][0] for each in (device, "cpu"))
    assert block.to_pyg().edge_index.tolist() == expected.to_pyg().edge_index.tolist()
    for weights in (None, expected.edata["w"]):
        matrix = block.to_torch_sparse(weights)
        assert matrix.device.type == device
        torch.testing.assert_close(matrix.cpu().to_dense(), expected.to_torch_sparse(weights).to_dense())
