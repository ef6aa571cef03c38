"""Framed messages over a stream socket. A frame that a dying peer cut short is never delivered."""

from __future__ import annotations

import contextlib
import pickle
import socket
import struct
from typing import Any

from stoker.system import forks

_LENGTH = struct.Struct("<Q")
_READ_SIZE = 1 << 16
_BUFFER_SIZE = 1 << 20
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_NO_SIGNAL = int(getattr(socket, "MSG_NOSIGNAL", 0))


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_SIZE)
    return pair


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # The program may have set a default for all sockets.
        self._socket = connection
        self.fd = connection.fileno()
        self.ended = False
        self.unsent = bytearray()
        self._unread = bytearray()
        forks.keep_from_children(self)

    def send(self, message: tuple[Any, ...], *, wait: bool) -> None:
        """Send a message. Without ``wait``, what does not fit stays in ``unsent`` for ``flush``."""
        body = pickle.dumps(message, 5)
        self.unsent += _LENGTH.pack(len(body))
        self.unsent += body
        self.flush(wait=wait)

    def flush(self, *, wait: bool) -> None:
        flags = _NO_SIGNAL if wait else _NO_SIGNAL | _DONT_WAIT
        try:
            while self.unsent:
                del self.unsent[: self._socket.send(self.unsent, flags)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()

    def receive(self, *, wait: bool) -> list[Any]:
        """The whole messages that have arrived, which may be none."""
        flags = 0 if wait else _DONT_WAIT
        try:
            while True:
                data = self._socket.recv(_READ_SIZE, flags)
                self.ended = not data
                self._unread += data
                if len(data) < _READ_SIZE:
                    break
                flags = _DONT_WAIT
        except BlockingIOError:
            pass
        except ConnectionError:
            self.ended = True
        return self._whole_messages()

    def _whole_messages(self) -> list[Any]:
        unread, messages, start = self._unread, [], 0
        while len(unread) - start >= _LENGTH.size:
            end = start + _LENGTH.size + _LENGTH.unpack_from(unread, start)[0]
            if end > len(unread):
                break
            messages.append(pickle.loads(unread[start + _LENGTH.size : end]))
            start = end
        del unread[:start]
        return messages

    def hang_up(self) -> None:
        """End the stream for the peer, even if a forked child still holds a copy of this end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        forks.forget(self)
        self._socket.close()

    disown = close
