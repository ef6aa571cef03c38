"""A torch sampler as an order that can be saved and resumed.

A sampler with a state of its own is restored from it. Any other is run again from the random states that it
began the epoch with, and what was delivered is skipped: no sample is loaded for that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from stoker.common import torch_internals as internals
from stoker.engine.random import generators, seeds
from stoker.engine.task import Draw
from stoker.errors import StateError, warn
from stoker.loader import ranks
from stoker.loader.state import State
from stoker.torch.rewind import Rewinder
from stoker.torch.sampling import Mark, SamplerReader, with_spares


class SamplerOrder:
    def __init__(self, loader: data.DataLoader[Any], *, spares: bool = False) -> None:
        sampler = internals.index_sampler(loader)
        self._is_iterable = isinstance(loader.dataset, data.IterableDataset)
        self._spares = spares
        self._reader = SamplerReader(sampler, batched=loader.batch_sampler is not None)
        own = generators.held_by({"generator": loader.generator, "sampler": sampler}, [loader.dataset])
        self._rewinder = Rewinder(own)
        self._chain = [each for each in chain_of(sampler) if type(getattr(each, "epoch", None)) is int]
        self._epochs = [each.epoch for each in self._chain]
        self._opening = Mark(None, self._reader.states())
        self._opens: list[generators.Saved] = []
        """The generators as each call of the sampler's ``__iter__`` found them."""
        self._first: generators.Saved | None = None
        """The generators as the first draw found them."""
        self._saved: State | None = None
        self.shared_seed: int | None = None
        self.draws_freely = not self._is_iterable and self._reader.is_stock

    def open(self) -> None:
        """Call the sampler's ``__iter__``, as torch does once or twice for each epoch."""
        if not self._is_iterable:
            with self._rewinder.recording() as drawn_from:
                self._reader.open()
            self._opens.append(drawn_from)

    def resume(self, saved: State) -> None:
        """In place of ``open``."""
        self._saved = saved
        self._opens = [generators.decode(each) for each in saved.order["opens"]]
        self._first = None if saved.order["first"] is None else generators.decode(saved.order["first"])
        self._epochs, self.shared_seed = saved.order["epochs"], saved.order["shared_seed"]
        self._set_epochs(self._epochs)
        self._rewinder.restore(generators.decode(saved.order["generators"]))

    def draws(self) -> tuple[Iterator[Draw] | None, Any]:
        if self._is_iterable:
            return None, self._opening
        if self._saved is None:
            return self._from_the_start(self._reader.draws(self._opening.states)), self._opening
        with generators.globals_preserved():
            return self._from_saved(self._saved)

    def _from_the_start(self, draws: Iterator[Draw]) -> Iterator[Draw]:
        draws = with_spares(draws) if self._spares else draws
        own = self._rewinder.save_own()
        with self._rewinder.recording() as drawn_from:
            first = list(itertools.islice(draws, 1))
        self._first = {**own, **drawn_from}
        yield from first
        yield from draws

    def _from_saved(self, saved: State) -> tuple[Iterator[Draw], Mark]:
        mark = Mark(None, saved.sampler_state or {}, saved.order["redo"])
        # The draws that the sampler's own state stands for. The others are made again.
        covered = saved.position.number - mark.redo if mark.states else 0
        self._reader.load(mark.states)
        for drawn_from in self._opens[-1:] if covered else self._opens:
            self._rewinder.restore(drawn_from)
            self._reader.open()
        self._reader.asked = covered
        draws = self._reader.draws(mark.states, may_be_spent=bool(mark.states) and not covered)
        if self._first is None:
            return self._from_the_start(draws), mark
        self._rewinder.restore(self._first)
        if covered and self._reader.opens_lazily:
            self._reader.load(mark.states)  # It may own one of the generators just set.
        draws = with_spares(draws) if self._spares else draws
        for draw in itertools.islice(draws, saved.position.number - covered):
            mark = draw.mark
        if not mark.states:
            _check_repeated(saved, mark)
        # What had been read ahead took its random numbers before the trainer saved its generators.
        # A restored sampler is asked at least once, for it may begin by drawing what its state then replaces.
        ahead: list[Draw] = []
        asked = max(saved.order["asked"], covered + 1)
        while self._reader.asked < asked and (early := next(draws, None)) is not None:
            ahead.append(early)
        return itertools.chain(ahead, draws), mark

    def _set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, epoch in zip(self._chain, epochs, strict=False):
            if epoch is not None:
                sampler.epoch = epoch

    def save(self, state: State) -> None:
        mark: Mark = state.position.mark or self._opening
        replayed = not state.finished or bool(mark.states)
        state.sampler_state = mark.states or None
        state.order = {
            "opens": [generators.encode(each) for each in self._opens] if replayed else [],
            "first": generators.encode(self._first) if replayed and self._first is not None else None,
            "generators": generators.encode(self._rewinder.save_own() if state.finished or self._first is None else {}),
            "epochs": self._epochs,
            "later_epochs": [
                None if each.epoch == was else each.epoch for each, was in zip(self._chain, self._epochs, strict=False)
            ],
            "redo": mark.redo,
            # How far a stock sampler has been read depends on timing, and only its first draw matters.
            "asked": 1 if self.draws_freely else self._reader.asked,
            "last": seeds.digest(mark.indices),
            "rank": list(ranks.current()),
            "shared_seed": self.shared_seed,
        }

    def take_over(self, saved: State) -> None:
        """Check a state that is being loaded. If its epoch is finished, leave the sampler as that left it."""
        if saved.finished:
            self._pass_the_end(saved)
        elif (world := saved.order["rank"][1]) != ranks.current().world and self._chain:
            raise StateError(
                f"This state was saved in mid-epoch with world size {world}, and a distributed sampler cannot go on "
                f"with {ranks.current().world}. Resume from the end of an epoch, or use stoker.Loader, which can."
            )

    def _pass_the_end(self, saved: State) -> None:
        """A sampler's state is from its last draw: whatever it does on running out has yet to be done."""
        epochs = self._epochs
        if saved.sampler_state is not None and saved.epoch < 0:
            self._reader.load(saved.sampler_state)
        elif saved.sampler_state is not None:
            self.resume(saved)
            with generators.globals_preserved():
                next(self._from_saved(saved)[0], None)
            if "sampler" not in saved.sampler_state:
                self._set_epochs(epochs)
        self._set_epochs(saved.order["later_epochs"])
        self._rewinder.restore(generators.decode(saved.order["generators"]))


def _check_repeated(saved: State, mark: Mark) -> None:
    if saved.order["rank"] == list(ranks.current()) and saved.order["last"] != seeds.digest(mark.indices):
        warn(
            "The sampler did not repeat the order that the state was saved in, so this epoch will miss some "
            "samples and repeat others. Give the sampler a fixed seed or a state_dict()."
        )


def chain_of(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps."""
    chain = [sampler]
    for each in chain:
        inner = (getattr(each, "__dict__", {}).get(name) for name in ("sampler", "batch_sampler"))
        chain += [one for one in inner if one is not None and not any(one is known for known in chain)]
    return chain
