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
from stoker.system import deadlocks, files, forks, libc, limits, proc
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
        self._cpus = threads.process_cpus()
        self.alive = True
        self.exit_code = 0
        """Or minus the signal, once it has been closed."""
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

    def load(self, opener: Callable[[int], Main], fd: int, thread_count: int, *, may_fork: bool = True) -> None:
        """Give a clean template its job. ``may_fork`` is False where a fork is known to be no way out."""
        self._cpus = threads.process_cpus()
        limits.allow_cpus(self._cpus, self.pid)
        self._send(Load(launch.search_path(), pickle.dumps(opener), thread_count), [fd])
        reply = self._wait_until_loaded()
        if reply.error:
            other_way = 'pass start="fork"' if may_fork else "use no workers"
            raise WorkerCrashed(
                f"A new interpreter could not load the dataset:\n{reply.error}\n"
                f"If that names no cure, make sure that its modules can be imported, or {other_way}."
            )
        self.forks = reply.forks

    def _wait_until_loaded(self) -> Loaded:
        watch, warned = deadlocks.Watch(), time.monotonic()
        reply: Loaded | None
        while (reply := self._wait_for(Loaded, deadlocks.LOOK_SECONDS)) is None and self.alive:
            watch.look([self.pid])
            if watch.verdict(self.pid):
                return Loaded("It deadlocked while it imported or unpickled it.", False)
            if time.monotonic() - warned > _SLOW_LOAD_SECONDS:
                warned = time.monotonic()
                warn(
                    f"The process that starts the workers (pid {self.pid}) is still importing and unpickling "
                    "the dataset."
                )
        return reply or Loaded("It died without a message.", False)

    def spawn(self, argument: Any, fds: Sequence[int]) -> int:
        """Ask for a worker. The token returned names it in ``Started``, ``Exited`` and ``kill``."""
        self._tokens += 1
        self._workers[self._tokens] = 0
        self._send(Spawn(self._tokens, argument, self._cpus), fds)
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
            while (ended := os.waitpid(self.pid, os.WNOHANG))[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.0005)
            self.exit_code = os.waitstatus_to_exitcode(ended[1])
        self.disown()

    def disown(self) -> None:
        self.alive = False
        forks.forget(self)
        self._connection.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
