"""The inline executor: the consumer runs each task itself, when it polls for the result."""

from __future__ import annotations

import copy
import time

from stoker.common.trees import size_of
from stoker.engine.counters import Counters
from stoker.engine.executors.base import Executor
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.protocol import Done, Event, Offer, Setup
from stoker.engine.task import Timing
from stoker.engine.worker.runner import Runner
from stoker.transport import arena, board
from stoker.transport.recycler import Recycler

_WEIGHED_EVERY = 16


class InlineExecutor(Executor):
    def __init__(self, job: Job, options: Options, seed: int, counters: Counters) -> None:
        self._job = job
        self._setup = Setup(0, 0, seed, 1, options)
        self._counters = counters
        self._runner: Runner | None = None
        # A user's own collate may resize a tensor in place, which recycled memory does not allow.
        self._memory = Recycler() if job.description.pure else None
        self._offered: Offer | None = None

    def offer(self, command: Offer) -> None:
        self._offered = command

    def poll(self, timeout: float) -> list[Event]:
        if self._offered is None:
            return []
        (worker, ticket, begin, work), self._offered = self._offered, None
        cpu = time.thread_time()
        if self._runner is None:
            self._runner = Runner(copy.copy(self._job), self._setup, "inline", board.private_cells())
            self._runner.start(worker)
        if begin is not None:
            self._runner.begin(begin)
        outer = arena.recycle_with(self._memory)
        try:
            outcome = self._runner.run(ticket, work)
        finally:
            arena.recycle_with(outer)
        if self._counters.tasks % _WEIGHED_EVERY == 0:
            outcome.size = size_of(outcome.value)
        cpu = time.thread_time() - cpu
        outcome.timing = Timing(outcome.timing.wall, cpu, *outcome.timing[2:])
        self._counters.cpu_in_consumer += cpu
        return [Done(worker, ticket, outcome)]

    def close(self, *, gently: bool = True) -> None:
        self._memory = None
