"""How kernels are compiled, and the few instructions that numba has no spelling for.

numba's cache watches only a kernel's own file: after a change here, delete the ``*.nbi`` files in ``__pycache__``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stoker.system.numba_cache import cached

F = TypeVar("F", bound=Callable[..., Any])
LINE = 64

_OPTIONS = {"no_cfunc_wrapper": True, "_nrt": False}
"""Kernels allocate nothing. With reference counting, each slice would cost two atomic instructions."""
_BYTE, _INT = ir.IntType(8), ir.IntType(32)
_instruction: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


def kernel(function: F) -> F:
    """Called from Python. It runs without the GIL and checks no bounds."""
    compiled: F = cached(function, nogil=True, **_OPTIONS)
    return compiled


def part(function: F) -> F:
    """Called from kernels only. Leaving out the wrappers for Python halves its compile time."""
    compiled: F = numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
    return compiled


@_instruction
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        to, origin = (builder.inttoptr(address, _BYTE.as_pointer()) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@_instruction
def prefetch(_: Any, address: Any) -> Any:
    """A hint, which cannot fault."""

    def build(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = _BYTE.as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _INT, _INT, _INT])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), _INT(0), _INT(3), _INT(1)])

    return types.void(types.int64), build


@_instruction
def stream_line(_: Any, target: Any, source: Any) -> Any:
    """Copy a cache line to an aligned ``target`` without reading that first. ``fence`` must follow."""

    def build(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = ir.VectorType(ir.IntType(64), LINE // 8).as_pointer()
        to, origin = (builder.inttoptr(address, pointer) for address in arguments)
        store = builder.store(builder.load(origin, align=1), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(types.int64, types.int64), build


@_instruction
def below(_: Any, bits: Any, bound: Any) -> Any:
    """``bits * bound >> 64``: a number under ``bound`` from the high end of 64 random bits."""

    def build(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(each, wide) for each in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.int64(types.uint64, types.int64), build


@_instruction
def fence(_: Any) -> Any:
    def build(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), build
