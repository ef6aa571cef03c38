"""The workers of one job: a pool that can be resized or replaced, and the inline runner."""

from __future__ import annotations

import copy
import os
import time
from typing import Any

from stoker.engine.job import Place
from stoker.engine.pool import Plan, Pool
from stoker.engine.process_pool import ProcessPool
from stoker.engine.sizes import size_of
from stoker.engine.starter import Starter
from stoker.engine.task import Brief, Task
from stoker.engine.thread_pool import ThreadPool
from stoker.engine.worker.runner import Begin, Order, Runner
from stoker.errors import WorkerCrashed, warn
from stoker.transport import arena, board
from stoker.transport.recycler import Recycler


class Crew:
    def __init__(self, plan: Plan, brief: Brief, starter: Starter) -> None:
        self.plan = plan
        self.brief = brief
        self.starter = starter
        self.pool: Pool[Any] | None = None
        self.size = 0
        self.threads = 1
        self.pid = os.getpid()
        self._inline: Runner | None = None
        self._inline_brief: Brief | None = None
        self._memory = Recycler()
        self._templates_lost = 0
        self._tasks_at_loss = 0

    def begin(self, brief: Brief) -> None:
        """Move on to a later epoch with the same workers."""
        self.brief = brief
        if self.pool is not None:
            self.pool.abandon()
            self.pool.brief = brief

    def resize(self, size: int, threads: int) -> None:
        self.size, self.threads = size, threads
        if self.pool is not None:
            self.pool.set_threads(threads)
            self.pool.resize(size)
        elif size:
            self._found_pool()

    def _found_pool(self) -> None:
        if self.plan.options.executor == "thread":
            self.pool = ThreadPool(self.plan, self.brief, self.threads)
        elif self.plan.options.executor == "ray":
            from stoker.engine.ray_pool import RayPool  # It brings asyncio, which no other executor should pay for.

            self.pool = RayPool(self.plan, self.brief, self.threads, self.starter)
        else:
            template = self.starter.start(self.plan.job, self.plan.options, self.threads)
            self.pool = ProcessPool(self.plan, self.brief, self.threads, self.starter, template)
        self.pool.found(self.size)

    def replace_pool(self, new: ProcessPool | None) -> None:
        """Move all unfinished tasks to ``new``, or to a pool made now."""
        old, self.pool = self.pool, new
        assert old is not None
        tasks = old.unfinished()
        old.close(gently=False)
        if new is None:
            self._found_pool()
        assert self.pool is not None
        self.pool.orphans += tasks
        self.pool.resize(self.size)

    def recover_template(self) -> None:
        counters = self.plan.counters
        self._templates_lost = 1 + (self._templates_lost if counters.tasks == self._tasks_at_loss else 0)
        self._tasks_at_loss = counters.tasks
        if self._templates_lost > max(1, self.plan.options.retries):
            raise WorkerCrashed(
                f"The process that starts the workers died {self._templates_lost} times in a row. "
                'Check the kernel log for a kill, or try start="clean".'
            )
        self.replace_pool(None)
        text = (
            "The process that starts the workers died, and they with it. New ones have the dataset as it is now, "
            "and run the lost tasks with the same seeds."
        )
        counters.note("death", text)
        warn(text)

    def run_inline(self, task: Task) -> None:
        counters, cpu = self.plan.counters, time.thread_time()
        runner = self.inline_runner()
        if self._inline_brief is not self.brief:
            self._inline_brief = self.brief
            begin = Begin.of(self.brief, 0)
            # The dataset is the consumer's own, and has by itself what earlier epochs left in it.
            runner.begin(begin if self.brief.resumed else begin._replace(opening=None))
        task.ticket = 1
        # A user's own collate may resize a tensor in place, which recycled memory does not allow.
        outer = arena.recycle_with(self._memory if self.plan.job.pure else None)
        try:
            task.outcome = outcome = runner.run(Order.of(task))
        finally:
            arena.recycle_with(outer)
        if counters.tasks % 16 == 0:
            outcome.size = size_of(outcome.value)
        cpu = time.thread_time() - cpu
        outcome.timing = outcome.timing._replace(cpu=cpu)
        counters.cpu_in_consumer += cpu
        counters.add(task, outcome)

    def inline_runner(self) -> Runner:
        if self._inline is None:
            job, options, seed, *_ = self.plan
            self._inline = Runner(copy.copy(job), Place(0, 0, seed, "inline"), options, board.private_cells())
            self._inline.start()
        return self._inline

    def close(self, *, gently: bool = True) -> None:
        pool, self.pool, self._memory = self.pool, None, Recycler()
        if pool is not None and self.pid == os.getpid():
            pool.close(gently=gently)
