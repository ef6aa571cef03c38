"""The calls into libc that Python lacks, or that some builds of it lack, as conda-forge's do.

Where the platform lacks one too, it fails with ``ENOSYS``.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import sys
from ctypes import c_int, c_int64, c_long, c_size_t, c_void_p
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)

_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # On every architecture. glibc has a function for it only since 2.36.
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_MMAP_THRESHOLD = 32 << 20


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_libc, name, None)
    if function is None:
        return _missing
    function.restype, function.argtypes = result, arguments
    return function


def _missing(*_: Any) -> int:
    ctypes.set_errno(errno.ENOSYS)
    return -1


_mmap = _function("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
munmap = _function("munmap", c_int, c_void_p, c_size_t)
mprotect = _function("mprotect", c_int, c_void_p, c_size_t, c_int)
madvise = _function("madvise", c_int, c_void_p, c_size_t, c_int)
fallocate = _function("fallocate", c_int, c_int, c_int, c_int64, c_int64)
_memfd_create = _function("memfd_create", c_int, ctypes.c_char_p, c_int)
_syscall = _function("syscall", c_long, c_long, c_long, c_long) if sys.platform == "linux" else _missing
_mincore = _function("mincore", c_int, c_void_p, c_size_t, c_void_p)
_prctl = _function("prctl", c_int, c_int, ctypes.c_ulong)
_mallopt = _function("mallopt", c_int, c_int, c_int)
_calloc = _function("calloc", c_void_p, c_size_t, c_size_t)
_sem_init = _function("sem_init", c_int, c_void_p, c_int, ctypes.c_uint)
_pthread_create = _function("pthread_create", c_int, c_void_p, c_void_p, c_void_p, c_void_p)


def mmap(size: int, protection: int, flags: int, fd: int, offset: int, at: int | None = None) -> int:
    address: int = _mmap(at, size, protection, flags, fd, offset)
    if address == c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
    return address


def memfd_create(name: str) -> int:
    fd: int = _memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def pidfd_open(pid: int) -> int | None:
    """A descriptor that becomes readable when the process dies, or None if the kernel gives none."""
    fd: int = _syscall(_SYS_PIDFD_OPEN, pid, 0)
    return None if fd < 0 else fd


def is_resident(page_address: int) -> bool:
    flag = ctypes.c_ubyte()
    return _mincore(page_address, 1, ctypes.byref(flag)) != 0 or bool(flag.value & 1)


def die_with_parent() -> None:
    """Have the kernel kill this process when the *thread* that made it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def keep_freed_heap() -> None:
    """Stop malloc from handing back memory that the next sample would only fault in again."""
    _mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    _mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def park_thread() -> bool:
    """Start a thread that runs no Python and sleeps for ever, as a place for signals to land."""
    semaphore = _calloc(1, 64)
    if _sem_init(semaphore, 0, 0) != 0:
        return False
    wait = ctypes.cast(_libc.sem_wait, c_void_p)
    return bool(_pthread_create(ctypes.byref(c_void_p()), None, wait, semaphore) == 0)


class _ObjectInfo(ctypes.Structure):
    _fields_ = (
        ("address", c_void_p),
        ("name", c_void_p),
        ("headers", c_void_p),
        ("header_count", ctypes.c_uint16),
        ("loads", ctypes.c_ulonglong),
    )


_Visitor = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(_ObjectInfo), c_size_t, c_void_p)


def libraries_loaded() -> int | None:
    """A number that changes whenever a shared library is loaded, or None if there is no way to tell."""
    if not hasattr(_libc, "dl_iterate_phdr"):
        return None
    counts: list[int] = []

    def visit(info: Any, _size: int, _data: int) -> int:
        counts.append(info.contents.loads)
        return 1

    _libc.dl_iterate_phdr(_Visitor(visit), None)
    return counts[0] if counts else None
