"""A run's last stage, such as pinning or a device copy, on a thread that works while the consumer is away."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from stoker.device.transfer import Transfer
from stoker.engine.counters import Counters
from stoker.engine.pool import WorkerPool
from stoker.engine.protocol import Died, Event, Finished, Lost
from stoker.engine.task import Kind, Outcome, Task
from stoker.transport import codec

_POLL_SECONDS = 0.25
_JOIN_SECONDS = 5.0

T = TypeVar("T")


def value_of(outcome: Outcome) -> Any:
    """Take the batch or the exception out of an outcome."""
    value, encoded, outcome.value, outcome.encoded = outcome.value, outcome.encoded, None, False
    if not encoded:
        return value
    return codec.decode(*value) if outcome.kind == Kind.BATCH else value.rebuild()


def sent(outcome: Outcome, transfer: Transfer, counters: Counters) -> Any:
    started = time.perf_counter()
    batch = transfer.send(value_of(outcome))
    counters.finishing += time.perf_counter() - started
    return batch


class Finisher:
    """The thread and the consumer take turns with the pool, and the consumer has the right of way.

    The thread collects results and offers the backlog. It draws no task, runs none inline and replaces no worker:
    that would run the user's code, or fork, in the middle of a training step.
    """

    def __init__(self, transfer: Transfer, pool: WorkerPool, pass_on: Callable[[Event], None]) -> None:
        self._transfer = transfer
        self._pool = pool
        self._pass_on = pass_on
        self.chores: deque[Callable[[], None]] = deque()
        """For the thread to call in its turn. Those that it has not got to are called in the consumer's next."""
        self._lock = threading.RLock()
        self._turn = threading.Condition(self._lock)
        self._consumer_is_in = self._polling = self._closed = False
        self._left_over: list[Event] = []
        self._error: BaseException | None = None
        # No ThreadPoolExecutor: those refuse work once the main thread has ended, though another may be training.
        self._thread = threading.Thread(target=self._work, name="StokerFinisher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def in_consumers_turn(self, work: Callable[[], T]) -> T:
        """``work`` has the pool to itself, after the events that the thread could not deal with are passed on."""
        self._interrupt()
        with self._lock:  # Not the condition, whose Python code Ctrl-C could leave with the lock held.
            try:
                while self.chores:
                    self.chores.popleft()()
                error, self._error = self._error, None
                if error is not None:
                    raise error
                while self._left_over:
                    self._pass_on(self._left_over.pop(0))
                return work()
            finally:
                self._consumer_is_in = False
                self._turn.notify()

    def _interrupt(self) -> None:
        self._consumer_is_in = True
        if self._polling:
            self._pool.executor.wake()

    def wait(self, timeout: float) -> None:
        """Within the consumer's turn, let the thread finish a batch."""
        self._turn.notify()
        self._turn.wait(timeout)

    def _work(self) -> None:
        event = None
        try:
            self._transfer.set_up_thread()
        except BaseException as error:
            self._error = error
        while (task := self._next_task(event)) is not None:
            assert task.outcome is not None
            try:
                event = [Finished(task, sent(task.outcome, self._transfer, self._pool.counters), failed=False)]
            except BaseException as error:
                event = [Finished(task, error, failed=True)]
            del task  # Neither name may keep a batch on the device while the thread waits.

    def _next_task(self, event: list[Finished] | None) -> Task | None:
        scheduler = self._pool.scheduler
        with self._turn:
            if event:
                self._pool.send(event.pop())
                self._turn.notify()
                self._do_chores()
            while not self._closed:
                if (task := scheduler.unfinished()) is not None:
                    return task  # Ahead of the chores, which would contend for the GIL with the end of next().
                self._do_chores()
                self._polling = True
                if self._consumer_is_in or self._left_over or self._error or not scheduler.awaits_results():
                    self._polling = False
                    self._turn.wait()
                else:
                    self._collect()
        return None

    def _do_chores(self) -> None:
        try:
            while self.chores and not self._closed:
                self.chores.popleft()()
        except BaseException as error:
            self._error = error

    def _collect(self) -> None:
        pool = self._pool
        try:
            events = pool.executor.poll(_POLL_SECONDS)
            if any(isinstance(event, (Died, Lost)) for event in events):
                self._left_over = events
                return
            for event in events:
                self._pass_on(event)
            pool.scheduler.dispatch(None)
            pool.flush()
        except BaseException as error:
            self._error = error
        finally:
            self._polling = False

    def stop(self) -> None:
        """The thread will not touch the pool again. It may still be in the last stage, which ``join`` waits for."""
        self._interrupt()
        self._closed = True
        if self._turn.acquire(timeout=_JOIN_SECONDS):  # Another thread of the consumer's may be stuck in its turn.
            self._turn.notify()
            self._turn.release()

    def join(self) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
