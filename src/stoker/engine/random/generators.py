"""Seed, save and restore random generators: the global ones, and those that user objects hold."""

from __future__ import annotations

import base64
import contextlib
import dis
import functools
import itertools
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.common.objects import attributes_of, container_type, slots_of
from stoker.engine.random import seeds, states

GLOBAL_NAMES = ("random", "numpy", "torch")

_PYTHONS: random.Random = random.seed.__self__  # type: ignore[attr-defined]
_NUMPYS: np.random.RandomState = np.random.normal.__self__  # type: ignore[attr-defined]
_seed_python = super(random.Random, _PYTHONS).seed
"""``random.seed`` first asks what kind of seed it has, which takes half as long again."""
_ATOMS = frozenset({int, float, str, bytes, bool, type(None)})
SEARCH_DEPTH = 8
STREAM_DEPTH = 24
"""A stream is a chain of steps, each of which holds the one before."""
_SEARCH_OBJECTS = 5000
_SEARCH_ITEMS = 64
_BARE = frozenset({"builtins", "typing", "torch.utils.data.dataset", "torch.utils.data.sampler"})
"""Modules whose classes hold nothing themselves."""
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")

Saved = dict[str, bytes]


def global_generators() -> dict[str, Any]:
    found: dict[str, Any] = {"random": _PYTHONS, "numpy": _NUMPYS}
    if (generator := _torch_generator()) is not None:
        found["torch"] = generator
    return found


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


last_torch_seed = 0
"""For a torch that is first imported in the middle of a task."""


def seed_globals(values: Sequence[int]) -> None:
    global last_torch_seed
    _seed_python(values[0])
    _PYTHONS.gauss_next = None  # type: ignore[attr-defined]
    np.random.seed(values[1] & 0xFFFFFFFF)
    # torch.initial_seed() must fit an int64. The stream depends on the low 32 bits alone.
    last_torch_seed = values[2] & 0x7FFFFFFFFFFFFFFF
    if (generator := _torch_generator()) is not None:
        generator.manual_seed(last_torch_seed)  # torch.manual_seed would visit every device as well.


def reseed(generators: dict[str, Any], root: int) -> None:
    """Each gets a stream of its own, by its path."""
    for path, generator in generators.items():
        states.seed(generator, seeds.digest(root, path))


@functools.lru_cache(1)
def _memory_of_globals(bits: Any) -> tuple[memoryview, ...] | None:
    """``bits`` is NumPy's bit generator, which a program may exchange."""
    python, numpy = states.pythons_memory(_PYTHONS), states.numpys_memory(_NUMPYS)
    return None if python is None or numpy is None else (python, *numpy)


def capture_globals() -> tuple[Any, ...]:
    """Much faster than ``save``, for use within this process."""
    if (memory := _memory_of_globals(bits := _NUMPYS._bit_generator)) is None:
        return None, save(global_generators())
    python, numpy, left_over = memory
    generator, gauss = _torch_generator(), _PYTHONS.gauss_next  # type: ignore[attr-defined]
    copies = python.tobytes(), numpy.tobytes(), left_over.tobytes(), gauss
    return memory, copies, generator, generator and generator.get_state(), bits  # It keeps that memory alive.


def restore_globals(captured: tuple[Any, ...]) -> None:
    if captured[0] is None:
        return restore(global_generators(), captured[1])
    (python, numpy, left_over), copies, generator, state, _ = captured
    python[:], numpy[:], left_over[:], _PYTHONS.gauss_next = copies  # type: ignore[attr-defined]
    if generator is not None:
        generator.set_state(state)
    return None


class GlobalsLoan:
    __slots__ = ("captured",)
    captured: tuple[Any, ...]


_loans: list[GlobalsLoan] = []


def borrow_globals() -> GlobalsLoan:
    loan = GlobalsLoan()
    loan.captured = capture_globals()
    _loans.append(loan)
    return loan


def give_back_globals(loan: GlobalsLoan) -> None:
    """If another thread has borrowed them since, it captured a batch's state, and gets the trainer's to restore."""
    if _loans[-1] is loan:
        restore_globals(loan.captured)
    else:
        for later in _loans[_loans.index(loan) + 1 :][:1]:
            later.captured = loan.captured
    _loans.remove(loan)


@contextlib.contextmanager
def globals_preserved() -> Iterator[None]:
    loan = borrow_globals()
    try:
        yield
    finally:
        give_back_globals(loan)


def save(generators: dict[str, Any]) -> Saved:
    return {name: states.get(generator) for name, generator in generators.items()}


def restore(generators: dict[str, Any], saved: Saved) -> None:
    for name, state in saved.items():
        if name in generators:
            states.put(generators[name], state)


def encode(saved: Saved) -> dict[str, str]:
    """As JSON values."""
    return {name: base64.b64encode(zlib.compress(data, 1)).decode() for name, data in saved.items()}


def decode(stored: dict[str, str]) -> Saved:
    return {name: zlib.decompress(base64.b64decode(text)) for name, text in stored.items()}


def held_by(holders: dict[str, Any], ignore: Collection[Any] = (), depth: int = SEARCH_DEPTH) -> dict[str, Any]:
    """The generators that the holders visibly own, by path. It runs none of the user's code."""
    torch = sys.modules.get("torch")
    kinds = (random.Random, np.random.RandomState, np.random.Generator, *([torch.Generator] if torch else []))
    ignored, arrays = (*ignore, *global_generators().values()), {np.ndarray, torch and torch.Tensor}
    held: dict[str, Any] = {}
    long: list[tuple[str, list[Any]]] = []
    left_out = _ATOMS | arrays
    found = reachable(holders, ignored, is_leaf=lambda kind: issubclass(kind, kinds), left_out=left_out, most=depth)
    for path, value in found:
        if issubclass(type(value), kinds) and type(value) is not random.SystemRandom:
            held[path] = value
        elif type(value) is list and len(value) > _SEARCH_ITEMS:
            long.append((path, value))
    for path, items in long if held else ():
        if any(each.startswith(f"{path}.1.") for each in held):  # Each has its own, as in a ConcatDataset.
            for number, item in enumerate(items[:_SEARCH_OBJECTS]):
                held |= held_by({f"{path}.{number}": item}, (*ignore, items, *held.values()))
    return held


def reachable(
    holders: dict[str, Any],
    ignore: Iterable[Any] = (),
    *,
    is_leaf: Callable[[type], bool] = lambda _: False,
    left_out: frozenset[Any] = _ATOMS,
    most: int = SEARCH_DEPTH,
) -> Iterator[tuple[str, Any]]:
    """The objects that attributes, containers, closures and globals lead to, nearest first, each with its path."""
    seen = {id(each) for each in ignore}
    pending = deque((path, value, 0) for path, value in holders.items())
    classes: set[type] = set()
    while pending and len(seen) < _SEARCH_OBJECTS:
        path, value, depth = pending.popleft()
        if id(value) in seen or type(value) in left_out:
            continue
        seen.add(id(value))
        yield path, value
        if depth < most and not is_leaf(type(value)):
            members: list[tuple[Any, Any]] = []
            with contextlib.suppress(Exception):  # A proxy may refuse, and another thread may be changing a dict.
                members += _members(value)
                if type(value) not in classes:
                    classes.add(type(value))
                    members += _class_members(type(value))
            pending += [(f"{path}.{name}", part, depth + 1) for name, part in members if type(part) not in left_out]


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if kind is functools.partial:
        return enumerate((value.func, value.args, value.keywords))
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [("self", value.__self__), ("function", getattr(value, "__func__", None))]
    if kind is types.FunctionType:
        return [*enumerate(value.__closure__ or ()), ("defaults", value.__defaults__), *_globals_read_by(value)]
    if _is_opaque(kind):
        return ()
    if kind is types.CellType:
        with contextlib.suppress(ValueError):
            return [("value", value.cell_contents)]
    members: list[tuple[Any, Any]] = [*attributes_of(value).items(), *slots_of(value)]
    if base := container_type(value):
        items = dict.values(value) if base is dict else base.__iter__(value)
        members += enumerate(itertools.islice(items, _SEARCH_ITEMS))
    return members


def _is_opaque(kind: type) -> bool:
    packages = ("logging", "stoker.engine", "stoker.sharing")
    if kind.__name__ == "RngPool" and str(kind.__module__).startswith("grain."):
        return True  # It reseeds its generators for each element.
    return issubclass(kind, (type, types.ModuleType)) or str(kind.__module__).startswith(packages)


def _class_members(kind: type) -> list[tuple[str, Any]]:
    """Class attributes, and the methods that loading calls. What only ``__init__`` draws from does not matter."""
    bases = [base for base in reversed(kind.__mro__) if base.__module__ not in _BARE] if not _is_opaque(kind) else ()
    members = {name: part for base in bases for name, part in vars(base).items()}
    return [
        (name, part)
        for name, part in members.items()
        if name in _ENTRY_POINTS or not (name.startswith("__") or hasattr(type(part), "__get__"))
    ]


def _globals_read_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Other modules' functions are left out, or the search would wander through every library."""
    scope = function.__globals__
    if str(function.__module__).startswith("torch.utils.data.") and function.__name__ != "default_collate":
        return  # That one leads to the functions that a user has registered.
    for name in _global_names(function.__code__):
        part = scope.get(name)
        if type(part) is not types.FunctionType or part.__globals__ is scope:
            yield name, part


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    names += (name for inner in code.co_consts if type(inner) is types.CodeType for name in _global_names(inner))
    return tuple(dict.fromkeys(names))
