import copy
import dataclasses
import gc
import os
import pickle
import signal
import socket
import threading
import time
import weakref

import numpy as np
import psutil
import pytest

import stoker
from stoker.workers import services
from tests.support import leftovers, run_script, wait_until

WAYS = {
    "fork": {"workers": 2, "start": "fork"},
    "clean": {"workers": 2, "start": "clean"},
    "inline": {"workers": 0},
    "threads": {"workers": 2, "executor": "thread"},
}
every_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


class Homebound:
    """It can be neither pickled nor run in another process."""

    width = 3

    def __init__(self, function=lambda rows: rows * 2):
        self.function = function
        self.pid = os.getpid()
        self.alone = threading.Lock()
        self.rng = np.random.default_rng(0)
        self.sizes = []

    def __call__(self, rows, **named):
        assert os.getpid() == self.pid, "the model ran in another process"
        assert self.alone.acquire(blocking=False), "two calls ran at once"
        try:
            self.sizes.append(len(rows))
            return self.function(rows, **named)
        finally:
            self.alone.release()

    def encode(self, words, suffix=""):
        return self([word + suffix for word in words])[: len(words)]

    def eval(self):
        return self


def load(function, count, **options):
    with stoker.Loader(range(count), None, transform=function, **options) as loader:
        return list(loader)


@every_way
def test_workers_call_the_one_model_in_its_own_process(way):
    real = Homebound()
    model = stoker.share(real)
    # Small arrays travel in the header, and large ones in the arenas.
    results = load(lambda i: model(np.full((1 + i % 2 * 50, 1000), i)) + 1, 12, **way)
    assert [(len(each), each.min(), each.max()) for each in results] == [
        (1 + i % 2 * 50, 2 * i + 1, 2 * i + 1) for i in range(12)
    ]
    assert len(real.sizes) == 12


@every_way
def test_methods_keywords_and_attributes_are_the_models(way):
    real = Homebound()
    model = stoker.share(real)

    def use(i):
        return model.eval().encode([str(i)], suffix="!"), model.width, hasattr(model, "absent"), model.function(i)

    assert load(use, 2, **way) == [(["0!"], 3, False, 0), (["1!"], 3, False, 2)]
    with pytest.raises(AttributeError, match="Set it on the real model"):
        model.width = 4
    real.width = 4
    assert load(lambda _: model.width, 1, **way) == [4]


@every_way
def test_the_models_exception_reaches_its_caller_alone(way):
    class Odd(Exception):
        def __init__(self, row, why):
            super().__init__(f"row {row} is {why}")

    def picky(rows):
        if rows[0] == 1:
            raise KeyError(1)
        if rows[0] == 2:
            raise Odd(2, "odd")
        return rows

    model = stoker.share(Homebound(picky))

    def use(i):
        try:
            return model([i])
        except KeyError as error:
            return error.args
        except Odd as error:
            return "row 2 is odd" in str(error)

    assert load(use, 4, **way) == [[0], (1,), True, [3]]


def test_an_uncaught_exception_shows_where_the_model_raised_it():
    def divide_by_nothing(rows):
        return len(rows) / 0

    model = stoker.share(divide_by_nothing)
    with pytest.raises(ZeroDivisionError, match=r"(?s)sample 0.*in divide_by_nothing|in divide_by_nothing.*sample 0"):
        load(lambda i: model([i]), 1, workers=1)


def test_a_model_that_exits_fails_one_call_and_goes_on():
    def leave(i):
        if i == 0:
            raise SystemExit(3)
        return i

    model = stoker.share(leave)

    def use(i):
        try:
            return model(i)
        except stoker.StokerError as error:
            return "SystemExit" in str(error)

    assert load(use, 2, workers=1) == [True, 1]


@pytest.mark.parametrize("start", ["fork", "clean"])
def test_a_result_of_a_class_that_the_worker_never_saw_arrives(start):
    @dataclasses.dataclass
    class Output:
        logits: np.ndarray

    model = stoker.share(lambda i: Output(np.full(2, i)))
    assert load(lambda i: model(i).logits.tolist(), 2, workers=1, start=start) == [[0, 0], [1, 1]]


def test_what_cannot_travel_is_named_and_later_calls_work():
    model = stoker.share(lambda what: {"lock": threading.Lock()} if what == "lock" else what)

    def use(_):
        messages = []
        for argument in ("lock", [threading.Lock()]):
            with pytest.raises(stoker.NotPicklable) as caught:
                model(argument)
            messages.append(str(caught.value))
        return messages, model(5)

    [((result, argument), later)] = load(use, 1, workers=1)
    assert "result['lock'] (a lock)" in result and "(args, kwargs)[0][0][0] (a lock)" in argument
    assert later == 5


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_results_outlast_later_calls_even_if_the_model_reuses_its_buffer(executor):
    buffer = np.empty(100_000)

    def fill(i):
        buffer[:] = i
        return buffer

    model = stoker.share(fill)

    def use(i):
        kept = [model(10 * i + each) for each in range(10)]
        return [set(each[::1000].tolist()) for each in kept]

    assert load(use, 6, workers=3, executor=executor) == [[{10 * i + each} for each in range(10)] for i in range(6)]


def test_large_calls_recycle_their_memory():
    model = stoker.share(lambda rows: rows + 1)

    def use(_):
        rows = np.zeros(1 << 17)
        for _ in range(200):
            rows = model(rows)
        return rows[-1], sum(each.rss for each in psutil.Process().memory_maps() if "stoker-arena" in each.path)

    [(last, shared_bytes)] = load(use, 1, workers=1)
    assert last == 200
    assert 1 << 20 <= shared_bytes < 16 << 20


def test_a_workers_own_threads_may_call_at_once():
    model = stoker.share(Homebound())

    def use(i):
        results = {}
        threads = [threading.Thread(target=lambda n=n: results.update({n: model([i, n])})) for n in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
        return results

    assert load(use, 4, workers=2) == [{n: [i, n, i, n] for n in range(4)} for i in range(4)]


@pytest.mark.parametrize("start", ["fork", "clean"])
def test_a_worker_that_dies_in_mid_call_costs_nothing_but_a_rerun(start):
    killed = []

    def kill_the_caller_once(rows, pid):
        if rows[0] in (3, 7) and rows[0] not in killed:
            killed.append(rows[0])
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: not psutil.pid_exists(pid))
        return rows * 2  # Its arena must outlive it.

    model = stoker.share(Homebound(kill_the_caller_once))
    with pytest.warns(stoker.StokerWarning, match="died"):
        results = load(lambda i: model(np.full(50_000, i), pid=os.getpid()), 12, workers=2, start=start)
    assert sorted(killed) == [3, 7]
    assert [set(each.tolist()) for each in results] == [{2 * i} for i in range(12)]


@pytest.mark.parametrize("way", [{"workers": 4}, {"workers": 4, "executor": "thread"}], ids=["processes", "threads"])
@pytest.mark.parametrize("independent", [True, False])
def test_waiting_calls_are_merged_only_if_rows_are_independent(way, independent):
    def slow(rows):
        time.sleep(0.01)
        if 20 in rows:
            raise ValueError("twenty")
        return {"double": rows * 2, "nothing": None}

    real = Homebound(slow)
    model = stoker.share(real, **({"independent_rows": True, "max_rows": 5} if independent else {}))

    def use(i):
        try:
            return model(np.full(1 + i % 2, i))["double"].tolist()
        except ValueError:
            return "failed"

    assert load(use, 40, **way) == ["failed" if i == 20 else [2 * i] * (1 + i % 2) for i in range(40)]
    assert max(real.sizes) in ((3, 4, 5) if independent else (2,))


def test_nothing_runs_or_stays_open_while_there_are_no_workers():
    before, real = leftovers(), Homebound()
    model, alive = stoker.share(real), weakref.ref(real)
    assert model([1]) == [1, 1] and leftovers() == before
    for _ in range(2):
        with stoker.Loader(range(4), 2, transform=model.function, workers=1) as loader:
            batches = iter(loader)
            next(batches)
            assert any("StokerShare" in each for each in leftovers())
        wait_until(lambda: leftovers() == before)
    del real, model, loader, batches
    gc.collect()
    assert alive() is None


def test_closing_does_not_wait_for_a_call_and_the_next_loader_is_served():
    entered, leave = threading.Event(), threading.Event()

    def stuck_at_first(i):
        entered.set()
        assert leave.wait(60)
        return i

    model = stoker.share(stuck_at_first)
    with stoker.Loader(range(3), None, transform=model, workers=1) as loader:
        abandoned = iter(loader)
        assert entered.wait(60)
        abandoned.close()
        batches = iter(loader)
        leave.set()
        assert list(batches) == [0, 1, 2]


def test_serving_waits_for_a_fresh_fork_to_let_go_of_the_address():
    model = stoker.share(abs)
    with socket.socket(socket.AF_UNIX) as inherited:
        inherited.bind(model._client.address)
        (child := threading.Timer(0.2, inherited.close)).start()
        with services.hold():
            child.join()
            assert load(model, 2, workers=1) == [0, 1]


def test_a_models_own_generator_does_not_assign_batches_to_workers():
    with stoker.Loader(range(2), None, transform=stoker.share(Homebound()).function, workers=2) as loader:
        assert list(loader) == [0, 2]
        assert loader.state_dict() == load_state_without_a_model()


def load_state_without_a_model():
    with stoker.Loader(range(2), None, transform=lambda i: i, workers=2) as loader:
        list(loader)
        return loader.state_dict()


def test_copies_in_the_owner_lead_to_the_same_model():
    real = Homebound()
    model = stoker.share(real)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), stoker.share(model)):
        assert each.__stoker_fingerprint__() is real
    assert model.encode.__stoker_fingerprint__() == real.encode


def test_a_call_that_nobody_serves_says_so(tmp_path):
    model = stoker.share(Homebound())
    done = run_script(tmp_path, f"import pickle; pickle.loads({pickle.dumps(model)!r})([1])", check=False)
    assert f"does not answer. Its owner, process {os.getpid()}" in done.stderr


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("bert-base", {}, "not a str"),
        (None, {}, "not a NoneType"),
        (len, {"independent_rows": "yes"}, "independent_rows must"),
        (len, {"independent_rows": True, "max_rows": 0}, "max_rows must"),
        (len, {"max_rows": 8}, "without independent_rows"),
    ],
)
def test_wrong_arguments_are_refused_by_name(model, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        stoker.share(model, **options)


@every_way
def test_a_maps_workers_call_it_too(way):
    real, options = Homebound(), dict(way)
    model = stoker.share(real, independent_rows=True)
    options.update(num_proc=options.pop("workers"), batched=True, batch_size=4, progress=False)
    assert stoker.map(range(50), lambda rows: model(np.array(rows)).tolist(), **options) == list(range(0, 100, 2))
    assert sum(real.sizes) == 50


class Scale:
    def __init__(self, weight):
        self.weight = np.array(weight)

    def __call__(self, row):
        print("called")  # A counter would be part of the hash.
        return int(row * self.weight)


def test_a_maps_stored_output_is_reused_until_the_real_models_weights_change(tmp_path, capsys):
    def run(weight):
        model = stoker.share(Scale(weight))
        results = stoker.map(range(3), lambda row: model(row), output=tmp_path, num_proc=1, progress=False)
        return list(results), capsys.readouterr().out.count("called")

    assert [run(2), run(2), run(3)] == [([0, 2, 4], 3), ([0, 2, 4], 0), ([0, 3, 6], 3)]
