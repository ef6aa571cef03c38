"""Seed each unit of a map by its place, so that random functions give the same result at any worker count."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.engine.random import generators, seeds, states
from stoker.system.imports import when_imported


def draw_roots() -> seeds.Roots:
    """One number from each global generator: whichever of them the user has seeded is then reproducible."""
    torch = sys.modules.get("torch")
    own = random.getrandbits(62)
    third = own if torch is None else int(torch.randint(1 << 62, (), device="cpu"))
    return tuple(map(seeds.digest, range(3), (own, int(np.random.randint(1 << 62, dtype=np.int64)), third)))


@contextlib.contextmanager
def seeding_torch_at_import() -> Iterator[None]:
    """A function that imports torch as it runs draws the same numbers here as in a worker."""
    running = True

    def seed(torch: Any) -> None:
        if running:
            torch.default_generator.manual_seed(generators.last_torch_seed)

    if "torch" not in sys.modules:
        when_imported("torch", seed)
    try:
        yield
    finally:
        running = False


class Seeder:
    """It also reseeds the generators that the function holds, or every worker would repeat the same numbers."""

    def __init__(self, roots: seeds.Roots, holders: dict[str, Any]) -> None:
        self._roots = roots
        self._held = generators.held_by(holders)
        self._states = generators.save(self._held)
        self._held_roots = [seeds.digest(state) for state in self._states.values()]

    def seed(self, place: int) -> None:
        key = seeds.mix(place + 1)
        generators.seed_globals([seeds.mix(root ^ key) for root in self._roots])
        for generator, root in zip(self._held.values(), self._held_roots, strict=True):
            _reseed(generator, seeds.mix(root ^ key))

    def restore(self) -> None:
        """For an inline map, where the generators are the caller's own."""
        generators.restore(self._held, self._states)


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.RandomState) and type(generator._bit_generator) is np.random.MT19937:
        generator.seed(seed & 0xFFFFFFFF)  # ``states.seed`` gives other numbers than a stored map was begun with.
    else:
        states.seed(generator, seed)
