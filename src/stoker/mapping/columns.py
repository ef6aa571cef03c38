"""Turn what a function returned into Arrow columns. ``features.py`` extends this with the features of ``datasets``."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.errors import add_note
from stoker.mapping import unify
from stoker.mapping.storable import storable
from stoker.transport.tensors import is_tensor

ROW = "__stoker_row__"
"""Under ``sort_by``, each row's place in the input, until the order is restored."""
AS_JSON = "__stoker_json__"
"""Before a column's name: the same values as JSON, in case the first rows make it a JSON column."""
NOTHING = "__stoker_nothing__"
"""Nulls for rows whose result was an empty dict: a table without columns has no rows."""
VALUE = "value"
"""The column of results that are no dicts."""
BARE = "__stoker_bare__"
"""That column's name until it is stored, and the key in a schema's metadata that marks it."""
ARROW = (pa.Array, pa.ChunkedArray)
KEPT = object()
"""In a single row's result: this column is as it was."""


class TypedTable(NamedTuple):
    table: pa.Table
    features: dict[str, Any]
    """The features that say more than their Arrow type, such as images and class labels."""
    retyped: set[str]
    """Columns of the input that now have another type."""


class ColumnTypes:
    """Chooses the types of results as pyarrow infers them."""

    cure = "name the type with features="
    """For a column whose values have no common type."""
    uses_json = False
    is_plain = True
    """True for a sequence's results: one that is no dict is a row too, and so is a dict without columns."""

    def of_table(self, result: Any) -> TypedTable:
        raise NotImplementedError

    def of_columns(self, columns: Mapping[str, Any], *, head: bool) -> TypedTable:
        """``head`` is true of the rows that ``datasets`` would infer the types from."""
        arrays = {}
        for name, values in columns.items():
            with converting(VALUE if name == BARE else name):
                arrays[name] = values if isinstance(values, ARROW) else _array(values)
        if BARE not in arrays:
            return TypedTable(pa.table(arrays), {}, set())
        if VALUE in arrays:
            raise TypeError("The function returned dicts for some rows and other values for others. Return one kind.")
        return TypedTable(pa.table({VALUE: arrays.pop(BARE), **arrays}), {VALUE: BARE}, set())

    def describe(self, schema: pa.Schema, features: dict[str, Any]) -> pa.Schema:
        """The schema to store."""
        return schema.with_metadata({BARE: ""}) if features else schema

    def features_of(self, schema: pa.Schema) -> dict[str, Any]:
        return {VALUE: BARE} if BARE.encode() in (schema.metadata or {}) else {}

    def empty_schema(self) -> pa.Schema:
        return pa.schema([])

    def old_type(self, name: str) -> pa.DataType | None:
        return None

    def cast(self, name: str, array: Any, kind: pa.DataType, *, old: bool = False) -> Any:
        """``old`` says that ``kind`` is the column's type in the input."""
        return unify.conform(array, kind)


@contextlib.contextmanager
def converting(name: str) -> Iterator[None]:
    """Name the column in any error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OverflowError) and "too large to convert" in str(error):
            raise OverflowError(
                f"Column {name!r} has an integer that int64 does not hold. Return np.uint64(value) in every row if "
                "all are from 0 to 2**64 - 1, and otherwise a string."
            ) from None
        add_note(error, f"It was converting column {name!r}.")
        raise


def as_numpy(values: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    if is_tensor(values):
        tensor = values.detach().cpu()
        return (tensor.float() if tensor.dtype == sys.modules["torch"].bfloat16 else tensor).numpy(force=True)
    jax = sys.modules.get("jax")
    return np.asarray(values) if jax is not None and isinstance(values, jax.Array) else values


def _array(values: Any) -> pa.Array:
    values = as_numpy(values)
    if not isinstance(values, np.ndarray) or values.dtype.hasobject:
        return pa.array(storable([_plain(value) for value in values]))
    array = pa.array(values.flatten())  # A copy: the function may fill the same buffer again.
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(int(np.prod(values.shape[:axis])) + 1) * values.shape[axis]
        array = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array)
    return array


def _plain(value: Any) -> Any:
    """pyarrow takes arrays of one dimension only."""
    if type(value) in (int, float, str, bool, bytes):
        return value
    value = as_numpy(value)
    if isinstance(value, np.ndarray) and value.ndim < 2:
        return value[()] if value.ndim == 0 else value
    if isinstance(value, (list, tuple, np.ndarray)):
        return [_plain(item) for item in value]
    return {name: _plain(item) for name, item in value.items()} if isinstance(value, Mapping) else value
