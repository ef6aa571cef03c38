"""WebDataset, which makes its batches in the workers."""

from collections.abc import Callable, Iterator

import webdataset
from torch.utils.data import DataLoader

from benchmarks.harness import Setting
from benchmarks.streams.consumer import Batch, Consumer, transform, worker_counts

transform()  # Importing torchvision is no part of an epoch.


class WebDataset(Consumer):
    def settings(self) -> list[Setting]:
        return [(count, "workers") for count in worker_counts()]

    def open(self, workers: int, _: str) -> Callable[[], Iterator[Batch]]:
        job = self.job
        samples = webdataset.WebDataset(job.shards.files(), shardshuffle=job.shards.count, seed=0, empty_check=False)
        samples = samples.shuffle(job.buffer, initial=job.buffer, seed=0)
        if job.work == "images":
            samples = samples.decode("pil").map_dict(jpg=transform())
        batches = samples.to_tuple(*job.fields).batched(job.batch_size)
        self.loader = DataLoader(batches, None, num_workers=workers, persistent_workers=workers > 0, collate_fn=tuple)
        return lambda: map(Batch._make, self.loader)
