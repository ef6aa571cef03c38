"""Find out in a worker whether a job could as well run in the consumer's process."""

from __future__ import annotations

import os
import threading
import types
from collections.abc import Callable

from stoker.engine.job import Job
from stoker.engine.objects.holdings import Holdings
from stoker.engine.task import Kind, Outcome

_LOOKS_AFTER = (1, 4, 16)
"""Tasks."""
_OBJECTS = 300
_ASKS_WHERE_IT_RUNS = frozenset({"get_worker_info", "getpid", "current_process"})


class Audit:
    """Inline, a cache that loading fills, or a handle that it opens, would be the trainer's and every later fork's."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tasks = 0
        self._before: tuple[Holdings, tuple[int, int]] | None = None

    def around(self, run: Callable[[], Outcome]) -> Outcome:
        self._tasks += 1
        if self._before is None:
            self._before = Holdings(self._job.user_objects(), everything=False, most=_OBJECTS), _handles()
        outcome = run()
        if self._tasks in _LOOKS_AFTER and outcome.kind == Kind.BATCH:
            holdings, handles = self._before
            functions = (each for _, each in holdings.objects if type(each) is types.FunctionType)
            asks = any(_ASKS_WHERE_IT_RUNS.intersection(each.__code__.co_names) for each in functions)
            unchanged = not asks and handles == _handles() and holdings.changed() is None
            outcome.timing = outcome.timing._replace(left_unchanged=unchanged)
        return outcome


def _handles() -> tuple[int, int]:
    return len(os.listdir("/dev/fd")), threading.active_count()
