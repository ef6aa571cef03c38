"""What leaving out ``num_workers`` means: loading in this process, as under torch, unless workers are needed."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Iterator
from typing import Any

from stoker.engine.job import Job
from stoker.engine.objects.effects import relies_on
from stoker.engine.objects.loading_code import code_of, names_in
from stoker.engine.options import Options
from stoker.engine.random import generators
from stoker.engine.task import Draw, Kind, Outcome
from stoker.integrations import lightning
from stoker.loader import sources
from stoker.loader.state import State
from stoker.torch.order import SamplerOrder


class _LeftOut(int):
    """Equal to torch's default, and told from a 0 that was given."""


LEFT_OUT = _LeftOut(0)

_FOR_WORKERS = ("threads_per_worker", "executor", "start", "memory_limit", "retries")
_ASK = "get_worker_info"
_OF_WORKER_INFO = re.compile(r"'NoneType' object has no attribute '(id|num_workers|seed|dataset|rng)'")
_TAKING = frozenset({"pop", "popleft", "popitem", "get_nowait"})


def asks_for_workers(name: str, value: Any) -> bool:
    """Whether this argument of the loader's, with this value, would mean nothing without workers."""
    if name in _FOR_WORKERS:
        return bool(value != getattr(Options, name))
    if name == "worker_init_fn":
        return value is not None and not lightning.is_its_seeding(value)
    if name in ("prefetch_factor", "multiprocessing_context"):
        return value is not None
    return name in ("persistent_workers", "timeout", "worker_gpus") and bool(value)


def lacks_worker_info(first: Outcome) -> bool:
    """Whether the first batch failed as it does if ``get_worker_info()`` is used without a check for None."""
    if first.kind != Kind.FAILED:
        return any(_OF_WORKER_INFO.search(each.error) for each in first.skipped)
    if isinstance(first.value, (AssertionError, RuntimeError)):
        frames = [frame for frame, _ in traceback.walk_tb(first.value.__traceback__)]
        return bool(frames) and _ASK in frames[-1].f_code.co_names
    return isinstance(first.value, AttributeError) and bool(_OF_WORKER_INFO.search(str(first.value)))


def may_need_a_worker(first: Outcome, job: Job) -> bool:
    """An ``AttributeError`` of another kind. An iterable that is used up by reading would lose the batch."""
    is_attribute_error = first.kind == Kind.FAILED and isinstance(first.value, AttributeError)
    return is_attribute_error and not (job.description.streaming and is_used_up(job.user_objects()))


def is_used_up(objects: dict[str, Any]) -> bool:
    """Whether reading the iterable may take samples out of it, which no state of its own would put back."""
    if sources.has_state(objects["dataset"]):
        return False
    dataset = {"dataset": objects["dataset"]}
    holds_iterator = any(hasattr(type(each), "__next__") for _, each in generators.reachable(dataset))
    return holds_iterator or not _TAKING.isdisjoint(code_of(dataset).names)


def cannot_be_tried(objects: dict[str, Any]) -> bool:
    """Whether an iterable is seen to need a worker, and to lose samples if it were read without one first."""
    asking = [each.__code__ for each in code_of(objects).functions if _ASK in names_in(each.__code__)]
    return bool(asking) and all(relies_on(each, _ASK) for each in asking) and is_used_up(objects)


class RepeatableOrder:
    """An epoch's order that can be begun again, as long as only its first draw has been taken."""

    def __init__(self, order: SamplerOrder) -> None:
        self._order = order
        self._draws, self._mark = order.draws()
        self._first: list[Draw] = []
        if order.draws_freely:  # The seed is drawn at the same point with and without workers.
            next(self._first_draw(), None)

    def _first_draw(self) -> Iterator[Draw]:
        assert self._draws is not None
        self._first = self._first or list(itertools.islice(self._draws, 1))
        yield from self._first

    def draws(self) -> tuple[Iterator[Draw] | None, Any]:
        return self._draws and itertools.chain(self._first_draw(), self._draws), self._mark

    def save(self, state: State) -> None:
        self._order.save(state)
