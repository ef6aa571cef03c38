"""The base of jobs whose user code may call torchvision."""

from __future__ import annotations

from typing import Any

from stoker.engine.job import Job, WorkerInfo
from stoker.engine.worker.step import Step
from stoker.vision.hooks import Replacement


class ReplacingJob(Job):
    """It has ``load`` in place of ``run``, which calls that with torchvision's steps replaced."""

    replaces = False
    _replacement: Replacement | None = None

    def start(self, worker: WorkerInfo) -> None:
        self._replacement = Replacement() if self.replaces and not self.description.pure else None

    def steps(self) -> dict[str, str]:
        return {} if self._replacement is None else self._replacement.steps

    def run(self, indices: Any, step: Step) -> Any:
        if self._replacement is None:
            return self.load(indices, step)
        return self._replacement.run(self.load, indices, step)

    def load(self, indices: Any, step: Step) -> Any:
        raise NotImplementedError
