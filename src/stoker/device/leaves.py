"""Which parts of a batch belong on a device."""

from __future__ import annotations

import inspect
import sys
from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.common import trees
from stoker.transport.tensors import is_tensor


def map_arrays(function: Callable[[Any], Any], batch: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """Call ``function`` on each tensor and array of numbers, and ``other`` on each object that moves itself."""

    def opens(node: Any) -> bool:
        if not trees.is_container(node) or is_packed(node) or trees.is_tensor_collection(node):
            return False
        return other is None or isinstance(node, (dict, list, tuple, UserDict)) or not moves_itself(node)

    def visit(leaf: Any) -> Any:
        if _is_numeric(leaf):
            return function(leaf)
        if is_packed(leaf):
            return leaf._make(part if part is None or part is leaf.batch_sizes else function(part) for part in leaf)
        if trees.is_tensor_collection(leaf):
            return leaf.apply(function, device=None)
        return other(leaf) if other is not None and moves_itself(leaf) else leaf

    return trees.map_leaves(visit, batch, opens)


def is_packed(node: Any) -> bool:
    """A ``PackedSequence`` is a named tuple, but its ``batch_sizes`` must stay on the CPU."""
    return isinstance(node, getattr(sys.modules.get("torch.nn.utils.rnn"), "PackedSequence", ()))


def move_object(leaf: Any, device: Any, *, is_pinned: bool = False) -> Any:
    """Some move themselves in place, and return nothing."""
    need_not_wait = is_pinned and inspect.ismethod(leaf.to) and "non_blocking" in inspect.signature(leaf.to).parameters
    moved = leaf.to(device, non_blocking=True) if need_not_wait else leaf.to(device)
    return leaf if moved is None else moved


def moves_itself(node: Any) -> bool:
    return callable(getattr(type(node), "to", None))


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "biufc" or leaf.dtype.name == "bfloat16"
    return is_tensor(leaf)
