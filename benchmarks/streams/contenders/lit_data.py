"""LitData, on data converted to its own format: a chunk for each shard, uncompressed."""

import io
import json
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache, downloader
from PIL import Image

from benchmarks.harness import Setting, cached
from benchmarks.streams.consumer import Batch, Consumer, transform, worker_counts
from benchmarks.streams.contenders import location
from benchmarks.streams.data import Shards

STEPS = transform()
INDEX = "index.json"

downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # No argument lets its fast client reach a plain HTTP endpoint.
multiprocessing.set_forkserver_preload([__name__])


def converted(shards: Shards) -> Path:
    return cached(f"{shards.name}-litdata", partial(_link if shards.distinct else _convert, shards))


def _convert(shards: Shards, folder: Path) -> None:
    chunks = Cache(str(folder), chunk_size=shards.rows)
    for index, sample in enumerate(sample for shard in range(shards.count) for sample in shards.samples(shard)):
        chunks[index] = {**sample, "jpg": b"-"} if shards.blank else sample  # Its order does not depend on sizes.
    chunks.done()
    chunks.merge()


def _link(shards: Shards, folder: Path) -> None:
    original = converted(shards.original())
    index = json.loads((original / INDEX).read_text())
    chunks = []
    for number, chunk in zip(range(shards.count), cycle(index["chunks"])):
        chunks.append({**chunk, "filename": f"chunk-0-{number}.bin"})
        (folder / chunks[-1]["filename"]).hardlink_to(original / chunk["filename"])
    (folder / INDEX).write_text(json.dumps({**index, "chunks": chunks}))


def decoded(sample: dict[str, Any]) -> dict[str, Any]:
    return {**sample, "jpg": STEPS(Image.open(io.BytesIO(sample["jpg"])).convert("RGB"))}


class LitData(Consumer):
    note = "converted in advance"

    def prepare(self, shards: Shards) -> Path:
        return converted(shards)

    def settings(self) -> list[Setting]:
        ways = ("workers", "workers, 8 chunks ahead") if self.job.endpoint else ("workers",)
        return [(count, way) for way in ways for count in worker_counts()]

    def open(self, workers: int, way: str) -> Callable[[], Iterator[Batch]]:
        job, options = self.job, {}
        if job.endpoint:
            options.update(storage_options={"endpoint_url": job.endpoint}, cache_dir=self.cache)
            options.update(force_override_state_dict=True)  # Its state names the cache, which is new for each turn.
        if way.endswith("ahead"):
            options.update(max_pre_download=8)
        if job.work == "images":
            options.update(transform=decoded)
        rows = StreamingDataset(location(self.folder, job.endpoint), shuffle=True, **options)
        # Forked after an earlier setting's downloads, a worker would fall back to a slower client.
        context = "forkserver" if workers and job.endpoint else None
        self.loader = StreamingDataLoader(
            rows,
            batch_size=job.batch_size,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context=context,
        )
        return lambda: (Batch(*(batch[field] for field in job.fields)) for batch in self.loader)

    def state(self) -> Any:
        return self.loader.state_dict()

    def restore(self, state: Any) -> None:
        self.loader.load_state_dict(state)
