"""Pickle a job's JAX arrays so that workers share their memory and can still be forked.

Making an array starts a backend, which does not survive a fork. So the template unpickles the job with
NumPy arrays in their place, only to import what it needs, and each worker unpickles it again.
"""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_postponed: contextvars.ContextVar[list[None] | None] = contextvars.ContextVar("postponed", default=None)


def is_array(obj: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and str(type(obj).__module__).startswith("jax") and isinstance(obj, jax.Array)


def reduce(array: Any) -> Any:
    if not isinstance(array.dtype, np.dtype):  # A random key.
        return _load, (pickle.dumps(array),)
    # As bytes: NumPy cannot export a buffer of bfloat16, and would copy it into the pickle.
    memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return _make, (memory, array.shape, array.dtype, array.weak_type)


@contextlib.contextmanager
def postponed() -> Iterator[list[None]]:
    """Meanwhile no array is made. The list gets an item for each that would have been."""
    missed: list[None] = []
    token = _postponed.set(missed)
    try:
        yield missed
    finally:
        _postponed.reset(token)


def _is_postponed() -> bool:
    importlib.import_module("jax")
    if (missed := _postponed.get()) is not None:
        missed.append(None)
    return missed is not None


def _load(data: bytes) -> Any:
    return None if _is_postponed() else pickle.loads(data)


def _make(memory: NDArray[np.uint8], shape: tuple[int, ...], dtype: Any, weak_type: bool) -> Any:
    host = memory.view(dtype).reshape(shape)
    if _is_postponed():
        return host
    array = sys.modules["jax"].device_put(host)  # On the CPU it takes aligned memory as it is.
    if weak_type:
        array.aval = array.aval.update(weak_type=True)
    return array
