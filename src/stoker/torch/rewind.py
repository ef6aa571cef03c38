"""Note which generators a sampler draws from, so that a resume can set them back and have it draw the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from stoker.engine.random import generators
from stoker.engine.random.generators import Saved


class Rewinder:
    def __init__(self, own: dict[str, Any]) -> None:
        """``own`` holds the generators of the loader and its sampler. The global ones are the trainer's."""
        self._own = own

    def save_own(self) -> Saved:
        return generators.save(self._own)

    def restore(self, saved: Saved) -> None:
        generators.restore(self._all(), saved)

    @contextlib.contextmanager
    def recording(self) -> Iterator[Saved]:
        """Gives the earlier states of the generators that the block drew from."""
        before, drawn_from = generators.save(self._all()), Saved()
        yield drawn_from
        after = generators.save(self._all())
        drawn_from.update({name: state for name, state in before.items() if after[name] != state})

    def _all(self) -> dict[str, Any]:
        return {**generators.global_generators(), **self._own}
