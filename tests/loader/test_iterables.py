"""Every row of a stream comes once and unchanged after a death or a resume, or there is an error."""

import dataclasses
import io
import itertools
import os
import pickle
import random
import shutil
import signal

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
import torch
import webdataset
from datasets.distributed import split_dataset_by_node
from PIL import Image
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

import stoker
from stoker.loader import ranks
from stoker.torch import DataLoader
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore:.*(reads its stream again|It was replaced)")


def rows(batches):
    return [row for batch in batches for row in (batch["id"] if isinstance(batch, dict) else batch).tolist()]


def resumed(make, after=5):
    with make() as first, make() as second:
        seen = rows(itertools.islice(iter(first), after))
        second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
        return seen + rows(second)


def killed(make, after=5):
    with make() as loader:
        batches = iter(loader)
        seen = rows(itertools.islice(batches, after))
        os.kill(support.workers()[0].pid, signal.SIGKILL)
        return seen + rows(batches)


def unbroken(make):
    with make() as loader:
        return rows(loader)


def seeded(dataset, workers, **arguments):
    return DataLoader(dataset, 8, num_workers=workers, generator=torch.Generator().manual_seed(0), **arguments)


class Unseeded(data.IterableDataset):
    def __iter__(self):
        yield from np.random.default_rng().permutation(300)


BREAKS = pytest.mark.parametrize(("broken", "workers"), [(killed, 1), (resumed, 1), (resumed, 0)])


@BREAKS
@pytest.mark.parametrize("front", [seeded, lambda source, workers: stoker.Loader(source, 8, workers=workers)])
def test_a_stream_that_comes_in_another_order_is_refused(broken, workers, front):
    with pytest.raises(stoker.StateError, match=r"(?s)Seed whatever it shuffles.*check_replays=False"):
        broken(lambda: front(Unseeded(), workers))


def test_the_check_can_be_turned_off():
    assert len(killed(lambda: seeded(Unseeded(), 1, check_replays=False))) == 300


@pytest.mark.parametrize("front", [seeded, lambda source, workers: stoker.Loader(source, 8, shard=None, workers=0)])
def test_a_rank_may_resume_its_own_stream_from_the_state_of_another(front, monkeypatch):
    class ByRank(data.IterableDataset):
        def __iter__(self):
            return iter(range(ranks.current().rank, 64, 2))

    first, second = front(ByRank(), 0), front(ByRank(), 0)
    next(iter(first))
    state = first.state_dict()
    monkeypatch.setattr(ranks, "current", lambda: ranks.Shard(1, 1))
    second.load_state_dict(state)
    assert rows(second) == list(range(17, 64, 2))


class Holding(data.IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng()

    def __iter__(self):
        yield from self.generator.permutation(300)


class Global(data.IterableDataset):
    def __iter__(self):
        yield from random.sample(range(300), 300)


@BREAKS
def test_a_generator_that_the_stream_holds_is_set_back_for_the_replay(broken, workers):
    assert sorted(broken(lambda: seeded(Holding(), workers))) == list(range(300))


def test_so_are_the_trainers_where_the_stream_shuffles_with_those():
    assert sorted(resumed(lambda: seeded(Global(), 0, seeding="worker"))) == list(range(300))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(4):
        with webdataset.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for row in range(100 * shard, 100 * shard + 100):
                writer.write({"__key__": f"{row:04}", "cls": row})
    return str(folder / "{0..3}.tar")


@pytest.mark.parametrize("broken", [killed, resumed])
def test_webdataset_repeats_itself_if_it_is_seeded_and_is_refused_if_not(shards, broken):
    def make(seed):
        source = webdataset.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=0).shuffle(50, seed=seed)
        return seeded(source.decode().map(lambda sample: {"id": sample["cls"]}), 2)

    assert broken(lambda: make(1)) == unbroken(lambda: make(1))
    assert sorted(unbroken(lambda: make(1))) == list(range(400))
    with pytest.raises(stoker.StateError, match="WebDataset"):
        broken(lambda: make(None))


def stream():
    return datasets.Dataset.from_dict({"id": range(800)}).to_iterable_dataset(num_shards=4)


class Wrapped(data.IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


STREAMS = {
    "plain": stream,
    "shuffled": lambda: stream().shuffle(seed=0, buffer_size=100),
    "mapped": lambda: stream().shuffle(seed=0, buffer_size=100).map(dict, batched=True, batch_size=30).filter(bool),
    "wrapped": lambda: Wrapped(stream().shuffle(seed=0, buffer_size=100)),
}


@pytest.mark.parametrize(("broken", "workers"), [(killed, 2), (resumed, 2), (resumed, 0)])
@pytest.mark.parametrize("name", STREAMS)
def test_a_datasets_stream_loses_no_row(name, broken, workers):
    def make():
        return seeded(STREAMS[name](), workers)

    seen = broken(make, 11)
    assert sorted(seen) == list(range(800))
    assert seen == unbroken(make)


@pytest.mark.parametrize("after", [0, 3, 100, 101])
@pytest.mark.parametrize("arguments", [{"workers": 0}, {"workers": 1, "persistent_workers": True}], ids=str)
def test_the_pass_after_a_resumed_one_is_whole(after, arguments):
    with seeded(stream(), **arguments) as first, seeded(stream(), **arguments) as second:
        rows(first)
        seen = rows(itertools.islice(iter(first), after))
        second.load_state_dict(first.state_dict())
        assert (seen if after <= 100 else []) + rows(second) == rows(second) == list(range(800))


class CountsEpochs(Wrapped):
    epoch = 0

    def __iter__(self):
        self.inner.set_epoch(self.epoch)
        yield from self.inner
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch, "inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]
        self.inner.set_epoch(self.epoch)
        self.inner.load_state_dict(state["inner"])


@pytest.mark.filterwarnings(r"error:\[epoch-not-set")
@pytest.mark.parametrize("after", [None, 7])
@pytest.mark.parametrize("arguments", [{"workers": 0}, {"workers": 1, "persistent_workers": True}], ids=str)
def test_a_dataset_around_a_shuffled_stream_keeps_its_own_state(after, arguments):
    def make():
        return seeded(CountsEpochs(STREAMS["shuffled"]()), **arguments)

    with make() as whole, make() as first, make() as second:
        expected, seen = rows(whole) + rows(whole) + rows(whole), rows(first)
        seen += rows(itertools.islice(iter(first), after)) if after else []
        second.load_state_dict(first.state_dict())
        assert seen + rows(second) + rows(second) == expected


@dataclasses.dataclass(slots=True)
class Slotted:
    number: int


class Callable:
    def __init__(self, number):
        self.number = number

    def __call__(self):
        pass


KINDS = {
    "image": lambda number: Image.new("L", (20, 20), number),
    "slots": Slotted,
    "callable": Callable,
    "frame": lambda number: pandas.DataFrame({"a": [number], "b": ["text"]}),
    "arrow": lambda number: pyarrow.record_batch({"a": [number]}),
    "objects": lambda number: np.array([str(number)], object),
}


@pytest.mark.parametrize("name", KINDS)
def test_the_check_sees_into_samples_of_this_kind(name):
    def resume(order):
        first, second = (stoker.Loader(map(KINDS[name], each), None, workers=0) for each in ([1, 2, 3], order))
        next(iter(first))
        second.load_state_dict(first.state_dict())
        return len(list(second))

    assert resume([1, 2, 3]) == 2
    with pytest.raises(stoker.StateError):
        resume([2, 1, 3])


def test_webdataset_resumes_from_shards_that_have_moved_and_with_noise_that_is_not_seeded(shards, tmp_path):
    def make(urls):
        source = webdataset.WebDataset(urls, shardshuffle=False).decode()
        return seeded(source.map(lambda sample: {**sample, "id": sample["cls"], "noise": os.urandom(4)}), 0)

    shutil.copytree(os.path.dirname(shards), tmp_path / "moved")
    first, second = make(shards), make(str(tmp_path / "moved" / "{0..3}.tar"))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert rows(second) == list(range(8, 400))


def test_a_generator_deep_inside_a_stream_is_set_back_too():
    def make():
        inner = Holding()
        for _ in range(12):
            inner = Passing(inner)
        return seeded(inner, 0)

    class Passing(data.IterableDataset):
        __init__, __iter__ = Wrapped.__init__, Wrapped.__iter__

    assert sorted(resumed(make)) == list(range(300))


class MakesItsState(data.IterableDataset):
    def __init__(self):
        self.calls = []

    def __iter__(self):
        self.calls.append("iter")
        self.next = 0
        return self

    def __next__(self):
        self.next += 1
        if self.next > 100:
            raise StopIteration
        return self.next - 1

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.calls.append("load")
        self.next = state["next"]


class ResetsItsState(MakesItsState):
    def __init__(self):
        self.calls, self.next = [], 0


class ReadsItsState(ResetsItsState):
    def __iter__(self):
        self.left = iter(range(self.next, 100))
        return self

    def __next__(self):
        self.next += 1
        return next(self.left)


@BREAKS
@pytest.mark.parametrize("kind", [MakesItsState, ResetsItsState, ReadsItsState])
def test_a_dataset_that_is_its_own_iterator_is_resumed(kind, broken, workers):
    assert broken(lambda: seeded(kind(), workers)) == list(range(100))


@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_its_methods_are_called_as_torchdata_calls_them():
    def calls(kind):
        first, second = kind(MakesItsState(), 8), kind(MakesItsState(), 8)
        next(iter(first))
        second.load_state_dict(first.state_dict())
        assert rows(second) == list(range(8, 100))
        return first.dataset.calls, second.dataset.calls

    assert calls(DataLoader) == calls(StatefulDataLoader)


class SavesTorchsGenerator(data.IterableDataset):
    done = 0

    def __iter__(self):
        while self.done < 24:
            self.done += 1
            yield torch.randint(10**6, ())
        self.done = 0

    def state_dict(self):
        return {"done": self.done, "generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.done = state["done"]
        torch.set_rng_state(state["generator"])


@pytest.mark.parametrize("after", [0, 1, 4])
def test_a_state_that_holds_torchs_generator_gives_the_same_stream(after):
    first, second, whole = (seeded(SavesTorchsGenerator(), 0) for _ in range(3))
    seen = rows(itertools.islice(iter(first), after))
    buffer = io.BytesIO()
    torch.save(first.state_dict(), buffer)
    second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    expected = rows(whole) + rows(whole)
    assert (seen + rows(second) + rows(second))[:48] == expected


@pytest.mark.parametrize("seeding", ["batch", "worker"])
def test_so_does_one_from_before_the_first_iter(seeding):
    first, second = (DataLoader(SavesTorchsGenerator(), 8, seeding=seeding) for _ in range(2))
    before = torch.get_rng_state()
    state = first.state_dict()
    assert torch.equal(before, torch.get_rng_state())
    expected = rows(first)
    second.load_state_dict(state)
    assert rows(second) == expected != rows(second)


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(100 * self.epoch, 100 * self.epoch + 4))


@pytest.mark.parametrize("arguments", [{"workers": 0}, {"workers": 1, "persistent_workers": True}], ids=str)
def test_set_epoch_reaches_the_source_also_in_a_kept_worker_and_after_a_resume(arguments):
    with stoker.Loader(ByEpoch(), 2, **arguments) as loader, stoker.Loader(ByEpoch(), 2, **arguments) as later:
        assert rows(loader)[0] == 0
        loader.set_epoch(3)
        assert loader.source.epoch == 3
        assert next(iter(loader)).tolist() == [300, 301]
        later.load_state_dict(loader.state_dict())
        assert rows(later) == [302, 303]


def test_an_epoch_of_which_the_source_was_not_told_is_resumed_without_telling_it():
    first, second, third = (stoker.Loader(ByEpoch(), 2, workers=0) for _ in range(3))
    rows(first)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    second.set_epoch(1)
    assert rows(second) == [2, 3]
    second.set_epoch(2)
    assert rows(second) == [200, 201, 202, 203]
    third.set_epoch(1)
    with pytest.warns(stoker.StokerWarning, match="Load the state before set_epoch"):
        third.load_state_dict(first.state_dict())


def test_a_set_epoch_that_takes_more_is_left_alone():
    loader = stoker.Loader(type("Other", (ByEpoch,), {"set_epoch": lambda self, epoch, rank: None})(), 4, workers=0)
    loader.set_epoch(3)
    assert rows(loader) == [0, 1, 2, 3]


def test_more_workers_for_one_stream_get_a_warning_with_the_cure():
    with pytest.warns(stoker.StokerWarning, match="workers=4 has no effect.*get_worker_info") as said:
        loader = stoker.Loader(ByEpoch(), 2, workers=4)
        assert rows(loader) == rows(loader) == [0, 1, 2, 3]
    assert len(said) == 1


class OwnShare:
    rank, world_size = 0, 2

    def __iter__(self):
        return iter(range(self.rank, 8, self.world_size))


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_a_stream_that_is_already_split_by_rank_gets_a_warning_with_the_cure(shards):
    def web(splitter):
        source = webdataset.WebDataset(shards, shardshuffle=False, nodesplitter=splitter)
        return source.decode().map(lambda sample: sample["cls"])

    for source in (OwnShare(), split_dataset_by_node(stream(), 0, 2), web(webdataset.split_by_node)):
        with pytest.warns(stoker.StokerWarning, match="shard=None"):
            iter(stoker.Loader(source, 2, shard=(0, 2), workers=0))
        assert rows(stoker.Loader(source, 2, shard=None, workers=0))
    for source in (ByEpoch(), stream(), web(None)):
        assert rows(stoker.Loader(source, 2, shard=(0, 2), workers=0))


@pytest.mark.parametrize(("theirs", "ours"), [("collate_fn", "collate"), ("num_workers", "workers")])
def test_torchs_name_for_an_argument_is_answered_with_ours(theirs, ours):
    with pytest.raises(TypeError, match=f"{theirs}: it is called {ours} here"):
        stoker.Loader([1], **{theirs: 1})
