"""Consecutive known steps on one image, replaced or as they are. All are torchvision's, so they may run twice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from stoker.vision import tables
from stoker.vision.known import Kind
from stoker.vision.lazy import LazyImage

Run = list[tuple[Any, Kind]]


class Attempt:
    def __init__(self, run: Run, given: Callable[[], Any], used: set[Hashable], replaced: list[Any]) -> None:
        """``given`` makes the input that torchvision's first step would get."""
        self.run, self.replaced, self._given = run, replaced, given
        self.work = used
        """What the replacement has done, in parts that are each compared with the original the first few times."""
        self._is_random = any(kind.is_random for _, kind in run)
        self._before = self.state()

    def state(self) -> torch.Tensor | None:
        return torch.get_rng_state() if self._is_random else None

    def replacement(self, value: Any, is_unseen: Callable[[Hashable], bool]) -> Any:
        """``is_unseen`` is asked just before the last steps, with the work that they will add."""
        sequence: Any = tuple([type(step) for step, _ in self.run])
        self.work.add(sequence)
        done = 0
        for at, (step, kind) in enumerate(self.run):
            if at < done:
                continue
            given = LazyImage.over(value, self.work)
            steps = [each for each, _ in itertools.takewhile(_is_table, self.run[at:])]
            unseen = at + len(steps) == len(self.run) and is_unseen((sequence, at))
            if steps and (value := tables.to_tensor(given, steps, is_unseen=unseen)) is not None:
                done = at + len(steps)
                self.replaced += steps
                self.work.add((sequence, at))
                continue
            value = step(given)
            if type(value) is LazyImage and (not kind.computes or (value is not given and not value.is_plain)):
                self.replaced.append(step)
                self.work.add((sequence, at))
        return value.plain() if type(value) is LazyImage else value

    def original(self) -> Any:
        """From the generator's state at the start."""
        if self._before is not None:
            torch.set_rng_state(self._before)
        value = self._given()
        for step, _ in self.run:
            value = step(value)
        return value


def _is_table(pair: tuple[Any, Kind]) -> bool:
    return pair[1].is_table
