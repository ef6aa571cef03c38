"""Decide the worker count: snapshots of a run go in, and ``Resize`` decisions come out.

The choosing itself is the pure controller's. This measures for it, and asks the machine's ledger for its limits.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.common.units import format_bytes
from stoker.engine.card import CardGauge
from stoker.engine.counters import Counters
from stoker.engine.gauge import Gauge
from stoker.engine.options import Options
from stoker.engine.protocol import Resize
from stoker.engine.roster import Worker
from stoker.errors import warn
from stoker.system import limits
from stoker.system.ledger import Grant, Ledger
from stoker.tuning.controller import Controller
from stoker.tuning.memory import replacement_reason
from stoker.tuning.messages import MAX_WORKERS, Decision, Limits, Window

_PAUSE_SECONDS = 0.35
_PAUSE_RATIO = 3
_SHORT_EPOCH_SECONDS = 1.0
_UNTRIED_GAIN = 0.5
_CLEAR_LOSS = 1.25


class Snapshot(NamedTuple):
    run: int
    """Only the run that started last is steered."""
    options: Options
    size: int
    workers: list[Worker]
    open_tasks: int
    depth: int
    """The one to keep under a fixed count."""
    read_ahead: int | None
    """How many tasks may be open, if that is fixed."""
    assigned: int | None
    """The worker count, if it decides the results."""
    capacity: Callable[[], int]
    """How many workers the executor has room for."""
    ceiling: int
    """How many the job's init function can start, as far as is known."""
    remote: bool
    may_inline: bool
    seeded: bool
    """False while only worker 0 can be given tasks."""
    replays: frozenset[int]
    """The indices of the workers whose replacements would have to replay a stream."""


class _Totals(NamedTuple):
    """The fields of a ``Window`` that are differences of counters."""

    seconds: float
    batches: int
    waited: float
    overhead: float
    consumer_cpu: float
    tasks: int
    task_wall: float
    task_cpu: float
    task_runqueue: float
    task_wall_squares: float

    @classmethod
    def of(cls, c: Counters) -> _Totals:
        cpu = time.process_time() - c.cpu_in_consumer
        return cls(
            time.perf_counter(),
            c.results,  # The tuner weighs a task against all the steps that it feeds.
            c.waited,
            c.overhead,
            cpu,
            c.tasks,
            c.wall,
            c.cpu,
            c.runqueue,
            c.wall_squares,
        )


def _is_warming_up(worker: Worker) -> bool:
    return not worker.ready or bool(worker.tasks and not worker.completed)


class Autotuner:
    """One for each engine, so that what it has learnt carries over to the next run."""

    def __init__(self, counters: Counters) -> None:
        self.setting = Resize(0, 1, 1, 0)
        self.gauge: Gauge[Worker] = Gauge()
        self.ledger = Ledger()
        self._counters = counters
        self._card: CardGauge | None = None
        self._grant = Grant(1.0, 0, 1)
        self._controller: Controller | None = None
        self._options: Options | None = None
        self._run: int | None = None
        self._totals = self._at_start = _Totals.of(counters)
        self._pool_wait = 0.0
        """Set while runs are too short to be worth workers: how long the last one with workers waited."""
        self._pool_cost = 0.0
        """That, for each task."""
        self._inline_cost: float | None = None
        self._upkeep = 0.0
        self._away = 0.0
        self._interrupted: list[tuple[Worker, int]] = []
        """The workers that were busy during a pause, each with the ticket of that task."""
        self._ceiling = MAX_WORKERS
        self._warned_of_size = False

    def start(self, run: Snapshot) -> Resize:
        self._run, options = run.run, run.options
        if options != self._options:
            self._options, self._controller, self._pool_wait, self._inline_cost = options, None, 0.0, None
            self._card = CardGauge.wanted_by(options)
        self._upkeep = self._counters.upkeep
        if self._pool_wait and run.may_inline:
            self._totals = self._at_start = _Totals.of(self._counters)
            return self._set(workers=0, threads=1)
        if options.workers == 0:
            return self._set(workers=0, threads=1, depth=1, budget=sys.maxsize)
        if options.workers != "auto" or run.remote:
            threads = 1 if options.threads_per_worker == "auto" else options.threads_per_worker
            budget = options.memory_bytes or limits.memory_budget().available // 2
            self._set(threads=threads, depth=run.depth, budget=budget)
            return self._fill_cluster(run) if options.workers == "auto" else self._set(workers=options.workers)
        if self._controller is None:  # Later runs start on the last grant, so their first batch is not held up.
            self._ask_ledger(run)
        if self._card is not None:
            self._card.start(run.workers)
        allowed = self._limits(run)
        if self._controller is None:
            self._controller = Controller(allowed)
            self._counters.note("tuning", self._controller.current.reason)
        self._controller.gap()
        self._totals = self._at_start = _Totals.of(self._counters)
        self._pool_wait = 0.0
        # The limits may have changed since the last run.
        self._follow(self._controller.observe(Window(1e-6, self._controller.current.workers), allowed))
        return self._adopt(self._controller.current)

    def stop(self, run: Snapshot) -> None:
        """The run is over, so other loaders may have this one's cores."""
        if self._run == run.run:
            self._run, self._interrupted = None, []
            self.ledger.leave()
            if self._controller is not None and run.may_inline:
                self._weigh_run(run.size)
            self._check_limit(run)

    def _weigh_run(self, workers: int) -> None:
        """Choose between workers and inline loading for short runs, whose start and end the controller does not see."""
        counters, then = self._counters, self._at_start
        tasks, work = counters.tasks - then.tasks, counters.wall - then.task_wall
        cost = counters.waited + counters.overhead + counters.upkeep - then.waited - then.overhead - self._upkeep
        if not tasks:
            return
        if self._pool_wait:
            self._inline_cost = cost / tasks
            if self._inline_cost > _CLEAR_LOSS * self._pool_cost:
                self._leave_inline("an epoch cost the trainer more than with workers")
        elif workers and cost < _SHORT_EPOCH_SECONDS:
            # A new worker is slowed by page faults and by its neighbours, so inline loading is worth a try.
            busy = min(work, counters.cpu + counters.runqueue - then.task_cpu - then.task_runqueue)
            inline = work - _UNTRIED_GAIN * busy if self._inline_cost is None else min(work, self._inline_cost * tasks)
            if inline < cost:
                self._pool_wait, self._pool_cost = cost, cost / tasks
                self._set(workers=0)
                counters.note(
                    "tuning",
                    f"{workers} -> 0: the epoch took {work * 1e3:.1f} ms to load, "
                    f"and the trainer waited {cost * 1e3:.1f} ms for workers",
                )

    def _leave_inline(self, why: str) -> None:
        assert self._controller is not None
        self._pool_wait, self._totals = 0.0, _Totals.of(self._counters)
        self._counters.note("tuning", f"0 -> {self._controller.current.workers}: {why}")
        self._adopt(self._controller.current)

    def tick(self, run: Snapshot) -> Resize | None:
        options = run.options
        if self._run != run.run or options.workers == 0:
            return None
        if run.remote:
            return self._fill_cluster(run) if options.workers == "auto" else None
        near_limit = 4 * run.size * self.gauge.mean > self.setting.budget or options.memory_limit is not None
        looked = self.gauge.look(run.workers, closely=near_limit)
        if self._card is not None and not run.assigned:
            self._card.look(run.workers, self._counters.results)
        self._ceiling = min(self._ceiling, run.ceiling)
        self._ask_ledger(run)
        allowed = self._limits(run)
        self._check_limit(run)
        leakers = self._leakers(run, looked, (allowed.memory or 0) // max(1, run.size))
        if self._controller is not None and run.seeded:
            if not self._pool_wait:
                self._steer(run, self._controller, allowed)
            elif not allowed.inline_allowed:
                self._leave_inline("this source cannot be loaded inline")
            elif self._counters.wall - self._at_start.task_wall > 2 * self._pool_wait:
                self._leave_inline("epochs have grown longer")
        return self.setting._replace(replace=leakers)

    def _set(self, **fields: Any) -> Resize:
        self.setting = self.setting._replace(**fields)
        return self.setting

    def _adopt(self, decision: Decision) -> Resize:
        return self._set(workers=decision.workers, threads=decision.threads, depth=decision.prefetch)

    def _follow(self, decision: Decision | None) -> None:
        if decision is not None:
            self._counters.note("tuning", decision.reason)
            self._adopt(decision)

    def _fill_cluster(self, run: Snapshot) -> Resize:
        """There, ``"auto"`` is as many workers as the present nodes hold."""
        workers = run.assigned or max(1, min(run.capacity(), run.ceiling, run.read_ahead or run.ceiling))
        if workers != self.setting.workers:
            self._counters.note("tuning", f"{self.setting.workers} -> {workers}: that many fit the Ray cluster")
        return self._set(workers=workers, depth=2 * workers)

    def _steer(self, run: Snapshot, controller: Controller, allowed: Limits) -> None:
        counters = self._counters
        before, self._totals = self._totals, _Totals.of(counters)
        change: dict[str, Any] = {
            name: new - old for name, new, old in zip(_Totals._fields, self._totals, before, strict=True)
        }
        # A thread's task is subtracted when it is collected, which may be a window later than it ran.
        change["consumer_cpu"] = max(0.0, change["consumer_cpu"])
        window = Window(
            workers=len(run.workers),
            slowest_task=counters.peak_wall,
            batch_bytes=counters.batch_bytes,
            worker_bytes=self.gauge.mean,
            **change,
        )
        counters.peak_wall = 0.0
        away = window.seconds - window.waited
        paused = away > max(_PAUSE_SECONDS, _PAUSE_RATIO * self._away)
        self._away = away
        if paused:
            self._interrupted = [(worker, next(iter(worker.tasks), 0)) for worker in run.workers]
        if paused or self._interrupted:
            # Validation, a checkpoint or a suspended job. It tells nothing of the trainer's pace, and the
            # tasks that spanned it look slow.
            self._interrupted = [
                (each, at) for each, at in self._interrupted if each in run.workers and at in each.tasks
            ]
            controller.gap()
        else:
            if run.options.worker_gpus and any(map(_is_warming_up, run.workers)):
                controller.gap()  # Each imports the job and makes a context, which would count against more workers.
            self._follow(controller.observe(window, allowed))

    def _ask_ledger(self, run: Snapshot) -> None:
        held = run.size * self.gauge.mean + min(run.open_tasks, self.setting.depth) * self._counters.batch_bytes
        if (controller := self._controller) is not None:
            self._grant = self.ledger.update(controller.trainer_cores, controller.wanted_cores, held)
        else:
            self._grant = self.ledger.update(0, run.size or None, held)

    def _limits(self, run: Snapshot) -> Limits:
        options, grant = run.options, self._grant
        memory = min(grant.memory, options.memory_bytes or grant.memory)
        self._set(budget=max(0, memory - run.size * self.gauge.mean))
        threads, most = options.threads_per_worker, min(run.capacity(), self._ceiling)
        return Limits(
            cores=grant.cores,
            memory=memory,
            inline_allowed=run.may_inline,
            read_ahead=min(run.read_ahead, most) if run.read_ahead else most if most < MAX_WORKERS else None,
            fixed_workers=run.assigned,
            fixed_threads=threads if threads != "auto" else 1 if options.seeding == "worker" else None,
            card=None if self._card is None else self._card.shared_by(grant.members),
        )

    def _check_limit(self, run: Snapshot) -> None:
        """Say so, once, if nothing that the loader may change would keep it within ``memory_limit``."""
        size, limit = self._counters.batch_bytes, run.options.memory_bytes
        if limit is None or self._warned_of_size:
            return
        fixed = run.size if self._controller is None or run.assigned else min(1, run.size)
        settled = min((reading.baseline for reading in self.gauge.readings.values()), default=0)
        if size > limit:
            problem, cure = f"One batch takes {format_bytes(size)}", "lower the batch size"
        elif size + fixed * settled > limit:
            problem = f"{fixed} worker(s) and one batch take {format_bytes(size + fixed * settled)}"
            cure = "use fewer workers"
        else:
            return
        self._warned_of_size = True
        warn(
            f"{problem}, but memory_limit is {format_bytes(limit)}. Batches are loaded one at a time and still "
            f"exceed it. Raise memory_limit or {cure}."
        )

    def _leakers(self, run: Snapshot, looked: list[Worker], share: int) -> tuple[int, ...]:
        """One whose replacement would replay its stream is left alone: that would grow to the same size again."""
        found = []
        for worker in looked if run.options.seeding == "batch" else ():
            reading = self.gauge.readings[worker]
            reason = replacement_reason(reading.baseline, reading.previous, reading.private, share)
            if reason and not worker.retiring and worker.index not in run.replays:
                self._counters.note("tuning", f"worker {worker.index} replaced: {reason}")
                found.append(worker.id)
        return tuple(found)
