"""Copy with stores that bypass the cache, which spares reading the target first.

libc does that only for a single copy that is larger than the cache, and a batch is many small ones. A numba kernel
would cost each worker 0.7 s and 120 MB, so the loop is given here as machine code, which any x86-64 processor runs.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
import sys
from collections.abc import Iterable
from typing import Any

from stoker.system import libc

_LINE = 64
_SMALLEST_ROW = 32 << 10
_SMALLEST_BATCH = 16 << 20
"""A smaller one may still be in the cache when it is read, or when its memory is next used."""
_LOOP = (  # copy(rdi: an aligned target, rsi: the source, rdx: one or more whole lines, in bytes)
    "f30f1efa",  # endbr64
    "0f188e00040000",  # next: prefetcht0 [rsi + 1024]
    "f30f6f06",  # movdqu xmm0, [rsi]
    "f30f6f4e10",  # movdqu xmm1, [rsi + 16]
    "f30f6f5620",  # movdqu xmm2, [rsi + 32]
    "f30f6f5e30",  # movdqu xmm3, [rsi + 48]
    "660fe707",  # movntdq [rdi], xmm0
    "660fe74f10",  # movntdq [rdi + 16], xmm1
    "660fe75720",  # movntdq [rdi + 32], xmm2
    "660fe75f30",  # movntdq [rdi + 48], xmm3
    "4883c640",  # add rsi, 64
    "4883c740",  # add rdi, 64
    "4883ea40",  # sub rdx, 64
    "75c5",  # jnz next
    "0faef8",  # sfence
    "c3",  # ret
)


def pays_for(count: int, row_bytes: int) -> bool:
    return row_bytes >= _SMALLEST_ROW and count * row_bytes >= _SMALLEST_BATCH and _loop() is not None


def stack(target: int, sources: Iterable[int], row_bytes: int) -> None:
    """Copy rows to consecutive places, if ``pays_for`` them. All are addresses."""
    loop = _loop()
    for source in sources:
        head = -target % _LINE
        tail = (row_bytes - head) % _LINE
        if head or tail:
            ctypes.memmove(target, source, head)
            ctypes.memmove(target + row_bytes - tail, source + row_bytes - tail, tail)
        loop(target + head, source + head, row_bytes - head - tail)
        target += row_bytes


@functools.cache
def _loop() -> Any:
    """None on other machines, and where a policy forbids making memory executable."""
    if (sys.platform, platform.machine(), ctypes.sizeof(ctypes.c_void_p)) != ("linux", "x86_64", 8):
        return None
    code = bytes.fromhex("".join(_LOOP))
    page = libc.mmap(mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memmove(page, code, len(code))
    if libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(page)
