"""What leaving out ``num_workers`` means: loading in this process, as under torch, unless workers are needed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from stoker.engine.options import Options
from stoker.engine.task import Draw, Kind, Outcome
from stoker.integrations import lightning
from stoker.loader.state import State
from stoker.torch.order import SamplerOrder


class _LeftOut(int):
    """Equal to torch's default, and told from a 0 that was given."""


LEFT_OUT = _LeftOut(0)

_FOR_WORKERS = ("threads_per_worker", "executor", "start", "worker_gpus", "memory_limit", "retries")


def asks_for_workers(name: str, value: Any) -> bool:
    """Whether this argument of the loader's, with this value, would mean nothing without workers."""
    if name in _FOR_WORKERS:
        return bool(value != getattr(Options, name))
    if name == "worker_init_fn":
        return value is not None and not lightning.is_its_seeding(value)
    if name in ("prefetch_factor", "multiprocessing_context"):
        return value is not None
    return name in ("persistent_workers", "timeout") and bool(value)


def needs_a_worker(first: Outcome) -> bool:
    """Whether the first batch failed as it does if ``get_worker_info()`` is used without a check for None."""
    if first.kind == Kind.FAILED:
        return isinstance(first.value, AttributeError)
    return any(each.error.startswith("AttributeError:") for each in first.skipped)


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
