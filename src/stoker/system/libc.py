"""The calls into libc that Python lacks. Each is a no-op where the platform lacks it too."""

from __future__ import annotations

import ctypes
import os
import signal
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_MMAP_THRESHOLD = 32 << 20


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(_libc, name, None)
    if function is None:
        return lambda *_: -1
    function.restype, function.argtypes = result, arguments
    return function


_mmap = _function("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
munmap = _function("munmap", c_int, c_void_p, c_size_t)
madvise = _function("madvise", c_int, c_void_p, c_size_t, c_int)
fallocate = _function("fallocate", c_int, c_int, c_int, c_int64, c_int64)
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
