"""Heal a fork that inherited a held lock, or a client whose thread is gone, by racing it with a clean worker."""

from __future__ import annotations

import dataclasses

from stoker.engine import starter
from stoker.engine.counters import Counters
from stoker.engine.crew import Crew
from stoker.engine.process_pool import ProcessPool
from stoker.engine.process_worker import ProcessWorker
from stoker.engine.task import Kind, Task, describe
from stoker.errors import StokerError, WorkerCrashed, warn
from stoker.system import proc
from stoker.transport.board import CANCELLED

FROZEN_SECONDS = 5.0
EARLY_TASKS = 32
_IDLE_CPU_SECONDS = 0.1
"""A wait that wakes now and then to look at the clock is still no progress."""


class Race:
    """At most one for each epoch: if the clean worker does no better, the task is simply slow."""

    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self._over = False
        self._frozen: dict[Task, tuple[float, proc.Activity]] = {}
        self._rival: ProcessPool | None = None
        self._pair: tuple[Task, Task] | None = None
        self._stuck = ""

    def check(self, pool: ProcessPool, now: float) -> None:
        if self._rival is not None:
            self._follow(self._rival)
        elif pool.forked and pool.template.had_threads and not self._over:
            earlier, self._frozen = self._frozen, {}
            for worker in pool.workers:
                task, seconds = worker.running()
                if task is not None and worker.abandoned_at is not None:
                    task = next((each for each in worker.tasks if each.ticket > worker.cells[CANCELLED]), None)
                if task is None or seconds < 0.2 or worker.completed >= EARLY_TASKS:
                    continue
                if self._is_frozen(worker.pid or pool.template.pid, task, earlier, now):
                    self._start(pool, worker, task)
                    break

    def _is_frozen(self, pid: int, task: Task, earlier: dict[Task, tuple[float, proc.Activity]], now: float) -> bool:
        activity = proc.activity(pid)
        since, then = earlier.get(task, (now, activity))
        if activity.cpu_seconds - then.cpu_seconds > _IDLE_CPU_SECONDS or activity.io_bytes != then.io_bytes:
            since, then = now, activity
        if activity.on_futex or task in earlier:
            self._frozen[task] = (since, then)
        return activity.on_futex and now - since >= FROZEN_SECONDS

    def _start(self, pool: ProcessPool, worker: ProcessWorker, task: Task) -> None:
        crew, self._over = self._crew, True
        self._stuck = (
            f"Worker {worker.index} has waited {FROZEN_SECONDS:.0f} s for a lock or a thread while loading "
            f"{describe(task.draw.indices, worker.position)}:\n{worker.stack()}\n"
        )
        try:
            template = crew.starter.start_clean(
                crew.plan.job, crew.plan.options, crew.threads, starter.DEADLOCKED, renew_locks=True
            )
        except StokerError as error:
            self._give_up(f"a clean start is not possible: {error}")
            return
        brief = dataclasses.replace(crew.brief, latest=dict(crew.brief.latest))
        self._rival = ProcessPool(crew.plan._replace(counters=Counters()), brief, crew.threads, crew.starter, template)
        self._rival.quiet = True
        self._rival.found(pool.size, [worker.index])
        twin = Task(task.number, task.draw, task.lane)
        twin.excluded = task.excluded
        self._pair = (task, twin)
        self._rival.assign(self._rival.workers[0], twin)
        self._rival.flush()

    def _follow(self, rival: ProcessPool) -> None:
        assert self._pair is not None
        task, twin = self._pair
        if task.outcome is not None:
            self.close()
        elif failure := _failure(rival, twin):
            self._give_up(f"a worker in a new interpreter failed at the same task: {failure}")
        elif twin.outcome is not None:
            self._adopt(rival, task, twin)

    def _give_up(self, reason: str) -> None:
        self.close()
        text = f"{self._stuck}A fork inherits held locks but no threads, so it may wait for ever, and {reason}"
        self._crew.plan.counters.note("stall", text)
        warn(text)

    def _adopt(self, rival: ProcessPool, task: Task, twin: Task) -> None:
        crew, worker = self._crew, rival.workers[0]
        self._rival = None
        task.outcome = twin.outcome
        if crew.brief.roots is None:
            crew.brief.roots, crew.brief.lanes = rival.brief.roots, rival.brief.lanes
        if worker.index in rival.brief.latest:
            crew.brief.latest[worker.index] = rival.brief.latest[worker.index]
        rival.plan, rival.brief = crew.plan, crew.brief
        worker.brief, rival.quiet = crew.brief, False
        crew.starter.give_up_forking()
        crew.replace_pool(rival)
        text = (
            f"{self._stuck}A worker in a new interpreter did the same task, so the fork had inherited a held lock or "
            'lost a thread. This loader now uses start="clean"; pass that yourself to save the wait.'
        )
        crew.plan.counters.note("start", text)
        warn(text)

    def close(self) -> None:
        rival, self._rival = self._rival, None
        if rival is not None:
            rival.close(gently=False)


def _failure(rival: ProcessPool, twin: Task) -> str | None:
    """Collect the rival's news, and say what went wrong if it is out of the race."""
    try:
        rival.collect(0)
    except WorkerCrashed as error:
        return str(error)
    outcome = twin.outcome
    if outcome is None:
        return "It died." if rival.broken or rival.orphans else None
    if outcome.kind == Kind.FAILED:
        return str(outcome.value)
    # Skipping every sample is no proof that a new interpreter can load any.
    return outcome.skipped[-1].error if outcome.kind == Kind.EMPTY and outcome.skipped else None
