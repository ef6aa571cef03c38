"""Random augmentation depends on the seed, and on neither the worker count nor timing."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

from stoker.engine.random import generators
from stoker.torch import DataLoader


class Noisy(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.normal(), torch.rand(()).item()], dtype=torch.float64)


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(5))


class OwnGenerator(Noisy):
    def __getitem__(self, index):
        return self.rng.random(), data.get_worker_info().id


SHARED = np.random.default_rng(0)


class ModuleGenerator(Noisy):
    def __getitem__(self, index):
        return SHARED.random(), data.get_worker_info().id


def epochs(dataset, seed=0, kind=DataLoader, **arguments):
    torch.manual_seed(seed)
    loader = kind(dataset, 2, **arguments)
    return [[np.asarray(batch).tolist() for batch in loader] for _ in range(2)]


def reseed(_worker, rank=0):
    np.random.seed((torch.initial_seed() + rank) % 2**32)


@pytest.mark.parametrize("workers", [1, 3, "auto"])
def test_batches_are_equal_at_any_worker_count(workers):
    assert epochs(Noisy(), shuffle=True, num_workers=workers) == epochs(Noisy(), shuffle=True, num_workers=0)


def test_persistent_workers_give_equal_batches_at_any_count_and_new_ones_each_epoch():
    one, three = (epochs(Noisy(), num_workers=count, persistent_workers=True) for count in (1, 3))
    assert one == three
    assert one[0] != one[1]


def test_no_random_number_repeats_across_samples_epochs_seeds_or_generators():
    numbers = np.array([epochs(Noisy(), seed, num_workers=0) for seed in (0, 1)])[..., 1:]
    assert len(np.unique(numbers)) == numbers.size


def test_a_stream_is_the_same_inline_and_in_one_worker():
    inline = epochs(NoisyStream(), num_workers=0)
    assert inline == epochs(NoisyStream(), num_workers=1)
    assert inline[0] != inline[1]


@pytest.mark.parametrize("dataset", [Noisy(), NoisyStream()], ids=["indexed", "streamed"])
@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_loading_leaves_the_trainers_generators_alone(dataset, workers):
    np.random.normal()
    before = generators.save(generators.global_generators())
    for _ in DataLoader(dataset, 2, num_workers=workers, generator=torch.Generator(), worker_init_fn=reseed):
        assert generators.save(generators.global_generators()) == before


def test_an_init_function_on_a_thread_does_not_reseed_the_trainer():
    before = generators.save(generators.global_generators())
    list(DataLoader(range(4), num_workers=2, executor="thread", generator=torch.Generator(), worker_init_fn=reseed))
    assert generators.save(generators.global_generators()) == before


def test_an_init_function_that_mixes_in_the_rank_changes_that_generator_at_any_count():
    def at(rank, workers):
        return np.array(epochs(Noisy(), num_workers=workers, worker_init_fn=lambda worker: reseed(worker, rank)))

    first = at(0, 1)
    assert (first == at(0, 3)).all()
    assert (first == at(1, 1)).mean(axis=(0, 1, 2)).tolist() == [1, 1, 0, 1]


def make_generator(worker):
    data.get_worker_info().dataset.rng = np.random.default_rng(worker)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("made", ["in the dataset", "by the init function", "in the module"])
def test_a_dataset_with_a_generator_of_its_own_gives_torchs_numbers(made, persistent):
    dataset = ModuleGenerator() if made == "in the module" else OwnGenerator()
    arguments = {"num_workers": 2, "persistent_workers": persistent}
    if made == "by the init function":
        arguments["worker_init_fn"] = make_generator
    elif made == "in the dataset":
        dataset.rng = np.random.default_rng(0)
    assert epochs(dataset, **arguments) == epochs(dataset, kind=data.DataLoader, **arguments)
