"""stoker, with its defaults."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import stoker
from benchmarks.harness import Setting
from benchmarks.streams.consumer import LENGTH, TOKENIZER_BATCH, Batch, Consumer, long_enough, transform
from benchmarks.streams.contenders import location
from tests.streams.servers import s3_options


class Stoker(Consumer):
    def settings(self) -> list[Setting]:
        return [("auto", "")]

    def choose(self, job: Any) -> str:
        if job.work == "images":
            transform()  # Importing torchvision is no part of an epoch.
        return super().choose(job)

    def open(self, *_: Any) -> Callable[[], Iterator[Batch]]:
        job = self.job
        options = s3_options(job.endpoint) if job.endpoint else None
        stream = stoker.stream(
            location(self.folder, job.endpoint), storage_options=options, cache_dir=self.cache
        ).shuffle()
        if job.work == "images":
            steps = transform()
            stream = stream.decode().map(lambda sample: (steps(sample["jpg"]), sample["cls"]))
        elif job.work == "pack":
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_file(job.tokenizer)

            def tokenize(batch: dict[str, list[str]]) -> list[list[int]]:
                return [each.ids for each in tokenizer.encode_batch_fast(batch["text"])]

            stream = stream.filter(long_enough).map(tokenize, batch_size=TOKENIZER_BATCH).pack(LENGTH)
        self.loader = stoker.Loader(stream, batch_size=job.batch_size, seed=0, persistent_workers=True)
        self.cleanup.callback(self.loader.close)
        return lambda: map(self._batch, self.loader)

    def _batch(self, batch: Any) -> Batch:
        if self.job.work == "images":
            return Batch(batch[1], batch[0])
        if self.job.work == "pack":
            return Batch(np.count_nonzero(np.asarray(batch["segment_ids"]), axis=1), batch)
        return Batch(*(batch[field] for field in self.job.fields))

    def state(self) -> Any:
        return self.loader.state_dict()

    def restore(self, state: Any) -> None:
        self.loader.load_state_dict(state)
