"""Several small batches as one task, for sources that make a batch in less time than the engine spends on a task.

The consumer cannot tell: batches, errors and saved states are those of one task for each batch.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.engine.delivery import Delivery
from stoker.engine.position import Position
from stoker.engine.task import Kind, Task
from stoker.engine.worker.step import Step
from stoker.loader.jobs import SourceJob
from stoker.sources.base import Rows, Source

_BYTES = 2 << 20
_FEWEST, _MOST = 4, 64


def count_for(source: Source, batch_size: int) -> int:
    """How many batches to make at once; 0 if it is not worth it."""
    count = min(_MOST, _BYTES // (batch_size * source.row_bytes)) if source.row_bytes else 0
    return count if count >= _FEWEST else 0


class _Apart(NamedTuple):
    results: list[tuple[Kind, Any]]


class BundleJob(SourceJob):
    """A task's indices have a row for each batch."""

    def run(self, indices: Rows, step: Step) -> Any:
        try:
            return super().run(indices.reshape(-1), step)
        except Exception:
            pass  # Only the batch at fault may fail.
        return _Apart([self._alone(rows, step) for rows in indices])

    def _alone(self, rows: Rows, step: Step) -> tuple[Kind, Any]:
        try:
            return Kind.BATCH, super().run(rows, step)
        except Exception as error:
            return Kind.FAILED, error


class BundleDelivery(Delivery):
    """A task's mark holds the mark of each of its batches."""

    _ready: Iterator[tuple[tuple[Kind, Any], Any]] = iter(())
    _begun = False
    """Whether the present task has given a batch."""

    def next(self) -> tuple[Kind, Any]:
        while (ready := next(self._ready, None)) is None:
            if (task := self.stream.take()) is None:
                return super().next()
            self.stream.top_up()
            self._ready = zip(self._results(task), task.draw.mark or [self._position.mark], strict=False)
            self._begun = False
        result, mark = ready
        number, batches, _, ahead, turn, lanes = self._position
        self._position = Position(number + 1, batches + (result[0] is Kind.BATCH), mark, ahead, turn, lanes)
        if result[0] is Kind.BATCH:
            self._counters.batches += 1
            self._counters.bundled += self._begun
            self._begun = True
            self.cursor.previous, self.cursor.position = self.cursor.position, self._position
        return result

    def _results(self, task: Task) -> list[tuple[Kind, Any]]:
        assert task.outcome is not None
        kind, value = self._open(task, task.outcome)
        if kind != Kind.BATCH:
            return [(kind, value)] * len(task.draw.mark or [None])
        if isinstance(value, _Apart):
            return value.results
        return [(Kind.BATCH, batch) for batch in _cut(value, *task.draw.indices.shape)]

    def close(self) -> None:
        self._ready = iter(())
        super().close()


def _cut(bundle: Any, count: int, size: int) -> list[Any]:
    if isinstance(bundle, dict):
        columns = [_cut(part, count, size) for part in bundle.values()]
        return [dict(zip(bundle, parts, strict=True)) for parts in zip(*columns, strict=True)]
    return list(bundle.reshape(count, size, *bundle.shape[1:]))
