"""What the stages of a pipeline need from whoever runs them: a place to report to."""

from __future__ import annotations

from typing import Any

from stoker.engine.counters import Counters
from stoker.engine.skips import SkipGuard
from stoker.engine.task import Kind, Outcome, Timing
from stoker.engine.worker.step import Step
from stoker.errors import warn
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

    def __init__(self, *, skipping: bool = False) -> None:
        self.step = Step(board.private_cells(), 1, skipping, None)
        self.memory: Recycler | None = None
        """What batches are stacked in, where the thread has neither an arena nor a recycler."""
        self.seen = 0
        self._guard = SkipGuard(resumed=False)
        self._judged = 0

    def fail(self, metadata: Any, error: Exception) -> None:
        """Count the record as skipped, or raise."""
        if isinstance(error, StopIteration):
            cause, error = error, RuntimeError("StopIteration was raised, which would have ended the data early.")
            error.__cause__ = cause
        self.step.fail_sample(name_of(metadata), error)
        self._skipped()

    def _skipped(self) -> None:
        # The engine judges a task when it is over, and one in which every record fails never is.
        if verdict := self._guard.add(self._since_last(1)):
            raise verdict

    def _since_last(self, failed: int) -> Outcome:
        good, self._judged = max(0, self.seen - self._judged - failed), self.seen
        return Outcome(Kind.BATCH, None, Timing(samples=good), None, (self.step.skipped[-1],) if failed else ())


class ConsumerMonitor(Monitor):
    """For the stages that run in the consumer, outside any task."""

    def __init__(self, counters: Counters, *, skipping: bool) -> None:
        super().__init__(skipping=skipping)
        self.memory = Recycler()
        self._counters = counters

    def _skipped(self) -> None:
        skipped = self.step.skipped[-1]
        self._counters.add_skips((skipped,))
        if not self._guard.total:
            warn(
                f"Skipped sample {skipped.sample}: {skipped.error}\nAll skipped samples are listed in loader.report()."
            )
        del self.step.skipped[:-1]
        super()._skipped()

    def judge_whole_pass(self) -> None:
        self._guard.add(self._since_last(0))
        if verdict := self._guard.at_end():
            raise verdict
