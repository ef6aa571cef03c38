"""Refer to classes that both processes have but that have no importable name.

Those are local classes, and under a clean start everything in ``__main__``. Sending one back by value
would overwrite the methods of the consumer's own class.
"""

from __future__ import annotations

import functools
import pickle
import sys
import types
import weakref
from typing import Any

_origins: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_found: weakref.WeakValueDictionary[tuple[int, str], type] = weakref.WeakValueDictionary()


def remember_origins(copies: list[tuple[type, int]]) -> None:
    """Record, for classes that arrived by value, the ``id`` of the original in the consumer."""
    _origins.update(copies)


def by_name(module: str, qualname: str) -> Any:
    return functools.reduce(
        lambda holder, name: getattr(holder, name, None), qualname.split("."), sys.modules.get(module)
    )


def is_named(obj: Any) -> bool:
    return obj.__module__ == "builtins" or by_name(obj.__module__, obj.__qualname__) is obj


def reduce_nameless(obj: Any) -> Any:
    if isinstance(obj, type) and not is_named(obj):
        # In a forked worker a class still has the address that it has in the consumer.
        return find_class, (_origins.get(obj, id(obj)), obj.__name__)
    if isinstance(obj, types.FunctionType) and obj.__module__ == "__main__" and "<" not in obj.__qualname__:
        return by_name, ("__main__", obj.__qualname__)
    return NotImplemented


def find_class(identity: int, name: str) -> type:
    if not _origins and (found := _found.get((identity, name))) is not None:
        return found
    pending: list[type] = [object]
    seen: set[int] = set()
    while pending:
        candidate = pending.pop()
        if candidate.__name__ == name and identity in (id(candidate), _origins.get(candidate)):
            _found[identity, name] = candidate
            return candidate
        children: list[type] = type.__subclasses__(candidate)
        fresh = [each for each in children if id(each) not in seen]
        seen.update(map(id, fresh))
        pending += fresh
    raise pickle.UnpicklingError(
        f"The class {name} was defined after the workers started, so only one process has it. "
        "Define it at the top level of a module."
    )
