"""Threads that only watch their process. They end nobody's wait, so the proof of a deadlock leaves them out."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

from stoker.system import load, proc

_NAME = "stoker-sampler"
_PR_SET_NAME, _PR_SET_TIMERSLACK = 15, 29
_SYS_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}.get(os.uname().machine)
_SCHED_ATTR = struct.Struct("IIQiIQQQ")
"""Its size, the policy, flags, the nice value, a priority, the slice, a deadline and a period."""
_KEEP_POLICY, _SHORTEST_SLICE = 8, 100_000

# This handle keeps the GIL during calls, so that the watched thread stays where it is.
_libc = ctypes.PyDLL(None)
_Text = ctypes.c_char * 16


def become() -> None:
    """Mark the calling thread, and have it woken on time: from Linux 6.12, a thread with a short slice runs sooner."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_NAME, _NAME.encode())
        _libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))
        if _SYS_SCHED_SETATTR is not None:
            nice = os.getpriority(os.PRIO_PROCESS, 0)
            wish = _SCHED_ATTR.pack(_SCHED_ATTR.size, 0, _KEEP_POLICY, nice, 0, _SHORTEST_SLICE, 0, 0)
            _libc.syscall(ctypes.c_long(_SYS_SCHED_SETATTR), ctypes.c_long(0), wish, ctypes.c_long(0))


def is_asleep(thread: int) -> bool:
    """Whether a thread of this process is blocked in the kernel, and not on a lock, which may be the GIL."""
    fd, text = _libc.open(b"/proc/self/task/%d/syscall" % thread, os.O_RDONLY | os.O_CLOEXEC), _Text()
    if fd < 0:
        return False
    _libc.read(fd, text, ctypes.c_size_t(len(text) - 1))
    _libc.close(fd)
    return text.value.decode().partition(" ")[0].strip() not in ("", "running", proc.FUTEX_CALL)


def cpu_seconds(pid: int) -> float:
    """What those of a process have used."""
    threads = [each for each in map(int, proc.list_folder(f"/proc/{pid}/task")) if is_one(pid, each)]
    return sum(load.thread_times(f"/proc/{pid}/task/{each}")[0] for each in threads)


def is_one(pid: int, thread: int) -> bool:
    return proc.read_text(f"/proc/{pid}/task/{thread}", "comm").strip() == _NAME
