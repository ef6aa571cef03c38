"""The engine's face: ``engine.run(job, tasks, options)`` gives the results in order."""

from __future__ import annotations

import atexit
import copy
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.engine.assignment import assign
from stoker.engine.autotuner import Autotuner
from stoker.engine.counters import Counters
from stoker.engine.dispatcher import Delivery, Dispatcher, Tasks
from stoker.engine.executors.base import Executor
from stoker.engine.executors.process.executor import ProcessExecutor
from stoker.engine.executors.process.launcher import Launcher
from stoker.engine.executors.thread import ThreadExecutor
from stoker.engine.job import Code, Job
from stoker.engine.options import Options
from stoker.engine.pool import Clock, WorkerPool
from stoker.engine.position import Position, carried
from stoker.engine.protocol import Setup
from stoker.engine.random import seeds
from stoker.engine.random.generators import GLOBAL_NAMES
from stoker.engine.run import Run
from stoker.engine.scheduler import RunPlan
from stoker.engine.task import Checkpoint, Kind, RunKey
from stoker.engine.worker import checkpoints
from stoker.engine.worker.runner import Runner
from stoker.transport import board


class Origin(NamedTuple):
    """Where a run begins. All but the key are for one that goes on from another, and come from its plan."""

    key: RunKey = RunKey()
    position: Position = Position()
    workers: int | None = None
    roots: seeds.Roots | None = None
    opening: dict[int, Checkpoint] = {}  # noqa: RUF012


class Engine:
    """It keeps what outlasts a run: the measurements, what the tuner has learnt, and clean templates."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.pid = os.getpid()
        self.counters = Counters()
        self.tuner = Autotuner(self.counters)
        self.launcher = Launcher()
        self.runs: weakref.WeakSet[Run] = weakref.WeakSet()
        self._clock = clock or Clock()
        self._fleets: list[Any] = []
        _engines.add(self)

    def run(
        self,
        job: Job,
        tasks: Tasks | None,
        options: Options,
        origin: Origin = Origin(),  # noqa: B008
        delivery: Delivery = Delivery(),  # noqa: B008
        after: Run | None = None,
    ) -> Run:
        """``tasks`` is None for a streaming job. ``after`` ends, and its workers go on if they are fit for this job."""
        options = settled(options, job)
        pool = None if after is None else after.hand_over()
        try:
            if pool is not None and _serves(pool, job, options) and pool.seed == origin.key.seed:
                last = pool.scheduler
                plan = last.plan._replace(key=origin.key, opening=carried(last.plan.opening, last.checkpoints))
            else:
                if pool is not None:
                    pool.close(gently=True)
                    origin = _without_repeats(origin, pool, job, options)
                plan, executor = _plan(job, options, origin, used=self.counters.tasks > 0), self._executor(job, options)
                pool = WorkerPool(job, options, origin.key.seed, executor, self.counters, self._clock)
            dispatcher = Dispatcher(pool, self.tuner, tasks, delivery, plan, origin.position)
            run = Run(self, pool, dispatcher, delivery, origin.position)
        except BaseException:
            if pool is not None:  # No run owns its workers.
                pool.close(gently=False)
            raise
        self.runs.add(run)
        run.start()
        return run

    def _executor(self, job: Job, options: Options) -> Executor | None:
        if options.workers == 0:
            return None
        if options.executor == "thread":
            return ThreadExecutor(job, self.counters)
        if options.executor == "ray":
            from stoker.engine.executors.ray.executor import RayExecutor  # It brings asyncio, which costs the others.

            self.launcher.how, self.launcher.why = "clean", 'executor="ray" runs the workers on a Ray cluster'
            return RayExecutor(job, options, self._fleets)
        return ProcessExecutor(job, options, self.launcher)

    def started(self, run: Run) -> None:
        """Called once the workers have their first tasks, for a subclass that watches."""

    def delivered(self, run: Run, kind: Kind, value: Any, asked_at: float) -> None:
        """Called with each result, and at the end, for a subclass that watches."""

    def close(self) -> None:
        """Stop all workers. The engine can run again."""
        if self.pid == os.getpid():
            for run in list(self.runs):
                run.close()
            self.launcher.close()
            while self._fleets:
                self._fleets.pop().close()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():  # By then the exit handler has closed it, and this module's names may be gone.
            self.close()


def settled(options: Options, job: Job) -> Options:
    return options.settled(releases_gil=job.description.code is Code.NATIVE)


def _serves(pool: WorkerPool, job: Job, options: Options) -> bool:
    return type(pool.job) is type(job) and pool.job.description == job.description and pool.options == options


def _without_repeats(origin: Origin, old: WorkerPool, job: Job, options: Options) -> Origin:
    """New workers go on with the generators and the state that the old ones left in objects that are still in use."""
    if not old.options.in_processes:
        return origin
    last, before = old.scheduler, old.job.user_objects()
    same = {name for name, each in job.user_objects().items() if each is before.get(name)}
    if old.options.seeding == "worker" and old.seed == origin.key.seed:
        same.update(GLOBAL_NAMES)
    count = assign(job.description, options, holds_generators=False, workers=origin.workers).fixed
    keeps_state = next(iter(before), None) in same and count == last.plan.assignment.fixed
    opening = {}
    for worker, each in carried(last.plan.opening, last.checkpoints).items():
        kept = {path: state for path, state in each.generators.items() if path.partition(".")[0] in same}
        opening[worker] = Checkpoint(kept, each.state if keeps_state else None, 0)
    return origin._replace(opening=opening)


def _plan(job: Job, options: Options, origin: Origin, *, used: bool) -> RunPlan:
    """``used`` is False until the engine has loaded something."""
    description, key = job.description, origin.key
    held = job.held_generators()
    holds_generators = bool(held) and not options.reseed_generators
    assignment = assign(description, options, holds_generators=holds_generators, workers=origin.workers)
    learns_roots = description.has_init and options.in_processes and options.seeding == "batch"
    roots = origin.roots or (None if learns_roots and not description.streaming else seeds.roots_of(key.seed))
    if description.has_init and options.workers == 0 and not (origin.roots or description.streaming):
        roots = _runner_here(copy.copy(job), options, key).start(0).roots
    plan = RunPlan(key, assignment, roots, origin.opening)
    if assignment.fixed and not options.in_processes and (options.workers == 0 or description.stateful):
        # The job's objects are the caller's own, and hold by themselves what earlier runs left in them.
        checkpoint = origin.position.checkpoints.get(0) or origin.opening.get(0)
        if checkpoint is None:
            return plan._replace(opening={0: _opening(job, options, key, held, used=used)}, restores_opening=False)
        if not description.streaming:
            checkpoints.restore(job, checkpoint, key)
    return plan


def _opening(job: Job, options: Options, key: RunKey, held: dict[str, Any], *, used: bool) -> Checkpoint:
    if job.description.state_from_begin and not used:
        return checkpoints.take(job, None, held)
    return _runner_here(job, options, key).opening(key, held)


def _runner_here(job: Job, options: Options, key: RunKey) -> Runner:
    kind: Any = "inline" if options.workers == 0 else "thread"
    return Runner(job, Setup(0, 0, key.seed, 1, options), kind, board.private_cells())


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for engine in list(_engines):
        engine.close()
