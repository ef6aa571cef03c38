"""Turn a stream's finished tasks into what the consumer sees: a batch, an exception, or the end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stoker.engine.finisher import Finisher, batch_of
from stoker.engine.position import Cursor
from stoker.engine.skips import SkipGuard
from stoker.engine.stream import Stream
from stoker.engine.task import Kind, Outcome, Task
from stoker.errors import warn


class Delivery:
    def __init__(self, stream: Stream, cursor: Cursor, finish: Callable[[Any], Any] | None) -> None:
        self.stream = stream
        self.cursor = cursor
        self._counters = stream.crew.plan.counters
        self._finisher = None if finish is None else Finisher(finish, self._counters)
        skipping = stream.crew.plan.options.on_error == "skip"
        self._guard = SkipGuard(resumed=cursor.position.batches > 0) if skipping else None
        self._position = cursor.position
        """Past a batch that failed, too. The cursor follows only once the consumer has gone on."""

    def next(self) -> tuple[Kind, Any]:
        """``BATCH`` with the batch, ``FAILED`` with its exception, or ``END``. Raises only if the engine broke."""
        stream, cursor = self.stream, self.cursor
        while (task := stream.take()) is not None:
            outcome = task.outcome
            assert outcome is not None
            stream.top_up()
            kind, value = self._open(task, outcome)
            self._position = self._position.after(task, cursor.brief.lanes, counts=kind == Kind.BATCH)
            if kind == Kind.BATCH:
                self._counters.batches += 1
                cursor.previous, cursor.position = cursor.position, self._position
            if kind == Kind.BATCH or kind == Kind.FAILED:
                return kind, value
        guard, self._guard = self._guard, None
        if guard is not None and (error := guard.at_end()):
            return Kind.FAILED, error
        cursor.position, cursor.finished = self._position, True
        return Kind.END, None

    def _open(self, task: Task, outcome: Outcome) -> tuple[Any, Any]:
        if self._guard is not None and (error := self._account_for_skips(self._guard, outcome)):
            return Kind.FAILED, error
        if outcome.kind != Kind.BATCH:
            value, outcome.value = outcome.value, None
            return outcome.kind, value
        try:
            return Kind.BATCH, batch_of(outcome) if self._finisher is None else self._finish(self._finisher, task)
        except Exception as error:
            return Kind.FAILED, error

    def _finish(self, finisher: Finisher, task: Task) -> Any:
        assert task.outcome is not None
        if not self.stream.read_ahead:
            return finisher.run(task.outcome)
        finisher.start_on([task])
        finisher.start_on(self.stream.open)
        assert task.finishing is not None
        return task.finishing.result()

    def _account_for_skips(self, guard: SkipGuard, outcome: Outcome) -> Exception | None:
        if outcome.skipped:
            self._counters.add_skips(outcome.skipped)
            if not guard.total:
                sample, error = outcome.skipped[0]
                warn(
                    f"Skipped sample {sample}: {error}\n"
                    "All skipped samples are listed in loader.report() or stoker.map.report()."
                )
        return guard.add(outcome)

    def close(self) -> None:
        self.stream.close()
        if self._finisher is not None:
            self._finisher.close()
