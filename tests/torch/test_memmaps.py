import random

import pytest
import torch
from tensordict import MemoryMappedTensor, TensorDict

from stoker.torch import DataLoader
from stoker.torch.memmaps import gather


@pytest.fixture
def table(tmp_path):
    fields = {
        "wide": torch.randn(500, 128),
        "half": torch.randn(500, 3, 2).bfloat16(),
        "none": torch.zeros(500, 0),
        "ids": {"row": torch.arange(500), "odd": torch.arange(500) % 2 == 1},
    }
    return TensorDict(fields, [500]).memmap_(str(tmp_path))


class Rows:
    def __init__(self, table):
        self.table = table

    def __getitem__(self, indices):
        first = self.table[indices]
        indices.reverse()
        return first, self.table[indices]


@pytest.mark.parametrize("batch_size", [None, 1])
def test_workers_give_the_rows_that_tensordict_gives(table, batch_size):
    choose = random.Random(0)
    lists = [
        choose.choices(range(500), k=300),
        choose.choices(range(-500, 500), k=300),
        choose.choices([True, False], k=500),
        [3, 1],
    ]
    original = MemoryMappedTensor.__getitem__
    loader = DataLoader(Rows(table), batch_size, sampler=lists, num_workers=1, collate_fn=lambda each: each)
    for indices, batch in zip(lists, loader, strict=True):
        for got, expected in zip(batch[0] if batch_size else batch, Rows(table)[list(indices)], strict=True):
            for key, field in expected.items(include_nested=True, leaves_only=True):
                assert type(got[key]) is type(field)
                torch.testing.assert_close(got[key], field, rtol=0, atol=0)
    assert MemoryMappedTensor.__getitem__ is original


def test_a_row_that_does_not_exist_raises_torchs_error(table):
    with pytest.raises(IndexError, match="index 500 is out of bounds"):
        list(DataLoader(Rows(table), None, sampler=[[0] * 99 + [500]], num_workers=1))


def test_only_many_valid_rows_take_the_short_cut(table):
    field, rows = table["wide"], torch.tensor([7] * 64)
    assert torch.equal(gather(field, rows, into_arena=False), field[rows])
    for item in ([7] * 63, [-1] * 64, [500] * 64, [True] * 500, [[1]] * 64):
        assert gather(field, torch.tensor(item), into_arena=False) is None


def test_a_tensordict_in_a_worker_takes_the_short_cut(table):
    def in_arena(batch):
        return not batch[0]["wide"].untyped_storage().resizable()

    assert all(DataLoader(Rows(table), None, sampler=[list(range(300))], num_workers=1, collate_fn=in_arena))
