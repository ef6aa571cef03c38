"""Where a pipeline's stages report the records that fail, in a worker or in the consumer."""

from __future__ import annotations

from typing import Any

from stoker.engine.counters import Counters
from stoker.engine.skips import SkipGuard
from stoker.engine.worker.step import Step
from stoker.transport import board
from stoker.transport.recycler import Recycler


class _Derived(int):
    """The index of a record that an operation has made, and that so has no key."""

    def __repr__(self) -> str:
        return f"<index {int(self)}>"


def name_of(metadata: Any) -> Any:
    key = getattr(metadata, "record_key", None)
    return _Derived(getattr(metadata, "index", -1)) if key is None else key


class Monitor:
    """The stages outlive tasks, and find the present one in ``step``."""

    def __init__(self, counters: Counters | None = None, *, skipping: bool = False) -> None:
        """``counters`` is for the stages that run in the consumer, outside any task, and so count their own skips."""
        self.step = Step(board.private_cells(), 1, skipping, None)
        self.memory = None if counters is None else Recycler()
        """What batches are stacked in, where the thread has neither an arena nor a recycler."""
        self.seen = 0
        self._in_task = counters is None
        self._guard = SkipGuard(counters, partial=False)
        self._judged = 0

    def fail(self, metadata: Any, error: Exception) -> None:
        """Count the record as skipped, or raise."""
        if isinstance(error, StopIteration):
            cause, error = error, RuntimeError("StopIteration was raised, which would have ended the data early.")
            error.__cause__ = cause
        self.step.fail_sample(name_of(metadata), error)
        skipped = self.step.skipped[-1] if self._in_task else self.step.skipped.pop()
        # The engine counts skips when a task ends, but a task in which every record fails would never end.
        if verdict := self._guard.add(self._loaded_since(failed=1), [skipped]):
            raise verdict

    def _loaded_since(self, *, failed: int) -> int:
        loaded, self._judged = max(0, self.seen - self._judged - failed), self.seen
        return loaded

    def judge_whole_pass(self) -> None:
        self._guard.add(self._loaded_since(failed=0))
        if verdict := self._guard.at_end():
            raise verdict
