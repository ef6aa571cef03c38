"""The thread executor, for jobs that release the GIL. It has no transport, no seeding and no recovery."""

from __future__ import annotations

import contextlib
import copy
import queue
import sys
import threading
import time
import traceback
from typing import Any

from stoker.engine.job import Place
from stoker.engine.pool import Plan, Pool, Worker
from stoker.engine.random import generators
from stoker.engine.sizes import size_of
from stoker.engine.task import Brief, Kind, Outcome, Task
from stoker.engine.worker.runner import Begin, Order, Ready, Runner
from stoker.system import proc
from stoker.transport import arena, board
from stoker.transport.recycler import Recycler

_JOIN_SECONDS = 0.3


class ThreadWorker(Worker):
    def __init__(self, index: int, plan: Plan, count: int, results: queue.SimpleQueue[Any], memory: Recycler) -> None:
        super().__init__(index)
        self._memory = memory
        self._cells = board.private_cells()
        self.inbox: queue.SimpleQueue[Begin | Order | None] = queue.SimpleQueue()
        self._started = threading.Event()
        runner = Runner(copy.copy(plan.job), Place(index, count, plan.seed, "thread"), plan.options, self._cells)
        self.thread = threading.Thread(target=self._work, args=(runner, results), name="StokerWorker", daemon=True)
        if plan.job.has_init:
            with generators.globals_preserved():  # Init functions reseed, and these are the trainer's.
                self.thread.start()
                self._started.wait(plan.options.timeout or None)
        else:
            self.thread.start()

    @property
    def cells(self) -> board.Cells:
        return self._cells

    def stack(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return "".join(traceback.format_stack(frame, limit=8)).rstrip() if frame else ""

    def _work(self, runner: Runner, results: queue.SimpleQueue[Any]) -> None:
        arena.recycle_with(self._memory)
        try:
            results.put((self, runner.start()))
        finally:
            self._started.set()
        with contextlib.closing(proc.RunQueueClock()) as clock:
            while (message := self.inbox.get()) is not None:
                if isinstance(message, Begin):
                    runner.begin(message)
                else:
                    results.put((self, self._run(runner, message, clock)))

    def _run(self, runner: Runner, order: Order, clock: proc.RunQueueClock) -> Outcome:
        cpu, runqueue = time.thread_time(), clock.read()
        try:
            outcome = runner.run(order)
        except BaseException as error:  # A SystemExit would end this thread without a word.
            outcome = Outcome(Kind.FAILED, error)
        self._cells[board.TASK] = 0
        outcome.timing = outcome.timing._replace(cpu=time.thread_time() - cpu, runqueue=clock.read() - runqueue)
        outcome.size = size_of(outcome.value)
        return outcome


class ThreadPool(Pool[ThreadWorker]):
    def __init__(self, plan: Plan, brief: Brief, threads: int) -> None:
        super().__init__(plan, brief, threads)
        self._results: queue.SimpleQueue[tuple[ThreadWorker, Ready | Outcome]] = queue.SimpleQueue()
        self._leaving: list[threading.Thread] = []
        self._memory = Recycler()

    def _start_worker(self, index: int) -> ThreadWorker:
        return ThreadWorker(index, self.plan, self.size, self._results, self._memory)

    def _send(self, worker: ThreadWorker, begin: Begin | None, task: Task) -> bool:
        if begin is not None:
            worker.inbox.put(begin)
        worker.inbox.put(Order.of(task))
        return True

    def _dismiss(self, worker: ThreadWorker, *, kill: bool) -> None:
        worker.cells[board.CANCELLED] = sys.maxsize
        worker.inbox.put(None)
        self._leaving = [*filter(threading.Thread.is_alive, self._leaving), worker.thread]

    def collect(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._take(*self._results.get(timeout > 0, timeout or None))
            while True:
                self._take(*self._results.get_nowait())

    def _take(self, worker: ThreadWorker, message: Ready | Outcome) -> None:
        if isinstance(message, Ready):
            self._on_ready(worker, message)
        elif worker.tasks:
            self.plan.counters.cpu_in_consumer += message.timing.cpu
            self._on_done(worker, message)

    def close(self, *, gently: bool = True) -> None:
        self.size = 0
        for worker in list(self.workers):
            self.remove(worker, kill=True)
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._leaving:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
