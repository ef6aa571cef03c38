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

import psutil

from stoker.cli.ending import descendants

_IDLE_SHARE = 0.005
_ANSWER_SECONDS = 5.0
_WAIT, _THREAD = 0, 1
_IN_LOADER, _OUTSIDE, _STOP = b"l", b"o", b"x"


class HangDetector:
    """Calls ``inside(in_loader)`` on a thread of the script or, if that cannot run, ``outside`` in its own process."""

    def __init__(self, timeout: float, inside: Callable[[bool], None], outside: Callable[[bool], None]) -> None:
        self._timeout = timeout
        self._inside, self._outside = inside, outside
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("d")
        self._script = psutil.Process()
        self._channel: socket.socket | None = None

    @property
    def thread(self) -> int:
        """The listening thread's id. A signal that is sent to it interrupts none of the script's calls."""
        return int(self._shared[_THREAD]) or self._script.pid

    def note_wait(self, since: float) -> None:
        """When the oldest wait for a batch began, by ``time.monotonic``; 0 if there is none."""
        self._shared[_WAIT] = since

    def start(self, folder: str) -> None:
        """The folder is removed if the script dies without calling ``stop``."""
        near, far = socket.socketpair()
        if middle := os.fork():
            far.close()
            os.waitpid(middle, 0)
            self._channel = near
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

    def stop(self) -> None:
        if self._channel is not None:
            with contextlib.suppress(OSError):
                self._channel.send(_STOP, getattr(socket, "MSG_NOSIGNAL", 0))

    def _listen(self, channel: socket.socket) -> None:
        if sys.platform == "linux":
            self._shared[_THREAD] = threading.get_native_id()
        with contextlib.suppress(OSError):
            if word := channel.recv(1):
                self._inside(word == _IN_LOADER)

    def _watch(self, channel: socket.socket) -> bool:
        """True if the script called ``stop``, and False if it died or was killed."""
        with contextlib.suppress(psutil.NoSuchProcess, ConnectionError):
            if (in_loader := self._await_hang(channel)) is not None:
                channel.send(_IN_LOADER if in_loader else _OUTSIDE)
                if not select.select([channel], [], [], min(_ANSWER_SECONDS, 2 * self._timeout))[0]:
                    self._outside(in_loader)
            return bool(select.select([channel], [], [], 0)[0] and channel.recv(1))
        return False

    def _await_hang(self, channel: socket.socket) -> bool | None:
        """True for a hang in a loader, False for one elsewhere, and None once there is nothing to watch."""
        pause = min(1.0, self._timeout / 4)
        idle = waited = spent = 0.0
        # Time is counted in pauses, so that a suspended job has not hung.
        while not select.select([channel], [], [], pause)[0]:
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
