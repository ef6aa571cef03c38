"""Infer column types as ``datasets`` does, one batch at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
from datasets.arrow_writer import OptimizedTypedSequence
from datasets.features.features import generate_from_arrow_type
from datasets.table import cast_array_to_feature, table_cast

from stoker.mapping import hf, unify
from stoker.mapping.columns import ARROW, AS_JSON, ColumnTypes, TypedTable, as_numpy, converting
from stoker.mapping.storable import storable


@dataclasses.dataclass
class FeatureTypes(ColumnTypes):
    old: Any
    """The input's features."""
    given: Any = None
    """The output's, if the user named them."""
    tries_old: bool = True
    uses_json: bool = True
    nullable: bool = True
    is_plain = False

    def __post_init__(self) -> None:
        self._old_types = dict(zip(self.old, self.old.arrow_schema.types, strict=True))
        self._given_schema = None if self.given is None else self.given.arrow_schema
        self._encoding = {name for name, feature in self.old.items() if _encodes(feature)}
        self._tables: tuple[Any, dict[str, Any]] = (None, {})
        self._described: tuple[Any, Any, Any] = (None, None, None)
        self.uses_json = self.uses_json and self.given is None

    def of_table(self, result: Any) -> TypedTable:
        if not isinstance(result, pa.Table):
            result = pa.Table.from_pandas(result, nthreads=1) if isinstance(result, pd.DataFrame) else result.to_arrow()
        if self._given_schema is not None:
            return TypedTable(table_cast(result, self._given_schema), {}, set())
        schema, features = self._tables
        if schema is None or schema != result.schema:
            features = self.features_of(result.schema)
            self._tables = (result.schema, features)
        return TypedTable(result, features, set())

    def of_columns(self, columns: Mapping[str, Any], *, head: bool) -> TypedTable:
        batch = TypedTable(None, {}, set())
        known = self.old if self.given is None else self.given
        arrays: dict[str, Any] = {}
        for name in dict.fromkeys([*(name for name in known if name in columns), *columns]):
            with converting(name):
                arrays.update(self._encode(name, storable(as_numpy(columns[name])), batch, head))
        if len({len(array) for array in arrays.values()}) > 1:
            lengths = ", ".join(f"{name!r} {len(array)}" for name, array in arrays.items() if name in columns)
            raise pa.ArrowInvalid(
                f"The columns of a batch differ in length: {lengths}. A function that changes the number of rows "
                "must return every column, or have the others dropped with remove_columns."
            )
        table = pa.Table.from_arrays(list(arrays.values()), names=list(arrays))
        if self._given_schema is not None and table.schema != self._given_schema:
            table = table_cast(table, self._given_schema)
        return batch._replace(table=table)

    def _encode(self, name: str, values: Any, batch: TypedTable, head: bool) -> dict[str, Any]:
        """The column's array, and perhaps the same as JSON. Its feature and any change of type go into ``batch``."""
        if self.given is not None:
            if name not in self.given:
                raise KeyError(f"The result has a column {name!r}, which is not in features=. Add it, or remove it.")
            if isinstance(values, ARROW):
                return {name: cast_array_to_feature(values, self.given[name])}
            return {name: pa.array(OptimizedTypedSequence(values, type=self.given[name]))}
        if isinstance(values, ARROW):
            return {name: values}
        old = self._old_types.get(name) if self.tries_old else None
        if old is not None and name in self._encoding and any(value is not None for value in values):
            sequence = OptimizedTypedSequence(values, try_type=self.old[name])
            return {name: pa.array(sequence)}
        arrays, feature = self._infer(name, values, named=old is None, head=head)
        if _encodes(feature) and old is None:
            batch.features[name] = feature
        if old is not None and arrays[name].type != old:
            if unify.narrowed(arrays[name].type, old, float_to_int=False) == old:
                with contextlib.suppress(*unify.CAST_ERRORS):
                    return {name: unify.conform(arrays[name], old, rounds=True)}
            batch.retyped.add(name)
        return arrays

    def _infer(self, name: str, values: Any, *, named: bool, head: bool) -> tuple[dict[str, Any], Any]:
        """The slow search for mixed types runs only after a struct or a failure. Input columns never become JSON."""
        column, may_mix = (name, self.uses_json) if named else (None, False)
        sequence, plain = OptimizedTypedSequence(values, col=column), None
        try:
            plain = pa.array(sequence)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            if not may_mix:
                raise
        if plain is not None and not (may_mix and any(map(pa.types.is_struct, unify.within(plain.type)))):
            return {name: plain}, sequence.get_inferred_type()
        mixed = pa.array(OptimizedTypedSequence(values, col=column, on_mixed_types="use_json"))
        if plain is None or (head and unify.has_json(mixed.type)):
            return {name: mixed}, None
        extra = {AS_JSON + name: mixed} if unify.has_json(mixed.type) else {}
        return {name: plain, **extra}, sequence.get_inferred_type()

    def describe(self, schema: pa.Schema, features: dict[str, Any]) -> pa.Schema:
        last = self._described
        if last[0] is not None and last[0] == schema and last[1] == features:
            return last[2]
        chosen = datasets.Features()
        for name, kind in zip(schema.names, schema.types, strict=True):
            if self.given is not None and name in self.given:
                chosen[name] = self.given[name]
            elif self._old_types.get(name) == kind:
                chosen[name] = self.old[name]
            else:
                chosen[name] = features.get(name) or generate_from_arrow_type(kind)
        described = chosen.arrow_schema
        if not self.nullable:
            fields = [field.with_nullable(pa.types.is_null(field.type)) for field in described]
            described = pa.schema(fields, described.metadata)
        self._described = (schema, features, described)
        return described

    def features_of(self, schema: pa.Schema) -> dict[str, Any]:
        return {name: each for name, each in hf.features_of(schema).items() if _encodes(each)}

    def empty_schema(self) -> pa.Schema:
        return self.describe((self.old if self.given is None else self.given).arrow_schema, {})

    def old_type(self, name: str) -> pa.DataType | None:
        return self._old_types.get(name)

    def cast(self, name: str, array: Any, kind: pa.DataType, *, old: bool = False) -> Any:
        if old and array.type != kind and unify.narrowed(array.type, kind, float_to_int=False) != kind:
            return cast_array_to_feature(
                array, self.old[name], allow_primitive_to_str=False, allow_decimal_to_str=False
            )
        return unify.conform(array, kind, _to_json, rounds=True)


def _to_json(array: pa.Array) -> pa.Array:
    return pa.array(list(map(datasets.Json().encode_example, _values(array))), pa.json_())


def _values(array: pa.Array) -> list[Any]:
    feature = generate_from_arrow_type(array.type)
    if not unify.has_json(array.type):
        return list(array.to_pylist())
    return list(datasets.Features({"": feature}).decode_column(array.to_pylist(), ""))


def _encodes(feature: Any) -> bool:
    """Whether it says more than its Arrow type does, as an image or a class label does."""
    if isinstance(feature, Mapping):
        return any(map(_encodes, feature.values()))
    if hasattr(feature, "feature"):
        return _encodes(feature.feature)
    return feature is not None and not isinstance(feature, datasets.Value)
