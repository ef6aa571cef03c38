"""Bad samples, collates and init functions: what is raised, where, and what it says."""

import json
import threading
import traceback

import numpy as np
import pytest
import torch
from torch.utils import data

from stoker.errors import NotPicklable, StokerWarning
from stoker.torch import DataLoader

everywhere = pytest.mark.parametrize(
    "where",
    [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "executor": "thread"}],
    ids=["inline", "process", "thread"],
)


class Calling(data.Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.function(index)


class Bulk(Calling):
    def __getitems__(self, indices):
        return [self[index] for index in (range(6)[indices] if isinstance(indices, slice) else indices)]


def failing_with(error):
    def decode_sample(index):
        if index == 3:
            raise error
        return index

    return decode_sample


def shown(caught):
    return "\n".join([*traceback.format_exception(caught.value), *getattr(caught.value, "__notes__", ())])


@everywhere
@pytest.mark.parametrize("kind", [Calling, Bulk])
def test_an_exception_keeps_type_traceback_and_index_and_the_iterator_goes_on(where, kind):
    batches = iter(DataLoader(kind(failing_with(KeyError("label"))), 2, **where))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(KeyError) as caught:
        next(batches)
    assert caught.type is KeyError
    assert all(part in shown(caught) for part in ("in decode_sample\n", "label", "loading sample 3."))
    assert [batch.tolist() for batch in batches] == [[4, 5]]


def test_an_exception_that_needs_several_arguments_is_caught_as_itself_and_as_under_torch():
    with pytest.raises(json.JSONDecodeError, match="loading sample 3") as caught:
        list(DataLoader(Calling(lambda index: json.loads("[1, ?" if index == 3 else "0")), num_workers=1))
    assert isinstance(caught.value, RuntimeError)
    assert caught.value.pos == 4


def test_an_exception_class_defined_in_a_function_is_caught_as_itself():
    class Corrupt(Exception):
        pass

    with pytest.raises(Corrupt, match="bad header"):
        list(DataLoader(Calling(failing_with(Corrupt("bad header"))), num_workers=1))


@everywhere
def test_stop_iteration_from_a_sample_ends_the_loop_with_a_warning(where):
    with pytest.warns(StokerWarning, match="StopIteration"):
        assert list(DataLoader(Calling(failing_with(StopIteration())), None, **where)) == [0, 1, 2]


def test_a_failed_init_function_surfaces_at_that_workers_first_batch():
    batches = iter(DataLoader(range(4), None, num_workers=2, seeding="worker", worker_init_fn=lambda at: 1 / (1 - at)))
    assert next(batches) == 0
    with pytest.raises(ZeroDivisionError, match="starting the worker"):
        next(batches)


def test_a_failed_init_function_surfaces_under_dynamic_dispatch_too():
    with pytest.raises(ZeroDivisionError, match="starting the worker"):
        list(DataLoader(Calling(int), None, num_workers=2, worker_init_fn=lambda at: 1 / at))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_in_a_stream_names_its_position(workers):
    class Stream(data.IterableDataset):
        def __iter__(self):
            return map(failing_with(OSError(5, "bad sector")), range(6))

    with pytest.raises(OSError, match="bad sector") as caught:
        list(DataLoader(Stream(), 2, num_workers=workers))
    assert caught.value.errno == 5
    assert "loading sample 3." in shown(caught)


@everywhere
@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_a_collate_failure_names_the_field_the_samples_and_their_shapes(where, make):
    dataset = Calling(lambda index: {"label": index, "views": [make((3, 5 if index == 4 else 4))]})
    with pytest.raises(RuntimeError, match="stack expects") as caught:
        list(DataLoader(dataset, 3, **where))
    assert "['views'][0] is of shape (3, 4) in sample 3 but of shape (3, 5) in sample 4" in str(caught.value)


@pytest.mark.parametrize("value", [None, object(), np.array(["a"])], ids=["none", "object", "strings"])
def test_a_field_that_cannot_be_collated_at_all_is_named(value):
    with pytest.raises(TypeError, match=r"field \['meta'\]\[1\] of sample 0"):
        list(DataLoader(Calling(lambda index: {"x": np.ones(2), "meta": (index, value)}), 2, num_workers=0))


def test_a_failure_with_slices_for_batches_is_still_the_users_own():
    arguments = {"batch_sampler": [slice(0, 2), slice(2, 4)], "num_workers": 0}
    with pytest.raises(KeyError) as caught:
        list(DataLoader(Bulk(failing_with(KeyError())), **arguments))
    assert "slice(2, 4, None)" in shown(caught)
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Bulk(int), collate_fn=lambda _: 1 / 0, **arguments))
    with pytest.warns(StokerWarning, match="slice"):
        assert len(list(DataLoader(Bulk(failing_with(KeyError())), on_error="skip", **arguments))) == 1


@everywhere
@pytest.mark.parametrize("kind", [Calling, Bulk])
def test_skipping_drops_only_the_failing_sample(where, kind):
    with pytest.warns(StokerWarning, match="sample 3: ValueError"):
        batches = list(DataLoader(kind(failing_with(ValueError())), 3, on_error="skip", **where))
    assert [batch.tolist() for batch in batches] == [[0, 1, 2], [4, 5]]


def test_a_result_that_cannot_be_pickled_names_the_part():
    with pytest.raises(NotPicklable, match="guard"):
        list(DataLoader(Calling(lambda index: {"guard": threading.Lock()}), None, num_workers=1))


def test_a_dataset_that_cannot_be_pickled_names_the_attribute():
    dataset = Calling(int)
    dataset.guard = threading.Lock()
    with pytest.raises(NotPicklable, match=r"dataset\.guard"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="spawn"))


def test_a_timeout_is_a_runtime_error():
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Calling(lambda _: threading.Event().wait()), num_workers=1, timeout=0.2))
