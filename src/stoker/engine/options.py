"""The engine options that every front door takes, defined and validated once."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
from dataclasses import dataclass
from typing import Any, Literal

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
_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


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


def check_count(name: str, value: Any, least: int, *, auto: bool = False) -> None:
    if auto and isinstance(value, str) and value == "auto":
        return
    expected = f"{name} must be an integer of at least {least}" + (' or "auto"' if auto else "")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise (ValueError if auto and isinstance(value, str) else TypeError)(f"{expected}, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{expected}, not {value!r}.")


def check_flag(name: str, value: Any) -> None:
    if isinstance(value, (str, float)) or getattr(value, "ndim", 0) != 0 or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")


def parse_size(value: Any, name: str = "memory_limit") -> int | None:
    if value is None:
        return None
    size = 0.0
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        power = " kmgt".index((match[2] or " ").lower())
        size = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not 1 <= size < math.inf:
        raise ValueError(f'{name} must be a positive number of bytes or a size like "8GB", not {value!r}.')
    return int(size)
