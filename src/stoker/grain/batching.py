"""Grain's default batch function, quicker and stacking into recycled memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from grain.multiprocessing import SharedMemoryArray

from stoker.common import exact
from stoker.grain import internals
from stoker.loader.collate import stack_alike

_ARRAYS = {np.ndarray, np.memmap, SharedMemoryArray}
_PLAIN_KINDS = "biufc"


def make_batch(values: Sequence[Any]) -> Any:
    return internals.map_structure(_stack, *values)


def make_batch_or_explain(values: Sequence[Any]) -> Any:
    """For a dataset. Grain's error lists the structure of each element."""
    try:
        return make_batch(values)
    except ValueError:
        pass
    return internals.stock_batch(values)


def _stack(*leaves: Any) -> Any:
    """``np.stack``, which costs a microsecond or two for each leaf however small."""
    first, types = leaves[0], set(map(type, leaves))
    batch = None
    if types <= _ARRAYS:
        if first.dtype.kind in _PLAIN_KINDS and first.dtype.isnative:
            batch = stack_alike(leaves)
    elif len(types) == 1 and (type(first) in (bool, int, float, str, bytes) or isinstance(first, np.number)):
        batch = np.array(leaves)
        if type(first) is int and batch.dtype.kind != "i":  # Past 63 bits, the two promote differently.
            batch = None
    elif len(leaves) == 1 and exact.is_masked(first):  # Grain keeps the mask only in a batch of one.
        return np.expand_dims(first, 0)
    return np.stack(leaves) if batch is None else batch
