"""The iterator that users hold, and the record of how far they have taken it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from stoker.engine.position import Position, carried
from stoker.engine.run import Run, raisable
from stoker.engine.scheduler import RunPlan
from stoker.engine.task import BATCH, END, FAILED, Draw
from stoker.errors import warn
from stoker.loader.state import State, View


class Order(Protocol):
    """One epoch's way through the samples."""

    def draws(self) -> tuple[Iterator[Draw] | None, Any]:
        """The steps that are left, or None for a streaming job, and the mark of the place before them."""

    def save(self, state: State) -> None:
        """Fill in the front door's part of a state."""


@dataclass(slots=True)
class Cursor:
    """It outlives its run, so that a state can be taken after the workers are gone."""

    order: Order
    plan: RunPlan
    position: Position
    previous: Position
    """Where it stood one batch ago."""
    workers: int | None
    """The count to save, unless it is that of the plan's assignment."""
    outlives_epoch: bool
    """True if what the epoch leaves in the dataset is still there in the next."""
    finished: bool = False

    def state(self, view: View | None = None) -> State:
        plan, finished = self.plan, self.finished or view == "finished"
        position = self.previous if view == "one back" and not finished else self.position
        workers = plan.assignment.fixed if self.workers is None else self.workers
        state = State({}, plan.key.number, plan.key.seed, finished, plan.roots, workers, position, plan.opening)
        self.order.save(state)
        state.position = position._replace(mark=None, ahead=dict.fromkeys(position.ahead))
        if finished:
            state.opening = carried(plan.opening, position.checkpoints) if self.outlives_epoch else {}
            state.position = Position(position.number, position.batches)
        return state


class Batches:
    """With persistent workers one of these serves every epoch, as under torch."""

    stop_iteration_ends_the_loop = False
    run: Run
    cursor: Cursor
    build: Callable[[Any], Any] | None = None
    """Makes the batch out of a task's result, when it is asked for."""
    before_first: Callable[[Batches], None] | None = None
    """Called when the first batch is asked for. It may put another run in place."""
    promised: int | None = None
    """The length that an iterable dataset claimed. As in torch, that many batches may come before a warning does."""

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        if self.before_first is not None:
            prepare, self.before_first = self.before_first, None
            prepare(self)
        run, cursor = self.run, self.cursor
        try:
            kind, value = run.advance()
            if kind is FAILED:
                raise self._raisable(value)
            if kind is BATCH and self.build is not None:
                value = self.build(value)
            if self.promised is not None and run.position.batches > self.promised:
                self._warn_of_length(run.position.batches)
        except BaseException:
            self = run = value = None  # type: ignore[assignment]  # A traceback that is kept must not keep the workers.
            raise
        # Python runs signal handlers at calls and loops. There is none from here on, so a handler that takes a state
        # never counts a batch that is still in here.
        cursor.plan = run.pool.scheduler.plan
        if kind is END:
            cursor.position, cursor.finished = run.position, True
            raise StopIteration
        cursor.previous, cursor.position = cursor.position, run.position
        return value

    def _warn_of_length(self, batches: int) -> None:
        """The category and the opening words are torch's, so that filters written for it still apply."""
        promised, self.promised = self.promised, None
        name = type(self.run.pool.job.user_objects()["dataset"]).__name__
        warnings.warn(
            f"Length of IterableDataset {name} was reported to be {promised}(when accessing len(dataloader)), but "
            f"{batches} samples have been fetched. With workers, __iter__ must split its work by get_worker_info().",
            stacklevel=3,
        )

    def _raisable(self, error: BaseException) -> BaseException:
        if isinstance(error, StopIteration) and self.stop_iteration_ends_the_loop:
            warn(f"The dataset raised StopIteration, which ends a for loop in mid-epoch, as under torch.\n{error}")
            return error
        return raisable(error)

    @property
    def closed(self) -> bool:
        return self.run.closed

    def close(self) -> None:
        """Stop the workers. Batches that were delivered stay valid."""
        self.run.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A loader's iterator cannot be pickled. Save loader.state_dict() instead.")
