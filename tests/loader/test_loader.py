"""What ``stoker.Loader`` takes as a source, and which arguments it refuses."""

import copy
import os
import pickle

import numpy as np
import pytest

from stoker import Loader
from tests.loader.resuming import Noisy, Stateless, seed_all
from tests.support import descendants, run_script


def listed(loader):
    return [batch.tolist() for batch in loader]


class Squares:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return index * index


class InBulk(Squares):
    def __init__(self, wrap):
        self.wrap = wrap

    def __getitems__(self, indices):
        return self.wrap([-index for index in indices])


class Counter:
    def __iter__(self):
        return iter(range(5))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "source",
    [range(5), [0, 1, 2, 3, 4], np.arange(5), np.arange(10)[::2] // 2, dict(enumerate(range(5))), Counter()],
    ids=lambda source: type(source).__name__,
)
def test_anything_indexable_or_iterable_gives_its_samples_in_order_each_epoch(source, workers):
    loader = Loader(source, 2, workers=workers)
    assert listed(loader) == listed(loader) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("source", [range(5), Counter()], ids=["indexed", "iterable"])
def test_drop_last_transform_collate_and_single_samples(source):
    assert listed(Loader(source, 2, drop_last=True, workers=0)) == [[0, 1], [2, 3]]
    assert list(Loader(source, 2, transform=lambda x: x + 1, collate=sum, workers=0)) == [3, 7, 5]
    assert list(Loader(source, None, transform=str, workers=0)) == list("01234")


@pytest.mark.parametrize("source", [[], np.zeros((0, 3)), iter(())], ids=["list", "array", "iterator"])
def test_an_empty_source_gives_no_batch(source):
    assert list(Loader(source, 2, shuffle=hasattr(source, "__len__"))) == []


def test_a_memory_map_gives_plain_writable_batches(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(12.0).reshape(6, 2))
    batch = next(iter(Loader(np.load(tmp_path / "rows.npy", mmap_mode="r"), 2, workers=0)))
    assert type(batch) is np.ndarray and batch.flags.writeable and batch.tolist() == [[0, 1], [2, 3]]


def test_a_one_shot_iterator_is_read_in_this_process_and_advances():
    source = (os.getpid() for _ in range(5))
    assert next(iter(Loader(source, 2, workers=2))).tolist() == [os.getpid()] * 2
    assert not descendants()
    assert len(list(source)) == 3


@pytest.mark.parametrize("kind", [Noisy, Stateless])
def test_random_batches_depend_on_the_seed_and_the_epoch_but_not_on_the_worker_count(kind):
    def two_epochs(**options):
        loader = Loader(kind(), 4, **options)
        return listed(loader), listed(loader)

    first, second = two_epochs(workers=0)
    assert first != second
    assert two_epochs(workers=3) == (first, second)
    assert two_epochs(workers=0, seed=1)[0] != first


def test_loading_inline_leaves_the_trainers_generators_alone():
    seed_all(0)
    expected = Noisy()[0].tolist()
    seed_all(0)
    list(Loader(Noisy(), 4, shuffle=True, workers=0))
    assert Noisy()[0].tolist() == expected


def test_set_epoch_chooses_the_order_and_counting_goes_on_from_it():
    counting, told = (Loader(range(20), 20, shuffle=True) for _ in range(2))
    epochs = [listed(counting) for _ in range(3)]
    told.set_epoch(1)
    assert [listed(told), listed(told)] == epochs[1:]
    assert epochs[0] != epochs[1]


def test_a_source_that_reads_in_bulk_returns_samples_or_the_batch_itself():
    assert listed(Loader(InBulk(list), 3, transform=abs, workers=0)) == [[0, 1, 2], [3, 4]]
    assert listed(Loader(InBulk(np.array), 3, transform=abs, workers=0)) == [[0, 1, 2], [3, 4]]
    images, labels = next(iter(Loader(InBulk(lambda rows: (np.array(rows), np.ones(3))), 3, workers=0)))
    assert (images.tolist(), labels.tolist()) == ([0, -1, -2], [1, 1, 1])


def test_a_transform_is_never_applied_to_the_column_names_of_a_bulk_read():
    with pytest.raises(TypeError, match="__getitems__ returned a dict"):
        list(Loader(InBulk(lambda rows: {"x": rows}), 1, transform=str, workers=0))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_of_a_running_loader_is_independent(clone):
    with Loader(Squares(), 2, workers=1, persistent_workers=True) as loader:
        batches = iter(loader)
        next(batches)
        with clone(loader) as other:
            assert listed(other) == [[0, 1], [4, 9], [16]]
        assert listed(batches) == [[4, 9], [16]]


def test_the_length_is_the_number_of_batches_and_needs_a_sized_source():
    assert (len(Loader(range(5), 2)), len(Loader(range(5), 2, drop_last=True)), len(Loader(range(5), None))) == (
        3,
        2,
        5,
    )
    with pytest.raises(TypeError, match="Counter has none"):
        len(Loader(Counter()))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("source", each) for each in (None, 3, "data.npy", {"x": np.zeros(3)}, np.array(1.0))),
        *(("batch_size", each) for each in (0, -1, 2.0, True, "2")),
        *(("seed", each) for each in (-1, None, 0.5)),
        *(("shard", each) for each in ("yes", True, (2, 2), (-1, 2), (0, 0), (0, 1, 2), (0.0, 2))),
        *(("shuffle", each) for each in ("no", None)),
        ("drop_last", 2),
        ("pad", "no"),
        ("transform", [abs]),
        ("collate", "stack"),
        ("device", 0),
        ("device", "tpu9"),
        ("workers", -1),
        ("executor", "fibre"),
        ("memory_limit", "lots"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_wrong_argument_fails_at_construction_and_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Loader(**{"source": range(4), name: value})


def test_arguments_that_exclude_each_other_are_refused():
    with pytest.raises(ValueError, match="shuffle=True needs"):
        Loader(Counter(), shuffle=True)
    with pytest.raises(ValueError, match="timeout needs workers"):
        Loader(range(4), workers=0, timeout=1)
    with pytest.raises(ValueError, match="timeout needs executor"):
        Loader(iter(range(4)), timeout=1)


def test_loading_and_resuming_import_no_framework(tmp_path):
    source = """
        import sys, stoker
        loader = stoker.Loader([{"x": i} for i in range(4)], 2, shuffle=True, workers=1)
        loader.load_state_dict(loader.state_dict())
        print(len(list(loader)), {"torch", "jax"} & set(sys.modules))
    """
    assert run_script(tmp_path, source).stdout == "2 set()\n"
