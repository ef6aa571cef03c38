"""Join several calls' rows into one call, and divide its result among them again."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.common import trees
from stoker.sharing import arrays
from stoker.transport.tensors import is_tensor

CallArguments = tuple[tuple[Any, ...], dict[str, Any]]

CONSTANTS = (type(None), bool, int, float, str, bytes)


class Signature(NamedTuple):
    """Calls whose keys are equal differ only in their rows, and can be merged."""

    key: tuple[Any, ...]
    rows: int
    listed: bool
    """True if the rows are the items of the first argument, as in ``encode(sentences)``, and not those of arrays."""


class Indivisible(Exception):
    """A part of the result does not have one row for each row of the call."""


class Ambiguous(Exception):
    """A list could be either the rows or a container of them."""


class _Unmergeable(Exception):
    pass


def _has_rows(value: Any) -> bool:
    return (type(value) is np.ndarray or is_tensor(value)) and value.ndim > 0


def _holds_arrays(node: Any) -> bool:
    return _has_rows(node) or any(_holds_arrays(child) for _, child in trees.items(node))


def signature_of(arguments: CallArguments) -> Signature | None:
    """None if the call must run alone."""
    positional, named = arguments
    first = positional[0] if positional else None
    listed = type(first) is list and bool(first) and not any(map(_has_rows, first))
    counts: set[int] = set()
    try:
        key = _key((positional[1:], named) if listed else arguments, counts)
    except _Unmergeable:
        return None
    if listed:
        return None if counts else Signature((list, key), len(positional[0]), True)
    return Signature(key, counts.pop(), False) if len(counts) == 1 and 0 not in counts else None


def _key(node: Any, counts: set[int]) -> tuple[Any, ...]:
    if _has_rows(node):
        counts.add(len(node))
        return type(node), node.dtype, tuple(node.shape[1:])
    if type(node) in CONSTANTS:
        return type(node), node
    if type(node) is list and _holds_arrays(node):
        raise _Unmergeable  # Each may be one row, whose first axis is its tokens or channels.
    if not arrays.is_container(node):
        raise _Unmergeable
    return type(node), tuple((key, _key(part, counts)) for key, part in trees.items(node))


def join(calls: Sequence[CallArguments], signature: Signature) -> CallArguments:
    if signature.listed:
        positional, named = calls[0]
        return ([row for each, _ in calls for row in each[0]], *positional[1:]), named
    joined: CallArguments = _join(calls)
    return joined


def _join(nodes: Sequence[Any], path: str = "") -> Any:
    first = nodes[0]
    if _has_rows(first):
        return np.concatenate(nodes) if type(first) is np.ndarray else sys.modules["torch"].cat(list(nodes))
    return trees.join(_join, nodes, path) if arrays.is_container(first) else first


def divide(result: Any, counts: Sequence[int]) -> list[Any]:
    bounds = [0, *itertools.accumulate(counts)]
    return _divide([slice(*pair) for pair in itertools.pairwise(bounds)], result, "the result")


def _divide(cuts: list[slice], node: Any, path: str) -> list[Any]:
    total = cuts[-1].stop
    if node is None:
        return [None] * len(cuts)
    if type(node) is list and len(node) == total and any(part is not None for part in node):
        if _holds_rows(node, cuts):
            raise Ambiguous
        return [node[cut] for cut in cuts]
    if _has_rows(node) and len(node) == total:
        return [node[cut] for cut in cuts]
    if not arrays.is_container(node):
        raise Indivisible(path)
    if type(node) is list and node and all(part is None for part in node):
        raise Ambiguous
    return trees.split(functools.partial(_divide, cuts), node, len(cuts), path)


def _holds_rows(items: list[Any], cuts: list[slice]) -> bool:
    try:
        for item in items:
            _divide(cuts, item, "")
    except Indivisible:
        return False
    return True
