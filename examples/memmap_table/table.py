"""A nested TensorDict on disk, read a batch of rows at a time."""

from pathlib import Path

import torch
from tensordict import TensorDict
from torch.utils.data import Dataset

ROWS = 512_000
WIDTH = 128


class Table(Dataset):
    def __init__(self, folder: Path) -> None:
        self.data = TensorDict.load_memmap(folder)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, indices: list[int]) -> TensorDict:
        return self.data[indices]


def make_table(folder: Path, rows: int = ROWS) -> None:
    """Write 22 float32 fields, 6 int64 columns and 6 bool columns: 5.8 GB at the default size."""
    row = TensorDict(
        features={f"f{i}": torch.zeros(WIDTH) for i in range(22)},
        ids={name: torch.tensor(0) for name in ("row", "user", "item", "shop", "region", "day")},
        flags={f"b{i}": torch.tensor(False) for i in range(6)},
    )
    table = row.expand(rows).memmap_like(str(folder))
    generator = torch.Generator().manual_seed(0)
    for field in table["features"].values():
        field.uniform_(generator=generator)
    for column in table["ids"].values():
        column.random_(1_000_000, generator=generator)
    for column in table["flags"].values():
        column.bernoulli_(generator=generator)
    table["ids", "row"].copy_(torch.arange(rows))
