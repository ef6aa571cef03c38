"""Notice workers that are alive but get nowhere: slow, stopped, deadlocked, or busy with an abandoned epoch."""

from __future__ import annotations

import time
from typing import Any

from stoker.engine.crew import Crew
from stoker.engine.pool import Pool, Worker
from stoker.engine.process_pool import ProcessPool
from stoker.engine.race import Race
from stoker.engine.task import Task, describe
from stoker.errors import LoaderTimeout, warn
from stoker.system import proc

STALL_SECONDS = 5.0
STALL_RATIO = 10
STALL_SECONDS_WITHOUT_PEERS = 20.0
CONFIRM_SECONDS = 1.0
"""A task that only looks old, because the whole job was suspended, is done by then."""
STOPPED_SECONDS = 2.0
ABANDONED_SECONDS = 1.0
_PROMPT_WARNINGS = 3
"""Each later one in an epoch takes a stall twice as long: slow data is not nagged about, and a hang still is."""
_LONGEST_GAP = 0.3


class Watch:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._race = Race(crew)
        self._checked = time.monotonic()
        self._watched = 0.0
        """A clock that all but stands still between checks, when the workers may have been suspended too."""
        self._overdue: dict[Task, float] = {}
        self._reported: dict[int, tuple[int, bool]] = {}
        self._warnings = 0
        self._stopped: dict[Worker, float] = {}

    def check(self, *, waiting: bool) -> None:
        pool = self._crew.pool
        if pool is None:
            return
        before, self._checked = self._checked, time.monotonic()
        self._watched += min(self._checked - before, _LONGEST_GAP)
        overdue, self._overdue = self._overdue, {}
        for worker in list(pool.workers):
            task, seconds = worker.running()
            if task is None:
                continue
            if worker.abandoned_at is None or not worker.ready:
                self._check_pace(worker, task, seconds, overdue.get(task, self._watched))
            elif waiting and min(seconds, time.monotonic() - worker.abandoned_at) > ABANDONED_SECONDS:
                pool.remove(worker, kill=True)
        if isinstance(pool, ProcessPool):
            pool.tend()
            if waiting:
                self._replace_stopped(pool)
                self._race.check(pool, self._watched)

    def _check_pace(self, worker: Worker, task: Task, seconds: float, overdue_since: float) -> None:
        counters = self._crew.plan.counters
        usual = max(counters.typical_wall, counters.wall / counters.tasks) if counters.tasks else 0.0
        comparable = counters.tasks and worker.ready
        limit = max(STALL_SECONDS, STALL_RATIO * usual) if comparable else STALL_SECONDS_WITHOUT_PEERS
        limit *= 2 ** max(0, self._warnings + 1 - _PROMPT_WARNINGS)
        if seconds < limit or self._reported.get(worker.index) == (task.number, worker.ready):
            return
        self._overdue[task] = overdue_since
        if self._watched - overdue_since < max(CONFIRM_SECONDS, 2 * usual):
            return
        self._reported[worker.index] = (task.number, worker.ready)
        others = f"; other batches take {usual:.3g} s" if comparable else ""
        text = f"Worker {worker.index} has been {_doing(worker, task)} for {seconds:.0f} s{others}."
        counters.note("stall", text)
        self._warnings += 1
        warn(f"{text}\n{worker.stack()}\nThe loader keeps waiting. Pass timeout= to have such a batch fail.")

    def _replace_stopped(self, pool: ProcessPool) -> None:
        now, earlier, self._stopped = self._watched, self._stopped, {}
        pool.wake_template()
        for worker in list(pool.workers):
            if worker.tasks and worker.pid and proc.is_stopped(worker.pid):
                self._stopped[worker] = earlier.get(worker, now)
                if now - self._stopped[worker] > STOPPED_SECONDS:
                    pool.remove(worker, kill=True)
                    pool.record_loss(f"Worker {worker.index} (pid {worker.pid}) was stopped by a signal.")

    def expire(self, task: Task, seconds: float) -> None:
        """Fail a task that the consumer has waited too long for, and end the worker that has it."""
        pool: Pool[Any] | None = self._crew.pool
        assert pool is not None
        worker = next((each for each in pool.workers if task in each.tasks), None)
        text = f"DataLoader timed out after {seconds} seconds, waiting for {describe(task.draw.indices)}."
        if worker is not None:
            text += f"\nWorker {worker.index} was {_doing(worker, worker.running()[0] or task)}:\n{worker.stack()}"
        pool.fail(task, LoaderTimeout(f"{text}\nRaise timeout if loading can take that long."))
        if worker is not None:
            pool.remove(worker, kill=True)

    def close(self) -> None:
        self._race.close()


def _doing(worker: Worker, task: Task) -> str:
    if not worker.ready:
        return "starting"
    return f"loading {describe(task.draw.indices, worker.position)}"
