"""The engine options that every front door takes, defined and validated once."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar, get_args, get_type_hints

from stoker.common.checks import check_choice, check_count, check_flag
from stoker.common.units import parse_size

Count = int | Literal["auto"]
ExecutorName = Literal["auto", "process", "thread", "ray"]
StartMethod = Literal["auto", "fork", "clean"]
Seeding = Literal["batch", "worker"]
OnError = Literal["raise", "skip"]

_CHOICES = {"executor": ExecutorName, "start": StartMethod, "seeding": Seeding, "on_error": OnError}

F = TypeVar("F", bound=Callable[..., Any])


class _LeftOut(enum.Enum):
    """What ``worker_gpus`` is if it was not given.

    Each is false or true, but equal to neither, or caches would confuse them with a value that was given.
    """

    UNSET = False
    IMPLIED = True

    def __bool__(self) -> bool:
        return self.value

    def __repr__(self) -> str:
        return "<left out>"


UNSET: Any = _LeftOut.UNSET
IMPLIED: Any = _LeftOut.IMPLIED
"""By torch's ``multiprocessing_context``, so the workers may well never use a GPU."""


class SharedOptions(TypedDict, total=False):
    """For signatures, as ``**options: Unpack[...]``. These have no counterpart in any peer."""

    threads_per_worker: Count
    executor: ExecutorName
    start: StartMethod
    worker_gpus: bool
    memory_limit: int | str | None
    seeding: Seeding
    on_error: OnError
    retries: int


class DatasetOptions(TypedDict, total=False):
    """For the loaders that read a user's dataset sample by sample."""

    reseed_generators: bool
    fill_batches: bool
    check_replays: bool
    replace_transforms: bool
    lanes: int | None


class TorchOptions(SharedOptions, DatasetOptions, total=False):
    pass


class OptionsButWorkers(SharedOptions, total=False):
    timeout: float | None


class AllOptions(OptionsButWorkers, total=False):
    workers: Count


class LoaderOptions(AllOptions, DatasetOptions, total=False):
    pass


@dataclass(frozen=True)
class Options:
    workers: Count = "auto"
    threads_per_worker: Count = "auto"
    executor: ExecutorName = "auto"
    start: StartMethod = "auto"
    worker_gpus: bool = UNSET
    """Left out it means False, unless torch's ``multiprocessing_context`` says otherwise."""
    memory_limit: int | str | None = None
    seeding: Seeding = "batch"
    on_error: OnError = "raise"
    retries: int = 2
    timeout: float | None = None
    reseed_generators: bool = False
    fill_batches: bool = False
    check_replays: bool = True
    replace_transforms: bool = True
    lanes: int | None = None

    def __post_init__(self) -> None:
        check_count("workers", self.workers, 0, auto=True)
        check_count("threads_per_worker", self.threads_per_worker, 1, auto=True)
        check_count("retries", self.retries, 0)
        if self.lanes is not None:
            check_count("lanes", self.lanes, 1)
        if not isinstance(self.worker_gpus, _LeftOut):
            check_flag("worker_gpus", self.worker_gpus)
        for name in ("reseed_generators", "fill_batches", "check_replays", "replace_transforms"):
            check_flag(name, getattr(self, name))
        for name, kind in _CHOICES.items():
            check_choice(name, getattr(self, name), get_args(kind))
        parse_size(self.memory_limit)
        self._check_timeout()
        if self.worker_gpus and self.start == "fork":
            raise ValueError('worker_gpus=True needs a clean start: a fork cannot use a GPU. Drop start="fork".')
        if self.executor == "ray" and self.start == "fork":
            raise ValueError('executor="ray" needs a clean start: a fork cannot reach other nodes. Drop start="fork".')
        if self.executor == "thread" and self.seeding == "worker":
            raise ValueError('seeding="worker" needs executor="process": threads share one set of global generators.')
        if self.executor == "thread" and self.reseed_generators:
            raise ValueError('reseed_generators=True needs executor="process": threads share the dataset.')

    def _check_timeout(self) -> None:
        if self.timeout is None:
            return
        if isinstance(self.timeout, bool) or not isinstance(self.timeout, numbers.Real):
            raise TypeError(f"timeout must be a number of seconds, not {self.timeout!r}.")
        if math.isnan(self.timeout) or self.timeout < 0:
            raise ValueError(f"timeout must not be negative, but is {self.timeout!r}.")

    def settled(self, *, releases_gil: bool) -> Options:
        """With the executor chosen: threads where they suit the job and no other option needs a process."""
        if self.worker_gpus is UNSET:
            return self.but(worker_gpus=False).settled(releases_gil=releases_gil)
        if self.executor != "auto":
            return self
        needs_process = self.timeout or self.worker_gpus or self.start != "auto" or self.seeding == "worker"
        return self.but(executor="thread" if releases_gil and not needs_process else "process")

    @functools.lru_cache(64, typed=True)  # noqa: B019  # Every iter() asks, and checking takes as long as a small batch.
    def but(self, **changes: Any) -> Options:
        return dataclasses.replace(self, **changes)

    @property
    def in_processes(self) -> bool:
        """False if loading is inline or on threads, and so uses the caller's own objects."""
        return self.executor != "thread" and self.workers != 0

    @property
    def memory_bytes(self) -> int | None:
        return parse_size(self.memory_limit)


_HINTS = get_type_hints(Options)
_DEFAULTS = {**vars(Options()), "worker_gpus": False}
NAMES = tuple(name for name in _HINTS if name in AllOptions.__annotations__)


def with_defaults(who: str, given: Mapping[str, Any], names: Collection[str] = NAMES) -> dict[str, Any]:
    """A value for each of ``names``. ``who`` was called with the keywords in ``given``."""
    for name in given:
        if name not in names:
            raise TypeError(
                f"{who}() got an unexpected keyword argument {name!r}. Its engine options are {', '.join(names)}."
            )
    return {name: given.get(name, _DEFAULTS[name]) for name in names}


def takes(options: type) -> Callable[[F], F]:
    """Spell out a function's ``**options`` for ``help()``, notebooks and whatever else reads signatures at run time."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named, rest = signature.parameters.values()
        hints = {name: hint for name, hint in _HINTS.items() if name in options.__annotations__}
        named += (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_DEFAULTS[name], annotation=hint)
            for name, hint in hints.items()
        )
        function.__annotations__.update({**hints, rest.name: Any})  # Unpack is imported for type checkers only.
        vars(function)["__signature__"] = signature.replace(parameters=[*named, rest.replace(annotation=Any)])
        return function

    return decorate
