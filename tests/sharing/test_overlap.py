"""A shared model's copies. Tests that take ``keep_busy`` run on the stand-in, and on a real card where there is one."""

import concurrent.futures
import contextlib
import dataclasses
import gc
import os
import signal
import threading
import weakref

import numpy as np
import psutil
import pytest
import torch

import stoker
from stoker.device import cuda
from stoker.sharing import overlap, shared
from stoker.workers import services
from tests.device import stand_in as simulated
from tests.support import run_script, wait_until

WIDTH = 1 << 14
"""A row of this many floats travels in an arena, which is recycled."""


class Model(torch.nn.Module):
    def __init__(self, function=lambda rows: rows * 2, device="cuda"):
        super().__init__()
        self.register_buffer("anchor", torch.zeros(1).to(device))
        self.function, self.sizes = function, []

    def forward(self, rows, *others):
        assert rows.device == self.anchor.device
        self.sizes.append(len(rows))
        return self.function(rows, *others)


def row(value):
    return torch.full((1, WIDTH), float(value))


def values(tensor):
    assert tensor.is_cpu and not tensor.is_pinned()
    return tensor.unique().tolist()


def load(function, count, **options):
    with stoker.Loader(range(count), None, transform=function, **options) as loader:
        return list(loader)


class Gate:
    """Holds up the sender's waits for a stream, as a card does that is still at work on it."""

    def __init__(self, monkeypatch, stream):
        self.reached, self.opened = threading.Event(), threading.Event()
        synchronize = simulated.Event.synchronize

        def held(event):
            if event.stream is stream and threading.current_thread().name == "StokerShareSender":
                self.reached.set()
                assert self.opened.wait(20)
            synchronize(event)

        monkeypatch.setattr(simulated.Event, "synchronize", held)


@contextlib.contextmanager
def calls_to(real, **options):
    """Gives a function that starts a call, over a connection like a worker's, and returns its future."""
    model = stoker.share(real, **options)
    remote = shared.Shared(shared._Client(model._client.address, os.getpid(), None), ())
    with concurrent.futures.ThreadPoolExecutor(8) as pool, services.hold():
        yield lambda *arguments: pool.submit(remote, *arguments)


def side():
    return cuda.side_stream(torch.device("cuda", 0), torch.cuda.Stream)


def queue_up(call, *inputs):
    """Start each call once the one before has its input on the way."""
    futures = []
    for each in inputs:
        before = side().queued
        futures.append(call(each))
        wait_until(lambda before=before: side().queued > before)
    return futures


def test_the_next_calls_are_copied_while_the_model_computes_and_then_run_in_order(stand_in, monkeypatch):
    real, stream = Model(), torch.cuda.current_stream()
    gate = Gate(monkeypatch, stream)
    with calls_to(real) as call:
        futures = [call(row(1))]
        assert gate.reached.wait(20)
        futures += queue_up(call, row(2).repeat(2, 1), row(3).repeat(3, 1))
        side().synchronize()
        assert side().query() and not stream.query()
        assert real.sizes == [1] and not any(each.done() for each in futures)
        gate.opened.set()
        assert [values(each.result(20)) for each in futures] == [[2], [4], [6]]
    assert real.sizes == [1, 2, 3]
    assert "StokerShare" not in stand_in.waits


def test_a_result_with_attributes_beside_its_fields_is_read_before_the_next_call(stand_in):
    @dataclasses.dataclass
    class Result:
        rows: torch.Tensor

    result = Result(row(1).cuda())
    assert overlap.pending([result]) is not None
    result.first = result.rows[:, :2]
    assert overlap.pending([result]) is None


def test_a_packed_sequence_reaches_the_model_with_its_batch_sizes_on_the_cpu(keep_busy):
    with calls_to(Model(lambda _, packed: [packed.data.is_cuda, packed.batch_sizes.is_cuda])) as call:
        assert call(row(1), torch.nn.utils.rnn.pack_sequence([torch.ones(2)])).result(20) == [True, False]


def test_the_next_call_overwrites_the_models_output_while_this_ones_result_is_on_its_way(stand_in, monkeypatch):
    static, labels = torch.empty(1, WIDTH, device="cuda"), [None]

    def refill(rows, label):
        labels[0] = label
        return {"rows": static.copy_(rows), "labels": labels}

    kernels, copies = Gate(monkeypatch, torch.cuda.current_stream()), Gate(monkeypatch, side())
    with calls_to(Model(refill)) as call:
        futures = [call(row(1), "a")]
        assert kernels.reached.wait(20)
        futures += queue_up(lambda rows: call(rows, "b"), row(2))
        kernels.opened.set()
        assert copies.reached.wait(20)
        wait_until(lambda: labels == ["b"] and static.cpu().unique().tolist() == [2])
        assert not side().query() and not futures[0].done()
        copies.opened.set()
        results = [each.result(20) for each in futures]
    assert [(values(each["rows"]), each["labels"]) for each in results] == [([1], ["a"]), ([2], ["b"])]


def test_calls_that_arrive_while_the_card_computes_are_merged(stand_in, monkeypatch):
    real = Model()
    gate = Gate(monkeypatch, torch.cuda.current_stream())
    with calls_to(real, independent_rows=True) as call:
        futures = [call(row(0))]
        assert gate.reached.wait(20)
        futures += queue_up(call, *map(row, range(1, 6)))
        gate.opened.set()
        assert [values(each.result(20)) for each in futures] == [[2 * at] for at in range(6)]
    assert real.sizes == [1, 3, 2]


def test_after_a_merged_call_fails_each_runs_alone_with_its_input_unchanged(stand_in, monkeypatch):
    class Picky(Model):
        def forward(self, samples):
            rows = torch.cat([each["row"].add_(10) for each in samples])
            self.sizes.append(len(rows))
            if 13 in rows.cpu():
                raise ValueError("three")
            return rows

    real = Picky()
    gate = Gate(monkeypatch, torch.cuda.current_stream())
    with calls_to(real, independent_rows=True) as call:
        futures = [call([{"row": row(1)}])]
        assert gate.reached.wait(20)
        futures += queue_up(call, [{"row": row(2)}], [{"row": row(3)}])
        gate.opened.set()
        assert [values(each.result(20)) for each in futures[:2]] == [[11], [12]]
        assert futures[2].exception(20).args == ("three",)
    assert real.sizes == [1, 2, 1, 1]


def test_the_owners_own_call_waits_until_the_model_is_free_even_on_another_stream(stand_in, monkeypatch):
    static, stream = torch.empty(1, WIDTH, device="cuda"), torch.cuda.current_stream()
    gate, was_idle = Gate(monkeypatch, stream), []
    model = stoker.share(lambda rows: (was_idle.append(stream.query()), static.copy_(rows.cuda(non_blocking=True)))[1])
    remote = shared.Shared(shared._Client(model._client.address, os.getpid(), None), ())
    with concurrent.futures.ThreadPoolExecutor(1) as pool, services.hold():
        first = pool.submit(remote, row(1))
        assert gate.reached.wait(20)
        with torch.cuda.stream(torch.cuda.Stream()):
            model(row(2))
        gate.opened.set()
        first.result(20)
    assert was_idle == [True, True]


def test_a_call_that_was_copied_ahead_follows_a_model_that_has_moved(stand_in, monkeypatch):
    real = Model()
    gate = Gate(monkeypatch, torch.cuda.current_stream())
    with calls_to(real) as call:
        futures = [call(row(1))]
        assert gate.reached.wait(20)
        futures += queue_up(call, row(2))
        real.anchor = torch.zeros(1)
        gate.opened.set()
        assert [values(each.result(20)) for each in futures] == [[2], [4]]


@pytest.mark.parametrize("local", [False, True])
def test_a_kernels_error_reaches_the_caller_and_serving_goes_on(stand_in, local):
    errors = [RuntimeError("device-side assert triggered")]

    def kernel():
        if errors:
            raise errors.pop()

    real = Model(lambda rows: (torch.cuda.current_stream().enqueue(kernel), rows * 2)[1])
    with calls_to(real) as call:
        model = stoker.share(real) if local else lambda rows: call(rows).result(20)
        with pytest.raises(RuntimeError, match="device-side assert"):
            model(row(1))
        assert values(model(row(2))) == [4]


def test_a_failed_calls_input_is_not_freed_until_the_card_has_taken_another(stand_in):
    inputs = []
    with calls_to(Model(lambda rows, by: (inputs.append(weakref.ref(rows)), 1 / by)[1])) as call:
        assert type(call(row(1), 0).exception(20)) is ZeroDivisionError
        gc.collect()
        assert inputs[0]() is not None
        assert call(row(1), 1).result(20) == 1
        assert [each() for each in inputs] == [None, None]


def test_a_call_succeeds_without_room_for_an_early_copy_or_a_second_result(stand_in, monkeypatch):
    allocate, refusals = stand_in.allocate, iter([True, False, True])

    def scarce(like, device=None):
        if device is not None and like.numel() and next(refusals, False):
            raise torch.OutOfMemoryError
        return allocate(like, device)

    with calls_to(Model(lambda rows: rows)) as call:
        monkeypatch.setattr(stand_in, "allocate", scarce)
        assert values(call(row(1)).result(20)) == [1]
    assert next(refusals, None) is None


def test_closing_does_not_wait_for_the_card_and_the_next_loader_is_served(stand_in, monkeypatch):
    model, gate = stoker.share(Model()), Gate(monkeypatch, torch.cuda.current_stream())
    with stoker.Loader(range(3), None, transform=lambda at: model(row(at)), workers=1, start="fork") as loader:
        abandoned = iter(loader)
        assert gate.reached.wait(20)
        abandoned.close()
        batches = iter(loader)
        gate.opened.set()
        assert list(map(values, batches)) == [[0], [2], [4]]


def test_a_worker_that_dies_while_its_result_is_on_its_way_costs_a_rerun(stand_in, monkeypatch):
    pids = []
    model = stoker.share(Model(lambda rows, pid: (pids.append(pid), rows * 2)[1]))
    gate = Gate(monkeypatch, side())

    def kill():
        assert gate.reached.wait(20)
        os.kill(pids[0], signal.SIGKILL)
        wait_until(lambda: len(pids) > 1 and not psutil.pid_exists(pids[0]))
        gate.opened.set()

    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.warns(stoker.StokerWarning, match="died"):
        killing = pool.submit(kill)
        results = load(lambda at: model(row(at), os.getpid()), 3, workers=1, start="fork")
    killing.result()
    assert list(map(values, results)) == [[0], [2], [4]]


@pytest.mark.parametrize("kind", ["module", "function"])
def test_no_other_device_is_touched_and_the_models_thread_keeps_its_threads(stand_in, monkeypatch, kind):
    synchronize, counts = simulated.Event.synchronize, []
    # As the real one does, a wait starts the thread's current device.
    monkeypatch.setattr(simulated.Event, "synchronize", lambda event: (stand_in.resolve(None), synchronize(event)))
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    early = stoker.share(real := Model(device="cpu"))
    assert not stand_in.touched
    with torch.cuda.device(3):
        real.anchor = real.anchor.cuda()
        model = early if kind == "module" else stoker.share(lambda rows: real(rows.cuda()))
    assert load(lambda at: model(row(at))[0, 0].item(), 3, workers=1, start="fork") == [0, 2, 4]
    assert (stand_in.touched, counts) == ({3}, [])


def test_a_cpu_model_beside_a_card_copies_nothing(stand_in):
    stream = torch.cuda.current_stream()
    with calls_to(Model(device="cpu")) as call:
        assert values(call(row(1)).result(20)) == [2]
    assert (stand_in.streams, stream.queued, stand_in.blocks) == ([stream], 0, {})


def test_no_memory_is_held_between_calls(stand_in):
    with calls_to(real := Model()) as call:
        call(row(1)).result(20)
        kept = stand_in.block_of(real.anchor)
        wait_until(lambda: all(block.is_free or block is kept for block in stand_in.blocks.values()))


@pytest.mark.parametrize(
    ("way", "independent"),
    [({"workers": 3}, False), ({"workers": 4}, True), ({"workers": 3, "executor": "thread"}, True)],
    ids=["queued", "merged", "threads"],
)
def test_results_are_right_though_the_card_is_busy_and_the_model_reuses_its_output(keep_busy, way, independent):
    static = torch.empty(4, WIDTH, device="cuda")

    def double(rows):
        keep_busy()
        return static[: len(rows)].copy_(rows * 2), None

    model = stoker.share(Model(double), independent_rows=independent)
    assert load(lambda at: model(row(at))[0].unique().tolist(), 24, **way) == [[2 * at] for at in range(24)]


@dataclasses.dataclass
class Output:
    rows: torch.Tensor
    others: tuple


class Opaque:
    def __init__(self, rows):
        self.rows = rows


def test_arguments_and_results_keep_their_types_whichever_way_they_travel(keep_busy):
    def answer(rows, array, kind):
        keep_busy()
        assert type(array) is np.ndarray
        extra = {"constant": 1.5, "array": array, "opaque": Opaque(rows + 1)}[kind]
        return Output(rows.t(), (rows.to(torch.bfloat16), rows[:0], extra))

    rows = torch.arange(6.0).reshape(2, 3)
    with calls_to(Model(answer)) as call:
        results = [call(rows, np.ones(2), kind).result(60) for kind in ("constant", "array", "opaque")]
    for each in results:
        torch.testing.assert_close((each.rows, *each.others[:2]), (rows.t(), rows.bfloat16(), rows[:0]))
    constant, array, opaque = (each.others[2] for each in results)
    assert (constant, array.tolist(), opaque.rows.is_cpu) == (1.5, [1, 1], True)
    assert torch.equal(opaque.rows, rows + 1)


def test_the_owner_gets_a_result_that_is_not_pinned(keep_busy):
    assert values(stoker.share(Model())(row(1))) == [2]


@pytest.mark.gpu
def test_a_model_may_capture_and_replay_graphs_while_results_come_back():
    graphs = {}

    def replay(rows):
        if len(rows) not in graphs:
            graph, static = torch.cuda.CUDAGraph(), rows * 2  # This also loads the kernel before the capture.
            with torch.cuda.graph(graph):
                doubled = static * 2
            graphs[len(rows)] = graph, static, doubled
        graph, static, doubled = graphs[len(rows)]
        static.copy_(rows)
        graph.replay()
        return doubled

    model = stoker.share(Model(replay))
    # Each size needs a graph, and new blocks of both kinds.
    results = load(lambda at: model(row(at).repeat(16 << at % 6, 1)).unique().tolist(), 36, workers=3)
    assert results == [[2 * at] for at in range(36)]


@pytest.mark.gpu
def test_the_next_input_is_on_the_card_before_this_calls_kernels_end():
    launched, ended = threading.Event(), torch.cuda.Event()

    def slow_on_request(rows, cycles):
        torch.cuda._sleep(cycles)
        ended.record()
        if cycles > 1:
            launched.set()
        return rows

    large = torch.ones(64, WIDTH)
    with calls_to(Model(slow_on_request)) as call:
        for _ in range(2):  # The first use of a kernel or a pinned block may wait for the whole card.
            call(large, 1).result(60), call(row(1), 1).result(60)
        first = call(row(1), 3_000_000_000)
        assert launched.wait(60)
        before = torch.cuda.memory_allocated()
        second = call(large, 1)
        wait_until(lambda: torch.cuda.memory_allocated() > before + large.nbytes // 2)
        side().synchronize()
        assert not ended.query() and not first.done()
        assert [values(first.result(60)), values(second.result(60))] == [[1], [1]]


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["inside", "after"])
def test_a_failed_assertion_on_the_card_reaches_the_worker(tmp_path, when):
    done = run_script(
        tmp_path,
        """
        import sys, torch, stoker

        real = torch.nn.Embedding(4, 2)
        real.register_forward_pre_hook(lambda *_: torch.cuda._sleep(200_000_000))
        if sys.argv[1] == "inside":
            real.register_forward_hook(lambda *_: torch.cuda.synchronize())
        model = stoker.share(real)
        assert not torch.cuda.is_initialized()
        model.cuda()

        def use(at):
            try:
                return tuple(model(torch.tensor([at])).shape)
            except RuntimeError as error:
                return "CUDA" in str(error)

        print(list(stoker.Loader([0, 99, 1], None, transform=use, workers=1)), flush=True)
        """,
        when,
        check=False,  # torch may abort at exit, when it frees memory after such an error.
    )
    assert "[(1, 2), True, True]" in done.stdout, done.stderr
