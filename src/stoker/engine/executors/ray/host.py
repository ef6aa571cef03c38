"""The Ray actor on a node: a process executor there, whose commands come from the consumer and whose events go back.

Calls are the names of ``Host``'s methods, with their arguments::

    load          -> Loaded
    obey, send    -> the executor's events
    look          -> Statuses
    unload
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import sys
import time
from collections import deque
from typing import Any, NamedTuple

from stoker.engine.executors.base import Status
from stoker.engine.executors.process.connection import Pickled
from stoker.engine.executors.process.executor import ProcessExecutor
from stoker.engine.executors.process.launcher import Launcher
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.protocol import Command, Event, Lost
from stoker.engine.worker import loop
from stoker.errors import StokerError, WorkerCrashed
from stoker.system import files, shm
from stoker.transport import parcel
from stoker.workers.control import Main

MOST_WAITING = 8
"""Calls that wait for news. Each lets one answer travel while the consumer is away."""


class Loaded(NamedTuple):
    refusal: str | None
    """Why the job cannot be unpickled here."""


class Statuses(NamedTuple):
    by_worker: dict[int, Status]


News = Event | Loaded | Statuses


class Answer(NamedTuple):
    number: int
    clock: float
    """The node's ``perf_counter``."""
    news: list[tuple[int, News]]
    """Each with the token of the job that it concerns."""


def version() -> str:
    return str(sys.modules["stoker"].__version__)


class Host:
    """Everything runs on the actor's event loop, so nothing needs a lock."""

    def __init__(self, consumers_version: str) -> None:
        if consumers_version != version():
            raise StokerError(f"This node has stoker {version()}, and the program has {consumers_version}.")
        self._launcher = Launcher()
        self._executor: ProcessExecutor | None = None
        self._token = -1
        self._job: shm.Bytes | None = None
        """The object store keeps it for as long as this view lives."""
        self._early: dict[int, tuple[list[tuple[Any, ...]], shm.Bytes | None]] = {}
        self._obeyed = self._answered = 0
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._news: list[tuple[int, News]] = []

    async def exchange(self, number: int, calls: list[tuple[Any, ...]], job: shm.Bytes | None) -> Answer:
        """Make the calls, then wait for news. Exchanges and answers are numbered, since Ray may reorder both."""
        self._early[number] = (calls, job)
        del job
        while self._obeyed in self._early:
            self._call(*self._early.pop(self._obeyed))
            self._obeyed += 1
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append(answer)
        self._report()
        return await answer

    async def stack(self, worker: int) -> str:
        return "" if self._executor is None else self._executor.stack(worker)

    def _call(self, calls: list[tuple[Any, ...]], job: shm.Bytes | None) -> None:
        for name, *arguments in calls:
            if name == "load":
                assert job is not None
                self._load(job, *arguments)
            elif self._executor is not None:
                getattr(self, f"_{name}")(self._executor, *arguments)
        if self._executor is not None:
            self._executor.flush()

    def _report(self) -> None:
        if (executor := self._executor) is not None:
            events = executor.poll(0)
            self._news += ((self._token, event) for event in events)
            if any(isinstance(event, Lost) for event in events):
                self._unload(executor)  # The template has died, and only the consumer can give the job to another.
        while self._waiting and (self._news or len(self._waiting) > MOST_WAITING):
            news, self._news = self._news, []
            self._waiting.popleft().set_result(Answer(self._answered, time.perf_counter(), news))
            self._answered += 1

    def _load(self, job: shm.Bytes, token: int, path: list[str], thread_count: int, sees_gpus: bool) -> None:
        sys.path[:0] = [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
        self._token, self._job, (fd, start) = token, job, _file_of(job)
        opener = functools.partial(_open_job, start, job.size)
        try:
            template = self._launcher.load(opener, lambda: fd, thread_count, sees_gpus=sees_gpus)
        except WorkerCrashed as error:
            self._news.append((token, Loaded(str(error).rpartition("\n")[0])))
            return
        self._executor = ProcessExecutor(Job(), Options(), self._launcher, template)
        asyncio.get_running_loop().add_reader(self._executor.fileno(), self._report)
        self._news.append((token, Loaded(None)))

    def _unload(self, executor: ProcessExecutor) -> None:
        asyncio.get_running_loop().remove_reader(executor.fileno())
        executor.close()
        self._executor = self._job = None

    def _obey(self, executor: ProcessExecutor, command: Command) -> None:
        executor.obey(command)

    def _send(self, executor: ProcessExecutor, worker: int, offer: Pickled) -> None:
        executor.send(worker, offer)

    def _look(self, executor: ProcessExecutor, workers: list[int]) -> None:
        executor.tend()
        self._news.append((self._token, Statuses({each: executor.status(each)._replace(pid=0) for each in workers})))


def _file_of(job: shm.Bytes) -> tuple[int, int]:
    """A descriptor and an offset at which to map the job privately: the object store's own pages, if possible.

    Ray's view of them would not do. A write to it would show in every worker, or fail.
    """
    # The store's file has no name, and is open in the raylet, which started this process.
    if (found := files.MappedFiles(holder=os.getppid()).find(shm.address_of(job), job.size)) is not None:
        with contextlib.suppress(OSError):
            return os.open(found[0].path, os.O_RDONLY), found[0].offset + found[1]
    fd = shm.create("job")
    with open(fd, "wb", closefd=False) as file:
        file.write(job.data)
    return fd, 0


def _open_job(start: int, size: int, fd: int) -> Main:
    """The environment stays the node's, and so does the directory unless the program's is here too."""
    contents = parcel.unpack(fd, start, size)
    settings = next(contents)
    directory = settings.directory if os.path.isdir(settings.directory) else os.getcwd()
    return loop.open_job(dataclasses.replace(settings, directory=directory, environment=dict(os.environ)), contents)
