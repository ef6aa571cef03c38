"""What the process and thread executors share: which worker gets a task, and how the pool changes size."""

from __future__ import annotations

import sys
import time
from collections import deque
from typing import Any, Generic, NamedTuple, TypeVar

from stoker.engine.counters import Counters
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.task import Brief, Kind, Outcome, Task
from stoker.engine.worker.runner import Begin, Ready
from stoker.transport import board


class Plan(NamedTuple):
    job: Job
    options: Options
    seed: int
    counters: Counters
    pinned_count: int
    """The worker count to hold if it turns out to decide the batches."""


class Worker:
    def __init__(self, index: int) -> None:
        self.index = index
        self.tasks: deque[Task] = deque()
        self.tickets = 0
        self.completed = 0
        self.born = time.monotonic()
        self.ready = False
        self.founding = False
        """One of the pool's first, which get tasks while they are still starting."""
        self.retiring = False
        self.abandoned_at: float | None = None
        """Set while it is still busy with tasks that nobody wants."""
        self.brief: Brief | None = None

    @property
    def cells(self) -> board.Cells:
        raise NotImplementedError

    @property
    def position(self) -> int:
        """Of the sample that it is reading, within its task."""
        return self.cells[board.SAMPLE] if self.ready else board.NO_SAMPLE

    def stack(self) -> str:
        raise NotImplementedError

    def running(self) -> tuple[Task | None, float]:
        """The task that it is on or about to start, and for how many seconds it has been."""
        if not self.tasks:
            return None, 0.0
        if not self.ready:
            return self.tasks[0], time.monotonic() - self.born
        ticket, since = self.cells[board.TASK], self.cells[board.SINCE]
        task = next((task for task in self.tasks if task.ticket == ticket), None)
        return task, time.monotonic() - since * 1e-9


W = TypeVar("W", bound=Worker)


class Pool(Generic[W]):
    def __init__(self, plan: Plan, brief: Brief, threads: int) -> None:
        self.plan = plan
        self.brief = brief
        self.threads = threads
        self.size = 0
        self.workers: list[W] = []
        self.orphans: list[Task] = []
        """Tasks whose worker is gone, for the stream to offer again."""
        self.broken = False
        """Whether no worker can be made any more."""
        self._short = False
        """Whether some workers have yet to be asked for."""
        self.ceiling = sys.maxsize
        """The first worker index that the job's init function could not start."""
        self._founders = 0
        self._open: list[W] = []
        self._lanes: dict[int, W] = {}

    def _start_worker(self, index: int) -> W:
        raise NotImplementedError

    def _room_to_start(self) -> int | None:
        """How many workers can be asked for now without waiting."""
        return None

    def _send(self, worker: W, begin: Begin | None, task: Task) -> bool:
        """False if the task cannot be sent, and has its outcome instead."""
        raise NotImplementedError

    def _dismiss(self, worker: W, *, kill: bool) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Let the workers have what was offered."""

    def collect(self, timeout: float) -> None:
        """Give the tasks that have finished their outcomes, waiting up to ``timeout`` for any event."""
        raise NotImplementedError

    def capacity(self) -> int:
        """How many workers its cluster has room for, if it runs on one."""
        raise NotImplementedError

    def set_threads(self, count: int) -> None:
        self.threads = count

    def close(self, *, gently: bool = True) -> None:
        raise NotImplementedError

    def found(self, size: int, indices: Any = None) -> None:
        self.size = self._founders = size
        for index in range(size) if indices is None else indices:
            self._add(index).founding = True
        self._refresh()

    def resize(self, size: int) -> None:
        self.size = size = min(size, self.ceiling)
        for worker in list(self.workers):
            if worker.index >= size:
                self.retire(worker)
        self._fill()

    def retire(self, worker: W) -> None:
        """End a worker once it has finished its tasks. If the pool needs its place, another takes it."""
        worker.retiring = True
        if not worker.tasks:
            self.remove(worker, kill=False)
        self._refresh()

    def remove(self, worker: W, *, kill: bool) -> None:
        self.workers.remove(worker)
        wanted = worker.cells[board.CANCELLED]
        self.orphans += (task for task in worker.tasks if task.ticket > wanted and task.outcome is None)
        worker.tasks.clear()
        self._dismiss(worker, kill=kill)
        self._fill()

    def _fill(self) -> None:
        taken = {worker.index for worker in self.workers}
        missing = [index for index in range(0 if self.broken else self.size) if index not in taken]
        starting = missing[: self._room_to_start()]
        self._short = len(starting) < len(missing)
        for index in starting:
            self._add(index)
        self._refresh()

    def _add(self, index: int) -> W:
        self.workers.append(self._start_worker(index))
        return self.workers[-1]

    def _refresh(self) -> None:
        staying = [worker for worker in self.workers if not worker.retiring]
        free = [worker for worker in staying if worker.abandoned_at is None]
        self._lanes = {worker.index: worker for worker in staying}
        self._open = [worker for worker in free if worker.ready or worker.founding] or free

    def offer(self, task: Task, queue_limit: int) -> bool:
        """Assign a task if a worker can take it now."""
        brief = self.brief
        worker: W | None
        if brief.roots is None:
            # The other workers cannot seed a batch until worker 0 has reported the roots.
            worker = self._lanes.get(0)
            if worker is None or worker.tasks or (brief.lanes and task.number % brief.lanes):
                return False
        elif brief.lanes is not None:
            worker = self._lanes.get(task.number % brief.lanes if task.lane is None else task.lane)
        else:
            worker = None
            for candidate in self._open:
                if len(candidate.tasks) < queue_limit:
                    worker, queue_limit = candidate, len(candidate.tasks)
                    if not queue_limit:
                        break
        if worker is not None:
            self.assign(worker, task)
        return worker is not None

    def assign(self, worker: W, task: Task) -> None:
        task.ticket = worker.tickets + 1
        begin = None if worker.brief is self.brief else Begin.of(self.brief, worker.index)
        if self._send(worker, begin, task):
            worker.tickets, worker.brief = task.ticket, self.brief
            worker.tasks.append(task)

    def abandon(self) -> None:
        """Cancel every task. Workers stop at their next sample."""
        self.orphans.clear()
        for worker in self.workers:
            worker.cells[board.CANCELLED] = worker.tickets
            if worker.tasks and worker.abandoned_at is None:
                worker.abandoned_at = time.monotonic()
        self._refresh()

    def _on_ready(self, worker: W, ready: Ready) -> None:
        worker.ready = True
        if self.brief.roots is None and worker.index == 0:
            self.brief.roots = ready.roots
            if ready.holds_generators:
                self.brief.lanes = self.plan.pinned_count
                if self.size != self.brief.lanes:
                    self.resize(self.brief.lanes)
        if ready.failed and worker.index >= self._founders and self.brief.lanes is None and worker in self.workers:
            # Init functions may know only so many workers. One that the tuner added must not fail the run.
            self.ceiling = min(self.ceiling, worker.index)
            self.size = min(self.size, self.ceiling)
            self.remove(worker, kill=True)
        self._refresh()

    def _on_done(self, worker: W, outcome: Outcome) -> None:
        task = worker.tasks.popleft()
        worker.completed += 1
        if worker.abandoned_at is None or task.ticket > worker.cells[board.CANCELLED]:
            if outcome.checkpoint is not None:
                self.brief.latest[worker.index] = outcome.checkpoint
            self.plan.counters.add(task, outcome)
            task.outcome = outcome
        elif task.ticket == worker.cells[board.CANCELLED]:
            worker.abandoned_at = None
            self._refresh()
        if worker.retiring and not worker.tasks:
            self.remove(worker, kill=False)

    def fail(self, task: Task, error: Exception) -> None:
        task.outcome = Outcome(Kind.FAILED, error)
        task.outcome.fatal = True

    def unfinished(self) -> list[Task]:
        return self.orphans + [
            task
            for worker in self.workers
            for task in worker.tasks
            if task.ticket > worker.cells[board.CANCELLED] and task.outcome is None
        ]
