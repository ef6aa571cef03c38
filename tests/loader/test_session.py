import copy
import pickle
import threading

import pytest

import stoker


class Rows:
    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index in self.bad:
            raise OSError("unreadable")
        return index


def resumed(source, **options):
    first = stoker.Loader(Rows(), 50, workers=0)
    next(iter(first))
    loader = stoker.Loader(source, 50, **options)
    loader.load_state_dict(first.state_dict())
    return loader


def test_a_loaded_state_outlasts_an_iter_that_fails():
    source = Rows()
    source.lock = threading.Lock()
    loader = resumed(source, workers=1, start="clean")
    with pytest.raises(stoker.NotPicklable):
        iter(loader)
    loader.start = "fork"
    assert [batch[0] for batch in loader] == [50, 100, 150]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_loaded_state_goes_with_a_copy_of_the_loader(duplicate):
    loader = duplicate(duplicate(resumed(list(range(200)), workers=0)))
    assert [batch[0] for batch in loader] == [50, 100, 150]


def test_a_rank_that_cannot_be_kept_in_step_says_so():
    loader = stoker.Loader(Rows(range(32, 56)), 16, shard=(0, 2), on_error="skip", workers=0)
    with pytest.warns(stoker.StokerWarning), pytest.raises(stoker.TooManyFailures, match="kept this rank in step"):
        list(loader)


def test_several_saved_streams_are_not_resumed_on_threads():
    from torch.utils.data import IterableDataset

    from stoker.torch import DataLoader

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(9))

    first, loader = DataLoader(Stream(), num_workers=2), DataLoader(Stream(), executor="thread")
    next(iter(first))
    loader.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="one worker"):
        iter(loader)
