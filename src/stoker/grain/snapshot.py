"""``copy.deepcopy`` of a pipeline's element, with short cuts for the types that elements are mostly made of."""

from __future__ import annotations

import copy
import sys
from typing import Any

import numpy as np
from grain.multiprocessing import SharedMemoryArray

from stoker.grain import shared_arrays
from stoker.transport import arena

_ARRAYS = frozenset({np.ndarray, np.memmap})
_UNCHANGING = frozenset({type(None), bool, int, float, str, bytes})


def snapshot(value: Any) -> Any:
    """A copy that the pipeline cannot change while it makes the next element: it may reuse one buffer for all."""
    kind = type(value)
    if kind is dict:
        return dict(zip(value, map(snapshot, value.values())))  # noqa: B905  # A keyword doubles the cost of zip.
    if kind in _UNCHANGING:
        return value
    if kind in _ARRAYS and not value.dtype.hasobject:
        if value.nbytes < arena.SMALL or value.flags.fnc:
            return np.array(value)
        duplicate = arena.empty(value.shape, value.dtype)
        duplicate[...] = value
        return duplicate
    if kind is SharedMemoryArray and not value.dtype.hasobject:
        return shared_arrays.as_shared(snapshot(value.view(np.ndarray)))
    if kind is list or kind is tuple:
        return kind(value if _UNCHANGING.issuperset(map(type, value)) else map(snapshot, value))
    if isinstance(value, (np.number, np.bool_)) or kind.__module__.startswith("jax"):
        return value
    if (torch := sys.modules.get("torch")) is not None and kind is torch.Tensor:
        return value.clone()  # A deep copy of a row would take its whole storage along.
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # The transport names the part that cannot be pickled.
