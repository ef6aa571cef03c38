"""Make a whole batch in one call for each column, where that gives what reading and stacking the rows would."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from stoker.sources.base import Rows
from stoker.torch import arrow_rows, collate
from stoker.transport import arena, tensors

Gather = Callable[[Rows], Any]
"""It returns None if the rows or the dataset need a closer look, which reading them one by one gives."""

_HARMLESS = (
    *("RESUME", "NOP", "LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_ATTR", "BINARY_SUBSCR", "BINARY_OP"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "MAP_ADD", "SWAP", "ROT_TWO", "RETURN_VALUE"),
)
"""The beginnings of the names of instructions that neither call, branch, nor store outside the frame."""


def gather_for(dataset: Any) -> Gather | None:
    """None unless reading the dataset is known to do nothing but index arrays."""
    if type(dataset) is Subset:
        inner = gather_for(dataset.dataset) if type(dataset.indices) in (list, range, np.ndarray) else None
        return inner and functools.partial(_through, dataset, dataset.dataset, inner)
    if type(dataset) is TensorDataset:
        return functools.partial(_tensors, dataset) if collate.can_gather(dataset.tensors) else None
    if (layout := _layout_of(dataset)) is not None:
        return _Attributes(dataset, layout)
    return arrow_rows.gather_for(dataset)


def rows_of(indices: Any) -> Rows | None:
    if type(indices) is not list or not set(map(type, indices)) <= {int, np.int64}:
        return None
    try:
        return np.array(indices, np.int64) if indices and min(indices) >= 0 else None
    except OverflowError:
        return None


def _through(subset: Subset[Any], dataset: Any, inner: Gather, rows: Rows) -> Any:
    try:
        mapped = rows_of([subset.indices[row] for row in rows.tolist()])
    except IndexError:
        return None
    return None if mapped is None or subset.dataset is not dataset else inner(mapped)


def _tensors(dataset: TensorDataset, rows: Rows) -> Any:
    return _batch(list(dataset.tensors), rows) if collate.can_gather(dataset.tensors) else None


def _batch(columns: list[Any], rows: Rows) -> list[torch.Tensor] | None:
    try:
        return [_take(column, rows) for column in columns]
    except (IndexError, RuntimeError):
        return None


def _take(column: Any, rows: Rows) -> torch.Tensor:
    shape = (len(rows), *column.shape[1:])
    if type(column) is torch.Tensor:
        return torch.index_select(column, 0, torch.from_numpy(rows), out=tensors.empty(shape, column.dtype))
    if rows.max() >= len(column):
        raise IndexError
    return torch.from_numpy(column.take(rows, 0, arena.empty(shape, column.dtype), "clip"))


class _Row(NamedTuple):
    attribute: str


class _Column:
    __slots__ = ("__name",)

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getitem__(self, index: Any) -> _Row:
        if index is not _INDEX:
            raise TypeError
        return _Row(self.__name)


_INDEX = object()


@functools.lru_cache(256)
def _returned_by(code: types.CodeType) -> tuple[Any, tuple[str, ...]] | None:
    """Run a ``__getitem__`` that can do no harm on stand-ins. It gives the result, and the attributes in that."""
    steps = list(dis.get_instructions(code))
    if code.co_argcount != 2 or code.co_freevars or not all(step.opname.startswith(_HARMLESS) for step in steps):
        return None
    if any(step.opname == "BINARY_OP" and step.argrepr != "[]" for step in steps):
        return None
    stand_in = types.SimpleNamespace(**{name: _Column(name) for name in code.co_names})
    try:
        sample = types.FunctionType(code, {})(stand_in, _INDEX)
    except Exception:
        return None
    parts = list(sample.values() if type(sample) is dict else sample if type(sample) in (tuple, list) else [sample])
    if not parts or any(type(part) is not _Row for part in parts):
        return None
    names = tuple(part.attribute for part in parts)
    keys_are_plain = type(sample) is not dict or all(type(key) is str for key in sample)
    return (sample, names) if set(names) == set(code.co_names) and keys_are_plain else None


def _layout_of(dataset: Any) -> tuple[Any, tuple[str, ...]] | None:
    """For a dataset whose ``__getitem__`` is like ``return self.x[i], self.y[i]``."""
    kind: Any = type(dataset)
    read = getattr(kind, "__getitem__", None)
    if type(read) is not types.FunctionType or (layout := _returned_by(read.__code__)) is None:
        return None
    if kind.__getattribute__ is not object.__getattribute__ or hasattr(dataset, "__getitems__"):
        return None
    fields = getattr(dataset, "__dict__", {})
    return layout if all(not hasattr(kind, name) and _is_column(fields.get(name)) for name in layout[1]) else None


def _is_column(value: Any) -> bool:
    """Stacking rows that are laid out in another way may keep that layout."""
    if type(value) is np.ndarray:
        return (
            value.dtype in collate.ARRAY_DTYPES and value.ndim > 0 and value.flags.c_contiguous and value.flags.aligned
        )
    return collate.can_gather([value]) and value.ndim > 0 and (value.ndim < 4 or value.is_contiguous())


class _Attributes:
    """It looks the attributes up for each batch, since the trainer may set them."""

    def __init__(self, dataset: Any, layout: tuple[Any, tuple[str, ...]]) -> None:
        self._dataset = dataset
        self._sample, self._names = layout

    def __call__(self, rows: Rows) -> Any:
        columns = list(map(vars(self._dataset).get, self._names))
        if not all(map(_is_column, columns)) or (batch := _batch(columns, rows)) is None:
            return None
        if type(self._sample) is dict:
            return dict(zip(self._sample, batch, strict=True))
        return batch[0] if type(self._sample) is _Row else batch
