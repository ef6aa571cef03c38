"""The reader process: it lists shards, opens extents on threads, and holds them until they are released.

It is a new interpreter, and the only process that touches the network, since the stores' clients do not survive a fork.

::

    loader                                   reader
    (ticket, Listing | Survey | Open) ---->
                                      <----  (ticket, result or exception), in any order
                                      <----  (None, a warning)
    (ticket, None) ----------------------->  releases what that request holds, or cancels it
"""

from __future__ import annotations

import contextlib
import os
import pickle
import resource
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.engine.worker.failure import Raised
from stoker.errors import FetchError, ShardError
from stoker.streams.formats.base import Counted, Format
from stoker.streams.shards import Extent, LocalStore, Part, Shard
from stoker.streams.spools import Spools
from stoker.system import limits
from stoker.transport.channel import Channel

_LOCAL_THREADS, _REMOTE_THREADS = 8, 32


@dataclass(frozen=True, repr=False)
class Access:
    """It may hold credentials."""

    storage_options: dict[str, Any]
    cache_dir: str
    cache_limit: int | None


class Listing(NamedTuple):
    access: Access
    patterns: Sequence[str]
    wanted: Callable[[str], bool]


class Survey(NamedTuple):
    access: Access
    format: Format
    shards: Sequence[Shard]
    counts: bool


class Surveyed(NamedTuple):
    format: Format
    extents: list[list[Counted] | ShardError] | None
    """By shard, if they were counted."""


class Open(NamedTuple):
    access: Access
    format: Format
    extent: Extent
    budget: int
    """Bytes of memory for all that is open."""


class Opened(NamedTuple):
    rows: int
    nbytes: int
    pickled: bytes
    """The contents. Most of the loader's tasks pass them on unread."""


Request = Listing | Survey | Open


class _Stores:
    """Local files, and the object stores of one ``Access``."""

    def __init__(self, access: Access, say: Callable[[str], None]) -> None:
        self._access, self._say, self._lock = access, say, threading.Lock()
        self._remote: Any = None

    @property
    def remote(self) -> Any:
        with self._lock:
            if self._remote is None:
                from stoker.streams.remote.store import RemoteStore

                access = self._access
                self._remote = RemoteStore(access.storage_options, access.cache_dir, access.cache_limit, self._say)
            return self._remote

    def open(self, shard: Shard, start: int, stop: int) -> Part:
        return (self.remote if shard.address else LocalStore()).open(shard, start, stop)


class _Server:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._sending = channel, threading.Lock()
        cores = max(1, int(limits.usable_cores()) // limits.local_world_size())
        self._local, self._remote = ThreadPoolExecutor(min(_LOCAL_THREADS, cores)), ThreadPoolExecutor(_REMOTE_THREADS)
        self._stores: dict[bytes, _Stores] = {}
        self._spools: Spools | None = None
        self._requests: dict[int, tuple[Future[None], ExitStack]] = {}

    def run(self) -> None:
        while not self._channel.ended:
            for ticket, pickled in self._channel.receive(wait=True):
                self._release(ticket) if pickled is None else self._accept(ticket, pickled)

    def _accept(self, ticket: int, pickled: bytes) -> None:
        request, held = pickle.loads(pickled), ExitStack()
        stores = self._stores.setdefault(pickle.dumps(request.access), _Stores(request.access, self._say))
        if isinstance(request, Open) and self._spools is None:
            self._spools = Spools(request.budget, request.access.cache_dir)
        pool = self._remote if isinstance(request, Open) and request.extent.shard.address else self._local
        self._requests[ticket] = pool.submit(self._answer, ticket, request, stores, held), held

    def _release(self, ticket: int) -> None:
        future, held = self._requests.pop(ticket)
        future.cancel()
        future.add_done_callback(lambda _: held.close())

    def _answer(self, ticket: int, request: Request, stores: _Stores, held: ExitStack) -> None:
        result: Any
        try:
            if isinstance(request, Listing):
                result = stores.remote.find(request.patterns, request.wanted)
            elif isinstance(request, Survey):
                result = self._survey(request, stores)
            else:
                assert self._spools is not None
                contents = request.format.open(request.extent, stores, self._spools, held)
                result = Opened(contents.rows, contents.nbytes, pickle.dumps(contents))
        except BaseException as error:
            held.close()
            # These name their cause and cure, which a traceback would only bury.
            result = error if type(error) in (ShardError, FetchError) else Raised(error)
        self._send(ticket, result)

    def _survey(self, request: Survey, stores: _Stores) -> Surveyed:
        format = request.format
        for shard in request.shards:
            with contextlib.suppress(ShardError):  # It is named when its turn comes.
                format = format.like(shard, stores)
                break

        def count(shard: Shard) -> list[Counted] | ShardError:
            try:
                return format.count(shard, stores)
            except ShardError as error:
                return error

        each = self._remote.map if any(shard.address for shard in request.shards) else map
        return Surveyed(format, list(each(count, request.shards)) if request.counts else None)

    def _say(self, message: str) -> None:
        self._send(None, message)

    def _send(self, ticket: int | None, result: Any) -> None:
        with self._sending:
            self._channel.send((ticket, result), wait=True)


def serve(fds: list[int]) -> None:
    """Until the loader hangs up, or dies."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.set_inheritable(fds[0], False)
    _Server(Channel(socket.socket(fileno=fds[0]))).run()
