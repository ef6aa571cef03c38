"""The engine options that every front door takes, defined and validated once."""

from __future__ import annotations

import dataclasses
import math
import numbers
from dataclasses import dataclass
from typing import Literal

from stoker.common.checks import check_count, check_flag
from stoker.common.units import parse_size

Count = int | Literal["auto"]
Executor = Literal["auto", "process", "thread", "ray"]
Start = Literal["auto", "fork", "clean"]
Seeding = Literal["batch", "worker"]
OnError = Literal["raise", "skip"]

_CHOICES = {
    "executor": ("auto", "process", "thread", "ray"),
    "start": ("auto", "fork", "clean"),
    "seeding": ("batch", "worker"),
    "on_error": ("raise", "skip"),
}


@dataclass(frozen=True)
class Options:
    workers: Count = "auto"
    threads_per_worker: Count = "auto"
    executor: Executor = "auto"
    start: Start = "auto"
    worker_gpus: bool = False
    memory_limit: int | str | None = None
    seeding: Seeding = "batch"
    on_error: OnError = "raise"
    retries: int = 2
    timeout: float | None = None

    def __post_init__(self) -> None:
        check_count("workers", self.workers, 0, auto=True)
        check_count("threads_per_worker", self.threads_per_worker, 1, auto=True)
        check_count("retries", self.retries, 0)
        check_flag("worker_gpus", self.worker_gpus)
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {getattr(self, name)!r}.")
        parse_size(self.memory_limit)
        self._check_timeout()
        if self.worker_gpus and self.start == "fork":
            raise ValueError('worker_gpus=True needs a clean start: a fork cannot use a GPU. Drop start="fork".')
        if self.executor == "ray" and self.start == "fork":
            raise ValueError('executor="ray" needs a clean start: a fork cannot reach other nodes. Drop start="fork".')
        if self.executor == "thread" and self.seeding == "worker":
            raise ValueError('seeding="worker" needs executor="process": threads share one set of global generators.')

    def _check_timeout(self) -> None:
        if self.timeout is None:
            return
        if isinstance(self.timeout, bool) or not isinstance(self.timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {self.timeout!r}.")
        if math.isnan(self.timeout) or self.timeout < 0:
            raise ValueError(f"timeout must not be negative, but is {self.timeout!r}.")

    def settled(self, *, releases_gil: bool) -> Options:
        """With the executor chosen: threads where they suit the job and no other option needs a process."""
        if self.executor != "auto":
            return self
        needs_process = self.timeout or self.worker_gpus or self.start != "auto" or self.seeding == "worker"
        return dataclasses.replace(self, executor="thread" if releases_gil and not needs_process else "process")

    @property
    def memory_bytes(self) -> int | None:
        return parse_size(self.memory_limit)


NAMES = tuple(field.name for field in dataclasses.fields(Options))
