"""Find the type that holds the values of two Arrow types, at any depth, and convert to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from stoker.common import exact

CAST_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)


class NoCommonType(Exception):
    pass


def is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind))


def within(kind: pa.DataType) -> Iterator[pa.DataType]:
    """The type itself and all that it nests."""
    yield kind
    for number in range(kind.num_fields):
        yield from within(kind.field(number).type)


def has_json(kind: pa.DataType) -> bool:
    return any(map(is_json, within(kind)))


def common(one: pa.DataType, other: pa.DataType, *, json: bool = False, add_fields: bool = True) -> pa.DataType:
    """With ``json``, what has no common type becomes JSON. Without ``add_fields``, structs need the same keys."""
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    if is_list(one) and is_list(other):
        item = common(one.value_type, other.value_type, json=json, add_fields=add_fields)
        if types.is_fixed_size_list(one) and one.list_size == getattr(other, "list_size", None):
            return pa.list_(item, one.list_size)
        return pa.large_list(item) if types.is_large_list(one) or types.is_large_list(other) else pa.list_(item)
    if types.is_struct(one) and types.is_struct(other):
        fields, others = _fields(one), _fields(other)
        if add_fields or fields.keys() == others.keys():
            for name, kind in others.items():
                fields[name] = common(fields.get(name, kind), kind, json=json, add_fields=add_fields)
            return pa.struct(fields)
    elif (leaf := _common_leaf(one, other)) is not None:
        return leaf
    if not json:
        raise NoCommonType
    return pa.json_()


def _common_leaf(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    if _is_number(one) and _is_number(other) and types.is_integer(one) != types.is_integer(other):
        return pa.float64()
    try:
        schemas = [pa.schema([("", kind)]) for kind in (one, other)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except CAST_ERRORS:
        return None


def _fields(struct: pa.StructType) -> dict[str, pa.DataType]:
    return {field.name: field.type for field in struct}


def narrowed(kind: pa.DataType, model: pa.DataType, *, float_to_int: bool) -> pa.DataType:
    """``kind``, with ``model``'s type wherever both have a number."""
    if _is_number(kind) and _is_number(model):
        return model if float_to_int or types.is_integer(kind) or types.is_floating(model) else kind
    if types.is_list(kind) and types.is_list(model):
        return pa.list_(narrowed(kind.value_type, model.value_type, float_to_int=float_to_int))
    if types.is_struct(kind) and types.is_struct(model):
        models = _fields(model)
        return pa.struct(
            {
                name: narrowed(each, models.get(name, each), float_to_int=float_to_int)
                for name, each in _fields(kind).items()
            }
        )
    return kind


def conform(array: Any, kind: pa.DataType, to_json: Callable[[Any], Any] | None = None, *, rounds: bool = False) -> Any:
    """Raises one of ``CAST_ERRORS`` if a value does not fit. ``rounds`` lets floats narrow, as ``datasets`` does."""
    if array.type == kind:
        return array
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([conform(chunk, kind, to_json, rounds=rounds) for chunk in array.chunks], kind)
    if types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if is_json(kind) and to_json is not None:
        return to_json(array)
    mask = array.is_null() if array.null_count else None
    if is_list(array.type) and (types.is_list(kind) or types.is_large_list(kind)):
        offsets = np.cumsum([0, *array.value_lengths().fill_null(0).to_numpy()])
        items = conform(array.flatten(), kind.value_type, to_json, rounds=rounds)
        maker, width = (pa.ListArray, pa.int32()) if types.is_list(kind) else (pa.LargeListArray, pa.int64())
        return maker.from_arrays(pa.array(offsets, width), items, kind, mask=mask)
    if types.is_struct(array.type) and types.is_struct(kind):
        children, nothing = dict(zip(_fields(array.type), array.flatten(), strict=True)), pa.nulls(len(array))
        arrays = [conform(children.get(field.name, nothing), field.type, to_json, rounds=rounds) for field in kind]
        return pa.StructArray.from_arrays(arrays, fields=list(kind), mask=mask)
    checked = types.is_floating(kind) and (types.is_integer(array.type) if rounds else _is_number(array.type))
    if checked and not exact.holds(np.dtype(f"float{kind.bit_width}"), array.drop_null().to_numpy()):
        raise ValueError("some would be rounded")
    return array.cast(kind)
