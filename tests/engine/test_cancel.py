import time

import pytest

import stoker
from stoker.engine import supervisor
from tests.support import wait_until, workers


class Gated:
    """The first to read sample 8 waits there until the test opens the gate. Every read is logged."""

    def __init__(self, folder):
        self.log, self.reached, self.gate = folder / "log", folder / "reached", folder / "gate"

    def __len__(self):
        return 64

    def __getitem__(self, index):
        with self.log.open("a") as log:
            print(index, file=log)
        if index == 8 and not self.reached.exists():
            self.reached.touch()
            while not self.gate.exists():
                time.sleep(0.005)
        return index


def abandon_an_epoch(loader):
    next(iter(loader))
    wait_until(loader.source.reached.exists)


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_an_abandoned_epochs_tasks_stop_at_the_next_sample(tmp_path, monkeypatch, executor):
    monkeypatch.setattr(supervisor, "CANCELLED_SECONDS", 100)
    source = Gated(tmp_path)
    with stoker.Loader(source, 8, workers=1, persistent_workers=True, executor=executor) as loader:
        abandon_an_epoch(loader)
        before, batches = workers(), iter(loader)
        source.gate.touch()
        assert [int(index) for batch in batches for index in batch] == list(range(64))
        assert workers() == before
    assert source.log.read_text().split() == [str(index) for index in (*range(9), *range(64))]


def test_a_worker_stuck_in_an_abandoned_epoch_is_replaced_without_an_incident(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "CANCELLED_SECONDS", 0.1)
    with stoker.Loader(Gated(tmp_path), 8, workers=1, persistent_workers=True) as loader:
        abandon_an_epoch(loader)
        assert [int(index) for batch in loader for index in batch] == list(range(64))
        assert loader.report().incidents == []


def test_no_batch_of_an_abandoned_epoch_reaches_a_later_one():
    options = {"batch_size": 2, "shuffle": True, "transform": int}
    inline = stoker.Loader(range(64), workers=0, **options)
    with stoker.Loader(range(64), workers=2, persistent_workers=True, **options) as loader:
        for count in (1, 0, 0, 3, 31, 2, 32, 5) * 3:
            ours, expected = iter(loader), iter(inline)
            assert [next(ours).tolist() for _ in range(count)] == [next(expected).tolist() for _ in range(count)]
