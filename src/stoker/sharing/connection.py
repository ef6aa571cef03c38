"""One connection between a caller and a model's owner: a socket for headers, and an arena each way.

::

    both:    the descriptor of the arena that the sender will read
    caller:  the path as header, and the arguments; then it waits
    owner:   None and the result, or a ModelError and None
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import struct
import sys
import tempfile
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from stoker.engine.worker.failure import Failure
from stoker.errors import NotPicklable, add_note
from stoker.sharing import arrays
from stoker.system import forks
from stoker.transport import blame, classes, codec
from stoker.transport.arena import Arena
from stoker.transport.channel import Channel
from stoker.transport.leases import ArenaReader

_CREDENTIALS = struct.Struct("iII")

_class_pickles: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_owners_classes: dict[tuple[int, str], type] = {}


def new_address() -> str:
    """On Linux an abstract socket address, which is no file and so cannot be left behind."""
    name = f"stoker-{uuid.uuid4().hex}"
    return f"\0{name}" if sys.platform == "linux" else os.path.join(tempfile.gettempdir(), name)


def is_own_user(connection: socket.socket) -> bool:
    """Any user can connect to an abstract address, and what arrives is unpickled."""
    if not hasattr(socket, "SO_PEERCRED"):
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class AnswerPickler(pickle.Pickler):
    """After a clean start the caller may lack a class of the owner's script, or have it under no name."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            if obj.__module__ != "__main__" and classes.is_named(obj):
                return NotImplemented
            if obj not in _class_pickles:
                _class_pickles[obj] = b""
                with contextlib.suppress(Exception):
                    _class_pickles[obj] = cloudpickle.dumps(obj)
            return _owners_class, (id(obj), obj.__name__, _class_pickles[obj])
        # An array inside an object that is no container.
        return NotImplemented if (moved := arrays.leaf_to_host(obj)) is obj else (_same, (moved,))


def _same(value: Any) -> Any:
    return value


def _owners_class(identity: int, name: str, pickled: bytes) -> type:
    if (identity, name) not in _owners_classes:
        try:
            _owners_classes[identity, name] = classes.find_class(identity, name)
        except pickle.UnpicklingError:
            if not pickled:
                raise
            _owners_classes[identity, name] = pickle.loads(pickled)
    return _owners_classes[identity, name]


def _dumps_answer(value: Any) -> bytes:
    return codec.dumps(value, AnswerPickler)


class ModelError(NamedTuple):
    """The model's exception on its way to the caller: itself if it survives pickling, or else one of its type."""

    pickled: bytes
    text: str
    fallback: Failure

    @classmethod
    def of(cls, error: Exception) -> ModelError:
        stack = "".join(traceback.format_exception(error))
        pickled, text = b"", ""
        with contextlib.suppress(Exception):
            pickled, text = _dumps_answer(error), str(error)
        message = f"The shared model raised this in its owner, process {os.getpid()}:\n{stack}"
        return cls(pickled, text, Failure.of(error, 0, _dumps_answer)._replace(message=message))

    def rebuild(self) -> BaseException:
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self.pickled)
            if str(error) == self.text:
                add_note(error, self.fallback.message)
                return error
        return self.fallback.rebuild()


class ModelConnection:
    def __init__(self, connection: socket.socket, pickler: type[pickle.Pickler]) -> None:
        """It owns ``connection``. Nothing can be sent before ``handshake`` has succeeded."""
        self._connection = connection
        self._pickler = pickler
        self._outgoing: Arena | None = None
        self._outgoing_fd = -1
        self._sending = threading.Lock()
        with contextlib.ExitStack() as undo:
            self.channel = undo.enter_context(contextlib.closing(Channel(connection)))
            self._incoming = undo.enter_context(contextlib.closing(ArenaReader()))
            socket.send_fds(connection, [b"a"], [self._incoming.fd], getattr(socket, "MSG_NOSIGNAL", 0))
            undo.pop_all()
        forks.keep_from_children(self)

    @property
    def is_ready(self) -> bool:
        return self._outgoing is not None

    def handshake(self) -> None:
        """Wait for the other side's arena."""
        fds = socket.recv_fds(self._connection, 1, 1)[1]
        if not fds:
            raise ConnectionResetError
        self._outgoing_fd, self._outgoing = fds[0], Arena(fds[0])
        os.set_inheritable(fds[0], False)

    def pack(self, header: Any, value: Any, name: str) -> tuple[Any, ...]:
        """A message that holds a copy of ``value``. An error calls the value ``name`` if it cannot be pickled."""
        assert self._outgoing is not None
        try:
            payload, extents = codec.Encoder(self._outgoing, self._pickler).encode([value])
        except NotPicklable:
            raise NotPicklable(
                f"{blame.culprit(value, name, codec.dumps)} cannot be pickled, and has to travel between a worker "
                "and a shared model. Share a function around the model that takes and returns plain data."
            ) from None
        self._outgoing.after_task()
        return header, payload, extents, self._incoming.take_returns()

    def send(self, message: tuple[Any, ...]) -> None:
        """Any thread may call it. After ``close`` it does nothing."""
        with self._sending:
            if self.is_ready:
                self.channel.send(message, wait=True)

    def pack_and_send(self, pack: Callable[[], tuple[Any, ...]]) -> None:
        """For a thread other than the one that may ``close``, which would take the arena from under ``pack``."""
        with self._sending:
            try:
                if self.is_ready:
                    self.channel.send(pack(), wait=True)
            except Exception:  # The other side must not wait for ever, nor this thread end.
                self.channel.hang_up()

    def receive(self, *, wait: bool) -> tuple[Any, tuple[Any, Any]] | None:
        """A header and what ``codec.decode`` takes. The two sides take turns, so there is one message at most."""
        assert self._outgoing is not None
        for header, payload, extents, returns in self.channel.receive(wait=wait):
            self._outgoing.take_back(returns)
            return header, (payload, self._incoming.lease(extents) if extents else [])
        return None

    def close(self) -> None:
        """Arrays that were received stay valid."""
        self.channel.hang_up()
        with self._sending:
            self.channel.close()
            self._incoming.close()
            self.disown()

    def disown(self) -> None:
        forks.forget(self)
        fd, self._outgoing_fd, self._outgoing = self._outgoing_fd, -1, None
        if fd >= 0:
            os.close(fd)
