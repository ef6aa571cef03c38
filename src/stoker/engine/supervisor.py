"""Turn workers that die or get nowhere into events for the scheduler, and tell the user."""

from __future__ import annotations

import collections

from stoker.engine import retries
from stoker.engine.executors.base import Status
from stoker.engine.pool import WorkerPool
from stoker.engine.protocol import Died, Done, Event, Lost, Ready, TimedOut
from stoker.engine.race import Race
from stoker.engine.roster import Worker
from stoker.engine.task import Task, describe
from stoker.errors import LoaderTimeout, WorkerCrashed, warn
from stoker.system import proc
from stoker.system.deadlocks import Deadlock

STALL_SECONDS = 5.0
STALL_RATIO = 10
STALL_SECONDS_WITHOUT_PEERS = 20.0
CONFIRM_SECONDS = 1.0
"""A task that only looks old, because the whole job was suspended, is done by then."""
STOPPED_SECONDS = 2.0
CANCELLED_SECONDS = 1.0
_PROMPT_WARNINGS = 3
"""Each later one in a run takes a stall twice as long: slow data is not nagged about, and a hang still is."""
_LONGEST_GAP = 0.3
_DEATHS_WITHOUT_RESULT = 50
"""Deaths for each worker, with no result at all in between, after which the run gives up."""


class Supervisor:
    """One for each run."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._workers = pool.scheduler.roster.workers
        self._race = Race(pool)
        self._checked = pool.clock.now()
        self._watched = 0.0
        """A clock that all but stands still between checks, when the workers may have been suspended too."""
        self._overdue: dict[Task, float] = {}
        self._stopped: dict[Worker, float] = {}
        self._reported: dict[int, tuple[int, bool]] = {}
        self._stall_warnings = self._deaths_in_a_row = 0
        self._failed_starts: collections.Counter[int] = collections.Counter()
        self._warned_of_loss = False
        self._held: list[Died] = []
        """Crashes that the scheduler hears of only once a clean worker has tried the task."""

    def pass_on(self, event: Event) -> None:
        """Give the scheduler an executor's event."""
        if isinstance(event, Done):
            self._deaths_in_a_row = 0
        elif isinstance(event, Ready) and event.worker in self._workers:
            self._failed_starts.pop(self._workers[event.worker].index, None)
        elif isinstance(event, Died) and event.worker in self._workers:
            worker = self._workers[event.worker]
            return self._held.append(event) if self._awaits_trial(worker, event) else self._on_death(worker, event)
        self._pool.send(event)
        if isinstance(event, Lost) and event.why:
            self._record_loss(event.why)
        return None

    def _awaits_trial(self, worker: Worker, death: Died) -> bool:
        """Before a sample or a start takes the blame for a fork's crash, a new interpreter tries the same."""
        options, race = self._pool.options, self._race
        if not (self._pool.executor.forked and retries.may_be_the_forks_fault(death, options)):
            return False
        if worker.ready:
            task = worker.tasks.get(death.ticket)
            last = task in worker.wanted() and task is not None and task.deaths >= options.retries
        else:
            task = next((each for each in self._pool.scheduler.open if each.outcome is None), None)
            last = self._failed_starts[worker.index] >= options.retries
        if last and task is not None:
            race.after_crash(worker, task, death, self._watched)
        return last and race.running

    def _on_death(self, worker: Worker, death: Died) -> None:
        options, task = self._pool.options, worker.tasks.get(death.ticket) if worker.ready else None
        if self._race.obstacle and retries.may_be_the_forks_fault(death, options):
            doubt = "If this happens only in workers, a library does not survive the fork, and"
            death = death._replace(stack=f"{death.stack}\n{doubt} {self._race.obstacle}")
        self._deaths_in_a_row += 1
        self._failed_starts[worker.index] += not worker.ready
        if (failed := self._failed_starts[worker.index]) > options.retries:
            raise WorkerCrashed(
                f"Worker {worker.index} died {failed} times as it started {retries.how(death)}\n"
                "Check worker_init_fn, and that the machine has memory and processes to spare."
            )
        if self._deaths_in_a_row > (_DEATHS_WITHOUT_RESULT + options.retries) * max(
            self._pool.scheduler.roster.size, 1
        ):
            raise WorkerCrashed(
                f"Workers died {self._deaths_in_a_row} times without finishing a batch {retries.how(death)}"
            )
        self._pool.send(death)
        doing = f" while it was loading {describe(task.draw.indices, death.position)}" if task else ""
        text = f"Worker {worker.index} ({death.where}) died ({death.cause}){doing}."
        self._record_loss(text, quietly=task is not None and task.lost)

    def _record_loss(self, text: str, *, quietly: bool = False) -> None:
        self._pool.counters.deaths += 1
        self._pool.counters.note("death", text)
        if not (quietly or self._warned_of_loss):
            self._warned_of_loss = True
            replays = any(checkpoint.replay for checkpoint in self._pool.scheduler.checkpoints.values())
            warn(
                f"{text} It was replaced, and its tasks run again with the same seeds. "
                + ("The dataset has no state_dict(), so it is replayed up to where it was. " if replays else "")
                + "Further deaths in this epoch are listed in loader.report() or stoker.map.report()."
            )

    def check(self, *, waiting: bool) -> None:
        """Look at every busy worker. Only while the consumer is ``waiting`` is one replaced."""
        before, self._checked = self._checked, self._pool.clock.now()
        self._watched += min(self._checked - before, _LONGEST_GAP)
        overdue, self._overdue = self._overdue, {}
        self._pool.executor.tend()
        busy = {worker: self._status(worker) for worker in self._workers.values() if worker.tasks}
        for worker, status in busy.items():
            if (task := worker.tasks.get(status.ticket)) is None:
                continue
            if worker.cancelled_at is None or not worker.ready:
                self._check_pace(worker, task, status, overdue.get(task, self._watched))
            elif waiting and min(status.seconds, self._checked - worker.cancelled_at) > CANCELLED_SECONDS:
                self._pool.send(Lost((worker.id,)))
        if waiting:
            self._replace_stopped(busy)
            self._race.check(busy, self._watched)
            self._fail_deadlocked(busy)
            while self._held and not self._race.running:
                if (death := self._held.pop(0)).worker in self._workers:
                    self._on_death(self._workers[death.worker], death)

    def _fail_deadlocked(self, busy: dict[Worker, Status]) -> None:
        for worker, status in busy.items():
            if status.deadlock is None or worker.id not in self._workers:
                continue
            if not (wanted := worker.wanted()):
                self._pool.send(Lost((worker.id,)))
            elif status.deadlock is Deadlock.LOST_LOCK or not self._race.may_heal:
                text = f"Worker {worker.index} deadlocked while it was {_doing(worker, wanted[0], status)}"
                self._pool.counters.note("stall", f"{text}.")
                error = WorkerCrashed(f"{text}:\n{self._pool.executor.stack(worker.id)}\n{self._why(status.deadlock)}")
                self._pool.send(TimedOut(wanted[0], error))

    def _why(self, deadlock: Deadlock) -> str:
        if deadlock is Deadlock.LOST_LOCK:
            death = self._last_death() or "A timeout, or leaving an epoch early, can end a worker in mid-sample."
            return (
                f"It waits for a multiprocessing lock whose holder has died. {death}\n"
                "Make the dataset anew. A lock that is released when its holder dies, such as fcntl.flock, avoids this."
            )
        text = "All its threads wait for a lock or for each other, so none can wake."
        if self._race.failure:
            return f"{text} A fork inherits held locks but no threads, and {self._race.failure}"
        return f"{text} Check the locks that this code takes, and the threads that it waits for."

    def _last_death(self) -> str:
        return next((event.text for event in reversed(self._pool.counters.events) if event.kind == "death"), "")

    def _status(self, worker: Worker) -> Status:
        """One that is still starting counts as being on its first task."""
        status = self._pool.executor.status(worker.id)
        if worker.ready:
            return status
        seconds = self._pool.clock.now() - worker.born
        return Status(next(iter(worker.tasks)), seconds, pid=status.pid, deadlock=status.deadlock)

    def _check_pace(self, worker: Worker, task: Task, status: Status, overdue_since: float) -> None:
        counters = self._pool.counters
        usual = max(counters.typical_wall, counters.wall / counters.tasks) if counters.tasks else 0.0
        comparable = counters.tasks and worker.ready
        limit = max(STALL_SECONDS, STALL_RATIO * usual) if comparable else STALL_SECONDS_WITHOUT_PEERS
        limit *= 2 ** max(0, self._stall_warnings + 1 - _PROMPT_WARNINGS)
        if status.seconds < limit or self._reported.get(worker.index) == (task.number, worker.ready):
            return
        self._overdue[task] = overdue_since
        if self._watched - overdue_since < max(CONFIRM_SECONDS, 2 * usual):
            return
        self._reported[worker.index] = (task.number, worker.ready)
        others = f"; other batches take {usual:.3g} s" if comparable else ""
        text = f"Worker {worker.index} has been {_doing(worker, task, status)} for {status.seconds:.0f} s{others}."
        counters.note("stall", text)
        self._stall_warnings += 1
        stack = self._pool.executor.stack(worker.id)
        link = f"{death} If it held a lock, this may be a wait for that.\n" if (death := self._last_death()) else ""
        warn(f"{text}\n{stack}\n{link}The loader keeps waiting. Pass timeout= to have such a batch fail.")

    def _replace_stopped(self, busy: dict[Worker, Status]) -> None:
        earlier, self._stopped = self._stopped, {}
        for worker, status in busy.items():
            if status.pid and worker.id in self._workers and proc.is_stopped(status.pid):
                self._stopped[worker] = earlier.get(worker, self._watched)
                if self._watched - self._stopped[worker] > STOPPED_SECONDS:
                    why = f"Worker {worker.index} (pid {status.pid}) was stopped by a signal."
                    self.pass_on(Lost((worker.id,), why))

    def time_out(self, task: Task, seconds: float) -> None:
        """Fail a task that the consumer has waited too long for, and end the worker that has it."""
        text = f"DataLoader timed out after {seconds} seconds, waiting for {describe(task.draw.indices)}."
        for worker in self._workers.values():
            if task in worker.tasks.values():
                status = self._status(worker)
                doing = _doing(worker, worker.tasks.get(status.ticket, task), status)
                text += f"\nWorker {worker.index} was {doing}:\n{self._pool.executor.stack(worker.id)}"
        self._pool.send(TimedOut(task, LoaderTimeout(f"{text}\nRaise timeout if loading can take that long.")))

    def close(self) -> None:
        self._race.close()
        if self._held:  # The next run may keep these workers.
            self._pool.send(Lost(tuple(death.worker for death in self._held)))


def _doing(worker: Worker, task: Task, status: Status) -> str:
    return f"loading {describe(task.draw.indices, status.position)}" if worker.ready else "starting"
