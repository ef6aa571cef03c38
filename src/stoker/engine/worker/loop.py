"""A worker process's loop, and the messages of its channel.

::

    consumer: Work, Work ...     Threads at any time
    worker:   Ready, then one Done for each task, in order
"""

from __future__ import annotations

import enum
import functools
import os
import pickle
import socket
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from stoker.engine.job import Job, WorkerInfo
from stoker.engine.protocol import Begin, Start, Work
from stoker.engine.random import generators
from stoker.engine.task import Kind, Outcome
from stoker.engine.worker.failure import Failure
from stoker.engine.worker.runner import Runner
from stoker.errors import WorkerCrashed
from stoker.system import proc
from stoker.system.imports import when_imported
from stoker.transport import arena, board, codec, parcel
from stoker.transport.channel import Channel
from stoker.workers import gpus, stacks, threads
from stoker.workers.control import Main
from stoker.workers.settings import Settings


class Tag(enum.IntEnum):
    """The first item of each message. Plain tuples of plain ints pickle several times faster than classes."""

    WORK = 1
    """Then (ticket, ``Begin`` or None, pickled ``Work`` fields) for each task, and the extents that are free again."""
    THREADS = 2
    """Then the new size of the thread pools."""
    READY = 3
    """Then a ``Ready``."""
    DONE = 4
    """Then the ticket, kind, pickle or ``Failure``, extents, ``Timing`` fields, and the rest of the ``Outcome``."""


_DONE = int(Tag.DONE)


def main_of(job: Job) -> Main:
    return functools.partial(_serve, lambda: job)


def open_parcel(fd: int) -> Main:
    contents = parcel.unpack(fd)
    return open_job(next(contents), contents)


def open_job(settings: Settings, contents: Iterator[Any]) -> Main:
    settings.apply_before_job()
    if settings.gpu is not None:
        # Unpickling the job, or importing its modules, may start CUDA. No fork of this process could then use it.
        settings.preload()
        return functools.partial(_serve, functools.partial(_open_in_worker, settings, settings.gpu, contents))
    job = next(contents)
    settings.apply_after_job()
    return functools.partial(_serve, job.open) if isinstance(job, parcel.Unopened) else main_of(job)


def _open_in_worker(settings: Settings, gpu: int, contents: Iterator[Any]) -> Job:
    gpus.start_on(gpu)
    try:
        found = next(contents)
        job: Job = found.open() if isinstance(found, parcel.Unopened) else found
        settings.apply_after_job()
    except Exception:
        return _Unloadable(traceback.format_exc())
    return job


class _Unloadable(Job):
    """It fails as an init function would, so that a worker that the tuner added to a full card ends no run."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def start(self, worker: WorkerInfo) -> None:
        raise WorkerCrashed(
            f"A worker could not load the dataset:\n{self._reason}\n"
            "Each worker that sees GPUs imports and unpickles it. If the GPU has no room for their copies, use fewer "
            'workers or stoker.share. If it needs no GPU, pass worker_gpus=False and start="fork".'
        )


def _serve(get_job: Callable[[], Job], start: Start, fds: list[int]) -> None:
    for fd in fds:
        os.set_inheritable(fd, False)
    stacks.record_to(fds[1])
    try:
        _Loop(get_job(), start, *fds).run()
    except SystemExit as error:
        stacks.record_exception(fds[1], error)
        raise


class _Loop:
    def __init__(self, job: Job, start: Start, connection: int, memory: int) -> None:
        self._id, setup = start.worker, start.setup
        self._worker = setup.index
        self._pid = os.getpid()
        self._channel = Channel(socket.socket(fileno=connection))
        self._cells = board.Board(memory).cells
        self._cells[board.LISTENING] = 1
        self._arena = arena.Arena(memory, functools.partial(self._read, wait=False))
        self._encoder = codec.Encoder(self._arena)
        self._runner = Runner(job, setup, "process", self._cells)
        self._inbox: deque[tuple[int, Any]] = deque()
        self._runqueue = proc.RunQueueClock()
        self._clocks: tuple[float, float] | None = None
        """CPU and run-queue time at the last task's end, if the next follows at once."""
        self._threads = setup.threads
        arena.install(self._arena)
        threads.size_pools(setup.threads)
        when_imported("torch", lambda torch: torch.default_generator.manual_seed(generators.last_torch_seed))

    def run(self) -> None:
        ready, size = self._runner.start(self._id, self._pid), threads.pool_size()
        self._channel.send((Tag.READY, ready._replace(own_threads=None if size == self._threads else size)), wait=True)
        while not self._channel.ended:
            if not self._inbox:
                self._clocks = None
                self._read(wait=True)
                continue
            tag, body = self._inbox.popleft()
            if tag == Tag.WORK:
                self._work(*body)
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

    def _work(self, ticket: int, begin: Begin | None, work: bytes | None) -> None:
        if begin is not None:
            self._runner.begin(begin)
        if work is None:
            return  # It could not be pickled, and has failed already.
        before = self._clocks or (time.process_time(), self._runqueue.read())
        try:
            outcome = self._runner.run(ticket, Work(*pickle.loads(work)))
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
        rest = (outcome.checkpoint, outcome.skipped, outcome.steps, outcome.profile, outcome.stages)
        self._channel.send((_DONE, ticket, int(kind), payload, extents, fields, *rest), wait=True)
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
