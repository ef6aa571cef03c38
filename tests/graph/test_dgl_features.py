"""Data that DGL's sampler does not prefetch. DGL itself takes the stand-in card's tensors for the CPU's."""

import itertools
import pickle
import threading

import pytest
import torch

pytest.importorskip("stoker.dgl", exc_type=ImportError)

import stoker
from stoker.dgl import DataLoader, NeighborSampler, dgl
from stoker.graph import dgl_features
from tests.graph.graphs import NODES
from tests.graph.test_cuda import no_waits
from tests.graph.test_dgl import dgl_graph

pytestmark = pytest.mark.filterwarnings("ignore:(Dataloader CPU affinity|Synchronization debug mode)")


def make(graph, **options):
    options = {"batch_size": 20, "seed": 0, "device": "cuda", "num_workers": 1, **options}
    return DataLoader(graph, torch.arange(NODES), NeighborSampler([4, 4], prefetch_labels=["y"]), **options)


@pytest.fixture
def gathers(monkeypatch):
    """For each gather: whether the trainer's thread made it, and its shape."""
    made, gather = [], dgl_features.gather

    def record(source, ids):
        made.append((threading.current_thread() is threading.main_thread(), (len(ids), *source.shape[1:])))
        return gather(source, ids)

    monkeypatch.setattr(dgl_features, "gather", record)
    monkeypatch.setattr(dgl_features, "_ROWS_CHECKED_LATER", 4)
    return made


def read_x(batches):
    return [blocks[0].srcdata["x"] for *_, blocks in batches]


def test_what_the_script_reads_goes_ahead_and_nothing_else_is_gathered(dgl_with_cuda, keep_busy, gathers):
    graph, seen = dgl_graph(), []
    graph.ndata["unread"] = torch.zeros(NODES, 99)
    loader = make(graph)
    for _ in range(2):
        gathers.clear()
        batches = iter(loader)
        with no_waits():
            for inputs, _, blocks in batches:
                keep_busy()
                with blocks[1].local_scope():
                    weights = blocks[1].edata["w"]
                found = (inputs, blocks[0].srcdata["x"], blocks[1].edata[dgl.EID], weights)
                seen.append([each.clone() for each in found])
        assert {shape[1:] for _, shape in gathers} == {(16,), ()}
    assert max(shape[0] for by_trainer, shape in gathers if by_trainer) <= 4
    assert sum(not by_trainer for by_trainer, _ in gathers) == 2 * len(loader)
    for inputs, x, edges, weights in seen:
        assert x.is_cuda and torch.equal(x.cpu(), graph.ndata["x"][inputs.cpu()])
        assert weights.is_cuda and torch.equal(weights.cpu(), graph.edata["w"][edges.cpu()])


def test_a_blocks_edges_keep_their_memory_when_nothing_else_of_the_batch_is_left(dgl_with_cuda, keep_busy):
    def edges(device):
        kept = [
            dgl.DGLGraph(blocks[0]._graph, (["_N"], ["_N"]), ["_E"]) for *_, blocks in make(dgl_graph(), device=device)
        ]
        torch.cuda.synchronize()
        return [torch.stack(each.edges()).tolist() for each in kept]

    assert edges("cuda") == edges("cpu")


def test_what_the_script_has_stopped_reading_stops_going_ahead(stand_in, gathers):
    batches = iter(make(dgl_graph()))
    read_x([next(batches)])
    assert len(list(batches)) == 14 and len(gathers) <= 4


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"use_prefetch_thread": False}, {}])
def test_nothing_goes_ahead_on_the_cpu_or_if_told_not_to_or_if_too_large(stand_in, gathers, monkeypatch, options):
    if not options:
        monkeypatch.setattr(stoker.dgl, "_MOST_AHEAD", 1000)
    loader = make(dgl_graph(), **options)
    assert ("goes ahead too, up to 1" in loader.plan().device) == (not options) and not stand_in.touched
    assert len(read_x(loader)) == len(gathers) and all(by_trainer for by_trainer, _ in gathers)


def test_what_goes_ahead_stays_within_the_limit(stand_in, gathers):
    graph = dgl_graph()
    graph.ndata["wide"] = torch.zeros(NODES, 1000)
    sampler = NeighborSampler([4], prefetch_node_feats=["y"], prefetch_labels=["y"])
    for *_, (block,) in DataLoader(graph, range(200), sampler, "cuda", batch_size=20, max_batch_bytes=20_000):
        assert block.srcdata["wide"].is_cuda and block.srcdata["x"].is_cuda
    assert {shape[1:] for by_trainer, shape in gathers if not by_trainer} == {(16,)}


CHANGES = {
    "in place": lambda graph: graph.ndata["x"][::7].add_(1),
    "replaced": lambda graph: graph.ndata.update({"x": graph.ndata["x"] + 1}),
    "by DGL": lambda graph: graph.nodes[[3, 7]].data.update({"x": torch.rand(2, 16)}),
    "through .data": lambda graph: graph.ndata["x"].data[::7].add_(1),
    "through NumPy": lambda graph: graph.ndata["x"].numpy()[7].__iadd__(1),
}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("change", CHANGES)
def test_features_that_change_between_steps_are_read_as_under_dgl(stand_in, change, device):
    graph = dgl_graph()
    theirs = dgl.dataloading.DataLoader(graph, torch.arange(NODES), NeighborSampler([4]), batch_size=100)
    for loader in (theirs, make(graph, device=device)):
        for inputs, _, blocks in itertools.islice(loader, 6):
            assert torch.equal(blocks[0].srcdata["x"].cpu(), graph.ndata["x"][inputs.cpu()])
            CHANGES[change](graph)


@pytest.mark.parametrize("change", ["in place", "replaced", "unannounced"])
def test_features_that_start_to_change_late_are_current_too(stand_in, gathers, change, recwarn):
    graph = dgl_graph()
    loader = make(graph)
    read_x(loader)
    for inputs, _, blocks in loader:
        assert torch.equal(blocks[0].srcdata["x"].cpu(), graph.ndata["x"][inputs.cpu()])
        graph.ndata["x"].data.add_(1) if change == "unannounced" else CHANGES[change](graph)
    assert sum("use_prefetch_thread=False" in str(each.message) for each in recwarn) == (change == "unannounced")
    gathers.clear()
    assert len(read_x(loader)) == len(gathers)


@pytest.mark.parametrize("begins", [0, 16])
def test_unannounced_writes_to_a_batchs_own_seeds_never_give_stale_rows(stand_in, gathers, begins, recwarn):
    nodes = torch.arange(2400)
    graph = dgl.graph((nodes.roll(1), nodes))  # Each batch reads one seed of the one before.
    history = graph.ndata["h"] = torch.zeros(len(nodes), 2)
    loader = DataLoader(graph, nodes, NeighborSampler([1]), "cuda", batch_size=100, num_workers=1)
    for step, (inputs, seeds, blocks) in enumerate(loader):
        assert torch.equal(blocks[0].srcdata["h"].cpu(), history[inputs.cpu()])
        if step >= begins:
            history.data[seeds.cpu()] += 1


def test_an_epoch_keeps_its_data_if_the_graphs_edges_change_under_it():
    graph = dgl_graph()
    weights = graph.edata["w"]
    for *_, blocks in make(graph, device="cpu", batch_size=100):
        assert torch.equal(blocks[0].edata["w"], weights[blocks[0].edata[dgl.EID]])
        graph.remove_edges([0, 1])


def test_pin_memory_pins_ids_and_data_and_gradients_still_reach_learnt_features(stand_in, gathers):
    graph = dgl_graph()
    learnt = graph.ndata["learnt"] = torch.ones(NODES, 2, requires_grad=True)
    loader, uses = make(graph, device="cpu", pin_memory=True), torch.zeros(NODES)
    for inputs, seeds, blocks in loader:
        x, y = blocks[0].to("cpu").srcdata["x"], blocks[1].dstdata["y"]
        assert all(each.is_pinned() for each in (inputs, seeds, x, y, blocks[0].edata[dgl.EID]))
        assert torch.equal(x, graph.ndata["x"][inputs])
        blocks[0].srcdata["learnt"].sum().backward()
        uses[inputs] += 1
    assert torch.equal(learnt.grad[:, 0], uses) and sum(not by_trainer for by_trainer, _ in gathers) > 10


def test_a_block_that_is_pickled_or_cloned_has_rows_of_its_own():
    graph = dgl_graph()
    inputs, _, (block, _) = next(iter(make(graph, device="cpu")))
    block.local_var().srcdata["x"].zero_()
    for each in (pickle.loads(pickle.dumps(block)), block):
        assert torch.equal(each.srcdata["x"], graph.ndata["x"][inputs])
