"""``persistent_workers=True``: workers serve the next epoch only while they are fit for it."""

import numpy as np
import pytest

import stoker
from tests.support import workers


def noisy(sample):
    return int(sample) * 1000 + np.random.randint(1000)


def epoch(loader):
    return [np.asarray(batch).tolist() for batch in loader]


def pids():
    return {each.pid for each in workers()}


class Counting:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


CHANGES = [
    ("batch_size", 4),
    ("batch_size", None),
    ("seed", 5),
    ("drop_last", True),
    ("transform", abs),
    ("collate", sum),
    ("shard", (1, 2)),
    ("pad", False),
    ("workers", 2),
    ("workers", 0),
    ("executor", "thread"),
    ("seeding", "worker"),
    ("persistent_workers", False),
]


@pytest.mark.parametrize("source", [list(range(11)), Counting(11)], ids=["indexed", "iterable"])
@pytest.mark.parametrize(("name", "value"), CHANGES)
def test_an_attribute_that_is_changed_between_epochs_takes_effect(source, name, value):
    transform = abs if value == "thread" else noisy  # Threads share the global generators.
    given = {"batch_size": 3, "shard": (0, 3), "transform": transform, "workers": 1, "persistent_workers": True}
    with stoker.Loader(source, **given) as loader, stoker.Loader(source, **{**given, name: value}) as fresh:
        epoch(loader)
        setattr(loader, name, value)
        fresh.set_epoch(1)
        if name == "seeding":  # Its random numbers depend on what the worker did before.
            assert [np.floor_divide(each, 1000).tolist() for each in epoch(loader)] == [
                np.floor_divide(each, 1000).tolist() for each in epoch(fresh)
            ]
        else:
            assert epoch(loader) == epoch(fresh)


def test_single_samples_become_batches():
    with stoker.Loader(list(range(8)), None, workers=1, persistent_workers=True) as loader:
        assert epoch(loader) == list(range(8))
        loader.batch_size = 4
        assert epoch(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_another_source_gives_its_own_rows():
    with stoker.Loader(np.arange(4), 4, workers=1, persistent_workers=True) as loader:
        epoch(loader)
        loader.source = np.arange(8)
        assert epoch(loader) == [[0, 1, 2, 3], [4, 5, 6, 7]]
        loader.source = -np.arange(8)
        assert epoch(loader) == [[0, -1, -2, -3], [-4, -5, -6, -7]]


def test_a_source_that_has_grown_gives_its_new_rows():
    rows = [0, 1]
    with stoker.Loader(rows, 2, workers=1, persistent_workers=True) as loader:
        epoch(loader)
        rows += [2, 3]
        assert epoch(loader) == [[0, 1], [2, 3]]


def test_workers_stay_while_only_the_order_changes():
    with stoker.Loader(list(range(8)), 4, transform=noisy, workers=2, persistent_workers=True) as loader:
        epoch(loader)
        before, loader.shuffle = pids(), True
        rows = [each // 1000 for batch in epoch(loader) for each in batch]
        assert sorted(rows) == list(range(8)) != rows
        assert pids() == before != set()


class Drawing:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self(index)

    def __call__(self, _sample):
        return int(self.generator.integers(1 << 30))


class Endless:
    at = 0

    def __iter__(self):
        for _ in range(4):
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("source", [Drawing, Endless])
@pytest.mark.parametrize(("name", "value"), [("timeout", 30), ("seed", 1), ("transform", abs), ("workers", 0)])
def test_new_workers_go_on_where_the_source_was_in_the_old_ones(source, name, value):
    unchanged = stoker.Loader(source(), 2, workers=0)
    with stoker.Loader(source(), 2, workers=1, persistent_workers=True) as loader:
        assert epoch(loader) == epoch(unchanged)
        setattr(loader, name, value)
        assert [epoch(loader), epoch(loader)] == [epoch(unchanged), epoch(unchanged)]


@pytest.mark.parametrize(("name", "kind"), [("source", Drawing), ("source", Endless), ("transform", Drawing)])
def test_an_object_that_takes_anothers_place_starts_as_it_is(name, kind):
    with stoker.Loader(**{"source": range(4), name: kind()}, workers=1, persistent_workers=True) as loader:
        first = epoch(loader)
        setattr(loader, name, kind())
        assert epoch(loader) == first
