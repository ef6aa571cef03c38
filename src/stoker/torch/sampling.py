"""Read a torch sampler as a series of draws, each with the sampler's own state as of that draw."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils import data

from stoker.engine.task import Draw
from stoker.errors import StateError
from stoker.loader.order import SPARES
from stoker.loader.sources import has_state

_SEEDED_ONCE = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_DETERMINED = (data.SequentialSampler, data.DistributedSampler, range)

States = dict[str, Any]
"""Of the ``"sampler"`` and its ``"iterator"``, where they have one."""


class Mark(NamedTuple):
    indices: Any
    states: States
    redo: int = 0
    """How many draws lie between those states and this point."""


class SamplerReader:
    """It does the work of torch's ``BatchSampler`` itself, which would hide the iterator of the sampler inside."""

    def __init__(self, index_sampler: Any, *, batched: bool) -> None:
        self._batcher = index_sampler if type(index_sampler) is data.BatchSampler else None
        self._sampler = index_sampler if self._batcher is None else index_sampler.sampler
        self._batched = batched
        self.opens_lazily = self._batcher is not None
        """A ``BatchSampler`` calls its sampler's ``__iter__`` only for the first draw."""
        self._iterator: Any = None
        self.asked = 0
        """How often this epoch has asked for a draw, the time that found the sampler's end included."""

    @property
    def is_stock(self) -> bool:
        """Whether the sampler is one of torch's that takes all its randomness with the first draw."""
        kind = type(self._sampler)
        return kind in _DETERMINED or (kind in _SEEDED_ONCE and self._sampler.generator is None)

    def open(self) -> None:
        self._iterator = None if self.opens_lazily else iter(self._sampler)

    def states(self) -> States:
        holders = {"sampler": self._sampler, "iterator": None if self._iterator is self._sampler else self._iterator}
        return {name: copy.deepcopy(each.state_dict()) for name, each in holders.items() if has_state(each)}

    def load(self, states: States) -> None:
        _load(self._sampler, "sampler", states)

    def draws(self, states: States, *, may_be_spent: bool = False) -> Iterator[Draw]:
        """Some samplers report the end of one pass until the next begins, and given that state, yield nothing once."""
        marks = self._marks(states)
        while True:
            self.asked += 1
            mark = next(marks, None)
            if mark is None and may_be_spent:
                self.open()
                marks = self._marks(states)
                mark = next(marks, None)
            if mark is None:
                return
            may_be_spent = False
            yield tuple.__new__(Draw, (mark.indices if self._batched else [mark.indices], mark, (), ()))

    def _marks(self, states: States) -> Iterator[Mark]:
        batcher = self._batcher
        if batcher is not None:
            self._iterator = iter(self._sampler)
        _load(self._iterator, "iterator", states)
        tracked = has_state(self._sampler) or has_state(self._iterator)
        steps: Any = _each(self._iterator) if batcher is None or not self.is_stock else self._iterator
        for indices in steps if batcher is None else data.BatchSampler(steps, batcher.batch_size, batcher.drop_last):
            if batcher is not None and tracked and len(indices) < batcher.batch_size:
                # The sampler has run out, and its state may already be that of the next epoch.
                yield Mark(indices, states, 1)
                continue
            states = self.states() if tracked else states
            # A batch sampler may fill one list again and again.
            yield tuple.__new__(
                Mark, (list(indices) if batcher is None and type(indices) is list else indices, states, 0)
            )


def _each(iterator: Any) -> Iterator[Any]:
    """A for loop would call ``__iter__`` once more, which restarts some samplers."""
    end = object()
    while (item := next(iterator, end)) is not end:
        yield item


def _load(holder: Any, name: str, states: States) -> None:
    if name in states:
        if not has_state(holder):
            raise StateError(
                f"This state holds that of a {name}, but {type(holder).__name__} has no load_state_dict()."
            )
        holder.load_state_dict(copy.deepcopy(states[name]))


def with_spares(draws: Iterator[Draw]) -> Iterator[Draw]:
    """Offer each step its neighbours: the earlier ones, and at the start the later ones."""
    first = list(itertools.islice(draws, SPARES + 1))
    for draw in first:
        yield draw._replace(spares=tuple(other.indices for other in first if other is not draw))
    recent = deque((draw.indices for draw in first), SPARES)
    for draw in draws:
        yield draw._replace(spares=tuple(reversed(recent)))
        recent.append(draw.indices)
