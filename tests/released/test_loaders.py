"""The release's batches, bit for bit: from the start, from its saved states and from its pickles."""

import contextlib
import copy

import pytest

from tests.released.loaders import GRAIN_ITERATORS, LOADERS, PICKLED, RESUMABLE, TAKEN, epochs, resumed
from tests.released.stored import recorded, text_of, unpickled

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")  # Of replays and skipped samples.


def after_mid_epoch(name):
    _, begun, following = recorded("batches")[name]
    return [begun[TAKEN:], following]


def state_of(name, moment):
    return copy.deepcopy(recorded("states")[name][moment])


@pytest.mark.parametrize("name", LOADERS)
def test_two_epochs_have_the_same_order_and_random_numbers(name):
    with contextlib.closing(LOADERS[name]()) as loader:
        assert epochs(loader, 0, 2) == recorded("batches")[name][:2]


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_state_of_mid_epoch_gives_the_rest_and_then_the_next_epoch(name):
    with LOADERS[name]() as loader:
        loader.load_state_dict(state_of(name, "mid-epoch"))
        assert resumed(loader) == after_mid_epoch(name)


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_state_of_a_finished_epoch_gives_the_next(name):
    with LOADERS[name]() as loader:
        loader.load_state_dict(state_of(name, "finished"))
        assert epochs(loader, 1, 2) == recorded("batches")[name][1:2]


@pytest.mark.parametrize("name", GRAIN_ITERATORS)
def test_the_bytes_of_get_state_give_the_rest(name):
    with LOADERS[name]() as loader:
        iterator = iter(loader)
        iterator.set_state(state_of(name, "get_state").encode())
        assert list(map(text_of, iterator)) == after_mid_epoch(name)[0]


@pytest.mark.parametrize(("moment", "epoch"), [("fresh", 0), ("used", 1)])
@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_loader_goes_on_with_its_next_epoch(name, moment, epoch):
    with unpickled(f"loaders/{name}/{moment}") as loader:
        assert epochs(loader, epoch, epoch + 1) == [recorded("batches")[name][epoch]]


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_loader_resumes_and_can_save_the_state_that_it_had_loaded(name):
    with unpickled(f"loaders/{name}/pending") as loader, LOADERS[name]() as other:
        other.load_state_dict(loader.state_dict())
        assert resumed(loader) == after_mid_epoch(name)
        assert list(map(text_of, other)) == after_mid_epoch(name)[0]
