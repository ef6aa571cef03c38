"""Nested batches: what counts as a container, and how one is opened and made again.

=====================  ============  ===========================================================================
container              keys          how it is made again with other children
=====================  ============  ===========================================================================
dict, ``UserDict``     its keys      a shallow copy, so a subclass keeps its attributes
any other mapping      its keys      its type is called with a dict; a plain dict if it refuses one
named tuple            positions     ``_make``; its constructor if it lacks that, or has other attributes
any other list, tuple  positions     its type is called with a list; a plain list or tuple if it refuses one
dataclass              field names   a shallow copy, even if it is frozen; ``__post_init__`` does not run
``TensorDict``         its keys      only by its own methods, which keep its batch size
=====================  ============  ===========================================================================

An object that fits several rows follows the first. Everything else is a leaf: arrays, strings, sets and None too.
``join`` and ``split`` work on one level and call back for the next, so the caller decides where to stop.
"""

from __future__ import annotations

import copy
import dataclasses
import operator
import sys
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_DATACLASS = "__dataclass_fields__"
_ITEMS_MEASURED = 64
_DEPTH_MEASURED = 6


def is_container(node: Any) -> bool:
    return isinstance(node, (dict, list, tuple)) or hasattr(type(node), _DATACLASS) or isinstance(node, Mapping)


def is_tensordict(node: Any) -> bool:
    return type(node) is getattr(sys.modules.get("tensordict"), "TensorDict", None)


def is_tensor_collection(node: Any) -> bool:
    """A ``TensorDict`` or one of its kin, such as a lazy stack or a tensorclass."""
    check = getattr(sys.modules.get("tensordict"), "is_tensor_collection", None)
    return check is not None and bool(check(node))


def items(node: Any) -> Iterable[tuple[Any, Any]]:
    """A container's keys and children. A leaf has none."""
    if isinstance(node, (list, tuple)):
        return enumerate(node)
    if isinstance(node, (dict, Mapping)):
        return node.items()
    fields = dataclasses.fields(node) if hasattr(type(node), _DATACLASS) else ()
    return [(field.name, getattr(node, field.name)) for field in fields]


def label(node: Any, key: Any) -> str:
    """How Python spells the step from a container to a child: ``['x']``, ``[0]`` or ``.x``."""
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return f".{node._fields[key]}"
    return f"[{key!r}]" if isinstance(node, (dict, list, tuple, Mapping)) else f".{key}"


def rebuild(model: Any, children: list[Any]) -> Any:
    """A container like ``model`` that holds ``children``, which are in the order of ``items(model)``."""
    kind = type(model)
    if kind is dict:
        return dict(zip(model, children))  # noqa: B905  # A keyword doubles the cost of zip.
    if isinstance(model, (list, tuple)):
        try:
            if kind in (list, tuple) or not hasattr(kind, "_fields"):
                return kind(children)
            is_plain = hasattr(kind, "_make") and not getattr(model, "__dict__", None)
            return kind._make(children) if is_plain else kind(*children)
        except TypeError:  # torch.Size holds only integers.
            return tuple(children) if isinstance(model, tuple) else children
    if not isinstance(model, Mapping):
        return _with_fields(model, {name: child for (name, _), child in zip(items(model), children, strict=True)})
    plain = dict(zip(model, children, strict=True))
    if isinstance(model, (dict, UserDict)):
        clone = copy.copy(model)
        for key, child in plain.items():  # Counter.update would add.
            clone[key] = child
        return clone
    try:
        return kind(plain)
    except TypeError:
        return plain


def _with_fields(model: Any, fields: dict[str, Any]) -> Any:
    clone = copy.copy(model)
    for name, value in fields.items():
        object.__setattr__(clone, name, value)
    return clone


def map_leaves(function: Callable[[Any], Any], tree: Any, opens: Callable[[Any], bool] = is_container) -> Any:
    """The same nesting, with each leaf replaced by ``function(leaf)``. A container in which none changes is kept."""
    if type(tree) is np.ndarray or not opens(tree):
        return function(tree)
    if is_tensordict(tree):
        return tree.apply(function, device=None)
    old = [child for _, child in items(tree)]
    new = [map_leaves(function, child, opens) for child in old]
    return tree if all(map(operator.is_, new, old)) else rebuild(tree, new)


def join(function: Callable[[Sequence[Any], str], Any], nodes: Sequence[Any], path: str = "") -> Any:
    """One container like the first of ``nodes``. Its child is ``function(that child of every node, its path)``."""
    first = nodes[0]
    if not isinstance(first, (dict, list, tuple, Mapping)):
        names = [field.name for field in dataclasses.fields(first)]
        fields = {name: function([getattr(node, name) for node in nodes], f"{path}.{name}") for name in names}
        return _with_fields(first, fields)
    if len(set(map(len, nodes))) > 1:
        raise ValueError("The samples of a batch must have the same structure.")
    if isinstance(first, (list, tuple)):
        children = [function(column, f"{path}[{at}]") for at, column in enumerate(zip(*nodes, strict=True))]
    else:
        children = [function([node[key] for node in nodes], f"{path}[{key!r}]") for key in first]
    return rebuild(first, children)


def split(function: Callable[[Any, str], Sequence[Any]], node: Any, count: int, path: str = "") -> list[Any]:
    """The reverse of ``join``: ``count`` containers like ``node``, with the parts of ``function(child, its path)``."""
    columns = [function(child, path + label(node, key)) for key, child in items(node)]
    return [rebuild(node, [column[at] for column in columns]) for at in range(count)]


def size_of(tree: Any, depth: int = 0) -> int:
    """An estimate of the bytes in its arrays and strings, also those that other objects hold as attributes."""
    if isinstance(tree, (bytes, str)):
        return len(tree)
    try:
        return int(tree.nbytes)
    except Exception:
        if depth > _DEPTH_MEASURED:
            return 0
    if isinstance(tree, (list, tuple)):
        start = tree[:_ITEMS_MEASURED]  # It stands for the rest, and runs no ``__iter__`` of a subclass's.
        return sum([size_of(child, depth + 1) for child in start]) * len(tree) // max(1, len(start))
    if isinstance(tree, (dict, Mapping)):
        return sum([size_of(child, depth + 1) for child in tree.values()])
    return size_of(vars(tree), depth + 1) if hasattr(tree, "__dict__") else 0
