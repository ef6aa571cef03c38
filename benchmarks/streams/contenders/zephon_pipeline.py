"""Zephon, on the same files with an index made in advance."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from zephon import Pipeline
from zephon.build_index import build_index
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from benchmarks.harness import Setting, cached, cores
from benchmarks.streams.consumer import LENGTH, Batch, Consumer, long_enough
from benchmarks.streams.contenders import location
from benchmarks.streams.data import Shards


def kept(row: dict[str, Any]) -> dict[str, Any] | None:
    return row if long_enough(row) else None


class Zephon(Consumer):
    note = "indexed in advance"

    def prepare(self, shards: Shards) -> Path:
        def build(folder: Path) -> None:
            for path in map(Path, shards.files()):
                (folder / path.name).hardlink_to(path)
            build_index(shards.suffix.removesuffix(".zst"), folder, progress=False)

        return cached(f"{shards.name}-zephon", build)

    def settings(self) -> list[Setting]:
        return [(c, f"{r} {s} {m}") for c,r in ((1,"inline"),(2,"threads"),(2,"process")) for s in ("buffer","within") for m in (64,1024)]

    def open(self, count: int, way: str) -> Callable[[], Iterator[Batch]]:
        job = self.job
        runner, shuffle, fetch = way.split()
        os.environ["ZEPHON_CATALOG_DIR"] = self.cache
        options = {"runner": runner, "max_workers": count, "auto_validation": "off"}
        if job.endpoint:
            os.environ["S3_ENDPOINT_URL"] = job.endpoint
        if job.endpoint or job.shards.suffix == "jsonl.zst" or shuffle == "within":
            options["io_options"] = {"cache": {"enabled": True, "root": self.cache}}
        dataset = Dataset.from_path("train", location(self.folder, job.endpoint))
        if job.work == "pack":
            from transformers import PreTrainedTokenizerFast

            tokenizer = PreTrainedTokenizerFast(tokenizer_file=job.tokenizer)
        self.saved = None

        def epoch() -> Iterator[Batch]:
            source = StaticMixtureWorkSource(
                [dataset], {"train": 1.0}, shuffle_within_shard=shuffle == "within", exhausted_policy="redistribute"
            )
            pipeline = Pipeline(source).fetch(count, max_batch=int(fetch))
            if shuffle == "buffer":
                pipeline = pipeline.shuffle(job.buffer)
            if job.work == "pack":
                pipeline = (
                    pipeline.map_transform(kept)
                    .tokenize(tokenizer, field="text", add_attention_mask=False, special_tokens="none", parallelism=count)
                    .pack_flat(LENGTH, algorithm="best_fit_wrap", pad_token_id=0)
                )
            self.loader = pipeline.batch(job.batch_size, drop_last=False).options(**options)
            if self.saved is not None:
                self.loader.restore(self.saved)
            for batch in self.loader:
                yield self._batch(batch)

        return epoch

    def _batch(self, batch: Any) -> Batch:
        if self.job.work == "pack":
            counts = [LENGTH - (record.meta.padding_length or 0) for record in batch.records]
            return Batch(counts, batch.to_training(dtype="int64") if False else {})
        return Batch(*([record.payload[field] for record in batch.records] for field in self.job.fields))

    def state(self) -> Any:
        return self.loader.checkpoint()

    def restore(self, state: Any) -> None:
        self.saved = state
