"""Delivery to CUDA. Tests that take ``keep_busy`` run on the stand-in, and on a real card where there is one."""

import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import stoker
from stoker.device import pinning
from stoker.torch import DataLoader
from tests.device import stand_in as simulated
from tests.support import wait_until

COUNT = 24
RIGHT = [[at] for at in range(COUNT)]


class Rows(torch.utils.data.Dataset):
    """Large enough to lie in a worker's arena, which is recycled."""

    def __len__(self):
        return COUNT

    def __getitem__(self, at):
        return np.full(1 << 15, at, np.int32)


LOADERS = {
    "Loader": lambda: stoker.Loader(Rows(), device="cuda", workers=1),
    "inline": lambda: stoker.Loader(Rows(), device="cuda", workers=0),
    "drop-in": lambda: DataLoader(Rows(), device="cuda", num_workers=2),
    "iterable": lambda: stoker.Loader(map(Rows().__getitem__, range(COUNT)), device="cuda", executor="thread"),
    "stream in the drop-in": lambda: DataLoader(stoker.stream(Rows()), device="cuda", num_workers=1, lanes=1),
    "stream": lambda: stoker.Loader(stoker.stream(Rows()), device="cuda", workers=0, lanes=1),
}


def train(loader, keep_busy=lambda: None):
    """What a trainer saw that queues its work, drops each batch, and looks at no result until the end."""
    seen = []
    for batch in loader:
        keep_busy()
        seen.append(batch.clone())
    return [each.cpu().unique().tolist() for each in seen]


@pytest.mark.parametrize("name", LOADERS)
def test_batches_are_unchanged_while_the_trainers_stream_is_busy(keep_busy, name):
    assert train(LOADERS[name](), keep_busy) == RIGHT


@pytest.mark.parametrize("name", ["Loader", "inline"])
def test_a_batch_is_ready_on_the_stream_that_is_current_in_next(keep_busy, name):
    batches, seen = iter(LOADERS[name]()), []
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for at in range(COUNT):
        with torch.cuda.stream(streams[at % 2]):
            keep_busy()
            seen.append(next(batches).clone())
    for stream in streams:
        stream.synchronize()
    assert [each.cpu().unique().tolist() for each in seen] == RIGHT


def test_a_pinned_buffer_that_the_source_refills_is_read_in_time(keep_busy):
    buffer = torch.empty(1 << 22, dtype=torch.int32, pin_memory=True)[: 1 << 15]
    refilled = (buffer.fill_(at) for at in range(COUNT))
    assert train(stoker.Loader(refilled, None, device="cuda"), keep_busy) == RIGHT


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (simulated.Stream, "wait_event", lambda *_: None),
        (simulated.OnCard, "record_stream", lambda *_: None),
        (pinning, "pinned_copy", lambda tensor: tensor),
    ],
)
def test_the_stand_in_shows_a_missing_wait_and_memory_recycled_too_early(stand_in, monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault)
    assert train(LOADERS["Loader"]()) != RIGHT


@pytest.mark.parametrize("name", LOADERS)
def test_the_host_never_waits_for_a_copy(stand_in, name):
    loader = LOADERS[name]()
    assert len(list(loader)) == loader.report().batches == COUNT
    assert stand_in.waits == []


def test_copies_are_queued_beside_the_trainers_stream_while_it_is_away(stand_in):
    batches = iter(LOADERS["drop-in"]())
    wait_until(lambda: sum(stream.queued for stream in stand_in.streams) == 2)
    assert torch.cuda.current_stream().queued == 0
    assert next(batches).cpu().unique().tolist() == [0]


@pytest.mark.parametrize("name", LOADERS)
def test_a_batch_that_the_trainer_drops_is_freed_at_once(stand_in, name):
    assert [batch() for batch in map(weakref.ref, LOADERS[name]())] == [None] * COUNT


def test_reserved_memory_is_flat_over_40_epochs(keep_busy):
    rows, reserved = np.zeros((3, 1 << 20), np.float32), []
    for _ in range(40):
        for batch in stoker.Loader(rows, device="cuda", workers=0):
            batch.sum().item()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[3] >= rows[0].nbytes


@pytest.mark.parametrize("name", ["Loader", "drop-in"])
def test_cuda_means_the_device_that_is_current_at_iter_and_no_other_is_touched(stand_in, name):
    loader = LOADERS[name]()
    assert not stand_in.touched
    torch.cuda.set_device(3)
    assert {str(batch.device) for batch in loader} == {"cuda:3"}
    assert stand_in.touched == {3}


@pytest.mark.parametrize(("device", "workers"), [("cuda:3", 0), (3, 1)])
def test_a_device_that_is_named_is_the_only_one_touched(stand_in, device, workers):
    assert {str(batch.device) for batch in DataLoader(range(4), device=device, num_workers=workers)} == {"cuda:3"}
    assert stand_in.touched == {3}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where starting CUDA fails")
@pytest.mark.parametrize("kind", [stoker.Loader, DataLoader])
def test_cuda_is_started_by_iter_and_not_by_the_constructor(kind):
    loader = kind(range(4), device="cuda")
    with pytest.raises(ValueError, match="device='cuda' cannot be used"):
        iter(loader)
    with pytest.raises(ValueError, match="device='gpu' cannot be used"):
        kind(range(4), device="gpu")


def unusual(samples):
    rows = [torch.arange(1.0, at + 2) for at in samples]
    return {
        "packed": rnn.pack_sequence(rows, enforce_sorted=False),
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "nested": torch.nested.nested_tensor(rows),
        "expanded": torch.ones(1).expand(2, 3),
        "channels last": torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    }


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|[Ss]parse invariant)")
@pytest.mark.parametrize("workers", [0, 1])
def test_packed_sparse_and_nested_tensors_arrive(keep_busy, workers):
    (batch,), expected = (
        DataLoader(range(2), 2, collate_fn=unusual, num_workers=workers, device="cuda"),
        unusual([0, 1]),
    )
    packed, nested = batch.pop("packed"), batch.pop("nested")
    assert [part.is_cuda for part in (*packed, nested)] == [True, False, True, True, True]
    assert [part.tolist() for part in packed] == [part.tolist() for part in expected["packed"]]
    assert [row.tolist() for row in nested.cpu().unbind()] == [[1], [1, 2]]
    for name, tensor in batch.items():
        assert (tensor.is_cuda, tensor.layout) == (True, expected[name].layout)
        assert torch.equal(tensor.cpu().to_dense(), expected[name].to_dense())
    assert batch["channels last"].is_contiguous(memory_format=torch.channels_last)


class Boxes:
    def __init__(self, samples):
        self.corners = torch.tensor(samples)

    def to(self, device):
        self.corners, self.thread = self.corners.to(device), threading.current_thread()


def test_the_drop_in_moves_an_object_by_its_own_to_and_loader_leaves_it(keep_busy):
    (boxes,) = DataLoader(range(2), 2, collate_fn=Boxes, num_workers=1, device="cuda")
    assert (boxes.corners.is_cuda, boxes.corners.tolist(), boxes.thread) == (True, [0, 1], threading.current_thread())
    (boxes,) = stoker.Loader(range(2), 2, collate=Boxes, workers=0, device="cuda")
    assert boxes.corners.is_cpu


def test_with_pin_memory_an_object_is_pinned_ahead_and_moved_without_a_wait(stand_in):
    class Pinnable(Boxes):
        def pin_memory(self):
            self.corners = self.corners.pin_memory()
            return self

        def to(self, device, non_blocking=False):
            return self.corners.to(device, non_blocking=non_blocking)

    (corners,) = DataLoader(range(2), 2, collate_fn=Pinnable, pin_memory=True, device="cuda")
    assert (stand_in.waits.copy(), corners.is_cuda, corners.tolist()) == ([], True, [0, 1])


def test_next_is_refused_during_a_capture_and_no_batch_is_lost(stand_in):
    batches, stream = iter(LOADERS["Loader"]()), torch.cuda.current_stream()
    stream.capturing = True
    with pytest.raises(stoker.StokerError, match=r"static_input\.copy_"):
        next(batches)
    stream.capturing = False
    assert train(batches) == RIGHT


@pytest.mark.gpu
def test_a_graph_is_captured_while_the_thread_pins_and_copies():
    def slowly(at):
        time.sleep(0.1)
        return np.full((at + 1) << 21, at, np.int32)  # Each size needs new blocks, of both kinds.

    static, graph = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    assert (static * 2).sum() == 0
    batches = iter(stoker.Loader(range(4), None, transform=slowly, device="cuda", workers=1))
    with torch.cuda.graph(graph):
        doubled = static * 2
        time.sleep(1)
        with pytest.raises(stoker.StokerError, match="captured"):
            next(batches)
    for at in range(4):
        static.copy_(next(batches)[:4])
        graph.replay()
        assert doubled.tolist() == [2 * at] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_subclasses_of_tensors_keep_their_type(workers):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYXY", canvas_size=(8, 8))
    jagged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    ((moved, rows),) = stoker.Loader([(boxes, jagged)], None, workers=workers, device="cuda")
    assert (moved.is_cuda, moved.canvas_size, moved.tolist()) == (True, (8, 8), [[0, 1, 2, 3]])
    assert (rows.is_cuda, [row.tolist() for row in rows.unbind()]) == (True, [[1], [1, 1]])
