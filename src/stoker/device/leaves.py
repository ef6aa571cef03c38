"""Which parts of a batch belong on a device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.common import trees
from stoker.transport.tensors import is_tensor


def map_arrays(function: Callable[[Any], Any], batch: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """Call ``function`` on each tensor and array of numbers, and ``other`` on each object that has a ``to``."""
    packed = getattr(sys.modules.get("torch.nn.utils.rnn"), "PackedSequence", ())

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, packed):  # Its batch_sizes must stay on the CPU.
            return leaf._make(part if part is None or part is leaf.batch_sizes else function(part) for part in leaf)
        if _is_numeric(leaf):
            return function(leaf)
        return other(leaf) if other is not None and callable(getattr(type(leaf), "to", None)) else leaf

    return trees.map_leaves(visit, batch, lambda node: trees.is_container(node) and not isinstance(node, packed))


def move_object(leaf: Any, device: Any) -> Any:
    """Some move themselves in place, and return nothing."""
    return leaf if (moved := leaf.to(device)) is None else moved


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind in "biufc" or leaf.dtype.name == "bfloat16"
    return is_tensor(leaf)
