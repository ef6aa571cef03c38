"""The template process: it holds the job, forks workers on demand, and reports their deaths."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import time
import traceback
from collections import deque
from typing import Any

from stoker.system import files, libc, proc
from stoker.workers import child, control, gpus, launch, threads
from stoker.workers.control import Exited, Finish, Finished, Kill, Load, Loaded, Main, Spawn, Started

_ORPHAN_CHECK_MS = 500
"""How often to look for the consumer where the kernel has no pidfd to wait on."""


def serve_snapshot(
    main: Main, consumer: int, inherited: list[files.OpenFile], thread_count: int, connection: socket.socket
) -> None:
    gc.freeze()  # Collections in the workers would otherwise write to, and so copy, every object's page.
    gpus.hide()
    for name in threads.BINDING_VARIABLES:
        os.environ.pop(name, None)
    threads.size_native_pools(thread_count)
    _Server(connection, consumer, main, inherited).run()


def serve_clean(consumer: int, fds: list[int]) -> None:
    os.set_inheritable(fds[0], False)
    files.drop_gpu_devices()  # A driver may have opened them without close-on-exec.
    _Server(socket.socket(fileno=fds[0]), consumer, None, []).run()


class _Server:
    def __init__(
        self, connection: socket.socket, consumer: int, main: Main | None, inherited: list[files.OpenFile]
    ) -> None:
        self._connection = connection
        self._consumer = consumer
        self._main = main
        self._inherited = inherited
        self._reload: tuple[Load, int] | None = None
        self._tokens: dict[int, int] = {}
        self._replies: deque[tuple[Any, ...]] = deque()
        self._running = True
        self._consumer_fd = libc.pidfd_open(consumer)
        self._woken, self._wake = os.pipe()
        connection.setblocking(False)
        os.set_blocking(self._wake, False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)

    def run(self) -> None:
        poll = select.poll()
        for fd in self._own_descriptors(self._woken):
            poll.register(fd, select.POLLIN)
        try:
            while self._running and os.getppid() == self._consumer:
                poll.register(self._connection, select.POLLIN | (select.POLLOUT if self._replies else 0))
                ready = dict(poll.poll(_ORPHAN_CHECK_MS if self._consumer_fd is None else None))
                if self._woken in ready:
                    self._reap()
                if ready.get(self._connection.fileno(), 0) & ~select.POLLOUT:
                    self._obey(*control.receive(self._connection))
                self._send_replies()
        finally:
            self._end_workers(0.0)

    def _own_descriptors(self, *others: int) -> list[int]:
        return [*others] if self._consumer_fd is None else [*others, self._consumer_fd]

    def _obey(self, message: Any, fds: list[int]) -> None:
        match message:
            case Spawn():
                self._spawn(message, fds)
            case Kill(token):
                for pid in [pid for pid, each in self._tokens.items() if each == token]:
                    self._kill(pid)
            case Load():
                self._load(message, fds[0])
            case Finish(grace, stay):
                self._end_workers(grace)
                self._replies.append(Finished())
                self._running = stay
                if stay:
                    self._send_replies()
                    self._unload()
            case _:
                self._running = False

    def _send_replies(self) -> None:
        # Never block: the consumer reads only when it wants a batch.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self._replies:
                control.send(self._connection, self._replies[0])
                self._replies.popleft()

    def _load(self, load: Load, fd: int) -> None:
        try:
            importlib.invalidate_caches()
            self._main = child.open_job(load, fd)
        except Exception as error:
            cure = "Workers see no GPU unless worker_gpus=True." if gpus.was_missed(error) else ""
            self._replies.append(Loaded(traceback.format_exc() + cure, False))
            os.close(fd)
            return
        self._inherited = files.read_only_files()
        gc.freeze()
        if self._threads_survive_a_fork():
            self._reload = (load, fd)
        else:
            os.close(fd)
        self._replies.append(Loaded(None, self._reload is None))

    def _threads_survive_a_fork(self) -> bool:
        """Pools that know about forks, such as OpenBLAS's, end their threads before each one."""
        if proc.thread_count() > 1 and not gpus.live_runtime():
            with threads.paused():
                os.waitpid(launch.fork(lambda: None), 0)
        return proc.thread_count() > 1

    def _unload(self) -> None:
        if self._reload is not None:
            os.close(self._reload[1])
        self._main = self._reload = None
        gc.unfreeze()
        gc.collect()

    def _spawn(self, spawn: Spawn, fds: list[int]) -> None:
        try:
            if self._reload is None:
                pid = launch.fork(self._become_worker, os.getpid(), spawn, fds)
            else:
                load, job = self._reload
                arguments = (load, os.getpid(), spawn)
                pid = launch.interpreter(child.load_and_work, arguments, [*fds, job], os.environ)
        except OSError as error:
            self._replies.append(Exited(spawn.token, 1, str(error)))
        else:
            self._tokens[pid] = spawn.token
            self._replies.append(Started(spawn.token, pid))
        for fd in fds:
            os.close(fd)

    def _become_worker(self, parent: int, spawn: Spawn, fds: list[int]) -> None:
        assert self._main is not None
        self._connection.close()
        for fd in self._own_descriptors(self._woken, self._wake):
            os.close(fd)
        child.work(self._main, parent, self._inherited, spawn, fds)

    def _kill(self, pid: int) -> None:
        launch.kill_group(pid)
        os.kill(pid, signal.SIGKILL)  # It may have left its group.

    def _reap(self) -> None:
        os.read(self._woken, 4096)
        for pid in list(self._tokens):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                launch.kill_group(pid)
                self._replies.append(Exited(self._tokens.pop(pid), os.waitstatus_to_exitcode(status)))

    def _end_workers(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        poll = select.poll()
        poll.register(self._woken, select.POLLIN)
        while self._tokens and poll.poll(max(0.0, deadline - time.monotonic()) * 1000):
            self._reap()
        for pid in self._tokens:
            self._kill(pid)
        while self._tokens:
            self._reap()
        self._replies.clear()
