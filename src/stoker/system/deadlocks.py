"""Prove, from what the kernel shows, that a process can never wake. A wait that might end is no deadlock.

There is no proof where ``/proc/PID/syscall`` cannot be read, as under gVisor, nor for a lock that this process lacks.
If this process and the other both handle SIGALRM, an alarm that would end the wait goes unseen.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import signal
import struct
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from stoker.system import bystanders, proc

LOOK_SECONDS = 1.0
_LOOKS = 3
"""How many in a row must show the same. One look is not of one instant, and may miss a lock that changes hands."""

_FUTEX_WAITS = (0, 9)
_FUTEX_COMMAND = 127
_FUTEX_PRIVATE = 128
_SEMLOCK = struct.Struct("PLiii")
"""CPython's: the semaphore, the last thread, how often this process holds it, the largest value, and the kind."""

_File = tuple[str, int]
"""A device and an inode."""


class Deadlock(enum.Enum):
    INTERNAL = enum.auto()
    """Every thread waits, with no time limit, for another thread of the same process."""
    LOST_LOCK = enum.auto()
    """It waits for a ``multiprocessing`` lock that is taken, and that no live process holds."""


class _Wait(NamedTuple):
    """A thread's sleep on a lock, a condition or a thread, with no time limit."""

    thread: int
    shared: _File | None
    """The memory that it waits on, if other processes can reach that."""
    wakes: int


class Watch:
    """Keeps looking at processes that are taking long."""

    def __init__(self) -> None:
        self._looked = 0.0
        self._seen: dict[int, tuple[Deadlock, list[_Wait], int]] = {}

    def look(self, pids: Iterable[int], idle: Collection[int] = ()) -> None:
        """The main threads of the ``idle`` processes are known to hold no lock."""
        if time.monotonic() - self._looked < LOOK_SECONDS:
            return
        earlier, self._seen = self._seen, {}
        is_lost = functools.cache(functools.partial(_is_lost, idle))
        for pid in pids:
            if (signs := _signs(pid, is_lost)) is not None:
                same = pid in earlier and earlier[pid][:2] == signs
                self._seen[pid] = (*signs, earlier[pid][2] + 1 if same else 1)
        self._looked = time.monotonic()

    def verdict(self, pid: int) -> Deadlock | None:
        return seen[0] if (seen := self._seen.get(pid)) and seen[2] >= _LOOKS else None


def _signs(pid: int, is_lost: Callable[[_File], bool]) -> tuple[Deadlock, list[_Wait]] | None:
    main = _wait_of(pid, pid)
    if main is None or (_catches_alarms(pid) and not _catches_alarms(os.getpid())):
        return None  # A sample that has its own handler may have set an alarm, to end this very wait.
    if main.shared:
        return (Deadlock.LOST_LOCK, [main]) if is_lost(main.shared) else None
    if (others := _other_waits(pid)) is None:
        return None
    shared = {wait.shared for wait in others if wait.shared}
    kind = Deadlock.LOST_LOCK if shared else Deadlock.INTERNAL
    return (kind, [main, *others]) if all(map(is_lost, shared)) else None


def _wait_of(pid: int, thread: int) -> _Wait | None:
    folder = f"/proc/{pid}/task/{thread}"
    call = proc.read_text(folder, "syscall").split()
    if not call or call[0] != proc.FUTEX_CALL or proc.stat_fields(thread)[:1] != ["S"]:
        return None
    address, operation, _, timeout = (int(argument, 16) for argument in call[1:5])
    if operation & _FUTEX_COMMAND not in _FUTEX_WAITS or timeout:
        return None
    shared = None if operation & _FUTEX_PRIVATE else _file_at(pid, address)
    return _Wait(thread, shared, proc.read_counters(folder, "status").get("voluntary_ctxt_switches", 0))


def _other_waits(pid: int) -> list[_Wait] | None:
    """Those of all threads but the main one, or None if any of them does something else."""
    waits = []
    for thread in map(int, proc.list_folder(f"/proc/{pid}/task")):
        if thread != pid and not bystanders.is_one(pid, thread):
            if (wait := _wait_of(pid, thread)) is None:
                return None
            waits.append(wait)
    return waits


def _catches_alarms(pid: int) -> bool:
    mask = proc.read_text(f"/proc/{pid}/status").partition("SigCgt:")[2].split()[:1]
    return bool(mask and int(mask[0], 16) >> (signal.SIGALRM - 1) & 1)


def _shared_memory(pid: int) -> Iterator[tuple[range, _File]]:
    return ((range(each.start, each.end), (each.device, each.inode)) for each in proc.mapped_ranges(pid) if each.shared)


def _file_at(pid: int, address: int) -> _File | None:
    return next((file for span, file in _shared_memory(pid) if address in span), None)


def _is_lost(idle: Collection[int], file: _File) -> bool:
    """A semaphore records no owner, so every process that has it must be ruled out."""
    if (lock := _own_lock(file)) is None:
        return False
    unknown = []
    for pid in map(int, filter(str.isdecimal, proc.list_folder("/proc"))):
        if (count := _times_held(pid, lock)) is None:
            unknown.append(pid)
        elif count:
            return False
    return not any(_may_hold(pid, file, idle=pid in idle) for pid in reversed(unknown))


def _own_lock(file: _File) -> Any:
    """This process's ``_multiprocessing.SemLock`` for that memory. Only locks count: anyone may post a semaphore."""
    if (module := sys.modules.get("multiprocessing.synchronize")) is None:
        return None
    starts = [span.start for span, each in _shared_memory(os.getpid()) if each == file]
    known = (reference() for reference in module.util._afterfork_registry.valuerefs())
    locks = (each._semlock for each in known if isinstance(each, (module.Lock, module.RLock)))
    return next((lock for lock in locks if lock.handle in starts), None)


def _times_held(pid: int, lock: Any) -> int | None:
    """Each process counts for itself, and a fork does so at the same address. None for any other process."""
    if pid == os.getpid():
        return int(lock._count())
    with contextlib.suppress(OSError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        memory.seek(id(lock) + object.__basicsize__)
        handle, _, count, *constants = _SEMLOCK.unpack(memory.read(_SEMLOCK.size))
        if (handle, *constants) == (lock.handle, lock.maxvalue, lock.kind):
            return int(count)
    return None


def _may_hold(pid: int, file: _File, *, idle: bool) -> bool:
    """False if it lacks the lock, or does nothing but wait for it or for a task."""
    if all(each != file for _, each in _shared_memory(pid)):
        return False
    main, others = _wait_of(pid, pid), _other_waits(pid)
    if others is None or not (main or idle):
        return True
    shared = {wait.shared for wait in (main, *others) if wait and wait.shared}
    return shared != {file} and bool(shared or not idle)
