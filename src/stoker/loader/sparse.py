"""Load from a Grain ``MapDataset``, in which None stands for an element that was filtered out."""

from __future__ import annotations

import functools
import operator
from typing import Any

from stoker.engine.worker.step import NothingLeft, Step
from stoker.loader.jobs import IndexedJob


def is_sparse(source: Any) -> bool:
    return any(cls.__name__ == "MapDataset" and "grain" in cls.__module__.split(".") for cls in type(source).__mro__)


class SparseJob(IndexedJob):
    """A batch is what is left of its indices. One with nothing left is not delivered, unless ranks must keep step."""

    def __init__(self, *arguments: Any, batched: bool, keeps_step: bool) -> None:
        super().__init__(*arguments, batched=batched)
        self._keeps_step = keeps_step

    def run(self, indices: list[int], step: Step) -> Any:
        samples = self._present(indices, step)
        if not samples and self._keeps_step:
            samples = self._stand_in(indices[-1], step)
        if not samples:
            raise NothingLeft
        step.excluded = {}  # They are positions among the indices, and have been left out.
        return self._assemble(self._transformed(samples, step), step)

    def _present(self, indices: list[int], step: Step) -> list[Any]:
        samples = step.read_each(functools.partial(operator.getitem, self.source), indices)
        step.names = [name for name, sample in zip(step.names, samples, strict=True) if sample is not None]
        return [sample for sample in samples if sample is not None]

    def _stand_in(self, last: int, step: Step) -> list[Any]:
        """The next element that there is. Where there is none, no rank has a batch."""
        length, step.excluded = len(self.source), {}
        for distance in range(1, length):
            if samples := self._present([(last + distance) % length], step):
                return samples
        return []
