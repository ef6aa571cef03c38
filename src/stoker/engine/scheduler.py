"""Decide which task goes to which worker, and which result comes next.

It is pure: events and a time go in, and commands come out. It reads no clock and touches no process.

::

    add -> backlog -Offer-> at a worker -Done-> loaded -Finished-> take
              ^--- Died, Lost ---'

While there are no workers, the consumer takes a worker's place: ``claim`` stands for Offer, and ``loaded`` for Done.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from stoker.engine import retries
from stoker.engine.assignment import Assignment, Rule
from stoker.engine.counters import Counters
from stoker.engine.options import Options
from stoker.engine.pacing import Pacing
from stoker.engine.position import Position
from stoker.engine.protocol import (
    Begin,
    Cancel,
    Command,
    Died,
    Done,
    Event,
    Finished,
    Lost,
    Offer,
    Ready,
    Resize,
    SetThreads,
    Setup,
    Start,
    Started,
    Stop,
    TimedOut,
    Work,
)
from stoker.engine.random.seeds import Roots
from stoker.engine.roster import Roster, Worker
from stoker.engine.task import Checkpoint, Draw, Kind, Outcome, RunKey, Task

AHEAD = 2
"""How many batches may have been through the last stage, and so sit on a device, before they are asked for."""


class RunPlan(NamedTuple):
    """All that a run's results depend on, besides the job and the tasks."""

    key: RunKey
    assignment: Assignment
    roots: Roots | None
    """None until worker 0 has run the job's init function."""
    opening: dict[int, Checkpoint]
    """By worker: what it brings into the run from earlier ones."""
    restores_opening: bool = True
    """False if the job's objects are in that state already."""


class Scheduler:
    """One for each pool of workers. ``open`` holds every task that was added and not yet taken, in order."""

    plan: RunPlan
    pacing: Pacing

    def __init__(self, options: Options, counters: Counters, *, remote: bool = False) -> None:
        self.roster = Roster(remote=remote)
        self.open: deque[Task] = deque()
        self.backlog: deque[Task] = deque()
        """The open tasks that wait for a worker."""
        self.threads = 1
        self._options = options
        self._counters = counters
        self._commands: list[Command] = []

    def begin(self, plan: RunPlan, start: Position, pacing: Pacing, *, ordered: bool, finishes: bool) -> None:
        """Start a run, after ``cancel`` if there was one before. If it ``finishes``, it has a last stage."""
        self.plan, self.pacing, self._ordered, self._finishes = plan, pacing, ordered, finishes
        self.checkpoints = dict(start.checkpoints)
        """By worker, as of the latest task that it has done."""
        self._number, self._delivered_early = start.number, start.ahead
        self._streaming = plan.assignment.rule is Rule.STREAMS
        streams = range(plan.assignment.workers if self._streaming else 0)
        self._turns = deque([*streams[start.turn :], *streams[: start.turn]])
        self._begun_inline = False
        for worker in self.roster.workers.values():
            worker.begun = False

    def cancel(self, now: float) -> None:
        """Drop every task. Workers stop at their next sample."""
        self.open.clear()
        self.backlog.clear()
        for worker in self.roster.workers.values():
            if worker.tasks and worker.cancelled < worker.tickets:
                worker.cancelled = worker.tickets
                worker.cancelled_at = now if worker.cancelled_at is None else worker.cancelled_at
                self._commands.append(Cancel(worker.id, worker.tickets))
        self.roster.refresh()

    def commands(self) -> list[Command]:
        """Those since the last call."""
        commands, self._commands = self._commands, []
        return commands

    def add(self, draw: Draw, error: Exception | None = None) -> bool:
        """False if every stream has ended. ``error`` takes the place of a task that could not be drawn."""
        task = Task(self._number, draw)
        if self._streaming:
            if not self._turns:
                return False
            task.stream = self._turns[0]
            self._turns.rotate(-1)
        self._number += 1
        self.open.append(task)
        if error is not None:
            task.outcome = Outcome(Kind.FAILED, error)
        elif task.number in self._delivered_early:
            task.outcome = Outcome(Kind.EMPTY)
        else:
            self.backlog.append(task)
        return True

    def take(self) -> Task | None:
        """The task whose result is due, if it is there. Nothing overtakes a batch that is in the last stage."""
        for task in self.open:
            if (outcome := task.outcome) is not None:
                if self._finishes and outcome.kind == Kind.BATCH and not task.finished:
                    break
                self.open.remove(task)
                if task.stream is not None and (task.lost or outcome.kind == Kind.END):
                    self._end_stream(task.stream)
                return task
            if self._ordered:
                break
        return None

    def _end_stream(self, stream: int) -> None:
        self._turns.remove(stream)
        self.open = deque(task for task in self.open if task.stream != stream)
        self.backlog = deque(task for task in self.backlog if task.stream != stream)

    def upcoming(self) -> list[Task]:
        """The few tasks that will be taken next, as far as that is known."""
        tasks = self.open if self._ordered else (task for task in self.open if task.outcome is not None)
        return list(itertools.islice(tasks, AHEAD))

    def unfinished(self) -> Task | None:
        """The task that the last stage should work on."""
        loaded = (task for task in self.upcoming() if task.outcome is not None and task.outcome.kind == Kind.BATCH)
        return next((task for task in loaded if not task.finished), None)

    def starved(self) -> bool:
        """True if no result that could be taken next has been loaded."""
        return self.open[0].outcome is None if self._ordered else not self.upcoming()

    def awaits_results(self) -> bool:
        """True if hearing from a worker could give the last stage, or a worker, something to do."""
        loaded = sum(task.outcome is not None for task in self.upcoming())
        return bool(self.roster.workers and (self.backlog or loaded < min(AHEAD, len(self.open))))

    def room(self, waited: float | None) -> int:
        """How many more tasks ``dispatch`` could place. ``waited`` is how long the consumer has waited, if it is."""
        if not self.roster.size or self.plan.roots is None:
            return 0
        depth, queue_limit = self.pacing.window(self.roster.size, self._counters, waited)
        return min(depth - len(self.open), self.roster.room(queue_limit) - len(self.backlog))

    def dispatch(self, waited: float | None) -> None:
        """Offer the backlog to the workers that have room."""
        backlog, tasks = self.backlog, self.open
        if not backlog or not self.roster.size:
            return
        depth, queue_limit = self.pacing.window(self.roster.size, self._counters, waited)
        # The first task always goes, even if it alone is over the budget.
        while backlog and (len(tasks) - len(backlog) < depth or backlog[0] is tasks[0]):
            if (worker := self._worker_for(backlog[0], queue_limit)) is None:
                break
            self._offer(worker, backlog.popleft())

    def claim(self) -> tuple[Task, Begin | None] | None:
        """The task that is due, if the consumer must load it, and the first time what it needs to join the run."""
        if self.roster.size or not self.backlog or self.backlog[0] is not self.open[0]:
            return None
        begin, self._begun_inline = None if self._begun_inline else self.begin_for(0), True
        return self.backlog.popleft(), begin

    def give_back(self, task: Task) -> None:
        """Undo ``claim``."""
        self.backlog.appendleft(task)

    def loaded(self, index: int, task: Task, outcome: Outcome) -> None:
        if outcome.checkpoint is not None:
            self.checkpoints[index] = outcome.checkpoint
        self._counters.add(task.draw.indices, outcome)
        task.outcome = outcome

    def _worker_for(self, task: Task, queue_limit: int) -> Worker | None:
        index = self.plan.assignment.worker_of(task)
        if self.plan.roots is None:
            # No other worker can seed a batch until worker 0 has reported the roots.
            first = self.roster.by_index.get(0)
            return None if first is None or first.tasks or index else first
        return self.roster.least_busy(queue_limit) if index is None else self.roster.by_index.get(index)

    def _offer(self, worker: Worker, task: Task) -> None:
        worker.tickets += 1
        worker.tasks[worker.tickets] = task
        begin, worker.begun = None if worker.begun else self.begin_for(worker.index), True
        self._commands.append(Offer(worker.id, worker.tickets, begin, work_of(task)))

    def begin_for(self, index: int) -> Begin:
        plan = self.plan
        opening = plan.opening.get(index) if plan.restores_opening else None
        return Begin(plan.key, plan.roots, plan.assignment.fixed is not None, opening, self.checkpoints.get(index))

    def setup_for(self, index: int) -> Setup:
        return Setup(index, self.roster.size, self.plan.key.seed, self.threads, self._options)

    def handle(self, event: Event, now: float) -> None:
        """An event that concerns a worker which has been stopped meanwhile is ignored."""
        workers = self.roster.workers
        match event:
            case Done() if event.worker in workers:
                self._on_done(workers[event.worker], event, now)
            case Finished(task, value, failed) if task.outcome is not None:
                task.finished, task.outcome.value = True, value
                task.outcome.kind = Kind.FAILED if failed else Kind.BATCH
            case Started(worker) if worker in workers:
                workers[worker].started = True
                self.roster.refresh()
            case Ready(worker) if worker in workers:
                self._on_ready(workers[worker], event, now)
            case Died(worker) if worker in workers:
                self._on_death(workers[worker], event, now)
            case Lost(ids):
                self._remove([workers[each] for each in ids if each in workers], now, kill=True)
            case TimedOut(task, error):
                self._fail(task, error)
                self._remove([each for each in workers.values() if task in each.tasks.values()], now, kill=True)
            case Resize(size, threads, depth, budget, replace):
                self.pacing.depth, self.pacing.budget = depth, budget
                if threads != self.threads:
                    self.threads = threads
                    self._commands += (SetThreads(worker, threads) for worker in workers)
                self._resize(size, now, replace)

    def _on_done(self, worker: Worker, done: Done, now: float) -> None:
        task = worker.tasks.pop(done.ticket)
        worker.completed += 1
        if done.ticket > worker.cancelled:
            self.loaded(worker.index, task, done.outcome)
        elif all(ticket > worker.cancelled for ticket in worker.tasks):
            worker.cancelled_at = None
            self.roster.refresh()
        if worker.retiring and not worker.tasks:
            self._remove([worker], now, kill=False)

    def _on_ready(self, worker: Worker, ready: Ready, now: float) -> None:
        worker.ready, worker.started, worker.pid = True, True, ready.pid
        self._counters.own_threads = ready.own_threads
        if self.plan.roots is None and worker.index == 0:
            assignment = self.plan.assignment.in_turn() if ready.holds_generators else self.plan.assignment
            self.plan = self.plan._replace(roots=ready.roots, assignment=assignment)
        if ready.failed and worker.index and self._options.workers == "auto" and not self.plan.assignment.fixed:
            # Init functions may know only so many workers. One that the tuner added must not fail the run.
            self.roster.ceiling = min(self.roster.ceiling, worker.index)
            self.roster.size = min(self.roster.size, worker.index)
            self._remove([worker], now, kill=True)
        self._resize(self.roster.size, now)

    def _on_death(self, worker: Worker, death: Died, now: float) -> None:
        task = worker.tasks.get(death.ticket)
        if task is not None and worker.ready and death.ticket > worker.cancelled:
            retry = retries.after(death, task, self._options)
            if isinstance(retry, Exception):
                self._fail(task, retry)
            else:
                task.deaths, task.careful, task.excluded = retry
        self._remove([worker], now, kill=False)

    def _fail(self, task: Task, error: Exception) -> None:
        task.outcome, task.lost = Outcome(Kind.FAILED, error), True
        if task in self.backlog:
            self.backlog.remove(task)

    def _resize(self, size: int, now: float, replace: tuple[int, ...] = ()) -> None:
        """A worker that is to go finishes its tasks first."""
        roster = self.roster
        roster.size = size and (self.plan.assignment.fixed or min(size, roster.ceiling))
        for worker in roster.workers.values():
            worker.retiring = worker.retiring or worker.index >= roster.size or worker.id in replace
        self._remove([each for each in roster.workers.values() if each.retiring and not each.tasks], now, kill=False)

    def _remove(self, workers: Iterable[Worker], now: float, *, kill: bool) -> None:
        """Stop workers, take their tasks back, and start others in every place that is vacant."""
        for worker in workers:
            del self.roster.workers[worker.id]
            self._commands.append(Stop(worker.id, kill))
            if orphans := set(worker.wanted()):
                self.backlog = deque(
                    sorted([*orphans.intersection(self.open), *self.backlog], key=attrgetter("number"))
                )
        for new in self.roster.fill(now):
            needed = bool(self.plan.assignment.fixed) or (self.plan.roots is None and new.index == 0)
            self._commands.append(Start(new.id, self.setup_for(new.index), needed))


def work_of(task: Task) -> Work:
    return tuple.__new__(Work, (task.number, task.draw.indices, task.draw.spares, task.excluded, task.careful))
