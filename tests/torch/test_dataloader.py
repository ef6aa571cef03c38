"""What a program written for torch's DataLoader can observe."""

import copy
import inspect
import itertools
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker.torch
from stoker.torch import DataLoader
from tests.support import wait_until


class Calling(data.Dataset):
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Uneven(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info().id if data.get_worker_info() else 0
        return iter(range(10 * worker, 10 * worker + (5, 1, 3)[worker]))


class SizedStream(Uneven):
    def __len__(self):
        return 5


class Counting(data.Sampler):
    def __init__(self):
        self.opened, self.drawn, self.threads = 0, 0, set()

    def __iter__(self):
        self.opened += 1
        return map(self.draw, itertools.count())

    def draw(self, index):
        self.drawn += 1
        self.threads.add(threading.get_ident())
        return index


def lists(loader):
    return [batch.tolist() for batch in loader]


def test_the_signature_starts_with_torchs():
    ours, theirs = (inspect.signature(kind.__init__).parameters for kind in (DataLoader, data.DataLoader))
    assert list(ours)[: len(theirs)] == list(theirs)
    assert all(ours[name].kind == each.kind for name, each in theirs.items())
    assert [name for name, each in theirs.items() if ours[name].default != each.default] == []


@pytest.mark.parametrize("arguments", [{}, {"batch_size": None}, {"batch_sampler": [[0]]}, {"shuffle": True}])
@pytest.mark.parametrize("workers", [0, 2])
def test_attributes_are_filled_in_as_under_torch(arguments, workers):
    ours, theirs = (kind(range(4), num_workers=workers, **arguments) for kind in (DataLoader, data.DataLoader))
    assert isinstance(ours, data.DataLoader)
    for name in set(inspect.signature(data.DataLoader.__init__).parameters) - {"self", "shuffle"}:
        if name.endswith("sampler"):
            assert type(getattr(ours, name)) is type(getattr(theirs, name))
        else:
            assert getattr(ours, name) == getattr(theirs, name)


def test_auto_is_a_positive_int_that_remembers_it():
    loader = DataLoader(range(4), 2, num_workers="auto")
    assert isinstance(loader.num_workers, int)
    assert loader.num_workers > 0
    assert loader.num_workers.options.workers == "auto"
    assert lists(loader) == [[0, 1], [2, 3]]


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_on_a_device_or_with_gradients_load_inline_by_default(device):
    rows = torch.ones(4, 2, device=device, requires_grad=device == "cpu")
    for dataset in (data.Subset(data.TensorDataset(rows), range(4)), list(zip(rows))):
        loader = DataLoader(dataset, 4)
        ((batch,),) = loader
        assert (loader.num_workers, batch.device, batch.requires_grad) == (0, rows.device, rows.requires_grad)
        assert DataLoader(dataset, num_workers=2).num_workers == 2


@pytest.mark.parametrize(
    ("name", "kind", "arguments"),
    [
        ("num_workers", ValueError, {"num_workers": -1}),
        ("num_workers", ValueError, {"num_workers": "many"}),
        ("num_workers", TypeError, {"num_workers": 1.5}),
        ("num_workers", TypeError, {"workers": 2}),
        ("timeout", ValueError, {"timeout": -1}),
        ("timeout", TypeError, {"timeout": "1"}),
        ("prefetch_factor", ValueError, {"prefetch_factor": -1}),
        ("prefetch_factor", TypeError, {"prefetch_factor": 0.5}),
        ("prefetch_factor", ValueError, {"prefetch_factor": 2, "num_workers": 0}),
        ("persistent_workers", ValueError, {"persistent_workers": True, "num_workers": 0}),
        ("multiprocessing_context", ValueError, {"multiprocessing_context": "fork", "num_workers": 0}),
        ("multiprocessing_context", ValueError, {"multiprocessing_context": "spoon"}),
        ("multiprocessing_context", TypeError, {"multiprocessing_context": 3}),
        ("sampler", ValueError, {"sampler": [0], "shuffle": True}),
        ("sampler", TypeError, {"sampler": data.RandomSampler}),
        ("batch_sampler", TypeError, {"batch_sampler": 4}),
        ("batch_sampler", ValueError, {"batch_sampler": [[0]], "batch_size": 2}),
        ("batch_sampler", ValueError, {"batch_sampler": [[0]], "shuffle": True}),
        ("batch_sampler", ValueError, {"batch_sampler": [[0]], "sampler": [0]}),
        ("batch_sampler", ValueError, {"batch_sampler": [[0]], "drop_last": True}),
        ("drop_last", ValueError, {"batch_size": None, "drop_last": True}),
        ("drop_last", ValueError, {"drop_last": 1}),
        ("batch_size", ValueError, {"batch_size": 0}),
        ("batch_size", ValueError, {"batch_size": 2.0}),
        ("dataset is empty", ValueError, {"dataset": [], "shuffle": True}),
        ("shuffle", TypeError, {"dataset": data.Dataset(), "shuffle": True}),
        ("shuffle", ValueError, {"dataset": Uneven(), "shuffle": True}),
        ("sampler", ValueError, {"dataset": Uneven(), "sampler": [0]}),
        ("batch_sampler", ValueError, {"dataset": Uneven(), "batch_sampler": [[0]]}),
        ("dataset", TypeError, {"dataset": iter([0])}),
        ("dataset", TypeError, {"dataset": Calling}),
        ("collate_fn", TypeError, {"collate_fn": "pad"}),
        ("worker_init_fn", TypeError, {"worker_init_fn": 3}),
        ("generator", TypeError, {"generator": 42}),
        ("generator", TypeError, {"generator": np.random.default_rng()}),
        ("executor", ValueError, {"executor": "fibre"}),
        ("executor", ValueError, {"dataset": Uneven(), "executor": "thread", "num_workers": 2}),
        ("memory_limit", ValueError, {"memory_limit": "lots"}),
        ("bach_size", TypeError, {"bach_size": 2}),
    ],
)
def test_a_wrong_argument_fails_at_construction_and_is_named(name, kind, arguments):
    with pytest.raises(kind, match=name):
        DataLoader(**{"dataset": range(4), **arguments})


@pytest.mark.parametrize("arguments", [{"timeout": 1, "num_workers": 0}, {"prefetch_factor": 0, "num_workers": 1}])
def test_what_torch_asserts_at_iter_is_asserted_at_iter(arguments):
    loader = DataLoader(range(4), **arguments)
    with pytest.raises(AssertionError, match=next(iter(arguments))):
        iter(loader)


@pytest.mark.parametrize(
    "name", ["dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"]
)
def test_frozen_attributes_cannot_be_assigned(name):
    with pytest.raises(ValueError, match=name):
        setattr(DataLoader(range(4)), name, None)


def test_other_attributes_are_read_afresh_by_each_iterator():
    loader = DataLoader(Calling(lambda _: os.getpid(), 1), num_workers=0)
    assert lists(loader) == [[os.getpid()]]
    loader.num_workers, loader.collate_fn = 1, tuple
    assert next(iter(loader))[0] != os.getpid()
    loader.executor = "thread"
    assert list(loader) == [(os.getpid(),)]
    with pytest.raises(ValueError, match="on_error"):
        loader.on_error = "ignore"
    assert loader.on_error == "raise"


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_running_loader_keeps_the_options_and_has_its_own_workers(duplicate):
    with DataLoader(range(4), 2, num_workers=1, persistent_workers=True, retries=5) as loader:
        batches = iter(loader)
        with duplicate(loader) as other:
            assert (other.retries, other.num_workers.options.retries) == (5, 5)
            assert lists(other) == [[0, 1], [2, 3]]
        assert lists(iter(lambda: next(batches), None)) == [[0, 1], [2, 3]]


def test_a_count_with_options_sends_a_plain_torch_loader_to_the_engine():
    count = pickle.loads(pickle.dumps(stoker.torch.workers(1, on_error="skip")))
    with pytest.warns(RuntimeWarning, match="Skipped sample 0"):
        assert lists(data.DataLoader(Calling(lambda index: 6 // index, 3), 3, num_workers=count)) == [[6, 3]]


@pytest.mark.parametrize("dataset", [range(5), SizedStream()], ids=["indexed", "streamed"])
@pytest.mark.parametrize(
    ("arguments", "length"),
    [({"batch_size": 2}, 3), ({"batch_size": 2, "drop_last": True}, 2), ({"batch_size": None}, 5)],
)
def test_the_length_counts_batches(dataset, arguments, length):
    assert len(DataLoader(dataset, num_workers=3, **arguments)) == length


def test_an_iterator_has_the_samplers_length_and_an_unsized_loader_has_none():
    assert len(iter(DataLoader(range(5), 2, num_workers=0))) == 3
    for loader in (DataLoader(Uneven()), DataLoader(range(5), sampler=Counting())):
        with pytest.raises(TypeError):
            len(loader)


@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_an_empty_dataset_gives_no_batch(workers):
    assert list(DataLoader(Calling(int, 0), num_workers=workers)) == []


@pytest.mark.parametrize("workers", [0, 1])
def test_indices_may_be_any_objects(workers):
    indices = ["a", (1, "b"), [2, 3], slice(1, 2), None, 2**70, 0.5, {"k": 1}, frozenset({1})]
    loader = DataLoader(Calling(repr), 3, sampler=indices, num_workers=workers)
    assert [each for batch in loader for each in batch] == list(map(repr, indices))


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_is_called_once_and_its_result_goes_to_the_collate_as_it_is(workers):
    dataset = Calling(lambda index: "single", 3)
    dataset.__getitems__ = lambda indices: {"all": indices}
    assert list(DataLoader(dataset, 2, collate_fn=repr, num_workers=workers)) == ["{'all': [0, 1]}", "{'all': [2]}"]
    assert list(DataLoader(dataset, None, num_workers=workers)) == ["single"] * 3
    dataset.__getitems__ = None
    assert list(DataLoader(dataset, 3, num_workers=workers)) == [["single"] * 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_empty_list_of_indices_reaches_the_collate(workers):
    assert list(DataLoader(range(3), batch_sampler=[[], [1]], collate_fn=len, num_workers=workers)) == [0, 1]


@pytest.mark.parametrize(("workers", "opened", "ahead"), [(0, 1, 0), (2, 2, 6)])
def test_an_endless_sampler_is_read_on_this_thread_exactly_as_far_ahead_as_under_torch(workers, opened, ahead):
    sampler = Counting()
    extra = {"prefetch_factor": 3} if workers else {}
    batches = iter(DataLoader(Calling(int), None, sampler=sampler, num_workers=workers, **extra))
    assert (sampler.opened, sampler.drawn) == (opened, ahead)
    for index in range(10):
        assert (next(batches), sampler.drawn) == (index, ahead + index + 1)
    assert sampler.threads == {threading.get_ident()}


@pytest.mark.parametrize(
    ("drop_last", "expected"),
    [(False, [[0, 1], [10], [20, 21], [2, 3], [22], [4]]), (True, [[0, 1], [20, 21], [2, 3]])],
)
def test_streams_are_batched_apart_and_taken_in_turn(drop_last, expected):
    assert lists(DataLoader(Uneven(), 2, num_workers=3, drop_last=drop_last)) == expected


def test_auto_reads_an_iterable_as_one_stream():
    assert lists(DataLoader(Uneven(), 5)) == [[0, 1, 2, 3, 4]]


def test_a_worker_knows_its_place_and_the_very_dataset_that_it_reads():
    def look(_index):
        info = data.get_worker_info()
        named = multiprocessing.current_process().name != "MainProcess"
        return info.id, info.num_workers, info.seed == torch.initial_seed(), info.dataset is dataset, named

    dataset = Calling(look, 4)
    batches = list(DataLoader(dataset, None, num_workers=2, seeding="worker"))
    assert batches == [[index % 2, 2, True, True, True] for index in range(4)]
    assert data.get_worker_info() is None


@pytest.mark.parametrize(("persistent", "expected"), [(False, [1, 11]), (True, [1, 2])])
def test_the_parents_changes_reach_only_new_workers_and_a_workers_stay_with_it(persistent, expected):
    def count(_index):
        dataset.count += 1
        return dataset.count

    dataset, seen = Calling(count, 1), []
    with DataLoader(dataset, None, num_workers=1, persistent_workers=persistent) as loader:
        for value in (0, 10):
            dataset.count = value
            seen += loader
            assert dataset.count == value
    assert seen == expected


def test_iterators_are_independent_unless_the_workers_persist():
    loader = DataLoader(range(3), None, num_workers=1)
    assert list(zip(loader, loader, strict=True)) == [(0, 0), (1, 1), (2, 2)]
    with DataLoader(range(3), None, num_workers=1, persistent_workers=True) as loader:
        first = iter(loader)
        next(first)
        assert iter(loader) is first
        assert next(first) == 0


def test_unordered_delivery_passes_a_batch_that_is_held_up(tmp_path):
    def read(index):
        wait_until(lambda: index or (tmp_path / "go").exists())
        return index

    batches = iter(DataLoader(Calling(read), None, num_workers=2, in_order=False))
    first = next(batches)
    (tmp_path / "go").touch()
    assert first != 0
    assert sorted([first, *batches]) == list(range(6))


def test_batches_are_writable_and_outlive_the_loader():
    batches = list(DataLoader(Calling(lambda index: torch.full((9000,), index), 20), 2, num_workers=2))
    for batch in batches:
        batch += 1
    assert torch.equal(torch.cat(batches), torch.arange(1, 21)[:, None].expand(20, 9000))


def test_threads_load_in_order_in_this_process_without_worker_info():
    def read(index):
        return index, os.getpid(), threading.current_thread() is threading.main_thread(), not data.get_worker_info()

    started = []
    loader = DataLoader(Calling(read, 20), None, num_workers=3, executor="thread", worker_init_fn=started.append)
    assert list(loader) == [[index, os.getpid(), False, True] for index in range(20)]
    assert sorted(started) == [0, 1, 2]


@pytest.mark.parametrize("workers", [1, "auto"])
def test_one_thread_reads_an_iterable_epoch_after_epoch(workers):
    with DataLoader(Uneven(), 3, num_workers=workers, executor="thread", persistent_workers=True) as loader:
        assert lists(loader) == lists(loader) == [[0, 1, 2], [3, 4]]
