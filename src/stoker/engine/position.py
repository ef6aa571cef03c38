"""How far a run has been delivered: all that is needed to go on from there, apart from the tasks themselves."""

from __future__ import annotations

from typing import Any, NamedTuple

from stoker.engine.assignment import Assignment, Rule
from stoker.engine.task import Checkpoint, Task


class Position(NamedTuple):
    """Immutable, so that a signal handler never sees half of an update. Pickled loaders name this class."""

    number: int = 0
    """Every task before this one has been delivered."""
    batches: int = 0
    mark: Any = None
    """The mark of task ``number - 1``."""
    ahead: dict[int, Any] = {}  # noqa: RUF012
    """The marks of later tasks that were delivered out of turn; None where a resume has yet to redraw one."""
    turn: int = 0
    """The stream whose batch comes next."""
    checkpoints: dict[int, Checkpoint] = {}  # noqa: RUF012
    """By worker, as of its latest task that was delivered."""

    def after(self, task: Task, assignment: Assignment, *, counts: bool) -> Position:
        number, batches, mark, ahead, turn, checkpoints = self
        if task.number == number or task.stream is not None:
            number, mark = number + 1, task.draw.mark
            if ahead:
                ahead = {each: its_mark for each, its_mark in ahead.items() if each >= number}
                while ahead.get(number) is not None:
                    number, mark = number + 1, ahead.pop(number)
        else:
            ahead = {**ahead, task.number: task.draw.mark}
        if assignment.workers > 1 and assignment.rule is not Rule.ANY:
            turn = ((assignment.worker_of(task) or 0) + 1) % assignment.workers
        if task.outcome is not None and task.outcome.checkpoint is not None and assignment.rule is not Rule.ANY:
            checkpoints = {**checkpoints, assignment.worker_of(task) or 0: task.outcome.checkpoint}
        return tuple.__new__(Position, (number, batches + counts, mark, ahead, turn, checkpoints))

    def after_one(self, mark: Any, *, counts: bool) -> Position:
        """Past one batch of a task that has several. It counts as if it had been a task of its own."""
        return Position(self.number + 1, self.batches + counts, mark, self.ahead, self.turn, self.checkpoints)


def carried(opening: dict[int, Checkpoint], latest: dict[int, Checkpoint]) -> dict[int, Checkpoint]:
    """What each worker brings into the next run."""
    return {worker: Checkpoint(*checkpoint[:2], 0) for worker, checkpoint in {**opening, **latest}.items()}
