"""A last step on each batch, such as pinning or a device copy, done ahead of time on a thread."""

from __future__ import annotations

import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from stoker.engine.counters import Counters
from stoker.engine.task import Kind, Outcome, Task
from stoker.transport import codec

AHEAD = 2
"""How many batches may sit finished, on the device, before they are asked for."""
_JOIN_SECONDS = 5.0


def batch_of(outcome: Outcome) -> Any:
    value, outcome.value = outcome.value, None
    return codec.decode(*value) if outcome.encoded else value


class Finisher:
    """No ``ThreadPoolExecutor``: those refuse work once the main thread has ended, though another may be training."""

    def __init__(self, finish: Callable[[Any], Any], counters: Counters) -> None:
        self._finish = finish
        self._counters = counters
        self._inbox: queue.SimpleQueue[tuple[Outcome, Future[Any]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._closed = False

    def start_on(self, tasks: Iterable[Task]) -> None:
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="StokerFinisher", daemon=True)
            thread.start()
            self._thread = thread
        for task in itertools.islice(tasks, AHEAD):
            if task.finishing is None and task.outcome is not None and task.outcome.kind == Kind.BATCH:
                task.finishing = Future()
                self._inbox.put((task.outcome, task.finishing))

    def _work(self) -> None:
        while (item := self._inbox.get()) is not None:
            self._settle(*item)
            del item  # Or it would keep a batch on the device while it waits.

    def _settle(self, outcome: Outcome, future: Future[Any]) -> None:
        if self._closed:
            future.cancel()
            return
        try:
            future.set_result(self.run(outcome))
        except BaseException as error:
            future.set_exception(error)

    def run(self, outcome: Outcome) -> Any:
        started = time.perf_counter()
        batch = self._finish(batch_of(outcome))
        self._counters.finishing += time.perf_counter() - started
        return batch

    def close(self) -> None:
        self._closed = True
        self._inbox.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
