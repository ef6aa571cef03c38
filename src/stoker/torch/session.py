"""What a torch ``DataLoader`` on the engine keeps from one epoch to the next."""

from __future__ import annotations

from typing import Any

from stoker.explain.report import Report
from stoker.loader.session import Session

_WAIT_WORTH_ADVICE = 0.2
_MORE_READERS = (
    "An iterable dataset is read by one worker, and the trainer waits for it. If the dataset "
    "splits its work by get_worker_info(), more workers would help: set their number."
)


class TorchSession(Session):
    def __init__(self) -> None:
        super().__init__()
        self.seed_group: Any = None
        self._accelerate_passes: dict[int, int] = {}
        self.iterations = 0
        self.needs_workers: bool | None = None
        """For a loader without ``num_workers``: whether its dataset takes a worker for granted, if that is known."""

    def accelerate_epoch(self, told: int) -> int:
        """An epoch that was left early does not advance Accelerate's count, and must not repeat itself."""
        passes = self._accelerate_passes.get(told, 0)
        self._accelerate_passes = {told: passes + 1}
        return told + (passes << 32)

    def report(self) -> Report:
        if self.streams is not None:
            return super().report()
        counters, one_reader = self.engine.counters, self.engine.observer.subject.streams == 1
        waits = self.engine.tuner.setting.workers and counters.waited > _WAIT_WORTH_ADVICE * counters.stepped
        return self.engine.report([_MORE_READERS] if one_reader and waits else [])
