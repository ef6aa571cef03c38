"""For reference: the decoders and the tokenizer alone, with no loader and no shuffle."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson
import pyarrow.parquet as pq
import zstandard
from tokenizers import Tokenizer

from benchmarks.harness import Setting, cores
from benchmarks.streams.consumer import TOKENIZER_BATCH, Batch, Consumer, long_enough

BLOCK = 512


def parquet(path: str, size: int) -> Iterator[Batch]:
    for batch in pq.ParquetFile(path).iter_batches(size):
        yield Batch(batch["id"].to_numpy(), batch["text"].to_pylist())


def jsonl(path: str, size: int) -> Iterator[Batch]:
    with zstandard.open(path) as file:
        lines = file.read().split(b"\n")[:-1]
    for start in range(0, len(lines), size):
        rows = list(map(orjson.loads, lines[start : start + size]))
        yield Batch([row["id"] for row in rows], [row["text"] for row in rows])


def tar(path: str, size: int) -> Iterator[Batch]:
    members = []
    with Path(path).open("rb") as file:
        while (header := file.read(BLOCK))[0]:
            length = int(header[124:135], 8)
            members.append(file.read(length))
            file.read(-length % BLOCK)
            if len(members) == 2 * size:
                yield Batch(members[::2], members[1::2])
                members = []
    if members:
        yield Batch(members[::2], members[1::2])


class Bare(Consumer):
    def choose(self, job: Any) -> str:
        super().choose(job)
        self.walk, note = {
            "parquet": (parquet, "pyarrow"),
            "jsonl.zst": (jsonl, "zstandard and orjson"),
            "tar": (tar, "a walk over the headers"),
        }[job.shards.suffix]
        return f"{note}, unshuffled"

    def settings(self) -> list[Setting]:
        return [(1, "process")]

    def open(self, *_: Any) -> Callable[[], Iterator[Batch]]:
        files = self.job.shards.files()
        return lambda: (batch for path in files for batch in self.walk(path, self.job.batch_size))


_tokenizer: Tokenizer
_texts: list[str]


def _count(part: slice) -> int:
    return sum(len(each.ids) for each in _tokenizer.encode_batch_fast(_texts[part]))


class TokenizerAlone(Consumer):
    note = "text in memory"

    def settings(self) -> list[Setting]:
        return [(cores(), "processes"), (cores(), "threads")]

    def start(self, setting: Setting) -> None:
        global _tokenizer, _texts
        super().start(setting)
        _tokenizer = Tokenizer.from_file(self.job.tokenizer)
        _texts = [row["text"] for row in pq.read_table(self.folder).to_pylist() if long_enough(row)]

    def open(self, count: int, kind: str) -> Callable[[], Iterator[Batch]]:
        os.environ["TOKENIZERS_PARALLELISM"] = str(kind == "threads").lower()
        each, size = map, TOKENIZER_BATCH
        if kind == "processes":
            # In small parts, so that the processes end together.
            each, size = self.cleanup.enter_context(multiprocessing.get_context("fork").Pool(count)).imap, 100
        parts = [slice(start, start + size) for start in range(0, len(_texts), size)]
        return lambda: (Batch([tokens], {}) for tokens in each(_count, parts))
