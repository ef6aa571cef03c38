"""A worker process's loop, and the messages of its channel.

::

    consumer: Begin, then Work ... Work, Begin, Work ...     Threads at any time
    worker:   Ready, then one Done for each task, in order
"""

from __future__ import annotations

import enum
import functools
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.engine.job import Job, Place
from stoker.engine.options import Options
from stoker.engine.random import generators
from stoker.engine.task import Kind, Outcome
from stoker.engine.worker.failure import Failure
from stoker.engine.worker.runner import Order, Runner
from stoker.system import proc
from stoker.system.imports import when_imported
from stoker.transport import arena, board, codec, parcel
from stoker.transport.channel import Channel
from stoker.workers import stacks, threads
from stoker.workers.control import Main
from stoker.workers.settings import Settings


class Tag(enum.IntEnum):
    """The first item of each message. Plain tuples of plain ints pickle several times faster than classes."""

    BEGIN = 0
    """Then a ``Begin``."""
    WORK = 1
    """Then (ticket, pickled ``Order`` fields) for each task, and the extents that are free again."""
    THREADS = 2
    """Then the new size of the thread pools."""
    READY = 3
    """Then a ``Ready``."""
    DONE = 4
    """Then the kind, the pickle or ``Failure``, extents, ``Timing`` fields, checkpoint and skipped samples."""


_DONE = int(Tag.DONE)


class Setup(NamedTuple):
    place: Place
    options: Options
    threads: int


def main_of(job: Job) -> Main:
    return functools.partial(_serve, job)


def open_parcel(fd: int) -> Main:
    contents = parcel.unpack(fd)
    return open_job(next(contents), contents)


def open_job(settings: Settings, contents: Iterator[Any]) -> Main:
    settings.apply_before_job()
    job = next(contents)
    settings.apply_after_job()
    return functools.partial(_open_and_serve, job) if isinstance(job, parcel.Unopened) else main_of(job)


def _open_and_serve(job: parcel.Unopened, setup: Setup, fds: list[int]) -> None:
    _serve(job.open(), setup, fds)


def _serve(job: Job, setup: Setup, fds: list[int]) -> None:
    for fd in fds:
        os.set_inheritable(fd, False)
    stacks.record_to(fds[1])
    try:
        _Loop(job, setup, *fds).run()
    except SystemExit as error:
        stacks.record_exception(fds[1], error)
        raise


class _Loop:
    def __init__(self, job: Job, setup: Setup, connection: int, memory: int) -> None:
        self._worker = setup.place.worker
        self._pid = os.getpid()
        self._channel = Channel(socket.socket(fileno=connection))
        self._cells = board.Board(memory).cells
        self._cells[board.LISTENING] = 1
        self._arena = arena.Arena(memory, functools.partial(self._read, wait=False))
        self._encoder = codec.Encoder(self._arena)
        self._runner = Runner(job, setup.place, setup.options, self._cells)
        self._inbox: deque[tuple[int, Any]] = deque()
        self._runqueue = proc.RunQueueClock()
        self._clocks: tuple[float, float] | None = None
        """CPU and run-queue time at the last task's end, if the next follows at once."""
        self._threads = setup.threads
        arena.install(self._arena)
        threads.size_pools(setup.threads)
        when_imported("torch", lambda torch: torch.default_generator.manual_seed(generators.last_torch_seed))

    def run(self) -> None:
        self._channel.send((Tag.READY, self._runner.start()), wait=True)
        while not self._channel.ended:
            if not self._inbox:
                self._clocks = None
                self._read(wait=True)
                continue
            tag, body = self._inbox.popleft()
            if tag == Tag.WORK:
                self._work(*body)
            elif tag == Tag.BEGIN:
                self._runner.begin(body)
            elif threads.pool_size() in (None, self._threads):  # Else the user's own choice stands.
                self._threads = body
                threads.size_pools(body)

    def _read(self, *, wait: bool) -> None:
        for message in self._channel.receive(wait=wait):
            if message[0] == Tag.WORK:
                self._inbox.extend((Tag.WORK, task) for task in message[1])
                self._arena.take_back(message[2])
            else:
                self._inbox.append(message)

    def _work(self, ticket: int, order: bytes) -> None:
        before = self._clocks or (time.process_time(), self._runqueue.read())
        try:
            outcome = self._runner.run(Order(ticket, *pickle.loads(order)))
        except Exception as error:
            outcome = Outcome(Kind.FAILED, error)
        if os.getpid() != self._pid:
            raise SystemExit  # The job forked, and its child came back here.
        ran = time.perf_counter()
        kind, payload, extents = self._encode(outcome)
        sending, timing = time.perf_counter() - ran, outcome.timing
        self._clocks = after = (time.process_time(), self._runqueue.read())
        cpu, runqueue = after[0] - before[0], after[1] - before[1]
        fields = (timing.wall + sending, cpu, runqueue, timing.fetch, sending, *timing[5:])
        self._channel.send((_DONE, int(kind), payload, extents, fields, outcome.checkpoint, outcome.skipped), wait=True)
        self._cells[board.TASK] = 0
        self._arena.after_task()

    def _encode(self, outcome: Outcome) -> tuple[int, Any, list[arena.Extent]]:
        box, outcome.value = [outcome.value], None
        if outcome.kind == Kind.FAILED:
            return outcome.kind, Failure.of(box[0], self._worker, codec.dumps), []
        if outcome.kind != Kind.BATCH:
            return outcome.kind, None, []
        try:
            return Kind.BATCH, *self._encoder.encode(box)
        except Exception as error:
            return Kind.FAILED, Failure.of(error, self._worker, codec.dumps), []
