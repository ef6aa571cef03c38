"""Keep an iterable's items as they were when it gave them: ``imap`` reads ahead, and it may refill one buffer."""

from __future__ import annotations

import array
import collections
import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.common import trees
from stoker.common.digests import digest_of
from stoker.engine.objects.states import ATOMS

_MOST_BYTES, _MOST_ENTRIES = 32 << 20, 1 << 16
"""Anything larger is rather a table that all items share, and a copy for each would not fit in memory."""
_STORED: tuple[Any, ...] = ([], (), set(), {}, {}.values(), {}.items(), range(0))
_STORED_ITERATORS = frozenset(type(iter(each)) for each in _STORED)
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, collections.Counter)
_DEPTH = 8
_WATCHED_ITEMS, _WATCHED_PARTS = 32, 8


class Refilled(ValueError):
    """The items that were read with this one are lost."""


def of(items: Iterator[Any]) -> Iterator[Any]:
    return items if type(items) in _STORED_ITERATORS else _snapshots(items)


def _snapshots(items: Iterator[Any]) -> Iterator[Any]:
    """Parts that are not copied are watched, in the first items and then now and again."""
    watched: list[tuple[Any, int]] = []
    for count, item in enumerate(items):
        shared: list[Any] = []
        kept = item if type(item) in ATOMS else _snapshot(item, shared, _DEPTH)
        for part, digest in watched:
            if any(each is part for each in shared) and digest_of(part) != digest:
                raise Refilled(
                    f"The iterable refills one {type(part).__name__}, and imap reads ahead, so earlier items were "
                    "overwritten. Yield a new object each time, or pass (copy.deepcopy(each) for each in iterable)."
                )
        yield kept
        is_due = shared and (count < _WATCHED_ITEMS or not count % _WATCHED_ITEMS**2)
        watched = [(part, digest_of(part)) for part in shared[:_WATCHED_PARTS]] if is_due else []


def _snapshot(value: Any, shared: list[Any], depth: int) -> Any:
    """Objects of other classes stay as they are, since their identity may count, and are added to ``shared``."""
    kind = type(value)
    if depth and kind in (dict, list, tuple, collections.deque, *_MAPPINGS) and len(value) <= _MOST_ENTRIES:
        parts = value.values() if issubclass(kind, dict) else value
        if ATOMS.issuperset(map(type, parts)):
            return value if kind is tuple else value.copy()
        parts = [each if type(each) in ATOMS else _snapshot(each, shared, depth - 1) for each in parts]
        return kind(parts, value.maxlen) if kind is collections.deque else trees.rebuild(value, parts)
    if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES:
        return value.copy("K")
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return trees.rebuild(value, list(_snapshot(tuple(value), shared, depth)))
    if kind in (bytearray, array.array) or (kind is set and len(value) <= _MOST_ENTRIES):
        return copy.copy(value)
    if kind is memoryview:
        return np.array(value).data
    torch = sys.modules.get("torch")
    is_dense = torch is not None and kind is torch.Tensor and value.layout is torch.strided and not value.is_nested
    if is_dense and not value.requires_grad and value.nbytes <= _MOST_BYTES:
        return value.clone()
    shared.append(value)
    return value
