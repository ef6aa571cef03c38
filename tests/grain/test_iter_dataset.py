"""A Grain IterDataset as the source of stoker.Loader, or inside a dataset of torch's."""

import itertools

import grain
import pytest
import torch
from grain import experimental

import stoker
import stoker.torch
from stoker.grain import mp_prefetch
from stoker.loader import ranks
from tests.grain.datasets import Logged
from tests.grain.test_prefetch import TWO, Forgetful, ForgetfulIterator, files, numbers
from tests.support import descendants


def head_and_state(loader, count):
    with loader:
        return [each.tolist() for each in itertools.islice(loader, count)], loader.state_dict()


def rest(loader, state):
    loader.load_state_dict(state)
    return [each.tolist() for each in loader]


def loader_of(source, workers=1):
    return stoker.Loader(source, 10, workers=workers, start="fork")


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
@pytest.mark.parametrize(("workers", "prefetched"), [(0, False), (1, False), ("auto", True)])
def test_a_resume_reads_no_skipped_record_and_the_next_epoch_is_whole(workers, prefetched, tmp_path):
    source = Logged(1000, tmp_path / "reads")
    dataset = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(0, 0))
    dataset = mp_prefetch(dataset, TWO, start="fork") if prefetched else dataset
    head, state = head_and_state(loader_of(dataset, workers), 90)
    assert not descendants()
    source.forget()
    second = loader_of(dataset, workers)
    whole = head + rest(second, state)
    assert sorted(source.reads()) == list(range(900, 1000))
    assert whole == [each.tolist() for each in second] == [list(range(at, at + 10)) for at in range(0, 1000, 10)]


def test_a_state_from_before_get_state_was_used_is_still_replayed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("stoker.integrations.grain.has_exact_state", lambda _: False)
        _, state = head_and_state(loader_of(numbers(40)), 3)
    assert state["loader"]["latest"]["0"]["replay"] == 30
    with pytest.warns(stoker.StokerWarning, match="reads its stream again"):
        assert rest(loader_of(numbers(40)), state) == [list(range(30, 40))]


class Refusing(Forgetful):
    def __iter__(self):
        return RefusingIterator()


class RefusingIterator(ForgetfulIterator):
    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        raise NotImplementedError


class Failing(Forgetful):
    def __iter__(self):
        return FailingIterator()


class FailingIterator(ForgetfulIterator):
    def get_state(self):
        return self.missing

    def set_state(self, state):
        self.count = state


@pytest.mark.parametrize(
    "dataset",
    [
        Forgetful(),
        Forgetful().map_with_index(max),
        experimental.InterleaveIterDataset([Forgetful()], cycle_length=1),
        Refusing(),
        Failing(),
        experimental.RepeatIterDataset(files(3, 3), 3),
    ],
)
def test_a_pipeline_whose_own_state_would_lose_elements_is_replayed(dataset):
    head, state = head_and_state(loader_of(dataset, 0), 1)
    with pytest.warns(stoker.StokerWarning, match="reads its stream again"):
        assert [x for batch in head + rest(loader_of(dataset, 0), state) for x in batch] == list(dataset)


def test_a_state_is_refused_by_another_pipeline():
    def shuffled(seed, count=40):
        return grain.MapDataset.range(count).seed(seed).shuffle().to_iter_dataset()

    _, state = head_and_state(loader_of(shuffled(1), 0), 2)
    assert rest(loader_of(shuffled(1).map(int), 0), state) == [each.tolist() for each in loader_of(shuffled(1), 0)][2:]
    for other in (shuffled(2), shuffled(1, 41), grain.IterDataset.mix([shuffled(1)] * 2), Holds(range(40))):
        with pytest.raises(stoker.StateError, match="Build the pipeline as it was"):
            rest(loader_of(other, 0), state)


def test_a_rank_with_a_pipeline_of_its_own_resumes_from_the_state_of_rank_0(monkeypatch):
    def loader_of_rank(rank):
        monkeypatch.setattr(ranks, "current", lambda: ranks.Shard(rank, 2))
        return stoker.Loader(numbers(60).filter(lambda x: x % (2 + rank)), 10, shard=None, workers=0)

    _, state = head_and_state(loader_of_rank(0), 2)
    assert rest(loader_of_rank(1), state) == [each.tolist() for each in loader_of_rank(1)][2:]


class Holds(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        yield from self.dataset


class Builds(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield from numbers(4).mp_prefetch(TWO)


@pytest.mark.parametrize("source", [Holds(numbers(4).mp_prefetch(TWO)), Builds()], ids=["holds", "builds"])
def test_grains_workers_are_refused_inside_a_worker(source):
    with pytest.raises(stoker.StokerError, match="num_workers=0"):
        list(stoker.torch.DataLoader(source, num_workers=1, start="fork"))


def test_stokers_workers_can_be_inside_a_worker():
    source = Holds(mp_prefetch(numbers(400), TWO, start="fork"))
    with stoker.torch.DataLoader(source, batch_size=3, num_workers=1, start="fork") as loader:
        assert next(iter(loader)).tolist() == [0, 1, 2]
        assert torch.cat(list(loader)).tolist() == list(range(400))


def test_a_timeout_around_mp_prefetch_is_refused():
    with pytest.raises(ValueError, match="pipeline with mp_prefetch"):
        stoker.Loader(Holds(numbers(4).mp_prefetch(TWO)), timeout=5)
