"""``imap`` reads ahead, and an iterable may refill one buffer. Its first two items show which parts need a copy."""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.common import trees
from stoker.common.digests import digest_of, host_array
from stoker.errors import warn
from stoker.system import files, shm

_MOST_BYTES, _MOST_ENTRIES, _DEPTH, _WATCHED = 32 << 20, 1 << 16, 6, 16
_CONTAINERS = (dict, list, tuple, collections.deque)
_BUFFERS = (np.ndarray, np.void, bytearray, array.array, memoryview)

Plan = dict[Any, "Plan"]
"""A part is copied, and so are its children with these keys."""


class Refilled(ValueError):
    """The items that were read with this one are lost."""


def probe(items: Iterator[Any]) -> tuple[Iterator[Any], list[Any]]:
    """The items, with copies where the second overwrote the first, and the other parts that those two share.

    Nothing else is copied, so a table that all items share costs one comparison, and threads can write to their items.
    """
    head = list(itertools.islice(items, 1))
    if not (parts := _parts(head)):
        return itertools.chain(head, items), []
    saved = {key: _copy(part) for key, part in parts.items()}
    with watching([part for key, part in parts.items() if saved[key] is part]):
        try:
            head += itertools.islice(items, 1)
        except Exception as error:
            items = _raising(error)
    plans: dict[int, Plan | None] = {}
    plan = _plan(head[0], saved, plans)
    again = [part for key, part in _parts(head[1:]).items() if key in parts and plans.get(key) is None]
    shared = [part for part in again[:_WATCHED] if not _workers_may_write(part)]
    rest = itertools.chain(head[1:], items)
    if plan is None:
        return itertools.chain(head[:1], rest), shared
    return itertools.chain([_copied(head[0], plan, saved)], (_copied(each, plan, {}) for each in rest)), shared


@contextlib.contextmanager
def watching(parts: list[Any]) -> Iterator[None]:
    """A list or a dict may only be the iterable's notes, so a change to one is no error."""
    before = [(part, digest_of(part, depth=1)) for part in parts]
    yield
    for part in (part for part, digest in before if digest_of(part, depth=1) != digest):
        message = (
            f"The iterable changed a {type(part).__name__} that it had yielded, and imap reads ahead, so earlier items "
            "changed too. Yield a new one each time, or pass (copy.deepcopy(each) for each in iterable)."
        )
        if not isinstance(part, _CONTAINERS):
            raise Refilled(message)
        warn(message)
        parts[:] = [each for each in parts if each is not part]


def _workers_may_write(part: Any) -> bool:
    view = host_array(part)
    found = None if view is None else files.MappedFiles().find(shm.address_of(view), 1)
    return found is not None and found[0].writable


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


def _children(value: Any) -> list[tuple[Any, Any]]:
    if not isinstance(value, _CONTAINERS) or len(value) > _MOST_ENTRIES:
        return []
    return list(value.items() if isinstance(value, dict) else enumerate(value))


def _is_buffer(value: Any) -> bool:
    return isinstance(value, _BUFFERS) or host_array(value) is not None


def _parts(level: list[Any]) -> dict[int, Any]:
    """What can be refilled, outermost first. Other objects are left alone, since their identity may count."""
    found: dict[int, Any] = {}
    for _ in range(_DEPTH):
        new = {id(each): each for each in level if id(each) not in found}
        found.update((key, each) for key, each in new.items() if isinstance(each, _CONTAINERS) or _is_buffer(each))
        level = [child for each in new.values() for _, child in _children(each)]
    return {key: each for key, each in found.items() if not isinstance(each, tuple)}


def _copy(value: Any) -> Any:
    """A shallow copy, or the value itself if it is too large or of another kind."""
    if isinstance(value, _CONTAINERS):
        return copy.copy(value) if len(value) <= _MOST_ENTRIES and not isinstance(value, tuple) else value
    if not _is_buffer(value) or getattr(value, "nbytes", 0) > _MOST_BYTES:
        return value
    if isinstance(value, memoryview):
        return np.array(value).data
    return value.clone() if hasattr(value, "clone") else copy.copy(value)


def _contents(value: Any) -> Any:
    if isinstance(value, _CONTAINERS):
        return [(key, id(child)) for key, child in _children(value)]
    return (np.asarray(value) if isinstance(value, _BUFFERS) else host_array(value)).tobytes()


def _plan(value: Any, saved: dict[int, Any], plans: dict[int, Plan | None], depth: int = _DEPTH) -> Plan | None:
    """None if nothing in it has changed."""
    if depth and id(value) not in plans:
        plans[id(value)] = None
        old = saved.get(id(value), value)
        inner = {
            key: plan for key, each in _children(old) if (plan := _plan(each, saved, plans, depth - 1)) is not None
        }
        if inner or (old is not value and _contents(old) != _contents(value)):
            plans[id(value)] = inner
    return plans.get(id(value))


def _copied(value: Any, plan: Plan, saved: dict[int, Any]) -> Any:
    value = saved[id(value)] if id(value) in saved else _copy(value)
    if not plan or not (children := _children(value)):
        return value
    copies = [_copied(each, plan[key], saved) if key in plan else each for key, each in children]
    return collections.deque(copies, value.maxlen) if type(value) is collections.deque else trees.rebuild(value, copies)
