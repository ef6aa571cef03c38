"""Heal a fork that inherited a held lock, or a client whose thread is gone, by racing it with a clean worker."""

from __future__ import annotations

from stoker.engine.executors.base import Executor, Status
from stoker.engine.finisher import value_of
from stoker.engine.pool import WorkerPool
from stoker.engine.protocol import Died, Done, Lost, Offer, Start
from stoker.engine.roster import Worker
from stoker.engine.scheduler import work_of
from stoker.engine.task import Kind, Task, describe
from stoker.errors import StokerError, warn
from stoker.system import proc

FROZEN_SECONDS = 5.0
EARLY_TASKS = 32
_IDLE_CPU_SECONDS = 0.1
"""A wait that wakes now and then to look at the clock is still no progress."""


class Race:
    """At most one for each run: if the clean worker does no better, the task is simply slow."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._frozen: dict[Task, tuple[float, proc.Activity]] = {}
        self._task: Task | None = None
        self._rival: Executor | None = None
        self._stuck = ""

    def check(self, busy: dict[Worker, Status], now: float) -> None:
        if self._rival is not None:
            self._follow(self._rival)
        elif self._pool.executor.may_inherit_locks and self._task is None:
            earlier, self._frozen = self._frozen, {}
            for worker, status in busy.items():
                early = status.ticket in worker.tasks and status.seconds >= 0.2 and worker.completed < EARLY_TASKS
                task = next(iter(worker.wanted()), None)
                if early and task is not None and self._is_frozen(status.pid, task, earlier, now):
                    self._start(worker, task, status)
                    break

    def _is_frozen(self, pid: int, task: Task, earlier: dict[Task, tuple[float, proc.Activity]], now: float) -> bool:
        activity = proc.activity(pid)
        since, then = earlier.get(task, (now, activity))
        if activity.cpu_seconds - then.cpu_seconds > _IDLE_CPU_SECONDS or activity.io_bytes != then.io_bytes:
            since, then = now, activity
        if activity.may_be_locked or task in earlier:
            self._frozen[task] = (since, then)
        return activity.may_be_locked and now - since >= FROZEN_SECONDS

    def _start(self, worker: Worker, task: Task, status: Status) -> None:
        executor, scheduler, self._task = self._pool.executor, self._pool.scheduler, task
        self._stuck = (
            f"Worker {worker.index} has waited {FROZEN_SECONDS:.0f} s for a lock or a thread while loading "
            f"{describe(task.draw.indices, status.position)}:\n{executor.stack(worker.id)}\n"
        )
        try:
            self._rival = executor.rival(scheduler.threads)
        except StokerError as error:
            self._give_up(f"a clean start is not possible: {error}")
            return
        self._rival.start(Start(worker.id, scheduler.setup_for(worker.index), needed=True))
        self._rival.offer(Offer(worker.id, 1, scheduler.begin_for(worker.index), work_of(task)))
        self._rival.flush()

    def _follow(self, rival: Executor) -> None:
        if self._task is None or self._task.outcome is not None:
            self.close()
        elif end := next((event for event in rival.poll(0) if isinstance(event, (Done, Died, Lost))), None):
            if failure := _failure(end):
                self._give_up(f"a worker in a new interpreter failed at the same task: {failure}")
            else:
                self._switch(rival)

    def _give_up(self, reason: str) -> None:
        self.close()
        self._tell("stall", f"A fork inherits held locks but no threads, so it may wait for ever, and {reason}")

    def _switch(self, rival: Executor) -> None:
        """The rival's template is kept for the new workers, which run the task again."""
        self._rival = None
        rival.close()
        self._pool.send(self._pool.executor.stop_forking())
        self._tell(
            "start",
            "A worker in a new interpreter did the same task, so the fork had inherited a held lock or lost a thread. "
            'This loader now uses start="clean"; pass that yourself to save the wait.',
        )

    def _tell(self, kind: str, text: str) -> None:
        self._pool.counters.note(kind, self._stuck + text)
        warn(self._stuck + text)

    def close(self) -> None:
        rival, self._rival = self._rival, None
        if rival is not None:
            rival.close(gently=False)


def _failure(end: Done | Died | Lost) -> str | None:
    if not isinstance(end, Done):
        return "It died."
    if end.outcome.kind == Kind.FAILED:
        return str(value_of(end.outcome))
    # Skipping every sample is no proof that a new interpreter can load any.
    return end.outcome.skipped[-1].error if end.outcome.kind == Kind.EMPTY and end.outcome.skipped else None
