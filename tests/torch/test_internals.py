"""Each private name of torch's that stoker uses. A failure here means that torch has changed it."""

import random

import numpy as np
import pytest
import torch
from torch.utils import data

from stoker.engine.random import generators
from stoker.torch import internals


def draws(_samples=None):
    return data.get_worker_info().seed, random.random(), np.random.rand(), torch.rand(()).item()


def test_the_collate_map_is_the_one_that_default_collate_reads(monkeypatch):
    monkeypatch.setitem(internals.collate_map, complex, lambda batch, **_: "found")
    assert data.default_collate([1j]) == "found"


def test_the_stock_collates_are_the_maps_entries():
    assert internals.collate_map[torch.Tensor] is internals.stock_tensor_collate
    assert internals.collate_map[np.ndarray] is internals.stock_array_collate
    assert internals.collate_map[int] is internals.stock_int_collate


def test_collating_with_a_map_recurses_and_hands_arrays_to_the_tensor_entry():
    entries = {**internals.collate_map, torch.Tensor: lambda batch, **_: len(batch)}
    assert internals.collate_with_map([{"x": np.ones(1)}] * 3, collate_fn_map=entries) == {"x": 3}


def test_pinning_prefers_an_objects_own_method_and_keeps_containers():
    class Custom:
        def pin_memory(self):
            return "pinned"

    assert internals.pin_memory({"x": [Custom(), "text"]}, "cuda") == {"x": ["pinned", "text"]}


def test_seeds_and_worker_info_are_those_of_a_torch_worker(monkeypatch):
    _, theirs = data.DataLoader(range(2), num_workers=2, collate_fn=draws)
    monkeypatch.setattr(internals._worker, "_worker_info", None)
    with generators.globals_preserved():
        internals.seed_like_a_worker(theirs[0] - 1, 1)
        internals.set_worker_info(1, 2, theirs[0], "dataset")
        assert draws() == tuple(theirs)
    info = data.get_worker_info()
    assert (info.id, info.num_workers, info.dataset) == (1, 2, "dataset")


def test_the_shared_seed_is_one_draw():
    expected = torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(1))
    assert internals.draw_shared_seed(torch.Generator().manual_seed(1), None) == expected


@pytest.mark.parametrize(("batch_size", "name"), [(2, "batch_sampler"), (None, "sampler")])
def test_the_index_sampler_is_the_outermost_one(batch_size, name):
    loader = data.DataLoader(range(4), batch_size)
    assert internals.index_sampler(loader) is getattr(loader, name)


def test_the_kept_iterator_is_where_torch_keeps_persistent_workers():
    loader = data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    assert internals.kept_iterator(loader) is None
    first = iter(loader)
    assert internals.kept_iterator(loader) is first
    internals.keep_iterator(loader, None)
    assert iter(loader) is not first


def test_a_subclass_with_an_iterator_of_its_own_is_recognised():
    class Own(data.DataLoader):
        def _get_iterator(self):
            return iter(["own"])

    assert list(Own(range(2))) == ["own"]
    assert internals.has_own_iterator(Own(range(2)))
    assert not internals.has_own_iterator(data.DataLoader(range(2)))
