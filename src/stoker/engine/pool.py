"""The workers of one job. The pool joins the scheduler to the executors: commands go one way, and events the other."""

from __future__ import annotations

import time
from collections.abc import Callable

from stoker.engine.counters import Counters
from stoker.engine.executors.base import Executor
from stoker.engine.executors.inline import InlineExecutor
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.protocol import Event
from stoker.engine.scheduler import Scheduler


class Clock:
    """Tests replace it, so that they need not sleep."""

    now: Callable[[], float] = staticmethod(time.perf_counter)
    sleep: Callable[[float], None] = staticmethod(time.sleep)


class WorkerPool:
    def __init__(
        self, job: Job, options: Options, seed: int, executor: Executor | None, counters: Counters, clock: Clock
    ) -> None:
        """Whatever the executor, tasks run inline while the pool has no workers."""
        self.job = job
        self.options = options
        self.seed = seed
        self.counters = counters
        self.clock = clock
        counters.pools += 1
        self.inline = InlineExecutor(job, options, seed, counters)
        self.executor = executor or Executor()
        self.scheduler = Scheduler(options, counters, remote=self.executor.remote)

    def send(self, event: Event) -> None:
        self.scheduler.handle(event, self.clock.now())

    def flush(self) -> None:
        """Carry out what the scheduler has decided."""
        for command in self.scheduler.commands():
            self.executor.obey(command)
        self.executor.flush()

    def close(self, *, gently: bool) -> None:
        self.scheduler.cancel(self.clock.now())
        self.scheduler.roster.workers.clear()
        self.inline.close()
        executor, self.executor = self.executor, Executor()
        executor.close(gently=gently)
