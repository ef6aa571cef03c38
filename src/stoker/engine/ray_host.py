"""The Ray actor on a node: it keeps a template there, and relays between that template's workers and the consumer.

The workers are those of the process executor. Commands are the names of ``Host``'s methods, with their arguments.

::

    load                          -> LOADED
    spawn, tell ... dismiss       -> MESSAGE for each of the worker's, DIED if it ends unasked
    cancel
    look                          -> STATUS
    unload
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import enum
import functools
import os
import sys
import time
from collections import deque
from typing import Any, NamedTuple

from stoker.engine import deaths, starter
from stoker.engine.process_worker import ProcessWorker
from stoker.engine.worker import loop as worker
from stoker.engine.worker.loop import Setup, Tag
from stoker.errors import StokerError, WorkerCrashed
from stoker.system import files, shm
from stoker.transport import board, parcel
from stoker.workers.control import Exited, Main, Started
from stoker.workers.template import GRACE_SECONDS, Template

MOST_WAITING = 8
"""Calls that wait for news. Each lets one answer travel while the consumer is away."""


class News(enum.IntEnum):
    """The first item of each piece of news."""

    MESSAGE = 0
    """Then the worker's token, its message, and the contents of that message's extents."""
    DIED = 1
    """Then the token, its ``Status``, the cause and its last words."""
    STATUS = 2
    """Then a ``Status`` for each token."""
    LOADED = 3
    """Then the token of the load, and why the job cannot be unpickled here, or None."""
    BROKEN = 4
    """The template has died."""


class Status(NamedTuple):
    ticket: int
    nanoseconds: int
    """For how long it has been on that task: clocks differ between machines."""
    position: int

    @classmethod
    def of(cls, cells: board.Cells) -> Status:
        return cls(cells[board.TASK], time.monotonic_ns() - cells[board.SINCE], cells[board.SAMPLE])


class Answer(NamedTuple):
    number: int
    clock: float
    """The node's ``perf_counter``."""
    news: list[tuple[Any, ...]]


def version() -> str:
    return str(sys.modules["stoker"].__version__)


class Host:
    """Everything runs on the actor's event loop, so nothing needs a lock."""

    def __init__(self, consumers_version: str) -> None:
        if consumers_version != version():
            raise StokerError(f"This node has stoker {version()}, and the program has {consumers_version}.")
        self._template: Template | None = None
        self._loaded = False
        self._job: shm.Bytes | None = None
        """The object store keeps it for as long as this view lives."""
        self._workers: dict[int, ProcessWorker] = {}
        self._leaving: set[int] = set()
        self._oom_kills = deaths.OomKills()
        self._early: dict[int, tuple[list[tuple[Any, ...]], shm.Bytes | None]] = {}
        self._obeyed = self._answered = 0
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._news: list[tuple[Any, ...]] = []

    async def exchange(self, number: int, commands: list[tuple[Any, ...]], job: shm.Bytes | None) -> Answer:
        """Obey, then wait for news. Calls and answers are numbered, since Ray may reorder both."""
        self._early[number] = (commands, job)
        del job
        while self._obeyed in self._early:
            self._obey(*self._early.pop(self._obeyed))
            self._obeyed += 1
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._waiting.append(answer)
        self._report()
        return await answer

    async def stack(self, token: int) -> str:
        return self._workers[token].stack() if token in self._workers else ""

    def _obey(self, commands: list[tuple[Any, ...]], job: shm.Bytes | None) -> None:
        for name, *arguments in commands:
            getattr(self, f"_{name}")(*arguments, *([job] if name == "load" else []))
        self._oom_kills.keep_up()

    def _report(self) -> None:
        while self._waiting and (self._news or len(self._waiting) > MOST_WAITING):
            news, self._news = self._news, []
            self._waiting.popleft().set_result(Answer(self._answered, time.perf_counter(), news))
            self._answered += 1

    def _load(self, token: int, path: list[str], thread_count: int, sees_gpus: bool, job: shm.Bytes) -> None:
        sys.path[:0] = [entry for entry in path if entry not in sys.path and os.path.exists(entry)]
        if self._template is not None:
            self._template.receive()
            if not self._template.alive:  # Nobody listens to it between epochs.
                self._template.close()
                self._template = None
        if self._template is None:
            self._template = Template.clean(starter.clean_environment(thread_count, sees_gpus=sees_gpus))
        self._job, (fd, start) = job, _file_of(job)
        try:
            self._template.load(functools.partial(_open_job, start, job.size), fd, thread_count)
        except WorkerCrashed as error:
            self._news.append((News.LOADED, token, str(error).rpartition("\n")[0]))
        else:
            self._news.append((News.LOADED, token, None))
            self._loaded = True
            for each in self._template.fds:
                asyncio.get_running_loop().add_reader(each, self._hear_template, self._template)
        finally:
            os.close(fd)

    def _unload(self) -> None:
        for token in self._workers:
            self._dismiss(token, False)
        if self._template is not None:
            self._ignore(self._template)
            self._template.unload()
        for each in self._workers.values():
            each.close()
        self._workers, self._leaving, self._job, self._loaded = {}, set(), None, False

    def _spawn(self, token: int, setup: Setup) -> None:
        if self._template is not None and self._loaded:
            self._workers[token] = ProcessWorker(self._template, setup)
            asyncio.get_running_loop().add_reader(self._workers[token].channel.fd, self._hear_worker, token)

    def _tell(self, token: int, message: tuple[Any, ...]) -> None:
        if (each := self._staying(token)) is None:
            return
        if message[0] == Tag.WORK:
            each.outbox += message[1]
            each.send_work()
        else:
            each.channel.send(message, wait=False)
        if each.channel.unsent:
            asyncio.get_running_loop().add_writer(each.channel.fd, _flush, each)

    def _cancel(self, token: int, ticket: int) -> None:
        if (each := self._staying(token)) is not None:
            each.cells[board.CANCELLED] = ticket

    def _dismiss(self, token: int, kill: bool) -> None:
        if (each := self._staying(token)) is not None:
            self._leaving.add(token)
            each.cells[board.CANCELLED] = sys.maxsize
            each.channel.hang_up()
            self._stop_listening(each, 0.0 if kill else 5 * GRACE_SECONDS)

    def _look(self) -> None:
        self._news.append((News.STATUS, {token: Status.of(each.cells) for token, each in self._workers.items()}))

    def _staying(self, token: int) -> ProcessWorker | None:
        return None if token in self._leaving else self._workers.get(token)

    def _stop_listening(self, each: ProcessWorker, patience: float) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(each.channel.fd)
        loop.remove_writer(each.channel.fd)
        loop.call_later(patience, self._kill, each)

    def _kill(self, each: ProcessWorker) -> None:
        if self._template is not None and each in self._workers.values():
            self._template.kill(each.token)

    def _ignore(self, template: Template) -> None:
        for fd in template.fds:
            asyncio.get_running_loop().remove_reader(fd)

    def _hear_worker(self, token: int) -> None:
        each = self._workers[token]
        for message in each.channel.receive(wait=False):
            extents = message[3] if message[0] == Tag.DONE else ()
            self._news.append((News.MESSAGE, token, message, each.arena.lease(extents) if extents else []))
        if each.channel.ended:
            self._stop_listening(each, 5 * GRACE_SECONDS)
        self._report()

    def _hear_template(self, template: Template) -> None:
        tokens = {each.token: token for token, each in self._workers.items()}
        for message in template.receive():
            if isinstance(message, Started):
                self._workers[tokens[message.token]].pid = message.pid
            elif isinstance(message, Exited):
                self._bury(tokens[message.token], message)
        if not template.alive:
            self._ignore(template)
            self._news.append((News.BROKEN,))
        self._report()

    def _bury(self, token: int, exited: Exited) -> None:
        if (each := self._staying(token)) is not None:
            self._hear_worker(token)  # What it finished before it died is whole, and counts.
            self._stop_listening(each, 0.0)
            cause = exited.refusal or deaths.cause_of(exited.code, self._oom_kills)
            self._news.append((News.DIED, token, Status.of(each.cells), cause, each.last_words()))
        self._leaving.discard(token)
        self._workers.pop(token).close()


def _flush(each: ProcessWorker) -> None:
    each.channel.flush(wait=False)
    if not each.channel.unsent:
        asyncio.get_running_loop().remove_writer(each.channel.fd)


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
    return worker.open_job(dataclasses.replace(settings, directory=directory, environment=dict(os.environ)), contents)
