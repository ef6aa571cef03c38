"""Datasets as people write them, and a loop over one in a process of its own."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import read


class Pairs(torch.utils.data.Dataset):
    def __init__(self, rows: int) -> None:
        self.x, self.y = torch.rand(rows, 1, 28, 28), torch.randint(10, (rows,))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> Any:
        return self.x[index], self.y[index]


class Transformed(Pairs):
    """It calls a function, so stoker must read it sample by sample and seed each batch, however little that does."""

    def transform(self, image: Any) -> Any:
        return image

    def __getitem__(self, index: int) -> Any:
        return self.transform(self.x[index]), self.y[index]


class Windows(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.series = np.random.default_rng(0).random((17_420, 7), np.float32)

    def __len__(self) -> int:
        return len(self.series) - 120

    def __getitem__(self, index: int) -> Any:
        return self.series[index : index + 96], self.series[index + 96 : index + 120]


class Fields(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.rows = [{f"field {number}": torch.rand(8) for number in range(30)} for _ in range(8000)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]


class Columns(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.columns = {f"field {number}": torch.rand(8000, 8) for number in range(30)}

    def __len__(self) -> int:
        return 8000

    def __getitem__(self, index: int) -> Any:
        return {name: column[index] for name, column in self.columns.items()}


def token_ids() -> Any:
    import datasets

    ids = np.random.default_rng(0).integers(50_000, size=(10_000, 256), dtype=np.int32)
    return datasets.Dataset.from_dict({"input_ids": list(ids), "label": ids[:, 0] % 2}).with_format("torch")


def tensor_dataset() -> Any:
    pairs = Pairs(30_000)
    return torch.utils.data.TensorDataset(pairs.x, pairs.y)


DATASETS: dict[str, Callable[[], Any]] = {
    "pairs": partial(Pairs, 30_000),
    "few-pairs": partial(Pairs, 500),
    "samples": partial(Transformed, 30_000),
    "few-samples": partial(Transformed, 500),
    "windows": Windows,
    "fields": Fields,
    "columns": Columns,
    "ids": token_ids,
    "single": partial(Transformed, 5000),
    "tensors": tensor_dataset,
}


class Epochs:
    """All contenders read one dataset in one process, since a process's luck with memory is worth 10%."""

    def __init__(self, dataset: str, batch_size: int) -> None:
        self.dataset, self.batch_size = DATASETS[dataset](), batch_size
        self.loaders: dict[str, Any] = {}

    def add(self, name: str, library: str, options: dict[str, Any]) -> None:
        """Its first epoch is not timed."""
        import stoker.torch

        warnings.filterwarnings("ignore", "The trainer has spent")  # There is no model to wait for.
        kind = stoker.torch.DataLoader if library == "stoker" else torch.utils.data.DataLoader
        self.loaders[name] = kind(self.dataset, self.batch_size, shuffle=True, **options)
        self.measure(name, 0)

    def measure(self, name: str, seconds: float) -> float:
        """Batches a second, over as many whole epochs as fill the time."""
        batches, began = 0, time.perf_counter()
        while not batches or time.perf_counter() - began < seconds:
            for batch in self.loaders[name]:
                read(batch)
                batches += 1
        return batches / (time.perf_counter() - began)
