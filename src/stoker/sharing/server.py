"""The owner's thread that answers worker processes. It exists only while there are any."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.errors import StokerError
from stoker.sharing.connection import AnswerPickler, ModelConnection, ModelError, is_own_user, new_address
from stoker.sharing.overlap import PendingResult
from stoker.sharing.request_queue import ModelRequest, RequestQueue
from stoker.system import cuda_driver, forks
from stoker.transport import codec

if TYPE_CHECKING:
    from stoker.device.host import Computation

_Answers = list[tuple[ModelConnection, tuple[Any, ...]]]

_JOIN_SECONDS = 0.5
"""If the model runs for longer, the thread is not waited for, and ends by itself."""
_BIND_SECONDS = 10.0


class Server:
    """Counts the loaders and maps that have workers, and runs a thread while there are any."""

    def __init__(self, requests: RequestQueue) -> None:
        self.requests = requests
        self.address = new_address()
        self.pid = os.getpid()
        self._lock = threading.RLock()
        self._users = 0
        self._running: _ServerThread | None = None

    def acquire(self) -> None:
        with self._lock:
            if self._running is None:
                running = _ServerThread(self)
                running.thread.start()
                self._running = running
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            running = None if self._users else self._running
            if running is not None:
                running.wake()
        if running is not None and running.thread is not threading.current_thread():
            running.thread.join(_JOIN_SECONDS)

    def wake(self, running: _ServerThread) -> None:
        with self._lock:
            if self._running is running:
                running.wake()

    def end(self, running: _ServerThread, *, if_unused: bool) -> bool:
        """Stop listening, or return False. It holds the lock, so the address is free when the next thread binds it."""
        with self._lock:
            if if_unused and self._users:
                return False
            if self._running is running:
                self._running = None
                running.disown()
                if os.path.isabs(self.address):
                    os.unlink(self.address)
            return True


class _ServerThread:
    """Serves from the first worker's start to the last one's end. Calls that arrive while the model runs can merge.

    A worker that gets its answer tends to take the sender's core. So while calls wait, a second thread sends.
    That one also waits for a CUDA device and fetches its results, so that this one can take in calls meanwhile.
    """

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connections: dict[int, ModelConnection] = {}
        self._waiting: list[ModelRequest] = []
        self._answers: _Answers = []
        self._outbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._computation: Computation | None = None
        self._poll = select.poll()
        with contextlib.ExitStack() as undo:
            self._listener = undo.enter_context(socket.socket(socket.AF_UNIX))
            _bind(self._listener, server.address)
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self._woken, self._waker = socket.socketpair()
            undo.pop_all()
        for each in (self._listener, self._woken):
            self._poll.register(each, select.POLLIN)
        forks.keep_from_children(self)
        self.thread = threading.Thread(target=self._work, name="StokerShare", daemon=True)

    def wake(self) -> None:
        self._waker.send(b"w")

    def disown(self) -> None:
        forks.forget(self)
        for each in (self._listener, self._woken, self._waker):
            each.close()

    def _work(self) -> None:
        sender = threading.Thread(target=_send_from, args=(self._outbox,), name="StokerShareSender", daemon=True)
        try:
            sender.start()
            while self._receive():
                answers, self._answers = self._answers, []
                if answers and self._waiting:
                    self._outbox.put(functools.partial(_send, answers))
                else:
                    _send(answers)
                if self._can_serve():
                    self._serve(self._waiting[0])
        finally:
            self._server.end(self, if_unused=False)
            self._waiting.clear()
            for each in self._connections.values():
                each.close()
            self._outbox.put(None)
        sender.join()

    def _can_serve(self) -> bool:
        return bool(self._waiting) and (self._computation is None or self._computation.has_ended)

    def _serve(self, first: ModelRequest) -> None:
        before = self._waiting.copy()
        try:
            # If all the callers were in one call, the model would then stand idle while they prepare the next.
            self._server.requests.serve(first, self._waiting, most=(len(self._connections) + 1) // 2)
        except BaseException as error:  # A SystemExit would end this thread without a word.
            for request in before:
                if request not in self._waiting:
                    request.answer(None, StokerError(f"The shared model raised {error!r}."))

    def _receive(self) -> bool:
        for fd, _ in self._poll.poll(0 if self._can_serve() or self._answers else None):
            if fd in self._connections:
                self._read(self._connections[fd])
            elif fd == self._listener.fileno():
                self._accept()
            elif self._woken.recv(4096) and self._server.end(self, if_unused=True):
                return False
        return True

    def _accept(self) -> None:
        # The caller may have died already. If descriptors have run out, the thread ends and all callers are told.
        with contextlib.suppress(ConnectionError, BlockingIOError):
            accepted, _ = self._listener.accept()
            if not is_own_user(accepted):
                accepted.close()
                return
            caller = ModelConnection(accepted, AnswerPickler)
            self._connections[caller.channel.fd] = caller
            self._poll.register(caller.channel.fd, select.POLLIN)

    def _read(self, caller: ModelConnection) -> None:
        message = None
        try:
            if caller.is_ready:
                message = caller.receive(wait=False)
            else:
                caller.handshake()
        except ConnectionError:
            caller.channel.ended = True
        if caller.channel.ended:
            self._drop(caller)
        elif message is not None:
            request = ModelRequest(message[0], None, functools.partial(self._answer, caller), caller)
            try:
                request.arguments = codec.decode(*message[1])
                self._server.requests.enqueue(request, self._waiting)
                self._server.requests.send_ahead(request)
            except Exception as error:
                request.answer(None, error)

    def _drop(self, caller: ModelConnection) -> None:
        self._waiting[:] = (request for request in self._waiting if request.caller is not caller)
        self._poll.unregister(caller.channel.fd)
        self._connections.pop(caller.channel.fd).close()

    def _answer(self, caller: ModelConnection, result: Any, error: Exception | None) -> None:
        if isinstance(result, PendingResult):
            if self._computation is None:  # The sender's first use of CUDA. A later call may capture a graph.
                self._outbox.put(cuda_driver.ignore_captures)
            self._computation = result.computation
            self._outbox.put(functools.partial(self._fetch_and_send, caller, result))
        else:
            self._answers.append((caller, _pack(caller, result, error)))

    def _fetch_and_send(self, caller: ModelConnection, pending: PendingResult) -> None:
        pending.computation.wait()
        self._server.wake(self)
        try:
            pack = functools.partial(_pack, caller, pending.fetch(), None)
        except Exception as error:
            pack = functools.partial(_pack, caller, None, error)
        caller.pack_and_send(pack)


def _pack(caller: ModelConnection, result: Any, error: Exception | None) -> tuple[Any, ...]:
    if error is None:
        try:
            return caller.pack(None, result, "result")
        except Exception as unsent:
            error = unsent
    return caller.pack(ModelError.of(error), None, "")


def _bind(listener: socket.socket, address: str) -> None:
    """A child that was just forked holds the previous listener, and so its address, until it first runs."""
    deadline = time.monotonic() + _BIND_SECONDS
    while True:
        try:
            return listener.bind(address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.002)


def _send(answers: _Answers) -> None:
    for caller, message in answers:
        caller.send(message)


def _send_from(outbox: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while send := outbox.get():
        send()
        del send  # It may hold memory on the device.
