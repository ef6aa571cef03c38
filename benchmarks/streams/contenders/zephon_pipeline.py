"""Zephon, on the same files with an index made in advance. It reads no tar, so it gets LitData's copy of those."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from zephon import Pipeline
from zephon.build_index import build_index
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.harness import Setting, cached, cores
from benchmarks.streams.consumer import LENGTH, Batch, Consumer, Job, long_enough
from benchmarks.streams.contenders import location
from benchmarks.streams.data import Shards

INDEX = "index.json"


def indexed(shards: Shards) -> Path:
    return cached(f"{shards.name}-zephon", partial(_index, shards))


def _index(shards: Shards, folder: Path) -> None:
    paths = list(map(Path, shards.files()))
    for path in paths:
        (folder / path.name).hardlink_to(path)
    if not shards.distinct:
        build_index(shards.suffix.removesuffix(".zst"), folder, progress=False)
        return
    index = json.loads((indexed(shards.original()) / INDEX).read_text())
    entries = [{**entry, "basename": path.name} for path, entry in zip(paths, cycle(index["shards"]))]
    (folder / INDEX).write_text(json.dumps({**index, "shards": entries}))


def kept(row: dict[str, Any]) -> dict[str, Any] | None:
    return row if long_enough(row) else None


class Zephon(Consumer):
    def choose(self, job: Job) -> str:
        super().choose(job)
        return "converted in advance" if job.shards.suffix == "tar" else "indexed in advance"

    def prepare(self, shards: Shards) -> Path:
        if shards.suffix != "tar":
            return indexed(shards)
        from benchmarks.streams.contenders.lit_data import converted

        return converted(shards)

    def settings(self) -> list[Setting]:
        """The runner, how it shuffles, and how many rows it fetches at once."""
        runners = ((1, "inline"), (cores(), "threads"), (cores(), "process"))
        if self.job.work != "rows":  # Larger fetches would come out in bursts that are longer than a turn.
            ways = [("buffer", 64), ("within shards", 256)]
        elif self.job.shards.suffix == "jsonl.zst":  # Each fetch reads its shard from the top.
            ways = [("buffer", 1024), ("buffer", 8192), ("within shards", 8192)]
        else:
            ways = [("buffer", 64), ("buffer", 1024), ("within shards", 1024)]
        return [(count, f"{runner}, {shuffle}, {fetch}") for count, runner in runners for shuffle, fetch in ways]

    def open(self, count: int, way: str) -> Callable[[], Iterator[Batch]]:
        job = self.job
        runner, shuffle, fetch = way.split(", ")
        os.environ["ZEPHON_CATALOG_DIR"] = self.cache
        options = {"runner": runner, "max_workers": count, "auto_validation": "off"}
        if job.endpoint:
            os.environ["S3_ENDPOINT_URL"] = job.endpoint
        if job.endpoint or job.shards.suffix == "jsonl.zst" or (job.shards.suffix == "parquet" and shuffle != "buffer"):
            options["io_options"] = {"cache": {"enabled": True, "root": self.cache}}
        dataset = Dataset.from_path("train", location(self.folder, job.endpoint))
        stages, self.saved = self._stages(count), None

        def epoch() -> Iterator[Batch]:
            source = StaticMixtureWorkSource(
                [dataset], {"train": 1.0}, shuffle_within_shard=shuffle != "buffer", exhausted_policy="redistribute"
            )
            pipeline = Pipeline(source).fetch(count, max_batch=int(fetch))
            if job.endpoint:
                pipeline = pipeline.prefetch()
            if shuffle == "buffer":
                pipeline = pipeline.shuffle(job.buffer)
            self.loader = stages(pipeline).batch(job.batch_size, drop_last=False).options(**options)
            if self.saved is not None:
                self.loader.restore(self.saved)
            for batch in self.loader:
                yield self._batch(batch)

        return epoch

    def _stages(self, count: int) -> Callable[[Pipeline], Pipeline]:
        if self.job.work == "rows":
            return lambda pipeline: pipeline
        if self.job.work == "images":
            from benchmarks.streams.contenders.lit_data import decoded

            return lambda pipeline: pipeline.map_transform(decoded, parallelism=count)
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast(tokenizer_file=self.job.tokenizer)
        return lambda pipeline: (
            pipeline.map_transform(kept)
            .tokenize(tokenizer, field="text", add_attention_mask=False, special_tokens="none", parallelism=count)
            .pack_flat(LENGTH, algorithm="best_fit_wrap", pad_token_id=0)
        )

    def _batch(self, batch: Any) -> Batch:
        if self.job.work == "pack":
            counts = [LENGTH - (record.meta.padding_length or 0) for record in batch.records]
            return Batch(counts, batch.to_training(dtype=np.int64)["input_ids"])
        numbers, content = ([record.payload[field] for record in batch.records] for field in self.job.fields)
        return Batch(numbers, np.stack(content) if self.job.work == "images" else content)

    def state(self) -> Any:
        return self.loader.checkpoint()

    def restore(self, state: Any) -> None:
        self.saved = state
