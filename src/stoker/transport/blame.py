"""Narrow a pickling error to the part at fault."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from stoker.common import trees
from stoker.common.objects import closure_of, fields_of
from stoker.transport import classes


def culprit(value: Any, path: str, dumps: Callable[[Any], object]) -> str:
    """The path of the innermost part of ``value`` that ``dumps`` refuses, with its type."""
    path, part = _search(value, path, dumps, {id(value)}) or (path, value)
    return f"{path.lstrip('.')} (a {type(part).__name__})"


def _search(value: Any, path: str, dumps: Callable[[Any], object], seen: set[int]) -> tuple[str, Any] | None:
    """None means that ``value`` fails only by leading back to something that is already under suspicion."""
    leads_back = False
    for step, part in _parts(value):
        if isinstance(part, (str, bytes, int, float)) or not _fails(part, dumps):
            continue
        if id(part) not in seen and (found := _search(part, path + step, dumps, seen | {id(part)})):
            return found
        leads_back = True
    return None if leads_back else (path, value)


def _fails(value: Any, dumps: Callable[[Any], object]) -> bool:
    try:
        dumps(value)
    except Exception:
        return True
    return False


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (Mapping, list, tuple)):  # A dataclass pickles all its attributes, as any object does.
        yield from ((trees.label(value, key), part) for key, part in trees.items(value))
    elif isinstance(value, (set, frozenset)):
        yield from _parts(list(value))
    elif isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, types.MethodType):
        yield from ((".__self__", value.__self__), ("", value.__func__))
    elif isinstance(value, types.FunctionType):
        yield from _captured(value)
    elif isinstance(value, type):
        yield from ((f".{name}", part) for name, part in vars(value).items() if not name.startswith("_abc"))
    else:
        yield from ((f".{name}", part) for name, part in _attributes(value).items())
        if not classes.is_named(type(value)) or type(value).__module__ == "__main__":
            yield "", type(value)


def _captured(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    yield from ((f"'s variable {name}", part) for name, part in closure_of(function))
    for name in function.__code__.co_names:
        if name in function.__globals__ and not isinstance(function.__globals__[name], types.ModuleType):
            yield f"'s global {name}", function.__globals__[name]


def _attributes(value: Any) -> dict[str, Any]:
    with contextlib.suppress(Exception):
        if isinstance(state := value.__getstate__(), dict):
            return state
    return fields_of(value)
