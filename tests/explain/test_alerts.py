"""What spoils training is said once, when it happens, and the cure that is named works."""

import contextlib
import random
import sqlite3
import warnings

import albumentations
import datasets
import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker.torch import DataLoader


@contextlib.contextmanager
def alerts():
    """A function that gives the warnings so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if each.category is stoker.StokerWarning]


def codes(messages):
    return [text[1 : text.index("]")] for text in messages]


class Augmented(data.Dataset):
    def __init__(self):
        steps = [albumentations.RandomCrop(8, 8), albumentations.RandomBrightnessContrast(p=1)]
        self.transform = albumentations.Compose(steps, seed=0)
        self.image = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return self.transform(image=self.image)["image"]


class Drawing(data.Dataset):
    def __init__(self):
        self.numpy, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.python, self.torch = random.Random(0), torch.Generator().manual_seed(0)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        own = torch.rand((), generator=self.torch).item()
        return np.array([self.numpy.random(), self.legacy.random(), self.python.random(), own])


class AugmentedStream(data.IterableDataset):
    def __init__(self):
        self.rows, self.order = Augmented(), np.random.default_rng(0)

    def __iter__(self):
        info = data.get_worker_info()
        for index in self.order.permutation(16)[info.id :: info.num_workers]:
            yield index, self.rows[index]


def three_epochs(loader):
    return [np.asarray(sample).tobytes() for _ in range(3) for batch in loader for sample in batch]


@pytest.mark.parametrize("kind", [Augmented, Drawing])
def test_without_workers_every_sample_is_new_and_nothing_is_said(kind):
    with alerts() as said:
        assert len(set(three_epochs(DataLoader(kind(), 2)))) == 48
    assert said() == []


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", [Augmented, Drawing])
def test_a_generator_that_repeats_is_said_once_with_the_option(kind, workers):
    with alerts() as said:
        loader = DataLoader(kind(), 2, num_workers=workers)
        list(loader)
        assert len(said()) == workers - 1
        assert len(set(three_epochs(loader))) == 16 // workers
    assert codes(said()) == ["repeated-generator"]
    assert "reseed_generators=True" in said()[0]


@pytest.mark.parametrize("kind", [Augmented, Drawing])
@pytest.mark.parametrize("front", ["torch", "own"])
def test_reseeded_generators_give_new_samples_that_are_the_same_at_any_count(kind, front):
    def samples(workers):
        torch.manual_seed(0)
        if front == "own":
            return three_epochs(stoker.Loader(kind(), 2, workers=workers, reseed_generators=True))
        return three_epochs(DataLoader(kind(), 2, num_workers=workers, reseed_generators=True))

    with alerts() as said:
        inline = samples(0)
        assert inline == samples(2) == samples(3)
    assert len(set(inline)) == 48
    assert said() == []


def test_each_kind_of_generator_is_reseeded_and_a_state_resumes_at_another_count():
    first, second = (DataLoader(Drawing(), 2, num_workers=count, reseed_generators=True) for count in (2, 0))
    batches = iter(first)
    seen = [next(batches)]
    second.load_state_dict(state := first.state_dict())
    rest = torch.cat(list(batches))
    assert torch.equal(rest, torch.cat(list(second)))
    assert len(torch.cat([*seen, rest]).unique()) == 64
    with pytest.raises(stoker.StateError, match="reseed_generators"):
        DataLoader(Drawing(), 2).load_state_dict(state)


def test_in_a_stream_only_the_augmentations_are_reseeded():
    loader = DataLoader(AugmentedStream(), None, num_workers=2, reseed_generators=True)
    epochs = [list(loader) for _ in range(2)]
    assert all(sorted(int(index) for index, _ in rows) == list(range(16)) for rows in epochs)
    assert len({image.numpy().tobytes() for rows in epochs for _, image in rows}) == 32


def test_reseeding_reaches_every_part_of_a_long_concatenation():
    parts = data.ConcatDataset([data.Subset(Drawing(), [0]) for _ in range(100)])
    assert len(set(three_epochs(DataLoader(parts, 10, num_workers=1, reseed_generators=True)))) == 300


def test_reseeding_leaves_alone_the_order_of_a_sampler_that_shares_the_generator():
    def samples(workers):
        dataset = Drawing()
        options = {"num_workers": workers, "generator": dataset.torch, "reseed_generators": True}
        return three_epochs(DataLoader(dataset, 2, shuffle=True, **options))

    assert samples(0) == samples(1)


def test_evaluation_is_not_blamed_for_being_the_same_each_time():
    images = Augmented()
    images.transform = albumentations.Compose([albumentations.Resize(4, 4), albumentations.Normalize()])
    some = datasets.Dataset.from_dict({"id": range(99)}).to_iterable_dataset().shuffle(seed=0).take(20)
    ranked = DataLoader(range(40), 2, sampler=data.DistributedSampler(range(40), 2, 0))
    with alerts() as said:
        for loader in (DataLoader(images, 2, num_workers=2), DataLoader(some, 2)):
            assert len(list(loader)) == len(list(loader))
        with torch.no_grad():
            assert len(list(ranked)) == len(list(ranked))
    assert said() == []


def test_kept_workers_that_go_on_drawing_are_not_blamed():
    with alerts() as said, DataLoader(Drawing(), 2, num_workers=1, persistent_workers=True) as loader:
        assert len(set(three_epochs(loader))) == 48
    assert said() == []


class Whole(data.IterableDataset):
    def __iter__(self):
        return iter(range(100))


def test_a_stream_that_every_worker_repeats_is_said_after_a_few_batches():
    with alerts() as said:
        loader = DataLoader(Whole(), 4, num_workers=2)
        assert [len(said()) for _ in loader][7] == 1
        list(loader)
    assert codes(said()) == ["repeated-stream"]


@pytest.mark.parametrize("sets_it", [False, True])
@pytest.mark.parametrize("streaming", [False, True])
def test_an_epoch_that_is_never_set_is_said_early_in_the_second_pass(sets_it, streaming):
    if streaming:
        owner = datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset().shuffle(seed=0)
        loader = DataLoader(owner, 2)
    else:
        owner = data.DistributedSampler(range(400), 2, 0)
        loader = DataLoader(range(400), 2, sampler=owner)
    with alerts() as said:
        next(iter(loader))
        counts = []
        for epoch in range(3):
            owner.set_epoch(epoch * sets_it)
            counts.append([len(said()) for _ in loader][3])
    assert counts == ([0, 0, 0] if sets_it else [0, 1, 1])
    assert codes(said()) == ([] if sets_it else ["epoch-not-set"])


class Queried(data.Dataset):
    def __init__(self):
        self.database = sqlite3.connect(":memory:", check_same_thread=False)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.database.execute("select ?", (index,)).fetchone()[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_handle_that_does_not_survive_the_fork_is_said_at_the_fork(workers):
    with alerts() as said:
        loader = DataLoader(Queried(), num_workers=workers)
        batches = iter(loader)
        assert codes(said()) == ["fork-unsafe-handle"] * workers
        assert len([*batches, *loader]) == 8
    assert len(said()) == workers


def test_an_alert_that_is_made_an_error_loses_no_batch():
    loader, seen = DataLoader(Whole(), 4, num_workers=2), []
    with warnings.catch_warnings(), pytest.raises(stoker.StokerWarning):
        warnings.simplefilter("error", stoker.StokerWarning)
        for batch in loader:
            seen.append(batch)
    with alerts():
        loader.load_state_dict(loader.state_dict())
        assert len([*seen, *loader]) == 50
