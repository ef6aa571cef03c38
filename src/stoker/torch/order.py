"""A torch sampler as an order that can be saved and resumed.

A sampler with a state of its own is restored from it. Any other is run again from the random states that it
began the epoch with, and what was delivered is skipped: no sample is loaded for that.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils import data

from stoker.engine import generators, seeds
from stoker.engine.position import Position
from stoker.engine.task import Draw
from stoker.errors import StateError, warn
from stoker.loader import ranks
from stoker.loader.order import SPARES
from stoker.loader.sources import has_state
from stoker.loader.state import State, decode_generators, encode_generators
from stoker.torch import internals

_SEEDED_ONCE = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_DETERMINED = (data.SequentialSampler, data.DistributedSampler, range)


class Mark(NamedTuple):
    indices: Any
    states: dict[str, Any]
    """Of the sampler and its iterator, where they have one."""
    redo: int = 0
    """How many draws lie between those states and this point."""


class SamplerOrder:
    def __init__(self, loader: data.DataLoader[Any], *, spares: bool = False) -> None:
        self._streaming = isinstance(loader.dataset, data.IterableDataset)
        self._batched = loader.batch_sampler is not None
        self._outer = internals.index_sampler(loader)
        self._rebatches = type(self._outer) is data.BatchSampler
        self._sampler = self._outer.sampler if self._rebatches else self._outer
        self._spares = spares
        self._own = generators.held_by({"generator": loader.generator, "sampler": self._outer}, [loader.dataset])
        self._chain = [each for each in chain_of(self._outer) if type(getattr(each, "epoch", None)) is int]
        self._epochs = [each.epoch for each in self._chain]
        self._iterator: Any = None
        self._opening = Mark(None, self._states())
        self._opens: list[generators.Saved] = []
        self._first: generators.Saved | None = None
        self._saved: State | None = None
        self.shared_seed: int | None = None
        self.at_will = not self._streaming and _is_stock(self._outer)

    def open(self) -> None:
        """Call the sampler's ``__iter__``, as torch does once or twice for each epoch."""
        if not self._streaming:
            with self._recorded() as drawn_from:
                self._iterator = None if self._rebatches else iter(self._outer)
            self._opens.append(drawn_from)

    def resume(self, saved: State) -> None:
        """In place of ``open``."""
        self._saved = saved
        self._opens = [decode_generators(each) for each in saved.order["opens"]]
        self._first = None if saved.order["first"] is None else decode_generators(saved.order["first"])
        self._epochs, self.shared_seed = saved.order["epochs"], saved.order["shared_seed"]
        self._set_epochs(self._epochs)
        generators.restore(self._own, decode_generators(saved.order["generators"]))

    def draws(self, start: Position, read_ahead: int) -> tuple[Iterator[Draw] | None, Any]:
        if self._streaming:
            return None, self._opening
        if self._saved is None:
            return self._with_spares(self._from_the_start()), self._opening
        with generators.globals_preserved():
            return self._from_saved(self._saved, read_ahead)

    def _from_the_start(self) -> Iterator[Draw]:
        draws = self._draw(self._opening, {})
        own = generators.save(self._own)
        with self._recorded() as drawn_from:
            first = list(itertools.islice(draws, 1))
        self._first = {**own, **drawn_from}
        yield from first
        yield from draws

    def _from_saved(self, saved: State, read_ahead: int) -> tuple[Iterator[Draw], Mark]:
        mark = Mark(None, saved.sampler_state or {}, saved.order["redo"])
        is_midway = bool(mark.states) and saved.position.number > mark.redo
        self._load(self._sampler, "sampler", mark.states)
        for drawn_from in self._opens[-1:] if is_midway else self._opens:
            generators.restore(self._generators(), drawn_from)
            self._iterator = None if self._rebatches else iter(self._outer)
        if self._first is None:
            self._opening = mark
            return self._with_spares(self._from_the_start()), mark
        generators.restore(self._generators(), self._first)
        if is_midway and self._rebatches:
            self._load(self._sampler, "sampler", mark.states)  # It may own one of the generators just set.
        draws = self._with_spares(self._draw(mark._replace(redo=0), mark.states if is_midway else {}))
        for draw in itertools.islice(draws, mark.redo if mark.states else saved.position.number):
            mark = draw.mark
        if not mark.states and saved.order["rank"] == list(ranks.current()) and saved.order["last"] != _digest(mark):
            warn(
                "The sampler did not repeat the order that the state was saved in, so this epoch will miss some "
                "samples and repeat others. Give the sampler a fixed seed or a state_dict()."
            )
        # These too had been drawn when the state was saved, and must not draw from the trainer's generators.
        ahead = list(itertools.islice(draws, max(1, read_ahead) if self.at_will or is_midway else read_ahead))
        return itertools.chain(ahead, draws), mark

    def _draw(self, mark: Mark, iterator_state: dict[str, Any]) -> Iterator[Draw]:
        outer = self._outer
        if self._rebatches:  # Batching its sampler here gives access to that one's iterator.
            self._iterator = iter(self._sampler)
        self._load(self._iterator, "iterator", iterator_state)
        steps = data.BatchSampler(self._iterator, outer.batch_size, outer.drop_last) if self._rebatches else None
        tracked = has_state(self._sampler) or has_state(self._iterator)
        for indices in _each(self._iterator) if steps is None else steps:
            if steps is None and type(indices) is list:
                indices = list(indices)  # A sampler may fill one list again and again.
            if not tracked:
                mark = Mark(indices, mark.states)
            elif steps is not None and len(indices) < outer.batch_size:
                # The sampler has run out, and its state may already be that of the next epoch.
                mark = Mark(indices, mark.states, 1)
            else:
                mark = Mark(indices, self._states())
            yield Draw(indices if self._batched else [indices], mark)

    def _with_spares(self, draws: Iterator[Draw]) -> Iterator[Draw]:
        return _add_spares(draws) if self._spares else draws

    def _states(self) -> dict[str, Any]:
        holders = {
            "sampler": self._sampler,
            "iterator": None if self._iterator is self._sampler else self._iterator,
        }
        return {name: copy.deepcopy(each.state_dict()) for name, each in holders.items() if has_state(each)}

    def _load(self, holder: Any, name: str, states: dict[str, Any]) -> None:
        if name in states:
            if not has_state(holder):
                raise StateError(
                    f"This state holds that of a {name}, but {type(holder).__name__} has no load_state_dict()."
                )
            holder.load_state_dict(copy.deepcopy(states[name]))

    def _generators(self) -> dict[str, Any]:
        return {**generators.global_generators(), **self._own}

    @contextlib.contextmanager
    def _recorded(self) -> Iterator[generators.Saved]:
        """Gives the earlier states of the generators that the block drew from."""
        watched = self._generators()
        before, drawn_from = generators.save(watched), generators.Saved()
        yield drawn_from
        after = generators.save(watched)
        drawn_from.update({name: state for name, state in before.items() if after[name] != state})

    def _set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, epoch in zip(self._chain, epochs, strict=False):
            if epoch is not None:
                sampler.epoch = epoch

    def save(self, state: State) -> None:
        mark: Mark = state.position.mark or self._opening
        replayed = not state.finished or bool(mark.states)
        state.sampler_state = mark.states or None
        state.order = {
            "opens": [encode_generators(each) for each in self._opens] if replayed else [],
            "first": encode_generators(self._first) if replayed and self._first is not None else None,
            "generators": encode_generators(
                generators.save(self._own) if state.finished or self._first is None else {}
            ),
            "epochs": self._epochs,
            "later_epochs": [
                None if each.epoch == was else each.epoch for each, was in zip(self._chain, self._epochs, strict=False)
            ],
            "redo": mark.redo,
            "last": _digest(mark),
            "rank": list(ranks.current()),
            "shared_seed": self.shared_seed,
        }

    def take_over(self, saved: State) -> None:
        """Check a state that is being loaded. If its epoch is finished, leave the sampler as that left it."""
        if saved.finished:
            self._pass_the_end(saved)
        elif not self._streaming and (world := saved.order["rank"][1]) != ranks.current().world and self._chain:
            raise StateError(
                f"This state was saved in mid-epoch with world size {world}, and a distributed sampler cannot go on "
                f"with {ranks.current().world}. Resume from the end of an epoch, or use stoker.Loader, which can."
            )

    def _pass_the_end(self, saved: State) -> None:
        epochs = list(self._epochs)
        if saved.sampler_state is not None and saved.epoch < 0:
            self._load(self._sampler, "sampler", saved.sampler_state)
        elif saved.sampler_state is not None:
            self.resume(saved)
            with generators.globals_preserved():
                deque(itertools.islice(self._from_saved(saved, 0)[0], 1), 0)
            if "sampler" not in saved.sampler_state:
                self._set_epochs([*epochs])
        self._set_epochs(saved.order["later_epochs"])
        generators.restore(self._own, decode_generators(saved.order["generators"]))


def _each(iterator: Any) -> Iterator[Any]:
    """A for loop would call ``__iter__`` once more, which restarts some samplers."""
    while True:
        try:
            yield next(iterator)
        except StopIteration:
            return


def _digest(mark: Mark) -> int:
    return seeds.digest(mark.indices)


def chain_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps."""
    chain = [sampler]
    for each in chain:
        inner = (getattr(each, "__dict__", {}).get(name) for name in ("sampler", "batch_sampler"))
        chain += [one for one in inner if one is not None and not any(one is known for known in chain)]
    return chain


def _is_stock(sampler: Any) -> bool:
    if type(sampler) is data.BatchSampler:
        return _is_stock(sampler.sampler)
    return type(sampler) in _DETERMINED or (type(sampler) in _SEEDED_ONCE and sampler.generator is None)


def _add_spares(draws: Iterator[Draw]) -> Iterator[Draw]:
    """Offer each step its neighbours: the earlier ones, and at the start the later ones."""
    first = list(itertools.islice(draws, SPARES + 1))
    for draw in first:
        yield draw._replace(spares=tuple(other.indices for other in first if other is not draw))
    recent = deque((draw.indices for draw in first), SPARES)
    for draw in draws:
        yield draw._replace(spares=tuple(reversed(recent)))
        recent.append(draw.indices)
