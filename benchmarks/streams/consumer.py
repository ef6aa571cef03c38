"""The loop that reads and checks every library's batches. It runs in a contender's process."""

import gc
import math
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from benchmarks.harness import Setting, cached, cores, read
from benchmarks.streams.data import Shards

BUFFER = 1000
"""The peers' shuffle buffer, in rows: the default of `datasets`."""
LENGTH = 4096
TOKENIZER_BATCH = 1000
BATCH_SIZES = {"rows": 256, "images": 64, "pack": 8}


@dataclass(frozen=True)
class Job:
    shards: Shards
    work: Literal["rows", "images", "pack"] = "rows"
    endpoint: str | None = None
    """Of the S3 server to read from, where each folder of the benchmarks' cache is a bucket."""
    buffer: int = BUFFER
    tokenizer: str | None = None
    """The path of its JSON file."""

    @property
    def batch_size(self) -> int:
        return BATCH_SIZES[self.work]

    @property
    def fields(self) -> tuple[str, str]:
        """The names of a row's number and of its content."""
        return ("cls", "jpg") if self.shards.suffix == "tar" else ("id", "text")


class Batch(NamedTuple):
    numbers: Any
    """The rows' numbers. For packed sequences, how many tokens of each are not padding."""
    content: Any


class Epoch(NamedTuple):
    count: int
    """Rows, or tokens."""
    seconds: float
    first_count: int
    first_seconds: float

    @property
    def rate(self) -> float:
        return self.count / self.seconds

    def rate_over(self, total: int) -> float:
        """The rate of an epoch of ``total``, had this one gone on as it did after its first batch."""
        later = (self.seconds - self.first_seconds) / (self.count - self.first_count)
        return total / (self.seconds + (total - self.count) * later)


def long_enough(row: dict[str, Any]) -> bool:
    return len(row["text"]) >= 400


def token_count(job: Job) -> int:
    """In the documents that are long enough."""

    def build(folder: Path) -> None:
        import pyarrow.parquet as pq
        from tokenizers import Tokenizer

        tokenizer, count = Tokenizer.from_file(job.tokenizer), 0
        for path in job.shards.files():
            count += sum(
                len(tokenizer.encode(row["text"])) for row in pq.read_table(path).to_pylist() if long_enough(row)
            )
        (folder / "count").write_text(str(count))

    digest = zlib.crc32(Path(job.tokenizer).read_bytes())
    return int((cached(f"{job.shards.name}-tokens-{digest:x}", build) / "count").read_text())


def worker_counts() -> list[int]:
    return sorted({0, cores(), 2 * cores()})


def transform() -> Callable[[Any], Any]:
    from benchmarks.vision.recipes import TRANSFORMS

    return TRANSFORMS["basic"]


class Consumer:
    """A subclass is a library. It has ``settings()``, and ``open(*setting)``, which returns a maker of epochs.

    Its first setting is the one that starts soonest and takes least memory.
    """

    note = ""
    """What the table says about it."""

    def __init__(self) -> None:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self.cleanup = ExitStack()
        gc.freeze()  # Or each close() would walk all that the imports made.

    def choose(self, job: Job) -> str:
        self.close()
        self.job = job
        self.folder = self.prepare(job.shards)
        self.tokens = token_count(job) if job.work == "pack" else 0
        return self.note

    def prepare(self, shards: Shards) -> Path:
        """The folder that it reads. Making it is not timed."""
        return shards.folder()

    def start(self, setting: Setting) -> None:
        """Leave it with an empty cache. Nothing is opened until the first epoch, which is timed with that."""
        self.close()
        self.setting = setting
        self.cache = self.cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))

    def begin(self, state: Any = None) -> None:
        if self.epochs is None:
            self.epochs = self.open(*self.setting)
        if state is not None:
            self.restore(state)
        self.batches: Iterator[Batch] | None = self.epochs()
        self.seen: list[np.ndarray] = []

    def advance(self, batches: int) -> int:
        """Read up to so many batches. Returns how many there were."""
        before = len(self.seen)
        for numbers, content in islice(self.batches, batches):
            if isinstance(content, (list, tuple)) and isinstance(content[0], (str, bytes, bytearray)):
                sum(map(len, content))  # Making such an object has copied all of it.
            else:
                read(content)
            self.seen.append(np.array(numbers.tolist() if hasattr(numbers, "tolist") else numbers, np.int64))
        return len(self.seen) - before

    def first_batch(self, state: Any = None) -> float:
        """Seconds from nothing to the first batch."""
        began = time.perf_counter()
        self.begin(state)
        if not self.advance(1):
            raise AssertionError("There is no first batch.")
        return time.perf_counter() - began

    def epoch(self, limit: float = math.inf) -> Epoch:
        """Time an epoch and check it. It is given up ``limit`` seconds after its first batch."""
        began, first, ended = time.perf_counter(), self.first_batch(), False
        while not ended and time.perf_counter() - began < first + limit:
            ended = not self.advance(1)
        seconds = time.perf_counter() - began
        self.check(ended)
        return Epoch(sum(map(self._count, self.seen)), seconds, self._count(self.seen[0]), first)

    def measure(self, seconds: float) -> float:
        """Rows or tokens a second, going on from the last call, and into further epochs."""
        if self.batches is None:
            self.first_batch()
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            if not self.advance(1):
                paused = time.perf_counter()
                self.check()
                began += time.perf_counter() - paused
                self.first_batch()
            count += self._count(self.seen[-1])
        self.check(ended=False)
        return count / elapsed

    def checked_state(self, batches: int) -> Any:
        """Its state after so many batches, from which the rest of the epoch is seen to follow."""
        self.begin()
        self.advance(batches)
        state, seen = self.state(), self.seen
        self.start(self.setting)
        self.begin(state)
        self.seen = seen
        self.advance(sys.maxsize)
        self.check()
        return state

    def _count(self, numbers: np.ndarray) -> int:
        return int(numbers.sum()) if self.job.work == "pack" else len(numbers)

    def check(self, ended: bool = True) -> None:
        """No row came too often, and none is missing if the epoch has ended."""
        numbers, shards = np.concatenate(self.seen), self.job.shards
        if self.job.work == "pack":
            got, expected = numbers.sum(keepdims=True), self.tokens
        else:
            got, expected = np.bincount(numbers, minlength=shards.original().total), shards.copies()
        extra, missing = np.maximum(got - expected, 0).sum(), np.maximum(expected - got, 0).sum()
        if extra or (ended and missing):
            raise AssertionError(f"An epoch gave {got.sum()}, with {extra} too many and {missing} missing.")

    def padding(self) -> float:
        """Its percentage in this epoch so far."""
        return 100 * (1 - float(np.concatenate(self.seen).mean()) / LENGTH)

    def labels(self) -> float:
        """The mean number of labels in a full batch of the last epoch, where each shard has a label of its own."""
        full = [numbers for numbers in self.seen if len(numbers) == self.job.batch_size]
        return float(np.mean([len(np.unique(numbers // self.job.shards.rows)) for numbers in full]))

    def rest(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        if hasattr(getattr(self, "batches", None), "close"):
            self.batches.close()
        self.epochs = self.batches = self.loader = None
        gc.collect()  # torch stops its workers only when the iterator is collected.
        self.cleanup.close()
