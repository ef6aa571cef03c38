"""Read one batch an epoch from a memory-mapped table, with 24 threads in each of 4 workers.

With `from torch.utils.data import DataLoader` this program never gets its first batch: OpenMP hangs in a
forked worker once the parent has used it.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from table import ROWS, Table, make_table
from torch.utils.data import BatchSampler, RandomSampler

from stoker.torch import DataLoader


def use_threads(worker_id: int) -> None:
    torch.set_num_threads(24)


def make_loader(table: Table, rows_per_batch: int, batch_size: int | None) -> DataLoader:
    # The sampler batches already. A batch_size on top of it is a mistake: one task then reads up to that
    # many batches, which is the whole table, and the collate function throws away all but the first.
    return DataLoader(
        table,
        batch_size=batch_size,
        sampler=BatchSampler(RandomSampler(table), rows_per_batch, drop_last=False),
        collate_fn=(lambda x: x) if batch_size is None else (lambda x: x[0]),
        num_workers=4,
        persistent_workers=True,
        worker_init_fn=use_threads,
    )


def main(folder: Path, args: argparse.Namespace) -> None:
    if not (folder / "meta.json").exists():
        make_table(folder, args.rows)
    torch.manual_seed(0)
    table = Table(folder)
    mean = table.data["features", "f0"].mean()  # A parallel operation, before any worker exists.
    loader = make_loader(table, args.rows_per_batch, args.batch_size)
    for epoch in range(args.epochs):
        began = time.perf_counter()
        for batch in loader:
            spread = (batch["features", "f0"] - mean).square().mean()
            print(f"epoch {epoch}: {len(batch)} rows, spread {spread:.6f}", end=" ")
            break
        print(f"({time.perf_counter() - began:.2f} s)")


def int_or_none(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the table's folder, made if absent (default: temporary)")
    parser.add_argument("--rows", type=int, default=ROWS, help="rows to make, 11 kB each")
    parser.add_argument("--rows-per-batch", type=int, default=8000)
    parser.add_argument("--batch-size", type=int_or_none, default=4096, help="'none' corrects the mistake")
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments.data or Path(temporary), arguments)
