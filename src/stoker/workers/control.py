"""The messages between a consumer and its template.

::

    Load   -> Loaded               clean start only: a fork holds its job already
    Spawn  -> Started ... Exited   any number, each with its own token
    Kill   -> Exited
    Finish -> Finished             workers end; a clean template may then Load again
"""

from __future__ import annotations

import os
import pickle
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Main = Callable[[Any, list[int]], None]
"""What a worker runs, given the argument and descriptors of its ``Spawn``."""


class Load(NamedTuple):
    """Comes with the descriptor of a packed job."""

    path: list[str]
    opener: bytes
    """A pickled function that takes that descriptor and returns the workers' ``Main``."""
    threads: int


class Loaded(NamedTuple):
    error: str | None
    forks: bool
    """False if the job left threads running, so that each worker must be a new interpreter."""


class Spawn(NamedTuple):
    token: int
    argument: Any
    cpus: frozenset[int]


class Started(NamedTuple):
    token: int
    pid: int


class Kill(NamedTuple):
    token: int


class Exited(NamedTuple):
    token: int
    code: int
    """The exit code, or minus the signal."""
    refusal: str = ""
    """Why the process could not even be made."""


class Finish(NamedTuple):
    grace: float
    stay: bool


class Finished(NamedTuple):
    pass


_LARGEST_MESSAGE = 1 << 17


def socket_pair() -> tuple[socket.socket, socket.socket]:
    kind = socket.SOCK_SEQPACKET if sys.platform == "linux" else socket.SOCK_DGRAM
    return socket.socketpair(socket.AF_UNIX, kind)


def send(connection: socket.socket, message: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
    data = pickle.dumps(message)
    if fds:
        socket.send_fds(connection, [data], fds)
    else:
        connection.send(data)


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors. The message is None once the peer has gone."""
    try:
        data, fds, _, _ = socket.recv_fds(connection, _LARGEST_MESSAGE, 4)
    except ConnectionError:
        return None, []
    for fd in fds:
        os.set_inheritable(fd, False)
    return (pickle.loads(data) if data else None), fds
