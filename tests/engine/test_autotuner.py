"""The controller on real workers. How well it does is measured in the benchmarks; here it must act, and safely."""

import json
import os
import random
import re
import time
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker.tuning import Controller, Decision
from tests.support import wait_until, workers


class Waiting:
    def __init__(self, length=1 << 30, seconds=0.02):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return index, random.random(), np.random.rand()


class Counting:
    def __iter__(self):
        for index in range(60):
            time.sleep(0.005)
            yield index


def load_until(batches, condition, step=0.0):
    deadline = time.monotonic() + 60
    for _ in batches:
        time.sleep(step)
        if condition():
            return
        assert time.monotonic() < deadline, "the tuner never got there"
    pytest.fail("the epoch ended first")


def scripted(monkeypatch, counts):
    """Have the controller choose the next of ``counts`` whenever it is asked."""

    def observe(self, window, limits):
        count = next(counts) if limits.fixed_workers is None else limits.fixed_workers
        count = count or int(not limits.inline_allowed)
        self.current = Decision(count, 2 * count + 1, 1, f"-> {count}")
        return self.current

    monkeypatch.setattr(Controller, "observe", observe)
    monkeypatch.setattr("stoker.engine.dispatcher.TICK_SECONDS", 0.01)


def test_waiting_on_io_grows_the_pool_in_mid_epoch_and_the_next_epoch_starts_there():
    loader = stoker.Loader(Waiting(), 2, memory_limit="2GB")
    batches = iter(loader)
    load_until(batches, lambda: loader.report().workers >= 16)
    report = loader.report()
    del batches
    assert re.match(r"\d+ -> \d+: the trainer waited \d+% of the time; .* for I/O", report.decisions[-1])
    assert loader.report().workers == report.workers
    batches = iter(loader)
    wait_until(lambda: len(workers()) == report.workers)
    assert next(batches)[0].tolist() == [0, 1]


def test_a_slow_trainer_gives_workers_back():
    loader = stoker.Loader(Waiting(seconds=0.01), 1, memory_limit="2GB")
    batches = iter(loader)
    load_until(batches, lambda: loader.report().workers >= 6)
    load_until(batches, lambda: loader.report().workers <= 2 and len(workers()) <= 2, step=0.05)
    assert any("did not wait" in decision for decision in loader.report().decisions)


def test_batches_that_cost_less_than_sending_them_are_loaded_inline():
    loader = stoker.Loader(np.broadcast_to(np.arange(4), (1 << 30, 4)), 2)
    load_until(iter(loader), lambda: loader.report().workers == 0)
    assert "-> 0: a batch takes" in loader.report().decisions[-1]


def test_epochs_shorter_than_starting_workers_are_loaded_inline():
    loader = stoker.Loader(np.arange(8), 4)
    wait_until(lambda: list(loader) and loader.report().workers == 0)
    batches = iter(loader)
    assert not workers()
    assert [batch.tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_no_change_of_count_changes_the_batches(monkeypatch, executor):
    expected = list(stoker.Loader(Waiting(600, 0), 2, shuffle=True, workers=0))
    choices = random.Random(0)
    scripted(monkeypatch, iter(lambda: choices.randrange(6), None))
    loader = stoker.Loader(Waiting(600, 0.002), 2, shuffle=True, executor=executor)
    fields = 3 if executor == "process" else 1
    np.testing.assert_equal([batch[:fields] for batch in loader], [batch[:fields] for batch in expected])
    assert len(set(loader.report().decisions)) > 3


def test_going_inline_and_back_changes_no_batch(monkeypatch):
    choices = random.Random(1)
    scripted(monkeypatch, iter(lambda: choices.choice([0, 0, 2]), None))
    loader, rows = stoker.Loader(np.arange(20_000), 4, shuffle=True), []
    for batch in loader:
        rows.append(batch)
        time.sleep(0.0001)
    assert {"-> 0", "-> 2"} <= set(loader.report().decisions)
    np.testing.assert_equal(rows, list(stoker.Loader(np.arange(20_000), 4, shuffle=True, workers=0)))


def test_user_code_never_runs_in_the_consumer(monkeypatch):
    scripted(monkeypatch, iter(lambda: 0, None))
    pids = {int(pid) for pid in stoker.Loader(range(3000), None, transform=lambda _: os.getpid())}
    assert pids and os.getpid() not in pids


def test_the_count_is_chosen_once_where_it_decides_the_batches():
    loader = stoker.Loader(Waiting(150), 1, seeding="worker")
    counts = {loader.report().workers for _ in loader}
    assert counts == {loader.state_dict()["loader"]["streams"]}


def test_an_iterable_dataset_gets_one_stream_and_the_report_says_that_more_would_help():
    from torch.utils.data import IterableDataset

    from stoker.torch import DataLoader

    loader = DataLoader(type("Stream", (Counting, IterableDataset), {})(), batch_size=None, num_workers="auto")
    assert list(loader) == list(range(60))
    assert loader.report().workers == 1
    assert "more workers would help" in loader.report().advice[0]


class Leaking(Waiting):
    def __init__(self):
        super().__init__(200, 0.02)
        self.kept = []

    def __getitem__(self, index):
        self.kept.append(np.ones(4 << 20, np.uint8))
        return *super().__getitem__(index), len(self.kept)


def test_a_worker_that_keeps_growing_is_replaced_between_tasks():
    loader = stoker.Loader(Leaking(), None, workers=1, memory_limit="200MiB")
    batches = list(loader)
    assert [batch[0] for batch in batches] == list(range(200))
    assert max(batch[-1] for batch in batches) * 4 <= 200
    assert any("private memory grew" in decision for decision in loader.report().decisions)
    assert loader.report().deaths == 0


class Hungry(Waiting):
    def __getitem__(self, index):
        if not hasattr(self, "table"):
            self.table = np.ones(60 << 20, np.uint8)
        return super().__getitem__(index)


def test_the_pool_grows_no_further_than_memory_limit_allows():
    loader, counts = stoker.Loader(Hungry(400), 1, memory_limit="300MiB"), set()
    for _ in loader:
        counts.add(loader.report().workers)
    assert 2 <= max(counts) <= 4


def test_a_loader_is_in_the_ledger_only_during_an_epoch():
    ledger = Path(os.environ["STOKER_LEDGER_DIR"])
    loader = stoker.Loader(Waiting(4), 1)
    batches = iter(loader)
    (entry,) = ledger.iterdir()
    assert json.loads(entry.read_text())["version"] == 1
    list(batches)
    assert not list(ledger.glob("*"))


@pytest.mark.parametrize("options", [{"persistent_workers": True}, {"batch_size": None}])
def test_it_stays_out_of_the_consumer_where_inline_batches_would_differ(monkeypatch, options):
    scripted(monkeypatch, iter(lambda: 0, None))
    with stoker.Loader(np.zeros((3000, 2)), **options) as loader:
        assert {loader.report().workers for _ in loader} == {1}


def test_a_trainer_that_takes_batches_in_bursts_is_still_tuned():
    loader = stoker.Loader(Waiting(seconds=0.001), 1)
    batches, windows = iter(loader), []
    observe = (controller := loader._stoker_session.engine.tuner._controller).observe
    controller.observe = lambda window, limits: windows.append(window) or observe(window, limits)
    for _ in range(4):
        assert len([next(batches) for _ in range(25)]) == 25
        time.sleep(0.4)
    assert any(window.seconds - window.waited >= 0.4 for window in windows)


def test_an_init_function_that_knows_only_so_many_workers_caps_the_pool(monkeypatch):
    from stoker.torch import DataLoader

    counts = iter([2])
    scripted(monkeypatch, iter(lambda: next(counts, 6), None))
    loader = DataLoader(Waiting(400, 0.005), worker_init_fn=lambda worker: "abc"[worker])
    batches = iter(loader)
    assert [int(next(batches)[0]) for _ in range(399)] == list(range(399))
    assert loader._stoker.session.engine.tuner._ceiling == 3


def test_a_generator_made_by_the_init_function_fixes_a_count_that_memory_does_not_decide():
    import torch

    from stoker.torch import DataLoader

    class Drawing(Waiting):
        def __getitem__(self, index):
            return self.rng.random()

    def give_generator(worker):
        torch.utils.data.get_worker_info().dataset.rng = random.Random(worker)

    def epoch(**options):
        return [float(batch) for batch in DataLoader(Drawing(20), worker_init_fn=give_generator, **options)]

    assert epoch(memory_limit="500MB") == epoch()


def test_fixed_workers_that_do_not_fit_the_limit_are_named():
    with pytest.warns(stoker.StokerWarning, match=r"3 worker\(s\) and one batch take .* use fewer workers"):
        assert len(list(stoker.Loader(Hungry(40), 1, workers=3, memory_limit="100MiB"))) == 40
