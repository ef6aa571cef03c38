"""Batches that are made a column at a time equal those that torch stacks from rows."""

import datasets
import numpy as np
import pytest
import torch
from torch.utils import data

from stoker.torch import DataLoader, gathering

ROWS = 300


def plain(batch):
    if isinstance(batch, torch.Tensor):
        return type(batch), batch.dtype, batch.shape, batch.is_contiguous(), batch.nan_to_num(-1).tolist()
    if isinstance(batch, dict):
        return type(batch), [(name, plain(part)) for name, part in batch.items()]
    return (type(batch), [plain(part) for part in batch]) if isinstance(batch, (list, tuple)) else batch


def outcomes(loader):
    found, batches = [], iter(loader)
    for _ in range(len(loader)):
        try:
            found.append(plain(next(batches)))
        except Exception as error:
            found.append(type(error))
    return found


def assert_like_torch(dataset, workers=0, odd=([-1, 0], [1, 10**6], [True, False])):
    order = [*np.random.default_rng(0).permutation(len(dataset))[:90].reshape(-1, 9).tolist(), *odd, [2, 2]]
    ours, theirs = (kind(dataset, batch_sampler=order, num_workers=workers) for kind in (DataLoader, data.DataLoader))
    assert outcomes(ours) == outcomes(theirs)


class Pair(data.Dataset):
    def __init__(self, x=None, transform=None):
        self.x = torch.rand(ROWS, 2, 3) if x is None else x
        self.y, self.transform = np.arange(ROWS, dtype=np.int32), transform

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Named(Pair):
    def __getitem__(self, index):
        """With a docstring."""
        image = self.x[index]
        if self.transform:
            image = self.transform(image)
        return {"image": image, "label": self.y[index]}


class Alone(Pair):
    def __getitem__(self, index):
        return self.x[index]


class Shifted(Pair):
    def __getitem__(self, index):
        return self.x[index - 1], self.y[index]


class Chosen(Pair):
    def __getitem__(self, index):
        return (self.x[index], self.y[index]) if self.y[index] else (self.x[index], self.x[index])


class Computed(Pair):
    x = property(lambda self: vars(self)["x"] * 2, lambda self, value: vars(self).update(x=value))


class Converted(Pair):
    def __getitem__(self, index):
        return self.x[index].double(), self.y[index]


CASES = {
    "pair": (Pair, True),
    "dict": (Named, True),
    "alone": (Alone, True),
    "arrays": (lambda: Pair(np.random.rand(ROWS, 5000)), True),
    "strided": (lambda: Pair(torch.rand(3, ROWS).T), True),
    "split": (lambda: data.random_split(Pair(), [200, 100])[0], True),
    "tensors": (lambda: data.Subset(data.TensorDataset(torch.rand(ROWS, 2)), range(50, 250)), True),
    "transform": (lambda: Named(transform=torch.neg), False),
    "shifted": (Shifted, False),
    "branches": (Chosen, False),
    "property": (Computed, False),
    "method": (Converted, False),
    "list": (lambda: Pair([str(row) for row in range(ROWS)]), False),
    "channels-last": (lambda: Pair(torch.rand(ROWS, 4, 4, 3).permute(0, 3, 1, 2)), False),
}


@pytest.mark.parametrize("name", CASES)
def test_a_dataset_is_gathered_only_if_it_does_nothing_but_index(name):
    make, gathered = CASES[name]
    assert (gathering.gather_for(make()) is not None) == gathered
    assert_like_torch(make())


def test_workers_gather_too():
    assert_like_torch(Pair(torch.rand(ROWS, 5000)), workers=1)


def test_attributes_that_the_trainer_sets_in_mid_epoch_count_at_once():
    def run(kind):
        dataset, seen = Named(torch.ones(ROWS, 2)), []
        for step, batch in enumerate(kind(dataset, 60)):
            seen.append(plain(batch))
            dataset.x = [torch.zeros(ROWS, 3), list(range(ROWS)), torch.ones(ROWS)][step % 3]
            dataset.transform = torch.neg if step == 2 else None
        return seen

    assert run(DataLoader) == run(data.DataLoader)


def table():
    numbers = np.random.default_rng(0).integers(100, size=(ROWS, 6))
    columns = {
        "ids": list(numbers.astype("i4")),
        "label": numbers[:, 0].astype("u1"),
        "weights": (numbers / 7).reshape(ROWS, 2, 3).tolist(),
        "flag": numbers[:, 1] > 50,
        "ragged": [row[: 5 + (at == 7)].tolist() for at, row in enumerate(numbers)],
        "missing": [None if at % 40 == 0 else at for at in range(ROWS)],
        "text": [str(row) for row in numbers],
        "nested": [{"a": int(row[0]), "b": "b"} for row in numbers],
    }
    return datasets.Dataset.from_dict(columns)


def in_chunks():
    return datasets.concatenate_datasets([table().select(range(at, at + 100)) for at in (200, 0, 100)])


NUMBERS = ["weights", "ids", "label", "flag"]
TABLES = {
    "numbers": lambda: table().with_format("torch", NUMBERS),
    "numpy": lambda: table().with_format("numpy", NUMBERS),
    "chunks": lambda: in_chunks().with_format("torch", NUMBERS),
    "shuffled": lambda: in_chunks().shuffle(seed=0).with_format("torch", NUMBERS),
    "ragged": lambda: in_chunks().with_format("torch", ["ids", "ragged"]),
    "missing": lambda: in_chunks().with_format("torch", ["ids", "missing"]),
    "dtype": lambda: table().with_format("torch", NUMBERS, dtype=torch.float16),
    "mixed": lambda: table().with_format("torch", ["ids", "text", "nested"]),
    "others": lambda: table().remove_columns("missing").with_format("torch", ["ids"], output_all_columns=True),
    "python": lambda: table().select_columns(["ids", "text"]),
    "transform": lambda: table().with_transform(lambda rows: {"twice": torch.tensor(rows["ids"]) * 2}),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_datasets_table_gives_torchs_batches(name):
    assert_like_torch(TABLES[name](), odd=([-1, 0], [1, 10**6], [7, 8], [40, 41]))


@pytest.mark.parametrize("name", ["numbers", "numpy", "chunks", "shuffled"])
def test_a_table_of_numbers_is_read_without_its_formatter(name):
    gather = gathering.gather_for(TABLES[name]())
    assert [len(gather(np.array([at, 5, 299]))["ids"]) for at in range(2)] == [3, 3]


def test_a_format_that_is_set_in_mid_epoch_counts_at_once():
    dataset = TABLES["numbers"]()
    batches = iter(DataLoader(dataset, 4))
    next(batches)
    dataset.set_format("torch", ["label"])
    assert list(next(batches)) == ["label"]
