"""One run's results, as an iterator. It owns the workers: when it goes, they go."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NoReturn, Protocol, TypeVar

from stoker.engine.dispatcher import Delivery, Dispatcher
from stoker.engine.finisher import sent, value_of
from stoker.engine.pool import WorkerPool
from stoker.engine.position import Position
from stoker.engine.skips import SkipGuard
from stoker.engine.task import BATCH, END, FAILED, Kind, Outcome, Task
from stoker.engine.worker.failure import Raised
from stoker.errors import StokerError, show_notes

_CLOSE_SECONDS = 2.0

T = TypeVar("T")


class Owner(Protocol):
    """The engine, which lives for as long as any of its runs."""

    def started(self, run: Run) -> None: ...

    def delivered(self, run: Run, kind: Kind, value: Any, asked_at: float) -> None: ...


class Run:
    def __init__(
        self, owner: Owner, pool: WorkerPool, dispatcher: Dispatcher, delivery: Delivery, position: Position
    ) -> None:
        self.owner = owner
        self.pool = pool
        self.position = position
        """Past all that has been delivered, failures included."""
        self.mark: Any = None
        """That of the task which was delivered last, for a run that is not ordered."""
        self.closed = False
        """True once its workers have gone, or have gone on to another run."""
        self._dispatcher: Dispatcher | None = dispatcher
        self._delivery = delivery
        self._transfer = delivery.transfer
        self._counters = pool.counters
        partial = delivery.partial or position.batches > 0
        self._guard = SkipGuard(pool.counters, partial=partial) if pool.options.on_error == "skip" else None
        self._bundle: Iterator[tuple[Any, Any]] = iter(())
        """The batches that are left of a task with several, each with its mark."""
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._exhausted = self._driving = False
        self._left_at = 0.0

    def start(self) -> None:
        with self._lock:
            if self._dispatcher is not None:
                self._drive(self._start, self._dispatcher)

    def _start(self, dispatcher: Dispatcher) -> None:
        dispatcher.start()
        self.owner.started(self)

    def peek(self) -> Outcome | None:
        """What has come of the task that is due, for a run without workers. It stays to be delivered."""
        with self._lock:
            if self._dispatcher is None or self._pid != os.getpid():
                return None
            task = self._drive(Dispatcher.load_inline, self._dispatcher)
            return None if task is None else task.outcome

    def has_result(self) -> bool:
        """Whether ``advance`` would return without waiting."""
        with self._lock:
            return self._dispatcher is not None and self._drive(Dispatcher.has_result, self._dispatcher)

    def __iter__(self) -> Run:
        return self

    def __next__(self) -> Any:
        kind, value = self.advance()
        if kind is BATCH:
            return value
        try:
            raise StopIteration if kind is END else raisable(value)
        finally:
            del self, value  # A traceback that is kept must not keep the workers.

    def advance(self) -> tuple[Kind, Any]:
        """``BATCH`` with the batch, ``FAILED`` with its exception, or ``END``. It raises only if the run broke."""
        if self._pid != os.getpid():
            raise StokerError("This iterator belongs to the process that made it. Call iter(loader) here.")
        if self._transfer is not None:
            self._transfer.check()  # Before a batch is taken, so that none is lost.
        with self._lock:
            dispatcher, counters = self._dispatcher, self._counters
            if dispatcher is None:
                return (END, None) if self._exhausted else _refuse()
            entered, waited = perf_counter(), counters.waited
            counters.stepped += entered - (self._left_at or entered)
            kind, value = self._drive(self._next, dispatcher)
            counters.batches += kind is BATCH
            try:
                self.owner.delivered(self, kind, value, entered)
            except BaseException:
                self.close()  # A warning may have been made an error. Going on would pass over this batch.
                raise
            self._left_at = perf_counter()
            counters.overhead += self._left_at - entered - (counters.waited - waited)
            if kind is END:
                self._exhausted = True
                self._end(keep_workers=True) if self._delivery.keeps_workers else self.close()
            return kind, value

    def _drive(self, work: Callable[[Dispatcher], T], dispatcher: Dispatcher) -> T:
        """Call it with the lock. A close from a signal handler is put off until the work has returned."""
        try:
            self._driving = True
            return work(dispatcher)
        except BaseException:
            self._driving = False
            self.close()  # Ctrl-C can land anywhere, so nothing in flight can be trusted.
            raise
        finally:
            self._driving = False
            if self.closed:
                self._end(keep_workers=False, gently=False)

    def _next(self, dispatcher: Dispatcher) -> tuple[Kind, Any]:
        while (item := next(self._bundle, None)) is None:
            if (task := dispatcher.take()) is None:
                if self._dispatcher is None:
                    _refuse()  # Another thread could not wait to close it, and has dropped the tasks.
                guard, self._guard = self._guard, None
                return (FAILED, error) if guard is not None and (error := guard.at_end()) else (END, None)
            assert task.outcome is not None
            self.mark = task.draw.mark
            kind, value = self._open(task, task.outcome)
            self._counters.results += kind is BATCH
            if marks := task.draw.marks:
                self._bundle = zip(value if kind is BATCH else [Raised(value)] * len(marks), marks, strict=True)
                continue
            self.position = self.position.after(task, self.pool.scheduler.plan.assignment, counts=kind is BATCH)
            if kind is BATCH or kind is FAILED:
                return kind, value
        value, mark = item
        self.position = self.position.after_one(mark, counts=type(value) is not Raised)
        return (FAILED, value.exception()) if type(value) is Raised else (BATCH, value)

    def _open(self, task: Task, outcome: Outcome) -> tuple[Kind, Any]:
        if self._guard is not None and (error := self._guard.add(outcome.timing.samples, outcome.skipped)):
            return FAILED, error
        if outcome.kind != BATCH:
            return Kind(outcome.kind), value_of(outcome)
        try:
            if (transfer := self._transfer) is None:
                return BATCH, value_of(outcome)
            on_its_way = value_of(outcome) if task.finished else sent(outcome, transfer, self._counters)
            return BATCH, transfer.receive(on_its_way)
        except Exception as error:
            return FAILED, error

    def soon(self, chore: Callable[[], None]) -> None:
        """See ``Dispatcher.soon``. The chore must not refer to this run, which it would keep alive."""
        chore() if self._dispatcher is None else self._dispatcher.soon(chore)

    def hand_over(self) -> WorkerPool | None:
        """End this run, and give up its workers for another, unless they have gone."""
        with self._lock:
            if self._dispatcher is not None:
                self._drive(self._wind_down, self._dispatcher)
            gone, self.closed = self.closed, True
            return None if gone else self.pool

    def _wind_down(self, dispatcher: Dispatcher) -> None:
        if self.pool.scheduler.plan.assignment.carries_state:
            dispatcher.drain()
        self._end(keep_workers=True)

    def close(self) -> None:
        """Stop the workers. Batches that were delivered stay valid."""
        if self.closed or self._pid != os.getpid():
            return
        self.closed = True
        if (dispatcher := self._dispatcher) is not None:
            dispatcher.stopping = True  # Another thread may be waiting for a batch.
        locked = self._lock.acquire(timeout=_CLOSE_SECONDS)
        try:
            # A signal handler may have interrupted this very thread's work, which then closes on its way out.
            if not (locked and self._driving):
                self._end(keep_workers=False)
        finally:
            if locked:
                self._lock.release()

    def _end(self, *, keep_workers: bool, gently: bool = True) -> None:
        dispatcher, self._dispatcher, self._bundle = self._dispatcher, None, iter(())
        if dispatcher is not None:
            dispatcher.close(keep_workers=keep_workers, gently=gently)
        elif not keep_workers:
            self.pool.close(gently=gently)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()


def raisable(error: BaseException) -> BaseException:
    """A task's exception as an iterator may raise it."""
    if isinstance(error, StopIteration):
        cause = error
        error = RuntimeError(f"The source raised StopIteration, which would have ended the epoch early.\n{cause}")
        error.__cause__ = cause
    show_notes(error)
    return error


def _refuse() -> NoReturn:
    raise StokerError(
        "This iterator was closed or interrupted in mid-epoch. Call iter(loader) for a new epoch, "
        "after loader.load_state_dict(loader.state_dict()) to finish this one instead."
    )
