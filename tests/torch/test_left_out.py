"""Without num_workers the drop-in loads where torch does, and draws what it would with workers."""

import copy
import gc
import itertools
import os
import pickle
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker.torch import DataLoader
from tests.loader.resuming import Noisy, OwnGenerator

pytestmark = pytest.mark.filterwarnings("error::stoker.StokerWarning")


class Pids(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return os.getpid()


def is_inline(loader):
    with loader:
        return {pid for batch in loader for pid in batch.tolist()} == {os.getpid()}


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    "arguments", [{}, {"seeding": "worker"}, {"on_error": "skip"}, {"retries": 2}, {"reseed_generators": True}], ids=str
)
def test_it_loads_in_this_process(arguments):
    loader = DataLoader(Pids(), 2, **arguments)
    assert loader.num_workers == 0
    assert is_inline(loader)
    assert is_inline(pickle.loads(pickle.dumps(loader)))


FOR_WORKERS = {
    "persistent_workers": True,
    "prefetch_factor": 4,
    "timeout": 30,
    "worker_init_fn": int,
    "multiprocessing_context": "fork",
    "threads_per_worker": 1,
    "executor": "process",
    "start": "fork",
    "memory_limit": "4GB",
    "retries": 0,
}


@pytest.mark.parametrize("name", FOR_WORKERS)
def test_an_argument_that_concerns_workers_asks_for_them(name):
    assert not is_inline(DataLoader(Pids(), 2, **{name: FOR_WORKERS[name]}))
    if name != "persistent_workers":
        loader = DataLoader(Pids(), 2)
        setattr(loader, name, FOR_WORKERS[name])
        assert not is_inline(loader)


def test_a_count_of_zero_that_is_given_refuses_such_arguments_as_torch_does():
    with pytest.raises(ValueError, match="num_workers"):
        DataLoader(Pids(), num_workers=0, persistent_workers=True)


def test_a_generator_of_the_datasets_goes_on_from_epoch_to_epoch():
    ours, theirs = (kind(OwnGenerator(), 4) for kind in (DataLoader, data.DataLoader))
    for _ in range(3):
        assert torch.cat(list(ours))[:, 2].tolist() == torch.cat(list(theirs))[:, 2].tolist()


class Buffer(data.Dataset):
    def __init__(self):
        self.buffer, self.cache = [0], {}

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.cache[index] = self.cache.get(index, 0) + 1
        return self.buffer[-1]


def test_the_trainer_and_the_dataset_see_each_others_changes():
    dataset, seen = Buffer(), []
    for batch in DataLoader(dataset):
        seen.append(batch.item())
        dataset.buffer.append(len(seen))
    assert seen == [0, 1, 2, 3, 4]
    assert dataset.cache == dict.fromkeys(range(5), 1)


def test_batches_states_and_the_trainers_generator_are_those_of_workers():
    def run(**arguments):
        torch.manual_seed(3)
        loader, seen = DataLoader(Noisy(), 3, shuffle=True, **arguments), []
        for _ in range(2):
            batches = iter(loader)
            seen += [loader.state_dict(), torch.rand(1).item(), next(batches).tolist(), loader.state_dict()]
            seen += lists(batches)
        return seen

    assert run() == run(num_workers="auto")


def test_a_state_that_needs_workers_gets_them():
    first = DataLoader(OwnGenerator(), 2, num_workers=2, worker_init_fn=int)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        batches = iter(first)
        next(batches)
        state, resumed = first.state_dict(), DataLoader(OwnGenerator(), 2)
        resumed.load_state_dict(state)
        assert lists(resumed) == lists(batches)


class Unchecked(Noisy):
    def own(self):
        return data.get_worker_info().num_workers > 0


class UncheckedStream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, 6, info.num_workers))


@pytest.mark.parametrize("arguments", [{"shuffle": True}, {"on_error": "skip"}], ids=str)
def test_a_dataset_that_takes_a_worker_for_granted_gets_one(arguments):
    def run(**count):
        torch.manual_seed(0)
        loader = DataLoader(Unchecked(), 4, **arguments, **count)
        return lists(loader), lists(loader), torch.rand(1).item(), loader.report().skipped

    assert run() == run(num_workers="auto")


def test_so_does_a_stream_a_resumed_epoch_and_a_sampler_that_can_be_read_once():
    assert lists(DataLoader(UncheckedStream(), 3)) == [[0, 1, 2], [3, 4, 5]]
    assert [row[0][0] for row in lists(DataLoader(Unchecked(), sampler=iter([3, 1, 2])))] == [3, 1, 2]
    first, resumed = (DataLoader(Unchecked(), 4, shuffle=True) for _ in range(2))
    batches = iter(first)
    next(batches)
    resumed.load_state_dict(first.state_dict())
    assert lists(resumed) == lists(batches)


def test_an_attribute_error_that_workers_do_not_cure_is_raised_and_leaves_the_loader_inline():
    class Early(Pids):
        def __getitem__(self, index):
            return self.factor * os.getpid()

    loader = DataLoader(Early(), 2)
    with pytest.raises(AttributeError, match="factor"):
        next(iter(loader))
    loader.dataset.factor = 1
    assert is_inline(loader)
    assert is_inline(loader)


class UsedUp(data.IterableDataset):
    def __init__(self):
        self.rows = iter(range(6))

    def __iter__(self):
        for row in self.rows:
            info = data.get_worker_info()
            if row % info.num_workers == info.id:
                yield row


class Asserting(data.IterableDataset):
    def __iter__(self):
        if data.get_worker_info() is None:
            raise AssertionError
        return iter(range(6))


@pytest.mark.parametrize("kind", [UsedUp, Asserting, UncheckedStream])
def test_a_stream_that_needs_a_worker_loses_nothing_also_from_a_state_before_its_first_batch(kind):
    first, resumed = DataLoader(kind(), 3), DataLoader(kind(), 3)
    batches = iter(first)
    resumed.load_state_dict(first.state_dict())
    assert lists(batches) == lists(resumed) == [[0, 1, 2], [3, 4, 5]]


def test_a_stream_that_checks_for_its_worker_stays_here_though_reading_uses_it_up():
    class Checking(UsedUp):
        def __iter__(self):
            info = data.get_worker_info()
            return (os.getpid() for row in self.rows if info is None or row == info.id)

    assert is_inline(DataLoader(Checking(), 3))


def test_a_bad_first_sample_that_is_skipped_brings_no_workers():
    class Corrupt(Pids):
        def __getitem__(self, index):
            return (np.int64(os.getpid()) if index else None).item()

    with pytest.warns(stoker.StokerWarning, match="Skipped sample 0"):
        assert is_inline(DataLoader(Corrupt(), 2, on_error="skip"))


def test_lightnings_init_function_gives_the_seeds_that_it_gives_with_workers():
    def pl_worker_init_function(worker):
        torch.manual_seed(torch.initial_seed() + 1)
        np.random.seed(torch.initial_seed() % 1000)

    def run(**count):
        torch.manual_seed(0)
        loader = DataLoader(Noisy(), 4, worker_init_fn=pl_worker_init_function, **count)
        return lists(loader), lists(loader), torch.rand(1).item()

    assert is_inline(DataLoader(Pids(), 2, worker_init_fn=pl_worker_init_function))
    assert run() == run(num_workers=1)


class Meeting(Pids):
    """Its second batch is loaded while the main thread does something."""

    def __init__(self, draws):
        self.draws, self.inside, self.go_on = draws, threading.Event(), threading.Event()

    def __getitem__(self, index):
        if index == 1:
            self.inside.set()
            assert self.go_on.wait(20)
        return torch.rand(1) if self.draws else index


def test_a_prefetching_thread_leaves_the_trainers_draws_alone():
    dataset = Meeting(draws=False)
    batches = iter(DataLoader(dataset))
    torch.manual_seed(0)
    with ThreadPoolExecutor() as pool:
        pool.submit(list, batches)
        assert dataset.inside.wait(20)
        during = torch.rand(1)
        dataset.go_on.set()
    assert torch.equal(torch.cat([during, torch.rand(1)]), torch.rand(2, generator=torch.Generator().manual_seed(0)))


def test_two_threads_that_overlap_give_the_trainer_its_generators_back():
    datasets = [Meeting(draws=True), Meeting(draws=True)]
    iterators, loading = [iter(DataLoader(each)) for each in datasets], []
    before = torch.get_rng_state()
    with ThreadPoolExecutor() as pool:
        for dataset, batches in zip(datasets, iterators, strict=True):
            loading.append(pool.submit(list, batches))
            assert dataset.inside.wait(20)
        for dataset, future in zip(datasets, loading, strict=True):
            dataset.go_on.set()
            assert len(future.result()) == 4
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_trainer_finds_the_collector_as_it_left_it_also_after_an_error(enabled):
    batches = iter(DataLoader([1, 2, 3, 4, 5, None], 2))
    try:
        gc.enable() if enabled else gc.disable()
        assert [gc.isenabled() for _ in itertools.islice(batches, 2)] == [enabled] * 2
        with pytest.raises((TypeError, RuntimeError)):
            next(batches)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


class Slow(Pids):
    def __getitem__(self, index):
        time.sleep(0.08)
        return index


def test_a_trainer_that_waits_is_told_once_unless_it_chose_that():
    loader = DataLoader(Slow())
    with pytest.warns(stoker.StokerWarning, match=r'spent \d+% of its time.*num_workers="auto"') as said:
        assert len([*loader, *loader, *loader]) == 12
    assert len(said) == 1
    chosen = DataLoader(Slow(), num_workers=0)
    assert len([*chosen, *chosen]) == 8


class Quick(data.Dataset):
    where = staticmethod(os.getpid)  # Code that names it would be kept in workers for that alone.

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return np.array([index, self.where()])


class Caching(Quick):
    def __init__(self):
        self.cache = {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, super().__getitem__(index))


class Asking(Quick):
    def __getitem__(self, index):
        return super().__getitem__(index) * (data.get_worker_info() is not None)


class Elsewhere(Quick):
    def __init__(self, refuses=None):
        self.refuses = refuses

    def __getitem__(self, index):
        if self.where() == self.refuses:
            raise OSError
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("dataset", "goes_inline"),
    [(Elsewhere(), True), (Elsewhere(os.getpid()), False), (Caching(), False), (Asking(), False)],
    ids=["plain", "fails-inline", "caches", "asks-for-its-worker"],
)
def test_auto_gives_up_workers_for_a_quick_dataset_that_needs_none(dataset, goes_inline):
    loader, before = DataLoader(dataset, 8, num_workers="auto"), copy.deepcopy(vars(dataset))
    epochs = [torch.cat(list(loader)) for _ in range(3)]
    assert all(rows[:, 0].tolist() == list(range(64)) for rows in epochs)
    assert [os.getpid() in rows[:, 1].tolist() for rows in epochs[:2]] == [False, goes_inline]
    assert vars(dataset) == before


class Scaling(Quick):
    def __init__(self):
        self.rows = np.ones((1_000_000, 2))

    def __getitem__(self, index):
        row = self.rows[500_001 + index]
        row /= 2
        return row


def test_auto_keeps_workers_for_a_dataset_that_changes_rows_which_are_not_compared():
    loader = DataLoader(Scaling(), 8, num_workers="auto")
    assert [torch.cat(list(loader)).mean().item() for _ in range(4)] == [0.5] * 4


def halve(row):
    row /= 2
    return row


def test_so_it_does_for_a_transform_that_changes_them():
    loader = stoker.Loader(data.Subset(np.ones((1_000_000, 2)), range(500_001, 500_065)), 8, transform=halve)
    assert [np.concatenate(list(loader)).mean() for _ in range(4)] == [0.5] * 4


def test_the_seed_of_a_batch_fits_an_int64_and_gives_the_stream_of_all_its_bits():
    class Seeds(Quick):
        def __getitem__(self, index):
            whole = torch.Generator().manual_seed(torch.initial_seed() | 1 << 63)
            return torch.initial_seed(), torch.equal(torch.rand(3), torch.rand(3, generator=whole))

    assert all(seeds.dtype is torch.int64 and same.all() for seeds, same in DataLoader(Seeds()))


def test_an_iterable_that_outruns_its_length_gets_torchs_warning():
    class Longer(data.IterableDataset):
        def __iter__(self):
            return iter(range(5))

        def __len__(self):
            return 3

    for kind in (data.DataLoader, DataLoader):
        loader = kind(Longer())
        assert len(loader) == 3
        with pytest.warns(UserWarning, match="Length of IterableDataset .* was reported to be 3"):
            assert len(list(loader)) == 5


def test_the_report_has_the_threads_that_an_init_function_sets():
    loader = DataLoader(Pids(), num_workers=1, worker_init_fn=lambda _: torch.set_num_threads(24))
    assert len(list(loader)) == 4
    assert loader.report().threads_per_worker == 24
