"""Loops over vectors, written in Python and compiled by LLVM at their first call.

numba would cost each worker a quarter of a second to import, and seconds to compile. This takes milliseconds, so it
needs no cache. A kernel's function runs once, on stand-ins, and what it does with them becomes the machine code.
Arithmetic is C's: integers wrap, and floats are never reordered or fused. Nothing checks an index.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from stoker.errors import require
from stoker.system import forks

ir, llvm = require("llvmlite.ir", "images"), require("llvmlite.binding", "images")

_SCALARS = {int: (np.dtype(np.int64), ctypes.c_int64), float: (np.dtype(np.float64), ctypes.c_double)}
_LANE = ir.IntType(32)
_tracing = threading.local()


def _type(dtype: np.dtype[Any], lanes: int) -> Any:
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def _operator(signed: str, unsigned: str, floating: str = "", *, reflected: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Value | float) -> Value:
        left, right = _alike(other, self) if reflected else _alike(self, other)
        name = {"i": signed, "f": floating}.get(left.dtype.kind, unsigned)
        return Value(getattr(_tracing.builder, name)(left.code, right.code), left.dtype, left.lanes)

    return apply


def _comparison(symbol: str) -> Callable[..., Value]:
    def apply(self: Value, other: Value | float) -> Value:
        left, right = _alike(self, other)
        name = {"i": "icmp_signed", "f": "fcmp_ordered"}.get(left.dtype.kind, "icmp_unsigned")
        return Value(getattr(_tracing.builder, name)(symbol, left.code, right.code), np.dtype(bool), left.lanes)

    return apply


class Value:
    """A number, or a vector of ``lanes`` numbers. Operands have one dtype, and a number is repeated for each lane."""

    def __init__(self, code: Any, dtype: np.dtype[Any], lanes: int = 1) -> None:
        self.code, self.dtype, self.lanes = code, dtype, lanes

    __add__ = __radd__ = _operator("add", "add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "sub", "fsub"), _operator("sub", "sub", "fsub", reflected=True)
    __truediv__ = _operator("sdiv", "udiv", "fdiv")
    __lshift__, __rshift__ = _operator("shl", "shl"), _operator("ashr", "lshr")
    __and__, __or__ = _operator("and_", "and_"), _operator("or_", "or_")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def __bool__(self) -> bool:
        raise TypeError("A kernel's values are unknown while it is compiled. Use where() or when().")

    def any(self) -> Value:
        """Whether a comparison holds in some lane."""
        bits = _tracing.builder.bitcast(self.code, ir.IntType(self.lanes))
        return Value(_tracing.builder.icmp_unsigned("!=", bits, bits.type(0)), self.dtype)

    def to(self, dtype: DTypeLike) -> Value:
        """A C cast. A float is cut towards zero, and must fit."""
        old, new = self.dtype, np.dtype(dtype)
        if old.kind == "f":
            wider = new.itemsize > old.itemsize
            name = {"i": "fptosi", "u": "fptoui"}.get(new.kind, "fpext" if wider else "fptrunc")
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        else:
            name = "trunc" if new.itemsize < old.itemsize else "sext" if old.kind == "i" else "zext"
        return Value(getattr(_tracing.builder, name)(self.code, _type(new, self.lanes)), new, self.lanes)

    def view(self, dtype: DTypeLike) -> Value:
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        return Value(_tracing.builder.bitcast(self.code, _type(new, lanes)), new, lanes)

    def take(self, lanes: Sequence[int], then: Value | None = None) -> Value:
        """These lanes of this vector followed by ``then``."""
        mask = ir.Constant(ir.VectorType(_LANE, len(lanes)), list(lanes))
        second = self if then is None else then
        return Value(_tracing.builder.shuffle_vector(self.code, second.code, mask), self.dtype, len(lanes))

    def lane(self, number: int) -> Value:
        return Value(_tracing.builder.extract_element(self.code, _LANE(number)), self.dtype)

    def repeated(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        empty = ir.Constant(_type(self.dtype, lanes), ir.Undefined)
        return Value(_tracing.builder.insert_element(empty, self.code, _LANE(0)), self.dtype, lanes).take([0] * lanes)


def constant(number: float, dtype: DTypeLike = np.int64, lanes: int = 1) -> Value:
    kind = np.dtype(dtype)
    return Value(ir.Constant(_type(kind, 1), number), kind).repeated(lanes)


def _alike(*operands: Value | float) -> list[Value]:
    values = [each for each in operands if isinstance(each, Value)]
    dtype, lanes = values[0].dtype, max(each.lanes for each in values)
    if any(each.dtype != dtype for each in values):
        raise TypeError(f"Operands must have one dtype, not {[str(each.dtype) for each in values]}.")
    return [(each if isinstance(each, Value) else constant(each, dtype)).repeated(lanes) for each in operands]


def where(condition: Value, chosen: Value | float, otherwise: Value | float) -> Value:
    first, second = (each.repeated(max(each.lanes, condition.lanes)) for each in _alike(chosen, otherwise))
    return Value(_tracing.builder.select(condition.code, first.code, second.code), first.dtype, first.lanes)


def minimum(value: Value, other: Value | float) -> Value:
    return where(value < other, value, other)


def maximum(value: Value, other: Value | float) -> Value:
    return where(value > other, value, other)


def to_byte(value: Value) -> Value:
    """Clipped to 0 and 255."""
    return minimum(maximum(value, 0), 255).to(np.uint8)


def _intrinsic(name: str) -> Callable[..., Value]:
    def apply(*operands: Value | float) -> Value:
        values, builder = _alike(*operands), _tracing.builder
        dtype, lanes, kind = values[0].dtype, values[0].lanes, values[0].code.type
        symbol = f"llvm.{name}.{f'v{lanes}' * (lanes > 1)}f{8 * dtype.itemsize}"
        declared = builder.module.globals.get(symbol)
        function = declared or ir.Function(builder.module, ir.FunctionType(kind, [kind] * len(values)), symbol)
        return Value(builder.call(function, [each.code for each in values]), dtype, lanes)

    return apply


absolute, floor, ceil, rint, fma = map(_intrinsic, ("fabs", "floor", "ceil", "rint", "fma"))
"""For floats. ``rint`` rounds halves to even, and ``fma(a, b, c)`` is ``a * b + c``, rounded once."""


class Memory:
    """An array argument. Indices count its elements from its first, whatever its shape and strides."""

    def __init__(self, pointer: Any, dtype: np.dtype[Any]) -> None:
        self._pointer, self.dtype = pointer, dtype

    def _at(self, index: Value | int, lanes: int) -> Any:
        place = _tracing.builder.gep(self._pointer, [_index(index).code])
        return _tracing.builder.bitcast(place, _type(self.dtype, lanes).as_pointer())

    def after(self, count: Value) -> Memory:
        """The array without its first ``count`` elements."""
        return Memory(self._at(count, 1), self.dtype)

    def load(self, index: Value | int, lanes: int = 1) -> Value:
        return Value(_tracing.builder.load(self._at(index, lanes), align=1), self.dtype, lanes)

    def __getitem__(self, index: Value | int) -> Value:
        """A vector of indices gives a vector."""
        if isinstance(index, int) or index.lanes == 1:
            return self.load(index)
        code = ir.Constant(_type(self.dtype, index.lanes), ir.Undefined)
        for lane in range(index.lanes):
            code = _tracing.builder.insert_element(code, self.load(index.lane(lane)).code, _LANE(lane))
        return Value(code, self.dtype, index.lanes)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        _tracing.builder.store(value.code, self._at(index, value.lanes), align=1)


class Variable:
    """Carries ``value`` from one turn of a loop to the next."""

    def __init__(self, value: Value) -> None:
        with _tracing.builder.goto_entry_block():
            self._place = _tracing.builder.alloca(value.code.type)
        self._like = self.value = value

    @property
    def value(self) -> Value:
        return Value(_tracing.builder.load(self._place), self._like.dtype, self._like.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        _tracing.builder.store(value.code, self._place)


def _index(index: Value | int) -> Value:
    return index.to(np.int64) if isinstance(index, Value) else constant(index)


def when(condition: Value) -> AbstractContextManager[object]:
    """``if`` at run time, for a ``with`` statement."""
    block: AbstractContextManager[object] = _tracing.builder.if_then(condition.code)
    return block


def loop(stop: Value | int, step: int = 1) -> Iterator[Value]:
    """``range(0, stop, step)`` at run time. Python's own ``range`` unrolls."""
    builder, counter = _tracing.builder, Variable(constant(0))
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = counter.value
    builder.cbranch((index < _index(stop)).code, body, end)
    builder.position_at_end(body)
    yield index
    counter.value = index + step
    builder.branch(test)
    builder.position_at_end(end)


def chunks(count: Value, lanes: int) -> Iterator[Value]:
    """Where each vector begins. ``count`` must be at least ``lanes``: the last vector overlaps the one before."""
    for at in loop(count, lanes):
        yield minimum(at, count - lanes)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Arrays arrive as ``Memory``, ints and floats as 64-bit ``Value``, and keyword arguments as they are.

    It is compiled for each set of dtypes and keyword arguments, and runs without the GIL.
    """

    compiled: dict[tuple[Any, ...], Any] = {}

    @functools.wraps(function)
    def call(*arguments: Any, **constants: Any) -> None:
        kinds = [each.dtype.char if type(each) is np.ndarray else type(each) for each in arguments]
        key = (*kinds, *constants.items())
        if (code := compiled.get(key)) is None:
            code = compiled[key] = _translate(function, kinds, constants)
        code(*arguments)

    return call


def _translate(function: Callable[..., None], kinds: list[Any], constants: dict[str, Any]) -> Any:
    types = [_type(_SCALARS[kind][0], 1) if kind in _SCALARS else ir.IntType(8).as_pointer() for kind in kinds]
    source = ir.Module()
    definition = ir.Function(source, ir.FunctionType(ir.VoidType(), types), "kernel")
    _tracing.builder = ir.IRBuilder(definition.append_basic_block())
    function(*map(_stand_in, definition.args, kinds), **constants)
    _tracing.builder.ret_void()
    with forks.held_back:
        engine = _machine_code(str(source))
        address = engine.get_function_address("kernel")
    c_types: list[Any] = [_SCALARS[kind][1] if kind in _SCALARS else ctypes.py_object for kind in kinds]
    code: Any = ctypes.CFUNCTYPE(None, *c_types)(address)
    code.engine = engine  # It owns the machine code.
    return code


def _stand_in(argument: Any, kind: Any) -> Value | Memory:
    if kind in _SCALARS:
        return Value(argument, _SCALARS[kind][0])
    if not isinstance(kind, str):
        raise TypeError(f"A kernel takes arrays, ints and floats, not {kind.__name__}.")
    # NumPy's C interface has an array's address right after the object's head. Asking for it in Python is slow.
    builder, dtype = _tracing.builder, np.dtype(kind)
    field = builder.gep(argument, [constant(object.__basicsize__).code])
    return Memory(builder.load(builder.bitcast(field, _type(dtype, 1).as_pointer().as_pointer())), dtype)


def _machine_code(source: str) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    machine = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
    )
    module = llvm.parse_assembly(source)
    passes = llvm.create_new_module_pass_manager()  # The kernels are vectors already, and need no more than this.
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine
