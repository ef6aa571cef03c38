"""Find out in a worker whether a job could as well run in the consumer's process.

It could if loading changes nothing that the job holds and opens no file or thread, and if its code neither asks where
it runs nor may change an object in place. A batch that then fails inline is run again in a worker.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from stoker.engine.job import Job
from stoker.engine.objects.effects import may_write
from stoker.engine.objects.holdings import Holdings
from stoker.engine.objects.loading_code import code_of, package_of
from stoker.engine.task import Kind, Outcome

_LOOKS_AFTER = (1, 4, 16)
"""Tasks."""
_OBJECTS = 300
_ASKS_WHERE_IT_RUNS = frozenset({"get_worker_info", "getpid", "current_process"})
_ONLY_READ = ("datasets", "pyarrow", "pandas")


class Audit:
    """Inline, a cache that loading fills, or a handle that it opens, would be the trainer's and every later fork's."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tasks = 0
        self._has_read_code = False
        self._before: tuple[Holdings, tuple[int, int]] | None = None

    def around(self, run: Callable[[], Outcome]) -> Outcome:
        self._tasks += 1
        if self._before is None:
            self._before = Holdings(self._job.user_objects(), everything=False, most=_OBJECTS), _handles()
        outcome = run()
        if self._tasks in _LOOKS_AFTER and outcome.kind == Kind.BATCH:
            holdings, handles = self._before
            unchanged = handles == _handles() and holdings.changed() is None
            if not self._has_read_code:
                self._has_read_code, unchanged = True, unchanged and _is_harmless(self._job)
            outcome.timing = outcome.timing._replace(left_unchanged=unchanged)
        return outcome


def _is_harmless(job: Job) -> bool:
    """Only a part of a large dataset is compared, and only for a few batches. So its code must look safe too."""
    # A portable job has the stock collate, which leads to whatever libraries have registered with torch.
    code = code_of({name: each for name, each in job.user_objects().items() if name != "collate_fn"})
    own = [each for each in code.functions if package_of(each) not in _ONLY_READ]
    return _ASKS_WHERE_IT_RUNS.isdisjoint(code.names) and not any(may_write(each.__code__) for each in own)


def _handles() -> tuple[int, int]:
    return len(os.listdir("/dev/fd")), threading.active_count()
