"""The loop that reads and checks every library's batches. It runs in a contender's process."""

import gc
import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from benchmarks.harness import Setting, cores, read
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
    """Of the S3 server to read from, whose bucket is the benchmarks' cache."""
    buffer: int = BUFFER
    tokenizer: str | None = None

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
    padding: float

    @property
    def rate(self) -> float:
        return self.count / self.seconds

    @property
    def later_rate(self) -> float:
        return (self.count - self.first_count) / (self.seconds - self.first_seconds)


def long_enough(row: dict[str, Any]) -> bool:
    return len(row["text"]) >= 400


def worker_counts() -> list[int]:
    return sorted({0, cores(), 2 * cores()})


def transform() -> Callable[[Any], Any]:
    from benchmarks.vision.recipes import TRANSFORMS

    return TRANSFORMS["basic"]


class Consumer:
    """A subclass is a library. It has ``settings()``, and ``open(*setting)``, which returns a maker of epochs."""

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
        return self.note

    def prepare(self, shards: Shards) -> os.PathLike:
        """The folder that it reads. Making it is not timed."""
        return shards.folder()

    def start(self, setting: Setting) -> None:
        """Leave it with an empty cache. Nothing is opened until the first epoch, which is timed with that."""
        self.close()
        self.setting = setting
        self.cache = self.cleanup.enter_context(tempfile.TemporaryDirectory())

    def begin(self, state: Any = None) -> None:
        if self.epochs is None:
            self.epochs = self.open(*self.setting)
        if state is not None:
            self.restore(state)
        self.batches: Iterator[Batch] = self.epochs()
        self.seen: list[np.ndarray] = []

    def advance(self, batches: int) -> int:
        """Read up to so many batches. Returns how many there were."""
        before = len(self.seen)
        for numbers, content in islice(self.batches, batches):
            if isinstance(content, (list, tuple)) and isinstance(content[0], (str, bytes)):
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

    def epoch(self, limit: float = math.inf) -> Epoch | None:
        """Time an epoch and check it, or give it up after ``limit`` seconds."""
        began, first = time.perf_counter(), self.first_batch()
        while self.advance(1):
            if time.perf_counter() - began > limit:
                return None
        seconds, numbers = time.perf_counter() - began, np.concatenate(self.seen)
        if self.job.work == "pack":
            tokens = int(numbers.sum())
            return Epoch(tokens, seconds, int(self.seen[0].sum()), first, 1 - tokens / (len(numbers) * LENGTH))
        self.check()
        return Epoch(len(numbers), seconds, len(self.seen[0]), first, 0)

    def check(self) -> None:
        numbers, expected = np.concatenate(self.seen), self.job.shards.numbers()
        if not np.array_equal(np.sort(numbers), expected):
            missing = len(np.setdiff1d(expected, numbers))
            raise AssertionError(f"An epoch gave {len(numbers)} rows for {len(expected)}, and {missing} are missing.")

    def labels(self) -> float:
        """The mean number of labels in a full batch of the last epoch, where each shard has a label of its own."""
        full = [numbers for numbers in self.seen if len(numbers) == self.job.batch_size]
        return float(np.mean([len(np.unique(numbers // self.job.shards.rows)) for numbers in full]))

    def close(self) -> None:
        if hasattr(getattr(self, "batches", None), "close"):
            self.batches.close()
        self.epochs = self.batches = self.loader = None
        gc.collect()  # torch stops its workers only when the iterator is collected.
        self.cleanup.close()
