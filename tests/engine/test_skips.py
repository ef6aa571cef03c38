import os

import pytest

import stoker
from stoker.errors import StokerWarning, TooManyFailures

pytestmark = pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")


def unreadable():
    raise OSError("unreadable")


class Source:
    def __init__(self, length, bad, fail=unreadable):
        self.length, self.bad, self.fail = length, bad, fail

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.bad:
            self.fail()
        return index


class Batched(Source):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Stream:
    def __init__(self, *arguments):
        self.source = Source(*arguments)

    def __iter__(self):
        return map(self.source.__getitem__, range(len(self.source)))


def skipping(source, **options):
    return stoker.Loader(source, 4, on_error="skip", **{"workers": 2, **options})


def flat(batches):
    return [int(index) for batch in batches for index in batch]


@pytest.mark.parametrize("source", [Source, Batched, Stream])
@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"executor": "thread"}], ids=["process", "inline", "thread"])
def test_bad_samples_are_dropped_and_recorded_with_one_warning(source, options):
    bad = [1, 8, 9, 10, 11, 29]
    loader = skipping(source(30, bad), **options)
    with pytest.warns(StokerWarning, match="Skipped sample 1: OSError: unreadable") as caught:
        assert flat(loader) == [index for index in range(30) if index not in bad]
    assert sum(each.category is StokerWarning for each in caught) == 1
    assert loader.report().skipped == [{"sample": str(index), "error": "OSError: unreadable"} for index in bad]


@pytest.mark.parametrize("source", [Source, Batched])
@pytest.mark.parametrize("retries", [0, 2])
def test_samples_that_kill_their_worker_are_skipped(source, retries):
    loader = skipping(source(16, [5, 6], lambda: os._exit(1)), retries=retries)
    assert flat(loader) == [index for index in range(16) if index not in (5, 6)]
    assert loader.report().skipped == [
        {"sample": sample, "error": "It killed its worker (exit code 1)."} for sample in "56"
    ]


@pytest.mark.parametrize("source", [Source, Batched, Stream])
def test_a_disk_that_dies_in_mid_epoch_stops_the_loader(source):
    loader = skipping(source(100_000, range(1000, 100_000)))
    with pytest.raises(TooManyFailures, match=r"(?s)stops past 50%.*unreadable"):
        list(loader)
    assert 50 < loader.report().skips < 200


@pytest.mark.parametrize("source", [Source, Stream])
def test_a_short_epoch_that_mostly_failed_is_an_error(source):
    with pytest.raises(TooManyFailures, match="9 of this epoch's 10 samples"):
        list(skipping(source(10, range(1, 10))))


def test_half_of_the_samples_may_fail():
    assert flat(skipping(Source(400, range(0, 400, 2)))) == list(range(1, 400, 2))


def test_a_resumed_epoch_may_consist_of_one_bad_sample():
    loader = skipping(Source(9, [8]))
    batches = iter(loader)
    assert flat([next(batches), next(batches)]) == list(range(8))
    resumed = skipping(Source(9, [8]))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == []
    assert resumed.report().skips == 1


def test_a_generator_that_raises_is_no_quiet_short_epoch():
    class Generator(Stream):
        def __iter__(self):
            yield from super().__iter__()

    with pytest.raises(OSError, match="cannot be skipped"):
        list(skipping(Generator(30, [9])))


def test_a_failing_collate_is_not_skipped():
    with pytest.raises(OSError, match="collating"):
        list(skipping(Source(8, []), collate=lambda _: unreadable()))
