"""Datasets as people write them, and a loop over one in a process of its own."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, default_collate

from benchmarks.harness import read, spdl_batches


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
    """torch and stoker read one dataset in one process, since a process's luck with memory is worth 10%.

    A method that is named after a loader returns a maker of its epochs.
    """

    def __init__(self, dataset: str, batch_size: int, by_batch: bool) -> None:
        warnings.filterwarnings("ignore", "The trainer has spent")  # There is no model to wait for.
        self.dataset, self.batch_size, self.by_batch = DATASETS[dataset](), batch_size, by_batch
        self.indices = BatchSampler(RandomSampler(self.dataset), batch_size, drop_last=False)
        self.epochs: dict[str, Callable[[], Iterable[Any]]] = {}
        self.pipeline = ExitStack()

    def add(self, name: str, method: str, options: dict[str, Any]) -> None:
        """It replaces any loader of that name. Its first epoch is not timed."""
        self.epochs.pop(name, None)
        self.epochs[name] = getattr(self, method)(**options)
        self.measure(name, 0)

    def stoker(self, **options: Any) -> Callable[[], Iterable[Any]]:
        import stoker.torch

        return stoker.torch.DataLoader(self.dataset, self.batch_size, shuffle=True, **options).__iter__

    def torch(self, count: int) -> Callable[[], Iterable[Any]]:
        return DataLoader(self.dataset, self.batch_size, True, num_workers=count, persistent_workers=count > 0).__iter__

    def torch_by_batch(self, count: int) -> Callable[[], Iterable[Any]]:
        options = {"sampler": self.indices, "num_workers": count, "persistent_workers": count > 0}
        return DataLoader(self.dataset, None, collate_fn=lambda batch: batch, **options).__iter__

    def spdl(self, count: int) -> Callable[[], Iterable[Any]]:
        """One pipeline runs through all epochs, since building it anew would cost more."""
        self.close()
        endless = itertools.chain.from_iterable(itertools.repeat(self.indices))
        batches = self.pipeline.enter_context(spdl_batches(self._load, endless, count, 4 * count))
        return lambda: itertools.islice(batches, len(self.indices))

    def grain(self, count: int) -> Callable[[], Iterable[Any]]:
        """Its own shuffle and batching cost more for each row than torch's sampler does."""
        import grain

        reading = grain.ReadOptions(count, prefetch_buffer_size=4 * count)
        return lambda: grain.MapDataset.source(list(self.indices)).map(self._load).to_iter_dataset(reading)

    def _load(self, indices: list[int]) -> Any:
        return self.dataset[indices] if self.by_batch else default_collate([self.dataset[i] for i in indices])

    def close(self) -> None:
        self.pipeline.close()

    def measure(self, name: str, seconds: float) -> float:
        """Batches a second, over as many whole epochs as fill the time."""
        batches, began = 0, time.perf_counter()
        while not batches or time.perf_counter() - began < seconds:
            for batch in self.epochs[name]():
                read(batch)
                batches += 1
        return batches / (time.perf_counter() - began)
