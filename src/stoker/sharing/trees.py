"""Arguments and results as trees of containers, and moving their arrays between host and device."""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.transport.tensors import is_tensor


def parts_of(node: Any) -> dict[Any, Any] | None:
    """A container's parts by key, or None for a leaf."""
    if type(node) in (list, tuple) or (isinstance(node, tuple) and hasattr(node, "_make")):
        return dict(enumerate(node))
    if isinstance(node, (dict, UserDict)):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuilt(node: Any, keys: Sequence[Any], parts: Sequence[Any]) -> Any:
    """A container like ``node`` with other parts."""
    if isinstance(node, (list, tuple)):
        return getattr(node, "_make", type(node))(parts)
    result = copy.copy(node)
    put = result.__setitem__ if isinstance(node, (dict, UserDict)) else functools.partial(object.__setattr__, result)
    for key, part in zip(keys, parts, strict=True):
        put(key, part)
    return result


def mapped(function: Callable[[Any], Any], node: Any) -> Any:
    """Containers in which nothing changes are kept."""
    parts = parts_of(node)
    if parts is None:
        return function(node)
    changed = [mapped(function, part) for part in parts.values()]
    unchanged = all(new is old for new, old in zip(changed, parts.values(), strict=True))
    return node if unchanged else rebuilt(node, list(parts), changed)


def to_device(tree: Any, device: Any) -> Any:
    return mapped(lambda leaf: leaf.to(device) if callable(getattr(type(leaf), "to", None)) else leaf, tree)


def copied(tree: Any) -> Any:
    return mapped(_copied_leaf, tree)


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy(order="K")
    return leaf.clone() if is_tensor(leaf) else leaf


def to_host(tree: Any) -> Any:
    return mapped(leaf_to_host, tree)


def leaf_to_host(leaf: Any) -> Any:
    if is_tensor(leaf):
        return leaf if leaf.is_cpu and not leaf.requires_grad else leaf.detach().cpu()
    if isinstance(leaf, getattr(sys.modules.get("jax"), "Array", ())):
        return np.array(leaf)  # Unpickling it would start a backend in the worker.
    return leaf
