"""Pickle many similar elements column by column. A small array costs ten times less as a row of a large one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.transport import arena

_FEWEST = 4
_WIDEST = 16
"""A longer list is data rather than structure."""
_dtype_of, _shape_of = operator.attrgetter("dtype"), operator.attrgetter("shape")


class _Call:
    """Unpickles as its result."""

    def __init__(self, function: Callable[..., list[Any]], *arguments: Any) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> Any:
        return self._reduced


def pack(values: Sequence[Any]) -> Any:
    """Something that unpickles as a sequence of equal values, which share no memory with each other."""
    kinds = set(map(type, values))
    if len(values) < _FEWEST or len(kinds) > 1:
        return values
    kind, first = kinds.pop(), values[0]
    if kind is np.ndarray:
        return _pack_arrays(values)
    if kind is dict and set(map(type, first)) == {str} and len(set(map(tuple, values))) == 1:
        return _Call(_dicts, tuple(first), [pack(column) for column in zip(*map(dict.values, values), strict=True)])
    if kind in (tuple, list) and 0 < len(first) <= _WIDEST and len(set(map(len, values))) == 1:
        return _Call(_sequences, kind, [pack(column) for column in zip(*values, strict=True)])
    if isinstance(first, np.generic) and first.dtype.kind in "biufc" and first.dtype.type is kind:
        return _Call(list, np.array(values, first.dtype))
    return values


def _pack_arrays(arrays: Sequence[NDArray[Any]]) -> Any:
    dtype, shapes = arrays[0].dtype, set(map(_shape_of, arrays))
    if dtype.kind not in "biufc" or len(set(map(_dtype_of, arrays))) > 1:
        return arrays
    if () in shapes or len({shape[1:] for shape in shapes}) > 1:
        return arrays
    if max(shapes)[0] * dtype.itemsize * int(np.prod(max(shapes)[1:])) >= arena.SMALL:
        return arrays  # These travel without a copy.
    return _Call(_pieces, np.concatenate(arrays, dtype=dtype), list(itertools.accumulate(map(len, arrays), initial=0)))


def _dicts(keys: tuple[str, ...], columns: list[Sequence[Any]]) -> list[Any]:
    return list(map(dict, map(zip, itertools.repeat(keys), zip(*columns, strict=True))))


def _sequences(kind: Any, columns: list[Sequence[Any]]) -> list[Any]:
    return list(map(kind, zip(*columns, strict=True)))


def _pieces(joined: NDArray[Any], bounds: list[int]) -> list[Any]:
    """Copies, so that keeping one element does not keep its neighbours."""
    return [joined[start:stop].copy() for start, stop in itertools.pairwise(bounds)]
