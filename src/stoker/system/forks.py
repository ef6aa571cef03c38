"""What must happen when anybody forks this process: stoker, the user, or a library."""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import threading
from typing import Protocol

from stoker.system import shm

_LOCK_RECORD = struct.Struct("hhqqi4x")


class Owned(Protocol):
    def disown(self) -> None:
        """Close the child's copies of descriptors, and leave what they lead to alone."""


_owned: set[Owned] = set()


def keep_from_children(resource: Owned) -> None:
    """Have every forked child disown it, until ``forget``. It is not collected meanwhile."""
    _owned.add(resource)


def forget(resource: Owned) -> None:
    _owned.discard(resource)


class Witness:
    """Tells whether a child that was forked during some period is still alive.

    ``clock`` ticks before and after each fork. The child inherits a mapping of a file description that
    has locked the byte for its tick. The lock lasts exactly as long as a copy of that address space does,
    in the child or its descendants, whatever descriptors they close.
    """

    def __init__(self) -> None:
        self.clock = 0
        self._inherited: list[shm.Mapping] = []
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._fd = -1
        self._token: shm.Mapping | None = None
        self._last_unwatched = self.clock - 1

    def acquire(self) -> None:
        """Watch forks until the matching ``release``."""
        with self._lock:
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._fd >= 0:
                self._close()
                self._last_unwatched = self.clock - 1

    def child_may_live(self, since: int, until: int) -> bool:
        if since == until and since % 2 == 0:
            return False
        if since <= self._last_unwatched:
            return True
        with self._lock:
            if self._fd < 0:
                return True
            asked = _LOCK_RECORD.pack(fcntl.F_WRLCK, os.SEEK_SET, since, until - since + 1, 0)
            answer = fcntl.fcntl(self._fd, fcntl.F_OFD_GETLK, asked)
        return bool(_LOCK_RECORD.unpack(answer)[0] != fcntl.F_UNLCK)

    def before_fork(self) -> None:
        self._lock.acquire()
        self.clock += 1
        if self._users and hasattr(fcntl, "F_OFD_SETLK"):
            with contextlib.suppress(OSError):
                self._token = self._lock_tick()
        if self._token is None:
            self._last_unwatched = self.clock

    def _lock_tick(self) -> shm.Mapping:
        if self._fd < 0:
            self._fd = shm.create("forks")
        fd = os.open(f"/proc/self/fd/{self._fd}", os.O_RDWR)
        try:
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _LOCK_RECORD.pack(fcntl.F_RDLCK, os.SEEK_SET, self.clock, 1, 0))
            return shm.Mapping(fd, 0, shm.PAGE)
        finally:
            os.close(fd)

    def after_fork_in_parent(self) -> None:
        self._token = None
        self.clock += 1
        self._lock.release()

    def after_fork_in_child(self) -> None:
        if self._token is not None:
            self._inherited.append(self._token)
        self._close()
        self.clock += 1
        self._reset()

    def _close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


witness = Witness()


def _in_child() -> None:
    witness.after_fork_in_child()
    for resource in list(_owned):
        resource.disown()
    _owned.clear()


os.register_at_fork(before=witness.before_fork, after_in_parent=witness.after_fork_in_parent, after_in_child=_in_child)


held_back = threading.RLock()
"""No other thread forks while this is held. It is for work that takes locks which a child would wait on for ever."""
os.register_at_fork(before=held_back.acquire, after_in_parent=held_back.release, after_in_child=held_back.release)
