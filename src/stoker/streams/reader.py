"""The loader's end of the reader process."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import select
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import cloudpickle

from stoker.engine.worker.failure import Raised
from stoker.errors import LoaderTimeout, StokerError, WorkerCrashed, warn
from stoker.streams import server
from stoker.transport.channel import Channel, socket_pair
from stoker.workers import launch

_POLL_MILLISECONDS, _DYING_MILLISECONDS = 100, 20
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Reader:
    def __init__(self) -> None:
        ours, theirs = socket_pair()
        with theirs:
            self.pid = launch.interpreter(server.serve, (), [theirs.fileno()], {**os.environ, **_ONE_THREAD})
        self.timeout: float | None = None
        self.count_wait: Callable[[float], None] = lambda seconds: None
        self._owner, self._channel = os.getpid(), Channel(ours)
        self._stop = weakref.finalize(self, _stop, self._channel, self.pid, self._owner)
        self._tickets = itertools.count()
        self._asked: weakref.WeakValueDictionary[int, Ticket] = weakref.WeakValueDictionary()
        self._outbox: deque[tuple[int, bytes | None]] = deque()
        self._sending, self._receiving = threading.Lock(), threading.Lock()

    @property
    def closed(self) -> bool:
        return not self._stop.alive

    def has_died(self, *, wait: bool) -> bool:
        """``wait`` is for after a failure: a worker may miss its files a moment before its socket ends."""
        return (
            not self.closed
            and self._owner == os.getpid()
            and bool(self._poll(select.POLLHUP, _DYING_MILLISECONDS * wait))
        )

    def ask(self, request: server.Request) -> Ticket:
        pickled, ticket = cloudpickle.dumps(request), Ticket(self, next(self._tickets))
        self._asked[ticket.number] = ticket
        self.post(ticket.number, pickled)
        return ticket

    def call(self, request: server.Request) -> Any:
        return self.ask(request).result()

    def post(self, number: int, request: bytes | None) -> None:
        """A ticket's finalizer calls it too, on any thread, and perhaps in the middle of another call."""
        self._outbox.append((number, request))
        while self._outbox and self._owner == os.getpid() and self._sending.acquire(blocking=False):
            try:
                while self._outbox:
                    message = self._outbox.popleft()
                    if not self.closed:
                        self._channel.send(message, wait=True)
            finally:
                self._sending.release()

    def wait_for(self, ticket: Ticket) -> None:
        began = time.perf_counter()
        try:
            while ticket.answer is None:
                if self.closed:
                    raise StokerError("The loader was closed while a batch was being waited for.")
                if self._channel.ended:
                    raise WorkerCrashed(
                        "The process that opens the shards has died. If memory ran out, set memory_limit, or pass a "
                        "smaller lanes= so that fewer shards are open at once. Otherwise a shard may be damaged."
                    )
                if self.timeout and time.perf_counter() - began > self.timeout:
                    raise LoaderTimeout(f"A shard was not fetched and opened within the timeout of {self.timeout} s.")
                with self._receiving:
                    if ticket.answer is None and self._poll(select.POLLIN, _POLL_MILLISECONDS):
                        self.collect()
        finally:
            self.count_wait(time.perf_counter() - began)

    def _poll(self, events: int, milliseconds: int) -> list[tuple[int, int]]:
        poller = select.poll()
        poller.register(self._channel.fd, events)
        return poller.poll(milliseconds)

    def collect(self) -> None:
        messages = [] if self.closed else self._channel.receive(wait=False)
        for number, answer in messages:
            if (ticket := self._asked.get(number)) is not None:
                ticket.answer = answer
        for number, text in messages:  # Last, since a warning may have been made an error.
            if number is None:
                warn(text)

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Ticket:
    """The reader holds what was opened for it for as long as this lives."""

    def __init__(self, reader: Reader, number: int) -> None:
        self.number = number
        self.answer: Any = None
        self._reader = reader
        weakref.finalize(self, reader.post, number, None).atexit = False

    def result(self) -> Any:
        if self.answer is None:
            self._reader.wait_for(self)
        if type(self.answer) is Raised:
            raise self.answer.exception()
        if isinstance(self.answer, StokerError):
            raise copy.copy(self.answer)  # Its traceback would keep this ticket alive.
        return self.answer


def _stop(channel: Channel, pid: int, owner: int) -> None:
    if owner == os.getpid():
        channel.close()
        launch.kill_group(pid)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
