"""The base of jobs whose user code may call torchvision."""

from __future__ import annotations

import operator
from typing import Any

from stoker.engine.job import Job, WorkerInfo
from stoker.engine.worker.step import Step
from stoker.vision.hooks import Replacement

_PAYS_AT_ONCE = 64
"""A worker's first batch would wait longer for the kernels than they save it, unless it has this many samples."""


class ReplacingJob(Job):
    """It has ``load`` in place of ``run``, which calls that with torchvision's steps replaced."""

    replaces = _is_first = False
    _replacement: Replacement | None = None

    def start(self, worker: WorkerInfo) -> None:
        self._replacement = Replacement() if self.replaces and not self.description.pure else None
        self._is_first = worker.kind == "process"

    def steps(self) -> dict[str, str]:
        return {} if self._replacement is None else self._replacement.steps

    def run(self, indices: Any, step: Step) -> Any:
        is_first, self._is_first = self._is_first, False
        if self._replacement is None or (is_first and operator.length_hint(indices) < _PAYS_AT_ONCE):
            return self.load(indices, step)
        return self._replacement.run(self.load, indices, step)

    def load(self, indices: Any, step: Step) -> Any:
        raise NotImplementedError
