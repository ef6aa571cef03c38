"""Make a whole batch in one call for each column, where that gives what reading and stacking the rows would."""

from __future__ import annotations

import dis
import functools
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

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
    *("POP_JUMP", "JUMP_FORWARD", "NOT_TAKEN", "IS_OP", "TO_BOOL", "LOAD_METHOD", "PUSH_NULL", "PRECALL", "CALL"),
)
"""The beginnings of the names of instructions that reach nothing but the arguments, and store only in the frame."""


def gather_for(dataset: Any) -> Gather | None:
    """None unless reading the dataset is known to do nothing but index arrays."""
    if type(dataset) is Subset:
        inner = gather_for(dataset.dataset) if type(dataset.indices) in (list, range, np.ndarray) else None
        return inner and functools.partial(_through, dataset, dataset.dataset, inner)
    if type(dataset) is TensorDataset:
        return functools.partial(_tensors, dataset, dataset.tensors) if collate.can_gather(dataset.tensors) else None
    if (layout := _layout_of(dataset)) is not None:
        return _Attributes(dataset, layout)
    return arrow_rows.gather_for(dataset)


def has_hooks(dataset: Any) -> bool:
    """Whether it has an attribute that is None, such as a transform, which the trainer may set to code of its own."""
    if type(dataset) is Subset:
        return has_hooks(dataset.dataset)
    return (layout := _layout_of(dataset)) is not None and bool(layout.unset)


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


def _tensors(dataset: TensorDataset, columns: Any, rows: Rows) -> Any:
    return _batch(columns, rows) if dataset.tensors is columns else None


def _batch(columns: Sequence[Any], rows: Rows) -> list[torch.Tensor] | None:
    try:
        index = torch.from_numpy(rows)
        return [_take(each, rows) if type(each) is np.ndarray else _select(each, index, len(rows)) for each in columns]
    except (IndexError, RuntimeError, ZeroDivisionError):
        return None


def _select(column: torch.Tensor, index: torch.Tensor, count: int) -> torch.Tensor:
    shape = column.shape
    if column.nbytes // shape[0] * count < (arena.SMALL if arena.is_installed() else arena.LARGE):
        return column.index_select(0, index)  # Finding it a place would take longer.
    return torch.index_select(column, 0, index, out=tensors.empty((count, *shape[1:]), column.dtype))


def _take(column: Any, rows: Rows) -> torch.Tensor:
    if rows.max() >= len(column):
        raise IndexError
    return torch.from_numpy(column.take(rows, 0, arena.empty((len(rows), *column.shape[1:]), column.dtype), "clip"))


class _StandIn:
    """For an attribute, a row of one, or the index. Whatever depends on its value fails."""

    __slots__ = ("attribute", "is_row")

    def __init__(self, attribute: str, *, is_row: bool) -> None:
        self.attribute, self.is_row = attribute, is_row

    def __getitem__(self, index: Any) -> _StandIn:
        if index is not _INDEX or self.is_row:
            raise TypeError
        return _StandIn(self.attribute, is_row=True)

    def __bool__(self) -> NoReturn:
        raise TypeError


_INDEX = _StandIn("", is_row=True)


class _Layout(NamedTuple):
    sample: Any
    """A stand-in, or a tuple, a list or a dict of them."""
    columns: tuple[str, ...]
    unset: frozenset[str]
    """The attributes that must be None, such as a transform."""


@functools.lru_cache(256)
def _layout_in(code: types.CodeType, unset: frozenset[str]) -> _Layout | None:
    """Run a ``__getitem__`` that can do no harm on stand-ins."""
    if code.co_argcount != 2 or code.co_freevars or not all(map(_is_harmless, dis.get_instructions(code))):
        return None
    fields = {name: None if name in unset else _StandIn(name, is_row=False) for name in code.co_names}
    try:
        sample = types.FunctionType(code, {})(types.SimpleNamespace(**fields), _INDEX)
    except Exception:
        return None
    parts = list(sample.values() if type(sample) is dict else sample if type(sample) in (tuple, list) else [sample])
    if not parts or not all(type(part) is _StandIn and part.is_row for part in parts):
        return None
    columns = tuple(part.attribute for part in parts)
    keys_are_plain = type(sample) is not dict or all(type(key) is str for key in sample)
    return _Layout(sample, columns, unset) if {*columns, *unset} == set(code.co_names) and keys_are_plain else None


def _is_harmless(step: dis.Instruction) -> bool:
    if step.opname == "BINARY_OP":
        return step.argrepr == "[]"
    return step.opname.startswith(_HARMLESS) and ("JUMP" not in step.opname or step.argval > step.offset)


def _layout_of(dataset: Any) -> _Layout | None:
    """For a dataset whose ``__getitem__`` comes to no more than ``return self.x[i], self.y[i]``."""
    kind: Any = type(dataset)
    read = inspect.getattr_static(kind, "__getitem__", None)
    if type(read) is not types.FunctionType or kind.__getattribute__ is not object.__getattribute__:
        return None
    fields, names = getattr(dataset, "__dict__", {}), read.__code__.co_names
    if not all(name in fields and getattr(kind, name, None) is None for name in names):
        return None
    layout = _layout_in(read.__code__, frozenset(name for name in names if fields[name] is None))
    if layout is None or hasattr(dataset, "__getitems__"):
        return None
    return layout if all(_is_column(fields[name]) for name in layout.columns) else None


def _is_column(value: Any) -> bool:
    """Stacking rows that are laid out in another way may keep that layout."""
    if type(value) is np.ndarray:
        return value.dtype in collate.ARRAY_DTYPES and value.ndim > 0 and value.flags.c_contiguous and value.size > 0
    return collate.can_gather([value]) and value.ndim > 0 and (value.ndim < 4 or value.is_contiguous())


class _Attributes:
    """It looks the attributes up for each batch, since the trainer may set them."""

    def __init__(self, dataset: Any, layout: _Layout) -> None:
        self._dataset = dataset
        self._layout = layout
        self._checked = list(map(vars(dataset).get, layout.columns))

    def __call__(self, rows: Rows) -> Any:
        (sample, names, unset), field = self._layout, vars(self._dataset).get
        columns = list(map(field, names))
        if unset and any(field(name) is not None for name in unset):
            return None
        if not all(map(operator.is_, columns, self._checked)):
            if not all(map(_is_column, columns)):
                return None
            self._checked = columns
        if (batch := _batch(columns, rows)) is None:
            return None
        if type(sample) is dict:
            return dict(zip(sample, batch, strict=True))
        return batch[0] if type(sample) is _StandIn else batch
