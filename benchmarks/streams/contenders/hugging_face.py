"""`datasets`, streaming."""

from collections.abc import Callable, Iterator
from typing import Any

import datasets
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.harness import Setting
from benchmarks.streams.consumer import Batch, Consumer, worker_counts

datasets.disable_progress_bars()


class ArrowBatches(IterableDataset):
    """In Arrow's format, no row becomes a dict on its way."""

    def __init__(self, rows: datasets.IterableDataset, size: int) -> None:
        self.tables = rows.with_format("arrow").batch(size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (table.to_pylist()[0] for table in self.tables)


class Datasets(Consumer):
    def settings(self) -> list[Setting]:
        return [(count, f"workers, {way}") for way in ("iter", "batch", "Arrow") for count in worker_counts()]

    def open(self, workers: int, way: str) -> Callable[[], Iterator[Batch]]:
        job = self.job
        builder = "parquet" if job.shards.suffix == "parquet" else "json"
        files = job.shards.files()
        rows = datasets.load_dataset(builder, data_files=files, split="train", streaming=True, cache_dir=self.cache)
        rows = rows.shuffle(seed=0, buffer_size=job.buffer)
        if way.endswith("iter") and not workers:
            return lambda: (Batch(batch["id"], batch["text"]) for batch in rows.iter(job.batch_size))
        batches = ArrowBatches(rows, job.batch_size) if way.endswith("Arrow") else rows.batch(job.batch_size)
        self.loader = DataLoader(batches, None, num_workers=workers, persistent_workers=workers > 0, collate_fn=dict)
        return lambda: (Batch(batch["id"], batch["text"]) for batch in self.loader)
