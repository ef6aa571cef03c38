"""The fast collate paths give way to whatever a user has registered."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from stoker.torch import DataLoader

everywhere = pytest.mark.parametrize(
    "where",
    [{"num_workers": 0}, {"num_workers": 1}, {"num_workers": 1, "executor": "thread"}],
    ids=["inline", "process", "thread"],
)


@dataclasses.dataclass
class Box:
    side: int


def pad(batch, *, collate_fn_map=None):
    return pad_sequence(list(batch), batch_first=True)


@everywhere
def test_a_registered_type_is_collated_by_its_function(where, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, Box, lambda batch, **_: Box(sum(each.side for each in batch)))
    assert list(DataLoader([{"box": Box(1)}, {"box": Box(2)}], 2, **where)) == [{"box": Box(3)}]


@everywhere
@pytest.mark.parametrize(
    "dataset",
    [[np.ones(2)] * 2, [torch.ones(2)] * 2, data.TensorDataset(torch.ones(2, 2))],
    ids=["arrays", "tensors", "columns"],
)
def test_a_replaced_tensor_entry_gets_tensors_and_arrays_alike(where, dataset, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: "mine")
    assert list(DataLoader(dataset, 2, **where)) in (["mine"], [["mine"]])


def test_a_map_copied_inside_a_worker_sends_arrays_to_its_own_tensor_entry():
    def mine(batch):
        return collate(batch, collate_fn_map={**default_collate_fn_map, torch.Tensor: lambda batch, **_: "mine"})

    assert list(DataLoader([np.ones(2)] * 2, 2, collate_fn=mine, num_workers=1)) == ["mine"]


def test_an_entry_registered_by_the_init_function_is_used():
    def register(_worker):
        default_collate_fn_map[torch.Tensor] = pad

    (batch,) = DataLoader([np.ones(1), np.ones(2)], 2, num_workers=1, worker_init_fn=register)
    assert batch.tolist() == [[1, 0], [1, 1]]


@everywhere
def test_loading_leaves_the_parents_map_as_it_was(where):
    before = dict(default_collate_fn_map)
    assert len(list(DataLoader([(np.ones(2), 1)] * 2, **where))) == 2
    assert default_collate_fn_map == before


def test_dtypes_are_promoted_inline_and_follow_the_first_sample_in_a_worker():
    samples = [torch.ones(1), torch.ones(1, dtype=torch.float64)]
    assert [next(iter(DataLoader(samples, 2, num_workers=n))).dtype for n in (0, 1)] == [torch.float64, torch.float32]


def test_gradients_flow_through_a_batch_that_is_loaded_inline():
    weights = torch.ones(4, requires_grad=True)
    for (batch,) in DataLoader(data.TensorDataset(weights), 2, num_workers=0):
        batch.sum().backward()
    assert weights.grad.tolist() == [1, 1, 1, 1]


@everywhere
def test_a_tensor_dataset_gives_torchs_rows_for_any_columns_and_indices(where):
    base = torch.arange(4 * 9000.0).view(4, 9000)
    columns = [base, base.bfloat16()[:, ::2], base[:, 0] > 0, base[:, :0], (base[:, :2] * 1j).conj()]
    arguments = {"batch_sampler": [[3, 0, 3], [-1, 0], [np.int64(1)], (2, 1)]}
    dataset = data.TensorDataset(*columns)
    for ours, theirs in zip(
        DataLoader(dataset, **arguments, **where), data.DataLoader(dataset, **arguments), strict=True
    ):
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    with pytest.raises(IndexError, match="out of bounds"):
        list(DataLoader(dataset, batch_sampler=[[0, 4]], **where))


@pytest.mark.parametrize("workers", [0, 1])
def test_array_subclasses_are_collated_as_plain_arrays(workers, tmp_path):
    mapped = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(2, 9000))
    samples = [(mapped[at], np.ma.masked_less([1, 2], 2), np.eye(2).view(np.recarray)) for at in range(2)]
    torch.testing.assert_close(next(iter(DataLoader(samples, 2, num_workers=workers))), data.default_collate(samples))


def test_conjugated_tensors_keep_their_values_in_a_worker():
    samples = [torch.full((9000,), 1j).conj()] * 2
    assert all((next(iter(DataLoader(samples, size, num_workers=1))) == -1j).all() for size in (None, 2))


def test_a_custom_collate_may_return_sparse_tensors():
    (batch,) = DataLoader([torch.eye(2).to_sparse()] * 2, 2, collate_fn=torch.stack, num_workers=1)
    assert batch.is_sparse
    assert torch.equal(batch.to_dense(), torch.eye(2).expand(2, 2, 2))
