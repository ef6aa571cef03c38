"""Find out whether a fork is to blame for a deadlock or a crash, by giving the same task to a clean worker.

A fork inherits held locks but no threads, and some libraries, such as TensorStore, abort in any fork of a process that
has used them. If the clean worker, the *rival*, succeeds, the loader goes on with ``start="clean"``.
"""

from __future__ import annotations

from stoker.engine.executors.base import Executor, Status
from stoker.engine.finisher import value_of
from stoker.engine.pool import WorkerPool
from stoker.engine.protocol import Died, Done, Lost, Offer, Start
from stoker.engine.roster import Worker
from stoker.engine.scheduler import work_of
from stoker.engine.task import Kind, Task, describe
from stoker.errors import StokerError, warn
from stoker.system import bystanders, proc
from stoker.system.deadlocks import Deadlock

FROZEN_SECONDS = 5.0
EARLY_TASKS = 32
CRASH_TRIAL_SECONDS = 60.0
_IDLE_CPU_SECONDS = 0.1
"""A wait that wakes now and then to look at the clock is still no progress."""


class Race:
    """One for each run. A wait that is only suspected is raced once: if the rival does no better, the task is slow."""

    def __init__(self, pool: WorkerPool) -> None:
        self.failure = ""
        """Why a clean start is no cure for a wait, once that is known."""
        self.obstacle = ""
        """Why a clean start cannot even be tried, once that is known."""
        self._pool = pool
        self._frozen: dict[Task, tuple[float, proc.Activity]] = {}
        self._task: Task | None = None
        self._rival: Executor | None = None
        self._worker = 0
        self._crashed_at: float | None = None
        """Set if the latest race is about a crash."""
        self._trouble = ""
        self._suspected = self._crash_tried = False

    @property
    def running(self) -> bool:
        return self._rival is not None

    @property
    def may_heal(self) -> bool:
        return self._pool.executor.forked and not self.failure

    def check(self, busy: dict[Worker, Status], now: float) -> None:
        if self._rival is not None:
            self._follow(self._rival, now)
        elif self.may_heal:
            earlier, self._frozen = self._frozen, {}
            for worker, status in busy.items():
                task = next(iter(worker.wanted()), None)
                if task and self._is_suspect(worker, status) and self._is_frozen(status.pid, task, earlier, now):
                    self._after_wait(worker, task, status)
                    break

    def _is_suspect(self, worker: Worker, status: Status) -> bool:
        if status.deadlock is not None:
            return status.deadlock is Deadlock.INTERNAL
        early = status.ticket in worker.tasks and status.seconds >= 0.2 and worker.completed < EARLY_TASKS
        return early and self._pool.executor.may_inherit_locks and self._task is None

    def _is_frozen(self, pid: int, task: Task, earlier: dict[Task, tuple[float, proc.Activity]], now: float) -> bool:
        activity = proc.activity(pid)
        activity = activity._replace(cpu_seconds=activity.cpu_seconds - bystanders.cpu_seconds(pid))
        since, then = earlier.get(task, (now, activity))
        if activity.cpu_seconds - then.cpu_seconds > _IDLE_CPU_SECONDS or activity.io_bytes != then.io_bytes:
            since, then = now, activity
        if activity.may_be_locked or task in earlier:
            self._frozen[task] = (since, then)
        return activity.may_be_locked and now - since >= FROZEN_SECONDS

    def _after_wait(self, worker: Worker, task: Task, status: Status) -> None:
        self._trouble = (
            f"Worker {worker.index} has waited {FROZEN_SECONDS:.0f} s for a lock or a thread while loading "
            f"{describe(task.draw.indices, status.position)}:\n{self._pool.executor.stack(worker.id)}\n"
        )
        self._suspected, self._crashed_at = status.deadlock is None, None
        self._start(worker, task)

    def after_crash(self, worker: Worker, task: Task, death: Died, now: float) -> None:
        """Only once, or every deadly sample would cost a new interpreter."""
        if not (self.running or self._crash_tried):
            self._trouble = f"A forked worker crashed ({death.cause}):\n{death.stack}\n"
            self._suspected, self._crash_tried, self._crashed_at = False, True, now
            self._start(worker, task)

    def _start(self, worker: Worker, task: Task) -> None:
        scheduler, self._task, self._worker = self._pool.scheduler, task, worker.id
        try:
            self._rival = self._pool.executor.rival(scheduler.threads)
        except StokerError as error:
            self.obstacle = f"a clean start is not possible: {error}"
            self._give_up(self.obstacle)
            return
        self._rival.start(Start(worker.id, scheduler.setup_for(worker.index), needed=True))
        self._rival.offer(Offer(worker.id, 1, scheduler.begin_for(worker.index), work_of(task)))
        self._rival.flush()

    def _follow(self, rival: Executor, now: float) -> None:
        if self._task is None or self._task.outcome is not None:
            self.close()
            return
        rival.tend()
        if end := next((event for event in rival.poll(0) if isinstance(event, (Done, Died, Lost))), None):
            if failure := _failure(end):
                self._give_up(f"a worker in a new interpreter failed at the same task: {failure}")
            else:
                self._switch(rival)
        elif rival.status(self._worker).deadlock or (
            self._crashed_at is not None and now - self._crashed_at > CRASH_TRIAL_SECONDS
        ):
            self._give_up("a worker in a new interpreter got stuck at the same task.")

    def _give_up(self, reason: str) -> None:
        self.close()
        if self._crashed_at is None:
            self.failure = reason
        if self._suspected:  # Otherwise an error follows.
            self._tell("stall", f"A fork inherits held locks but no threads, so it may wait for ever, and {reason}")

    def _switch(self, rival: Executor) -> None:
        """The rival's template is kept for the new workers, which run the task again."""
        self._rival = None
        rival.close()
        self._pool.executor.stop_forking()
        self._pool.send(Lost(tuple(self._pool.scheduler.roster.workers)))
        waited = self._crashed_at is None
        lesson = (
            "the fork had inherited a held lock or lost a thread" if waited else "a library does not survive a fork"
        )
        self._tell(
            "start",
            f"A worker in a new interpreter did the same task, so {lesson}. "
            'This loader now uses start="clean"; pass that yourself to save the wait.',
        )

    def _tell(self, kind: str, text: str) -> None:
        self._pool.counters.note(kind, self._trouble + text)
        warn(self._trouble + text)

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
