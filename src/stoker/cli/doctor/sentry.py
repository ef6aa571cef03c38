"""Tell when a script hangs. That is done in another process, since C code in the script's may keep the GIL."""

from __future__ import annotations

import contextlib
import mmap
import os
import select
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import psutil

_IDLE_SHARE = 0.005
_ANSWER_SECONDS = 5.0
_WAIT, _THREAD = 0, 1
_IN_LOADER, _OUTSIDE, _DISMISSED = b"l", b"o", b"x"


class Sentry:
    """Calls ``inside(in_loader)`` on a thread of the script or, if that cannot run, ``outside`` in its own process."""

    def __init__(self, timeout: float, inside: Callable[[bool], None], outside: Callable[[bool], None]) -> None:
        self._timeout = timeout
        self._inside, self._outside = inside, outside
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("d")
        self._script = psutil.Process()
        self._line: socket.socket | None = None

    @property
    def thread(self) -> int:
        """A signal that is sent here interrupts none of the script's calls."""
        return int(self._shared[_THREAD]) or self._script.pid

    def note_wait(self, since: float) -> None:
        """When the oldest wait for a batch began, by ``time.monotonic``; 0 if there is none."""
        self._shared[_WAIT] = since

    def start(self, folder: str) -> None:
        """The folder is removed if the script dies without dismissing the sentry."""
        near, far = socket.socketpair()
        if middle := os.fork():
            far.close()
            os.waitpid(middle, 0)
            self._line = near
            threading.Thread(target=self._listen, args=(near,), name="StokerDoctor", daemon=True).start()
            return
        try:
            if not os.fork():  # Not the script's child, or the script might wait for it.
                near.close()
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, signal.SIG_IGN)
                if not self._watch(far):
                    shutil.rmtree(folder, ignore_errors=True)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def dismiss(self) -> None:
        if self._line is not None:
            with contextlib.suppress(OSError):
                self._line.send(_DISMISSED, getattr(socket, "MSG_NOSIGNAL", 0))

    def _listen(self, line: socket.socket) -> None:
        if sys.platform == "linux":
            self._shared[_THREAD] = threading.get_native_id()
        with contextlib.suppress(OSError):
            if word := line.recv(1):
                self._inside(word == _IN_LOADER)

    def _watch(self, line: socket.socket) -> bool:
        """Whether it was dismissed."""
        with contextlib.suppress(psutil.NoSuchProcess, ConnectionError):
            if (in_loader := self._await_hang(line)) is not None:
                line.send(_IN_LOADER if in_loader else _OUTSIDE)
                if not select.select([line], [], [], min(_ANSWER_SECONDS, 2 * self._timeout))[0]:
                    self._outside(in_loader)
            return bool(select.select([line], [], [], 0)[0] and line.recv(1))
        return False

    def _await_hang(self, line: socket.socket) -> bool | None:
        """Whether it hangs in a loader, or None once there is nothing to watch."""
        pause = min(1.0, self._timeout / 4)
        idle = waited = spent = 0.0
        # Time is counted in pauses, so that a suspended job has not hung.
        while not select.select([line], [], [], pause)[0]:
            if (status := self._script.status()) == psutil.STATUS_ZOMBIE or not self._script.is_running():
                break
            if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                continue
            oldest = self._shared[_WAIT]
            waited = min(waited + pause, time.monotonic() - oldest) if oldest else 0.0
            idle += pause
            if abs((now := self._cpu()) - spent) > max(0.02, _IDLE_SHARE * self._timeout):
                idle, spent = 0.0, now
            if (waited if oldest else idle) >= self._timeout:
                return bool(oldest)
        return None

    def _cpu(self) -> float:
        seconds = 0.0
        for process in [self._script, *descendants(self._script)]:
            with contextlib.suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        return seconds


def descendants(script: Any) -> list[Any]:
    """Without the caller, which a script that is a container's first process adopts."""
    return [each for each in script.children(recursive=True) if each.pid != os.getpid()]


def kill_descendants(script: Any) -> None:
    for child in descendants(script):
        with contextlib.suppress(psutil.Error):
            # These two remove semaphores and shared memory once the script has gone.
            if not any(name in " ".join(child.cmdline()) for name in ("resource_tracker", "torch_shm_manager")):
                child.kill()
