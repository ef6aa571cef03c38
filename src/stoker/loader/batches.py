"""The iterator that users hold. It owns the workers: when it goes, they go."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

from stoker.engine.crew import Crew
from stoker.engine.delivery import Delivery
from stoker.engine.process_pool import ProcessPool
from stoker.engine.stream import Stream
from stoker.engine.task import Kind
from stoker.errors import StokerError, show_notes, warn
from stoker.explain.observer import Observer
from stoker.explain.subject import Staff

_CLOSE_SECONDS = 2.0


class Batches:
    stop_iteration_ends_the_loop = False

    def __init__(self, crew: Crew, *, persistent: bool, on_rest: Callable[[Stream], None]) -> None:
        self.crew = crew
        self.closed = False
        self.delivery: Delivery | None = None
        self.observer: Observer | None = None
        self._persistent = persistent
        self._on_rest = on_rest
        self._counters = crew.plan.counters
        self._lock = threading.RLock()
        self._exhausted = False
        self._advancing = False
        self._left_at = 0.0

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        kind, value = self._advance()
        if kind is Kind.BATCH:
            return value
        if kind is Kind.END:
            raise StopIteration
        if isinstance(value, StopIteration):
            value = self._stray_stop(value)
        show_notes(value)
        try:
            raise value
        finally:
            del self, value  # A traceback that is kept must not keep the workers.

    def _advance(self) -> tuple[Kind, Any]:
        if self.crew.pid != os.getpid():
            raise StokerError("This iterator belongs to the process that made it. Call iter(loader) here.")
        with self._lock:
            delivery, counters = self.delivery, self._counters
            if delivery is None:
                return (Kind.END, None) if self._exhausted else self._refuse()
            entered, waited = perf_counter(), counters.waited
            counters.stepped += entered - (self._left_at or entered)
            try:
                self._advancing = True
                kind, value = delivery.next()
            except BaseException:
                self._advancing = False
                self.close()  # Ctrl-C can land anywhere, so nothing in flight can be trusted.
                raise
            finally:
                self._advancing = False
                if self.closed:
                    self._shut_down(gently=False)
            if (observer := self.observer) is not None and (observer.delivered(entered) or kind is Kind.END):
                observer.look(self.staff(), value if kind is Kind.BATCH else None, ending=kind is Kind.END)
            self._left_at = perf_counter()
            counters.overhead += self._left_at - entered - (counters.waited - waited)
            if kind is Kind.END:
                self._exhausted = True
                if self._persistent:
                    self.end_epoch()
                else:
                    self.close()
            return kind, value

    def staff(self) -> Staff:
        pool, delivery = self.crew.pool, self.delivery
        processes = list(pool.workers) if isinstance(pool, ProcessPool) else []
        return Staff(self.crew.size, processes, None if delivery is None else delivery.stream.pacing.budget)

    def _refuse(self) -> NoReturn:
        raise StokerError(
            "This iterator was closed or interrupted in mid-epoch. Call iter(loader) for a new epoch, "
            "after loader.load_state_dict(loader.state_dict()) to finish this one instead."
        )

    def _stray_stop(self, stop: StopIteration) -> BaseException:
        if self.stop_iteration_ends_the_loop:
            warn(f"The dataset raised StopIteration, which ends a for loop in mid-epoch, as under torch.\n{stop}")
            return stop
        error = RuntimeError(f"The source raised StopIteration, which would have ended the epoch early.\n{stop}")
        error.__cause__ = stop
        return error

    def begin_epoch(self, delivery: Delivery) -> None:
        self.delivery, self._exhausted, self._left_at = delivery, False, 0.0

    def end_epoch(self) -> None:
        delivery, self.delivery = self.delivery, None
        if delivery is not None:
            delivery.close()
            self._on_rest(delivery.stream)

    def close(self) -> None:
        """Stop the workers. Batches that were delivered stay valid."""
        if self.closed or self.crew.pid != os.getpid():
            return
        self.closed = True
        if (delivery := self.delivery) is not None:
            delivery.stream.stopping = True  # Another thread may be waiting for a batch.
        locked = self._lock.acquire(timeout=_CLOSE_SECONDS)
        try:
            # A signal handler may have interrupted this very thread's wait, which then closes on its way out.
            if not (locked and self._advancing):
                self._shut_down(gently=True)
        finally:
            if locked:
                self._lock.release()

    def _shut_down(self, *, gently: bool) -> None:
        try:
            self.crew.close(gently=gently)
        finally:
            self.end_epoch()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A loader's iterator cannot be pickled. Save loader.state_dict() instead.")
