"""The inline executor: the consumer runs a task itself, at the moment when it wants the result."""

from __future__ import annotations

import copy
import gc
import threading
import time

from stoker.common.trees import size_of
from stoker.engine.counters import Counters
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.protocol import Begin, Setup, Work
from stoker.engine.task import Outcome
from stoker.engine.worker.runner import Runner
from stoker.transport import arena, board
from stoker.transport.recycler import Recycler

_WEIGHED_EVERY = 64
_QUICK_SECONDS = 50e-6
"""Timing a sample that takes less would slow it by more than a percent."""
_NOTABLE_SECONDS = 0.02
_TIMED_TASKS = 1024
_CLOCKED_FROM = 0.0005
"""Reading the CPU clock takes a system call. Tasks quicker than this are taken to be computing throughout."""


class InlineExecutor:
    """It takes no commands and gives no events, since nothing happens while the consumer is away."""

    def __init__(self, job: Job, options: Options, seed: int, counters: Counters) -> None:
        self._job = job
        self._setup = Setup(0, 0, seed, 1, options)
        self._counters = counters
        self._runner: Runner | None = None
        self._hurried = False
        self._pauses_gc = False
        """A collection in mid-batch visits every sample, and ages them so that full ones follow."""
        self._is_main = False
        # A user's own collate may resize a tensor in place, which recycled memory does not allow.
        self._memory = Recycler() if job.description.pure else None

    def load(self, begin: Begin | None, work: Work) -> Outcome:
        counters, runner = self._counters, self._runner
        if runner is None:
            runner = self._runner = Runner(copy.copy(self._job), self._setup, "inline", board.private_cells())
            runner.sampler = counters.inline_sampler
            self._is_main = threading.current_thread() is threading.main_thread()
            if self._job.may_share_generators and not self._is_main:
                runner.run_beside_the_trainer(counters)
            runner.start(0)
        if begin is not None:
            runner.begin(begin)
        clock = time.thread_time() if counters.typical_wall >= _CLOCKED_FROM or not counters.tasks else 0.0
        pauses = self._pauses_gc and gc.isenabled()
        outer = arena.recycle_with(self._memory)
        try:
            if pauses:
                gc.disable()
            outcome = runner.run_inline(work, hurried=self._hurried)
        finally:
            if pauses:
                gc.enable()
            arena.recycle_with(outer)
        if clock:
            outcome.timing = outcome.timing._replace(cpu=time.thread_time() - clock)
        timing = outcome.timing
        counters.cpu_in_consumer += timing.cpu
        if self._hurried and timing.fetch > _NOTABLE_SECONDS:  # The slow sample is to be named when it comes again.
            counters.timed_until = 2 * counters.tasks + _TIMED_TASKS
        self._hurried = timing.fetch < _QUICK_SECONDS * timing.samples and counters.tasks >= counters.timed_until
        self._pauses_gc = self._is_main and timing.samples > 1 and timing.wall < _NOTABLE_SECONDS
        if counters.tasks % _WEIGHED_EVERY == 0:
            outcome.size = size_of(outcome.value)
        return outcome

    def close(self) -> None:
        self._memory = self._runner = None  # A stream's iterator may have processes of its own, which go with it.
