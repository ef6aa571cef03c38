"""The thread executor, for jobs that release the GIL. It has no transport, no seeding and no recovery."""

from __future__ import annotations

import contextlib
import copy
import math
import queue
import sys
import threading
import time
import traceback

from stoker.common.trees import size_of
from stoker.engine.counters import Counters
from stoker.engine.executors.base import Executor, Status, drain
from stoker.engine.job import Job
from stoker.engine.protocol import Cancel, Done, Event, Offer, Start, Stop
from stoker.engine.random import generators
from stoker.engine.task import Kind, Outcome
from stoker.engine.worker.runner import Runner
from stoker.system import proc
from stoker.transport import arena, board
from stoker.transport.recycler import Recycler

_JOIN_SECONDS = 0.3


class _Thread(threading.Thread):
    def __init__(self, job: Job, start: Start, events: queue.SimpleQueue[Event | None], memory: Recycler) -> None:
        super().__init__(name="StokerWorker", daemon=True)
        self.cells = board.private_cells()
        self.inbox: queue.SimpleQueue[Offer | None] = queue.SimpleQueue()
        self.ready = threading.Event()
        self._worker = start.worker
        self._runner = Runner(copy.copy(job), start.setup, "thread", self.cells)
        self._events = events
        self._memory = memory

    def run(self) -> None:
        arena.recycle_with(self._memory)
        try:
            self._events.put(self._runner.start(self._worker))
        finally:
            self.ready.set()
        with contextlib.closing(proc.RunQueueClock()) as clock:
            while (offer := self.inbox.get()) is not None:
                self._events.put(Done(offer.worker, offer.ticket, self._work(offer, clock)))

    def _work(self, offer: Offer, clock: proc.RunQueueClock) -> Outcome:
        cpu, runqueue = time.thread_time(), clock.read()
        if offer.begin is not None:
            self._runner.begin(offer.begin)
        try:
            outcome = self._runner.run(offer.ticket, offer.work)
        except BaseException as error:  # A SystemExit would end this thread without a word.
            outcome = Outcome(Kind.FAILED, error)
        self.cells[board.TASK] = 0
        outcome.timing = outcome.timing._replace(cpu=time.thread_time() - cpu, runqueue=clock.read() - runqueue)
        outcome.size = size_of(outcome.value)
        return outcome


class ThreadExecutor(Executor):
    def __init__(self, job: Job, counters: Counters) -> None:
        self._job = job
        self._counters = counters
        self._threads: dict[int, _Thread] = {}
        self._leaving: list[_Thread] = []
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._memory = Recycler()

    def start(self, command: Start) -> None:
        thread = self._threads[command.worker] = _Thread(self._job, command, self._events, self._memory)
        if self._job.description.has_init:
            with generators.globals_preserved():  # Init functions reseed, and these are the trainer's.
                thread.start()
                thread.ready.wait(min(command.setup.options.timeout or math.inf, threading.TIMEOUT_MAX))
        else:
            thread.start()

    def offer(self, command: Offer) -> None:
        self._threads[command.worker].inbox.put(command)

    def cancel(self, command: Cancel) -> None:
        self._threads[command.worker].cells[board.CANCELLED] = command.ticket

    def stop(self, command: Stop) -> None:
        thread = self._threads.pop(command.worker)
        thread.cells[board.CANCELLED] = sys.maxsize
        thread.inbox.put(None)
        self._leaving = list(filter(_Thread.is_alive, [*self._leaving, thread]))

    def poll(self, timeout: float) -> list[Event]:
        events = drain(self._events, timeout)
        for event in events:
            if isinstance(event, Done):
                self._counters.cpu_in_consumer += event.outcome.timing.cpu
        return events

    def wake(self) -> None:
        self._events.put(None)

    def status(self, worker: int) -> Status:
        return Status.of(self._threads[worker].cells, time.monotonic_ns())

    def stack(self, worker: int) -> str:
        frame = sys._current_frames().get(self._threads[worker].ident or 0)
        return "".join(traceback.format_stack(frame, limit=8)).rstrip() if frame else ""

    def close(self, *, gently: bool = True) -> None:
        for worker in list(self._threads):
            self.stop(Stop(worker, kill=True))
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._leaving:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
