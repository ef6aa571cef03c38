"""Connect the pure controller to a running stream: feed it measurements and carry out its decisions."""

from __future__ import annotations

import itertools
import time
from typing import Any, NamedTuple

from stoker.common.units import format_bytes
from stoker.engine.counters import Counters
from stoker.engine.crew import Crew
from stoker.engine.gauge import Gauge
from stoker.engine.options import Options
from stoker.engine.process_pool import ProcessPool
from stoker.engine.process_worker import DESCRIPTORS, ProcessWorker
from stoker.engine.stream import Stream
from stoker.engine.task import Task
from stoker.errors import warn
from stoker.system import limits, proc
from stoker.system.ledger import Grant, Ledger
from stoker.tuning.controller import Controller
from stoker.tuning.memory import replacement_reason
from stoker.tuning.messages import MAX_WORKERS, Decision, Limits, Window

_PAUSE_SECONDS = 0.35
_PAUSE_RATIO = 3
_SHORT_EPOCH_SECONDS = 1.0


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
            c.batches - c.bundled,  # The tuner weighs a task against the steps that it feeds.
            c.waited,
            c.overhead,
            cpu,
            c.tasks,
            c.wall,
            c.cpu,
            c.runqueue,
            c.wall_squares,
        )


class Pilot:
    """One for each loader, so that what it has learnt carries over to the next epoch."""

    def __init__(self, counters: Counters) -> None:
        self.workers = 0
        self.threads = 1
        self._counters = counters
        self._ledger = Ledger()
        self._grant = Grant(1.0, 0, 1)
        self.gauge: Gauge[ProcessWorker] = Gauge()
        self._controller: Controller | None = None
        self._options: Options | None = None
        self._stream: int | None = None
        self._totals = self._at_launch = _Totals.of(counters)
        self._pool_wait = 0.0
        """Set while epochs are too short to be worth workers: how long the last one with workers waited."""
        self._away = 0.0
        self._interrupted: list[Task] = []
        self._most = self._ceiling = MAX_WORKERS
        self._may_inline = False
        self._warned_of_size = False

    def launch(self, stream: Stream, *, persistent: bool) -> None:
        """Size the crew for a new epoch, and steer it from now on."""
        crew, options = stream.crew, stream.crew.plan.options
        self._stream, stream.on_tick = id(stream), self._tick
        # Inline loading reads the source as it is now, and persistent workers would have it as it was.
        self._may_inline = crew.plan.job.pure and crew.plan.job.copies and not persistent and not options.timeout
        if options != self._options:
            self._options, self._controller, self._pool_wait = options, None, 0.0
        if options.workers != "auto" or options.executor == "ray":
            threads = 1 if options.threads_per_worker == "auto" else options.threads_per_worker
            stream.pacing.budget = options.memory_bytes or limits.memory_budget().available // 2
            if options.workers != "auto":
                self._resize(crew, options.workers, threads)
            else:
                self._resize(crew, crew.brief.lanes or self.workers or 1, threads)
                self._fill_cluster(stream)
            return
        if options.executor == "process":
            self._most = max(1, crew.size + proc.spare_descriptors() // (2 * DESCRIPTORS))
        if self._controller is None:  # Later epochs start on the last grant, so their first batch is not held up.
            self._ask_ledger(stream)
        allowed = self._limits(stream)
        if self._controller is None:
            self._controller = Controller(allowed)
            self._counters.note("tuning", self._controller.current.reason)
        self._controller.gap()
        self._totals = self._at_launch = _Totals.of(self._counters)
        if self._pool_wait and allowed.inline_allowed:
            self._resize(crew, 0, 1)
            return
        self._pool_wait = 0.0
        # The limits may have changed since the last epoch.
        if decision := self._controller.observe(Window(1e-6, self._controller.current.workers), allowed):
            self._counters.note("tuning", decision.reason)
        self._apply(stream, self._controller.current)

    @property
    def ledger_problem(self) -> str | None:
        return self._ledger.problem

    def rest(self, stream: Stream) -> None:
        """The epoch is over, so other loaders may have this one's cores."""
        if self._stream == id(stream):
            self._check_limit(stream.crew)
            if self._controller is not None and stream.crew.size and self._limits(stream).inline_allowed:
                self._weigh_epoch(stream.crew.size)
            self._stream, self._interrupted = None, []
            self._ledger.leave()

    def _weigh_epoch(self, workers: int) -> None:
        """An epoch can be over before the controller has its first window."""
        work = self._counters.wall - self._at_launch.task_wall
        waited = self._counters.waited - self._at_launch.waited
        if 0 < work < waited < _SHORT_EPOCH_SECONDS:
            self._pool_wait, self.workers = waited, 0
            self._counters.note(
                "tuning",
                f"{workers} -> 0: the epoch took {work * 1e3:.1f} ms to load, "
                f"and the trainer waited {waited * 1e3:.1f} ms for workers",
            )

    def _tick(self, stream: Stream) -> None:
        crew = stream.crew
        if self._stream != id(stream) or crew.plan.options.workers == 0 or stream.winding_down:
            return
        if crew.plan.options.executor == "ray":
            self._fill_cluster(stream)
            return
        pool = crew.pool
        near_limit = 4 * crew.size * self.gauge.mean > stream.pacing.budget or stream.pacing.strict
        looked = self.gauge.look(pool.workers, closely=near_limit) if isinstance(pool, ProcessPool) else []
        self._ceiling = min(self._ceiling, pool.ceiling if pool else MAX_WORKERS)
        self._ask_ledger(stream)
        allowed = self._limits(stream)
        self._check_limit(crew)
        if isinstance(pool, ProcessPool) and crew.plan.options.seeding == "batch":
            self._replace_leakers(pool, looked, (allowed.memory or 0) // max(1, crew.size))
        if self._controller is None or crew.brief.roots is None:
            return
        if not self._pool_wait:
            self._steer(stream, self._controller, allowed)
        elif self._counters.wall - self._at_launch.task_wall > 2 * self._pool_wait:
            self._pool_wait, self._totals = 0.0, _Totals.of(self._counters)
            self._counters.note("tuning", f"0 -> {self._controller.current.workers}: epochs have grown longer")
            self._apply(stream, self._controller.current)

    def _fill_cluster(self, stream: Stream) -> None:
        """On Ray, ``"auto"`` is as many workers as the cluster's present nodes hold."""
        crew = stream.crew
        if crew.pool is None or crew.plan.options.workers != "auto":
            return
        most = min(crew.pool.ceiling, stream.read_ahead if stream.exact else crew.pool.ceiling)
        workers = crew.brief.lanes or max(1, min(crew.pool.capacity(), most))
        stream.pacing.depth = 2 * workers
        if workers != crew.size:
            self._counters.note("tuning", f"{crew.size} -> {workers}: that many fit the Ray cluster")
            self._resize(crew, workers, crew.threads)

    def _steer(self, stream: Stream, controller: Controller, allowed: Limits) -> None:
        counters, pool = self._counters, stream.crew.pool
        before, self._totals = self._totals, _Totals.of(counters)
        change: dict[str, Any] = {
            name: new - old for name, new, old in zip(_Totals._fields, self._totals, before, strict=True)
        }
        # A thread's task is subtracted when it is collected, which may be a window later than it ran.
        change["consumer_cpu"] = max(0.0, change["consumer_cpu"])
        window = Window(
            workers=len(pool.workers) if pool else 0,
            slowest_task=counters.peak_wall,
            batch_bytes=counters.batch_bytes,
            worker_bytes=self.gauge.mean,
            **change,
        )
        counters.peak_wall = 0.0
        away = window.seconds - window.waited
        paused = away > max(_PAUSE_SECONDS, _PAUSE_RATIO * self._away)
        self._away = away
        if paused and pool is not None:
            self._interrupted = [task for worker in pool.workers for task in itertools.islice(worker.tasks, 1)]
        if paused or self._interrupted:
            # Validation, a checkpoint or a suspended job. It tells nothing of the trainer's pace, and the
            # tasks that spanned it look slow.
            self._interrupted = [task for task in self._interrupted if task.outcome is None and task in stream.open]
            controller.gap()
            return
        if decision := controller.observe(window, allowed):
            counters.note("tuning", decision.reason)
            self._apply(stream, decision)

    def _apply(self, stream: Stream, decision: Decision) -> None:
        stream.pacing.depth = decision.prefetch
        self._resize(stream.crew, decision.workers, decision.threads)

    def _resize(self, crew: Crew, workers: int, threads: int) -> None:
        self.workers, self.threads = workers, threads
        crew.resize(workers, threads)

    def _ask_ledger(self, stream: Stream) -> None:
        crew, controller = stream.crew, self._controller
        held = crew.size * self.gauge.mean + min(len(stream.open), stream.pacing.depth) * self._counters.batch_bytes
        if controller is not None:
            self._grant = self._ledger.update(controller.trainer_cores, controller.wanted_cores, held)
        else:
            self._grant = self._ledger.update(0, crew.size or None, held)

    def _limits(self, stream: Stream) -> Limits:
        crew, grant = stream.crew, self._grant
        options = crew.plan.options
        in_workers = crew.size * self.gauge.mean
        memory = min(grant.memory, options.memory_bytes or grant.memory)
        stream.pacing.budget = max(0, memory - in_workers)
        threads, most = options.threads_per_worker, min(self._most, self._ceiling)
        return Limits(
            cores=grant.cores,
            memory=memory,
            inline_allowed=self._may_inline and crew.brief.lanes is None,
            read_ahead=min(stream.read_ahead, most) if stream.exact else most if most < MAX_WORKERS else None,
            fixed_workers=crew.brief.lanes,
            fixed_threads=threads if threads != "auto" else 1 if options.seeding == "worker" else None,
        )

    def _check_limit(self, crew: Crew) -> None:
        """Say so, once, if nothing that the loader may change would keep it within ``memory_limit``."""
        size, limit = self._counters.batch_bytes, crew.plan.options.memory_bytes
        if limit is None or self._warned_of_size:
            return
        fixed = crew.size if self._controller is None or crew.brief.lanes else min(1, crew.size)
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

    def _replace_leakers(self, pool: ProcessPool, looked: list[ProcessWorker], share: int) -> None:
        for worker in looked:
            reading = self.gauge.readings[worker]
            reason = replacement_reason(reading.baseline, reading.previous, reading.private, share)
            latest = pool.brief.latest.get(worker.index)
            would_replay = latest is not None and latest.replay > 0  # And so grow to the same size again.
            if reason and not worker.retiring and not would_replay:
                self._counters.note("tuning", f"worker {worker.index} replaced: {reason}")
                pool.retire(worker)
