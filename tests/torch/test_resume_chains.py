"""Any chain of resumes of the torch drop-in equals one unbroken run."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import sampler as torchdata

from stoker.torch import DataLoader
from tests.loader import resuming
from tests.loader.resuming import SIZE, Counting, Cursor, Noisy, OwnGenerator, Stateful, StatefulIterator, Stateless
from tests.support import wait_until


class EagerShuffle:
    def __iter__(self):
        return iter(np.random.permutation(SIZE).tolist())


class LazyShuffle:
    def __iter__(self):
        yield from random.sample(range(SIZE), SIZE)


class DrawsEachIndex:
    def __iter__(self):
        for _ in range(2 * SIZE):
            yield int(torch.randint(1000, ()))


class OwnShuffle:
    def __init__(self):
        self.generator = random.Random(3)

    def __iter__(self):
        yield from self.generator.sample(range(SIZE), SIZE)


class RaggedBatches:
    def __iter__(self):
        order = torch.randperm(SIZE).tolist()
        yield from (order[:1], order[1:5], order[5:7], order[7:])


class CountsItsPasses:
    """Without a state, and moving its own ``epoch`` on."""

    epoch = 0

    def __iter__(self):
        yield from random.Random(self.epoch).sample(range(SIZE), SIZE)
        self.epoch += 1


class StatefulSampler:
    passes = at = 0

    def __iter__(self):
        for index in random.Random(self.passes).sample(range(SIZE), SIZE)[self.at :]:
            self.at += 1
            yield index
        self.passes, self.at = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "at": self.at}

    def load_state_dict(self, state):
        self.passes, self.at = state["passes"], state["at"]


class CursorSampler:
    def __iter__(self):
        return Cursor(np.random.permutation(SIZE).tolist())


def seeded():
    return torch.Generator().manual_seed(7)


def reseed(worker):
    np.random.seed(torch.initial_seed() % 2**32)


ROWS = range(SIZE)
CASES = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "drop_last": lambda: {"shuffle": True, "drop_last": True},
    "unbatched": lambda: {"shuffle": True, "batch_size": None},
    "generator": lambda: {"shuffle": True, "generator": seeded()},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1.0] * SIZE, SIZE)},
    "replacement": lambda: {"sampler": data.RandomSampler(ROWS, True, 40, seeded()), "batch_size": 8},
    "subset": lambda: {"sampler": data.SubsetRandomSampler(ROWS)},
    "distributed": lambda: {"sampler": data.DistributedSampler(ROWS, 2, 1)},
    "eager": lambda: {"sampler": EagerShuffle()},
    "lazy": lambda: {"sampler": LazyShuffle()},
    "draws_each_index": lambda: {"sampler": DrawsEachIndex()},
    "own_shuffle": lambda: {"sampler": OwnShuffle()},
    "counts_its_passes": lambda: {"sampler": CountsItsPasses()},
    "batch_sampler": lambda: {"batch_sampler": RaggedBatches(), "batch_size": 1},
    "stateful_sampler": lambda: {"sampler": StatefulSampler()},
    "stateful_sampler_whole": lambda: {"sampler": StatefulSampler(), "batch_size": None},
    "stateful_sampler_drop": lambda: {"sampler": StatefulSampler(), "drop_last": True},
    "sampler_iterator": lambda: {"sampler": CursorSampler()},
    "torchdata_random": lambda: {"sampler": torchdata.RandomSampler(ROWS)},
    "torchdata_distributed": lambda: {"sampler": torchdata.StatefulDistributedSampler(ROWS, 2, 0)},
    "torchdata_batches": lambda: {
        "batch_sampler": torchdata.BatchSampler(torchdata.RandomSampler(ROWS, generator=seeded()), 3, False),
        "batch_size": 1,
    },
    "stateless_iterable": lambda: {"kind": Stateless},
    "iterable_with_generator": lambda: {"kind": lambda log: Stateless(log, OwnGenerator)},
    "stateful_iterable": lambda: {"kind": Stateful},
    "reports_its_end": lambda: {"kind": resuming.ReportsItsEnd},
    "stateful_iterator": lambda: {"kind": StatefulIterator, "drop_last": True},
    "stateful_map": lambda: {"kind": Counting, "shuffle": True},
    "own_generator": lambda: {"kind": OwnGenerator, "shuffle": True},
    "worker_seeding": lambda: {"shuffle": True, "seeding": "worker"},
    "worker_seeding_iterable": lambda: {"kind": Stateless, "seeding": "worker"},
    "init_function": lambda: {"shuffle": True, "worker_init_fn": reseed},
}


# Without workers, torch calls no init function, and calls a batch sampler's __iter__ once instead of twice.
DIFFER_WITHOUT_WORKERS = {"init_function", "torchdata_batches"}
PERSISTENT = ["generator", "distributed", "stateful_sampler", *list(CASES)[list(CASES).index("stateless_iterable") :]]


def maker(case, log, **options):
    def make(workers):
        arguments = {"batch_size": 3, **CASES[case](), **options}
        return DataLoader(arguments.pop("kind", Noisy)(log), num_workers=workers, **arguments)

    return make


@pytest.fixture
def log(tmp_path):
    return tmp_path / "reads"


@pytest.mark.parametrize("case", CASES)
def test_a_chain_of_resumes_without_workers_equals_an_unbroken_run(case, log):
    resuming.check_chains(maker(case, log), [0], log, seed=case, chains=6)


@pytest.mark.parametrize("case", CASES)
def test_a_chain_of_resumes_at_other_worker_counts_equals_an_unbroken_run(case, log):
    counts = [2, 1] if case in DIFFER_WITHOUT_WORKERS else [2, 1, 0, 0]
    resuming.check_chains(maker(case, log), counts, log, seed=case, chains=1)


@pytest.mark.parametrize("case", PERSISTENT)
def test_a_chain_of_resumes_with_persistent_workers_equals_an_unbroken_run(case, log):
    resuming.check_chains(maker(case, log, persistent_workers=True), [2, 1], log, seed=case, chains=1, stops=2)


class HeldBack(Noisy):
    """Sample 0 waits for a file, so that later batches overtake it."""

    def __getitem__(self, index):
        if index == 0:
            wait_until(self.log.with_name("go").exists)
        return super().__getitem__(index)


@pytest.mark.parametrize("sampler", [None, Cursor])
def test_batches_delivered_out_of_order_are_neither_lost_nor_repeated(sampler, log):
    def make(workers):
        order = sampler and sampler(ROWS)
        return DataLoader(HeldBack(log), 1, sampler=order, num_workers=workers, in_order=False, prefetch_factor=4)

    resuming.seed_all(0)
    seen, state = [], {}
    for workers, count in ((2, 2), (2, 1), (1, None)):
        if count is None:
            log.with_name("go").touch()
        log.write_text("")
        delivered = {batch[0][0] for batch in seen}
        with make(workers) as loader:
            loader.load_state_dict(state)
            seen += [batch.tolist() for batch in itertools.islice(loader, count)]
            state = resuming.stored(loader.state_dict())
        assert not delivered & set(map(int, log.read_text().split()))
    resuming.seed_all(0)
    assert seen[0][0][0] != 0
    assert sorted(seen) == [batch.tolist() for batch in DataLoader(Noisy(), num_workers=0)]
