"""Look into a user's objects. No property, ``__getattr__`` or iterator of theirs is run."""

from __future__ import annotations

import contextlib
import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any


def attributes_of(value: Any) -> Any:
    """Its ``__dict__``, or an empty one."""
    try:
        return object.__getattribute__(value, "__dict__")
    except Exception:  # A proxy may refuse in any way.
        return {}


def slots_of(value: Any) -> list[tuple[str, Any]]:
    """Those that are set, each with its name."""
    found = []
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if vars(base).get("__slots__") else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found.append((name, slot.__get__(value)))
    return found


def fields_of(value: Any) -> dict[str, Any]:
    """Its attributes and its slots, in a new dict."""
    return {**attributes_of(value), **dict(slots_of(value))}


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """The variables that it has captured and that are set, each with its name."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents


def container_type(value: Any) -> Any:
    """The built-in container that it is or derives from, or None."""
    return next((each for each in (dict, list, tuple, deque) if issubclass(type(value), each)), None)


def items_of(container: Any, most: int, *, last: bool = False) -> list[tuple[Any, Any]]:
    """The first keys or positions with their values, or the last ones in reverse."""
    base, step = container_type(container), -1 if last else 1
    if base is dict:
        return list(itertools.islice(reversed(dict.items(container)) if last else dict.items(container), most))
    return [(at, base.__getitem__(container, at)) for at in range(base.__len__(container))[::step][:most]]


def subscript(key: Any) -> str:
    return f"[{key!r}]" if type(key) in (str, int) else "[...]"
