"""How far an epoch has been delivered: all that a resume needs, apart from the order itself."""

from __future__ import annotations

from typing import Any, NamedTuple

from stoker.engine.task import Brief, Checkpoint, Task


class Position(NamedTuple):
    """Immutable, so that a signal handler that saves a state never sees half of an update."""

    number: int = 0
    """Every task before this one has been delivered."""
    batches: int = 0
    mark: Any = None
    """The order's mark for task ``number - 1``."""
    ahead: dict[int, Any] = {}  # noqa: RUF012
    """The marks of later tasks that were delivered out of turn; None where a resume has yet to redraw one."""
    turn: int = 0
    """The stream whose batch comes next."""
    lanes: dict[int, Checkpoint] = {}  # noqa: RUF012

    def after(self, task: Task, lanes: int | None, *, counts: bool) -> Position:
        number, batches, mark, ahead, turn, checkpoints = self
        if task.number == number or task.lane is not None:
            number, mark = number + 1, task.draw.mark
            if ahead:
                ahead = {each: its_mark for each, its_mark in ahead.items() if each >= number}
                while ahead.get(number) is not None:
                    number, mark = number + 1, ahead.pop(number)
        else:
            ahead = {**ahead, task.number: task.draw.mark}
        if lanes is not None:
            lane = task.number % lanes if task.lane is None else task.lane
            turn = (lane + 1) % lanes
            if task.outcome is not None and task.outcome.checkpoint is not None:
                checkpoints = {**checkpoints, lane: task.outcome.checkpoint}
        return Position(number, batches + counts, mark, ahead, turn, checkpoints)


class Cursor:
    """Outlives its stream, so that a state can be taken after the workers are gone."""

    def __init__(self, brief: Brief, position: Position) -> None:
        self.brief = brief
        self.position = position
        self.previous = position
        """Where it stood one batch ago."""
        self.finished = False
