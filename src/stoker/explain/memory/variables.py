"""Look through a program's variables: to name its arrays, and to measure the autograd graphs that they keep."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from stoker.common.objects import attributes_of, container_type, items_of, subscript
from stoker.common.torch_internals import MODULE_REGISTRIES, storage_of
from stoker.explain.memory.jax_arrays import ARRAY_CLASS
from stoker.explain.memory.ledger import HOST, ArrayLedger

_WIDTH, _DEPTH, _MOST_VISITS, _MOST_NODES = 32, 5, 4000, 50_000
_SMALLEST_NUMPY = 1 << 16
_OPAQUE = (ModuleType, type, FunctionType, str, bytes, int, float, type(None))
_IMPLIED = tuple(f".{name}" for name in MODULE_REGISTRIES)


def name_arrays(variables: dict[str, Any], ledger: ArrayLedger, *, adopt: bool, rename: bool = False) -> None:
    """NumPy tells of no new array, so with ``adopt`` those found here are entered as the current line's."""
    tensor, ndarray, named = _class("torch", "Tensor"), _class("numpy", "ndarray"), set()
    for path, owner in arrays_in(variables):
        if issubclass(type(owner), tensor):
            owner = storage_of(owner)
        elif issubclass(type(owner), ndarray):
            owner = owner.base if issubclass(type(owner.base), ndarray) else owner
            if adopt and ledger.find(owner) is None:
                _adopt(owner, ledger)
        block = ledger.find(owner)
        if block is not None and (
            not block.name or (rename and (block.serial not in named or len(path) < len(block.name)))
        ):
            block.name = path
            named.add(block.serial)


def graphs(variables: dict[str, Any]) -> dict[str, tuple[int, Any]]:
    """For each variable that keeps autograd nodes alive: how many, and one that it holds directly."""
    tensor, found = _class("torch", "Tensor"), {}
    for name, value in variables.items():
        leaves = (leaf for _, leaf in arrays_in({name: value}) if issubclass(type(leaf), tensor))
        if roots := [node for leaf in leaves if (node := leaf.grad_fn) is not None]:
            found[name] = _count_nodes(roots), roots[0]
    return found


def _count_nodes(roots: list[Any]) -> int:
    seen, waiting = set(roots), list(roots)
    while waiting and len(seen) < _MOST_NODES:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                waiting.append(node)
    return len(seen)


def _adopt(array: Any, ledger: ArrayLedger) -> None:
    if array.flags.owndata and array.nbytes >= _SMALLEST_NUMPY and array.ctypes.data not in ledger.host_addresses:
        ledger.host_addresses[array.ctypes.data] = array
        ledger.add(array, array.nbytes, HOST, f"numpy.{array.dtype}", array.shape)


def _class(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, ())


def arrays_in(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Shortest paths first. No property, ``__getattr__`` or iterator of the user's is run."""
    arrays = (_class("torch", "Tensor"), _class("numpy", "ndarray"), _class(*ARRAY_CLASS))
    waiting = deque((name, value, 0) for name, value in variables.items())
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_VISITS:
        path, value, depth = waiting.popleft()
        if issubclass(type(value), arrays):
            yield path, value
            continue
        if id(value) in seen or issubclass(type(value), _OPAQUE):
            continue
        seen.add(id(value))
        if path.endswith(_IMPLIED) and issubclass(type(value), dict):
            waiting.extend((f"{path.rpartition('.')[0]}.{key}", part, depth) for key, part in list(dict.items(value)))
        elif depth < _DEPTH:
            with contextlib.suppress(IndexError, RuntimeError):  # Another thread may be changing it.
                waiting.extend((path + step, part, depth + 1) for step, part in _parts(value))


def _parts(value: Any) -> list[tuple[str, Any]]:
    """The last parts of a long container, which are the newest."""
    if container_type(value):
        return [(subscript(key), part) for key, part in items_of(value, _WIDTH, last=True)]
    return [(f".{name}", part) for name, part in list(attributes_of(value).items())[: 4 * _WIDTH]]
