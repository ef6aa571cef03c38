"""The stored state of both loaders: what it promises, what is refused, and that old ones keep opening."""

import itertools
import json
import random
from pathlib import Path

import pytest
import torch

from stoker import Loader
from stoker.errors import StateError, StokerWarning
from stoker.torch import DataLoader
from tests.loader.resuming import Counting, Noisy, OwnGenerator, Stateful, Stateless, seed_all, stored
from tests.support import ROOT, run_script


def native(source, batch_size=3, workers=0, **options):
    return Loader(source, batch_size, workers=workers, **options)


def drop_in(source, batch_size=3, workers=0, **options):
    return DataLoader(source, batch_size, num_workers=workers, **options)


both = pytest.mark.parametrize("make", [native, drop_in])


def listed(loader, count=None):
    return [batch.tolist() for batch in itertools.islice(loader, count)]


def state_after(loader, count):
    with loader:
        listed(loader, count)
        return stored(loader.state_dict())


RELEASED = {
    "loader": lambda: native(Noisy(), shuffle=True, seed=5),
    "loader, stateful stream": lambda: native(Stateful()),
    "loader, own generator": lambda: native(OwnGenerator(), shuffle=True),
    "drop-in": lambda: drop_in(Noisy(), shuffle=True),
    "drop-in, generator": lambda: drop_in(Counting(), shuffle=True, generator=torch.Generator().manual_seed(5)),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_state_of_format_1_gives_the_batches_that_it_always_gave(name):
    """Users' checkpoints hold such states. If this fails, mend the code: the file must never be regenerated."""
    pinned = json.loads(Path(__file__).with_name("states_of_format_1.json").read_text())[name]
    assert pinned["state"]["stoker_state"] == 1
    loader = RELEASED[name]()
    loader.load_state_dict(pinned["state"])
    assert listed(loader) == pinned["rest of the epoch"]
    seed_all(0)
    assert listed(loader) == pinned["next epoch"]


def test_both_loaders_resume_in_a_new_process(tmp_path):
    expected = []
    for make in (native, drop_in):
        loader = make(Noisy(), shuffle=True)
        batches = iter(loader)
        next(batches)
        torch.save(loader.state_dict(), tmp_path / make.__name__)
        expected.append(listed(batches))
    source = """
        import torch, stoker, stoker.torch
        from tests.loader.resuming import Noisy

        native = stoker.Loader(Noisy(), 3, True, workers=2)
        drop_in = stoker.torch.DataLoader(Noisy(), 3, True, num_workers=2)
        native.load_state_dict(torch.load("native", weights_only=True))
        drop_in.load_state_dict(torch.load("drop_in", weights_only=True))
        print([[batch.tolist() for batch in loader] for loader in (native, drop_in)])
    """
    done = run_script(tmp_path, source, env={"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "123"})
    assert json.loads(done.stdout) == expected


@both
def test_after_the_last_batch_nothing_remains_and_after_the_end_the_next_epoch_starts(make):
    for count, remaining in ((4, 0), (None, 4)):
        loader = make(range(11))
        loader.load_state_dict(state_after(make(range(11)), count))
        assert [len(listed(loader)), len(listed(loader))] == [remaining, 4]


@both
def test_an_empty_state_starts_afresh(make):
    loader = make(range(11))
    loader.load_state_dict(state_after(make(range(11)), 2))
    loader.load_state_dict({})
    assert len(listed(loader)) == 4


@both
def test_a_state_that_is_loaded_is_saved_again_unchanged_and_can_be_used_twice(make):
    state = state_after(make(Counting(), shuffle=True), 2)
    loader = make(Counting(), shuffle=True)
    loader.load_state_dict(state)
    assert stored(loader.state_dict()) == state
    first = listed(loader)
    loader.load_state_dict(state)
    assert listed(loader) == first


@both
def test_a_batch_that_failed_is_loaded_again_by_a_resume(make):
    loader = make([0, 1, 2, None], 2)
    with pytest.raises((TypeError, RuntimeError), match="sample 3"):
        listed(loader)
    mended = make([0, 1, 2, 3], 2)
    mended.load_state_dict(loader.state_dict())
    assert listed(mended) == [[2, 3]]


@both
@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("dataset length", {"source": range(12)}),
        ("batch size", {"batch_size": 4}),
        ("shuffle", {"shuffle": True}),
        ("seeding", {"seeding": "worker"}),
    ],
)
def test_a_state_of_another_loader_is_refused_by_name(make, name, changed):
    with pytest.raises(StateError, match=f"saved with {name}"):
        make(**{"source": range(11), **changed}).load_state_dict(state_after(make(range(11)), 1))


def test_a_state_of_the_other_kind_of_loader_is_refused():
    with pytest.raises(StateError, match="loader type"):
        native(range(11)).load_state_dict(drop_in(range(11)).state_dict())


@both
def test_a_damaged_or_later_state_is_refused_and_changes_nothing(make):
    state = state_after(make(Counting()), 1)
    damaged = [None, [], "state", {"batches": 1}, {**state, "user": {}}, {**state, "loader": None}]
    damaged += [{**state, "stoker_state": version} for version in (0, "1")]
    damaged += [{key: value for key, value in state.items() if key != lost} for lost in state]
    damaged += [{**state, "loader": {**state["loader"], field: 77}} for field in state["loader"]]
    loader = make(Counting())
    for each in damaged:
        with pytest.raises(StateError, match="damaged"):
            loader.load_state_dict(each)
    with pytest.raises(StateError, match=r"format version 2.*Upgrade"):
        loader.load_state_dict({**state, "stoker_state": 2})
    assert len(listed(loader)) == 4


@both
def test_an_iterable_without_a_state_is_replayed_with_a_warning(make):
    loader = make(Stateless())
    loader.load_state_dict(state_after(make(Stateless()), 3))
    with pytest.warns(StokerWarning, match="reads its stream again"):
        assert [sample[0] for batch in listed(loader) for sample in batch] == [9, 10]


class Shorter(Stateless):
    def __iter__(self):
        return itertools.islice(super().__iter__(), 4)


@both
@pytest.mark.filterwarnings("ignore:.*reads its stream again")
def test_a_stream_that_ends_before_the_saved_point_is_an_error(make):
    loader = make(Shorter())
    loader.load_state_dict(state_after(make(Stateless()), 3))
    with pytest.raises(StateError, match="ended after 4 samples"):
        listed(loader)


def test_the_saved_number_of_streams_is_kept_with_a_warning():
    with drop_in(Stateful(), workers=1) as loader:
        loader.load_state_dict(state_after(drop_in(Stateful(), workers=2), 1))
        with pytest.warns(StokerWarning, match="keeps 2 in place of 1"):
            assert [batch[0][0] for batch in listed(loader)] == [100, 3, 103, 6, 106, 9]


class Unrepeatable:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**9), 11))


def test_a_sampler_that_cannot_repeat_its_order_is_warned_about():
    loader = drop_in(range(10**9), sampler=Unrepeatable())
    loader.load_state_dict(state_after(drop_in(range(10**9), sampler=Unrepeatable()), 1))
    with pytest.warns(StokerWarning, match="did not repeat the order"):
        assert len(listed(loader)) == 3


def test_a_resume_deep_in_a_huge_epoch_needs_a_small_state_and_no_index_array():
    def make():
        return native(range(10**15), 2, shuffle=True, shard=(0, 10**14))

    loader = make()
    batches = iter(loader)
    listed(batches, 3)
    text = json.dumps(loader.state_dict())
    resumed = make()
    resumed.load_state_dict(json.loads(text))
    assert len(text) < 1000
    assert listed(resumed) == listed(batches) != []


def test_set_epoch_keeps_a_state_of_that_epoch_and_drops_one_of_another():
    first = native(range(11), shuffle=True)
    first.set_epoch(3)
    state = state_after(first, 1)
    for epoch, remaining in ((3, 3), (4, 4)):
        loader = native(range(11), shuffle=True)
        loader.load_state_dict(state)
        loader.set_epoch(epoch)
        assert len(listed(loader)) == remaining
