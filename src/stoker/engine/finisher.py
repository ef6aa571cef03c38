"""A last step on each batch, such as pinning or a device copy, done ahead of time on a thread."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stoker.engine.counters import Counters
from stoker.engine.task import Kind, Outcome, Task
from stoker.transport import codec

AHEAD = 2
"""How many batches may sit finished, on the device, before they are asked for."""


def batch_of(outcome: Outcome) -> Any:
    value, outcome.value = outcome.value, None
    return codec.decode(*value) if outcome.encoded else value


class Finisher:
    def __init__(self, finish: Callable[[Any], Any], counters: Counters) -> None:
        self._finish = finish
        self._counters = counters
        self._thread = ThreadPoolExecutor(1, "StokerFinisher")

    def start_on(self, tasks: Iterable[Task]) -> None:
        for task in itertools.islice(tasks, AHEAD):
            if task.finishing is None and task.outcome is not None and task.outcome.kind == Kind.BATCH:
                task.finishing = self._thread.submit(self.run, task.outcome)

    def run(self, outcome: Outcome) -> Any:
        started = time.perf_counter()
        batch = self._finish(batch_of(outcome))
        self._counters.finishing += time.perf_counter() - started
        return batch

    def close(self) -> None:
        on_own_thread = threading.current_thread().name.startswith("StokerFinisher")
        self._thread.shutdown(wait=not on_own_thread, cancel_futures=True)
