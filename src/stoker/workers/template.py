"""The consumer's handle on a template process."""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.errors import WorkerCrashed, warn
from stoker.system import files, forks, libc, proc
from stoker.workers import control, launch, serve, threads
from stoker.workers.control import Exited, Finish, Finished, Kill, Load, Loaded, Main, Spawn, Started

GRACE_SECONDS = 0.3
"""How long a worker may take to finish its sample before it is killed."""

_REAP_SECONDS = 5.0
_SEND_SECONDS = 30.0
_SLOW_LOAD_SECONDS = 60.0


class Template:
    def __init__(self, start: Callable[[socket.socket], int]) -> None:
        self._connection, theirs = control.socket_pair()
        self._pidfd: int | None = None
        self._workers: dict[int, int] = {}
        self._tokens = 0
        self.alive = True
        forks.keep_from_children(self)
        with theirs:
            try:
                self.pid = start(theirs)
            except BaseException:
                self.disown()
                raise
        self._connection.settimeout(_SEND_SECONDS)
        self._pidfd = libc.pidfd_open(self.pid)
        self.fds = [self._connection.fileno()] + ([] if self._pidfd is None else [self._pidfd])
        self._poll = select.poll()
        for fd in self.fds:
            self._poll.register(fd, select.POLLIN)
        self.had_threads = False
        """Whether it was forked from a process with other threads, whose locks it may have inherited."""
        self.forks = True

    @classmethod
    def snapshot(cls, main: Main, thread_count: int) -> Template:
        """Fork this process as it is now."""
        consumer, inherited = os.getpid(), files.read_only_files()
        with threads.paused():
            template = cls(lambda end: launch.fork(serve.serve_snapshot, main, consumer, inherited, thread_count, end))
        template.had_threads = proc.thread_count() > 1
        return template

    @classmethod
    def clean(cls, environment: Mapping[str, str]) -> Template:
        """Start a new interpreter, which then needs ``load``."""
        return cls(lambda end: launch.interpreter(serve.serve_clean, [os.getpid()], [end.fileno()], environment))

    def load(self, opener: Callable[[int], Main], fd: int, thread_count: int) -> None:
        """Give a clean template its job."""
        self._send(Load(launch.search_path(), pickle.dumps(opener), thread_count), [fd])
        while (reply := self._wait_for(Loaded, _SLOW_LOAD_SECONDS)) is None and self.alive:
            warn(f"The workers' template (pid {self.pid}) is still importing and unpickling the dataset.")
        if reply is None or reply.error:
            raise WorkerCrashed(
                "A new interpreter could not load the dataset:\n"
                f"{reply.error if reply else 'It died without a message.'}\n"
                'Make sure that its modules can be imported, or pass start="fork".'
            )
        self.forks = reply.forks

    def spawn(self, argument: Any, fds: Sequence[int]) -> int:
        """Ask for a worker. The token returned names it in ``Started``, ``Exited`` and ``kill``."""
        self._tokens += 1
        self._workers[self._tokens] = 0
        self._send(Spawn(self._tokens, argument), fds)
        return self._tokens

    def kill(self, token: int) -> None:
        self._send(Kill(token))

    def resume(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def _send(self, message: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
        try:
            control.send(self._connection, message, fds)
        except (ConnectionError, TimeoutError):
            self.alive = False

    def receive(self, timeout: float = 0.0) -> list[Any]:
        """The messages that have arrived. Clears ``alive`` if the template has died."""
        messages: list[Any] = []
        while self.alive and (ready := dict(self._poll.poll(0 if messages else timeout * 1000))):
            message = control.receive(self._connection)[0] if self.fds[0] in ready else None
            if message is None:
                self.alive = False
                break
            if isinstance(message, Started):
                self._workers[message.token] = message.pid
            elif isinstance(message, Exited):
                self._workers.pop(message.token, None)
            messages.append(message)
        return messages

    def _wait_for(self, kind: type[Any], seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while self.alive and (left := deadline - time.monotonic()) > 0:
            for message in self.receive(left):
                if isinstance(message, kind):
                    return message
        return None

    def unload(self) -> None:
        """End the workers and drop the job, but stay up for the next one."""
        if not self._finish(stay=True):
            self._kill()

    def close(self, *, gently: bool = True) -> None:
        if self._connection.fileno() >= 0:
            if self._workers and gently:
                self._finish(stay=False)
            self._kill()

    def _finish(self, *, stay: bool) -> bool:
        self._send(Finish(GRACE_SECONDS, stay))
        if self._wait_for(Finished, GRACE_SECONDS + _REAP_SECONDS) is None:
            return False
        self._workers.clear()
        return True

    def _kill(self) -> None:
        self.alive = False
        for pid in filter(None, (self.pid, *self._workers.values())):
            launch.kill_group(pid)
        self._workers.clear()
        with contextlib.suppress(ChildProcessError):
            deadline = time.monotonic() + _REAP_SECONDS
            while os.waitpid(self.pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.0005)
        self.disown()

    def disown(self) -> None:
        self.alive = False
        forks.forget(self)
        self._connection.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
