"""The types of a stream's columns that a map's function leaves as they are."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from stoker.errors import add_note
from stoker.mapping import unify
from stoker.mapping.columns import ColumnTypes, TypedTable
from stoker.mapping.job import Passed
from stoker.streams.formats.parquet import Parquet
from stoker.streams.formats.schemas import plain
from stoker.streams.inputs import ShardSet
from stoker.streams.pipeline import Pipeline
from stoker.streams.reader import Reader
from stoker.streams.stages import Filter


class StreamTypes(ColumnTypes):
    cure = "leave the column out with remove_columns"

    def __init__(self, pipeline: Pipeline, timeout: float | None) -> None:
        self._types = _shard_types(pipeline, timeout)

    def old_type(self, name: str) -> pa.DataType | None:
        return self._types.get(name)

    def of_columns(self, columns: Mapping[str, Any], *, head: bool) -> TypedTable:
        passed = {name: self._array(name, values) for name, values in columns.items() if type(values) is Passed}
        return super().of_columns({**columns, **passed}, head=head)

    def _array(self, name: str, values: Passed) -> Any:
        # Nulls get their type at the end, since the function may give other rows another.
        if name in self._types and any(value is not None for value in values):
            with contextlib.suppress(*unify.CAST_ERRORS):
                array = pa.array(values, self._types[name])
                # The function may have changed a list in place. NaN equals nothing, but prints alike.
                if (back := array.to_pylist()) == values or repr(back) == repr(values):
                    return array
        try:
            return super().of_columns({name: values}, head=False).table.column(0)
        except Exception as error:
            add_note(error, f"The column comes from the stream. To leave it out, pass remove_columns={name!r}.")
            raise


def _shard_types(pipeline: Pipeline, timeout: float | None) -> dict[str, pa.DataType]:
    """Empty unless the rows are those of Parquet shards. A column on which mixed inputs differ is left out."""
    sources = [each.source for each in pipeline.inputs]
    sets = [each for each in sources if isinstance(each, ShardSet) and isinstance(each.format, Parquet)]
    if len(sets) < len(sources) or any(type(stage) is not Filter for stage, _ in pipeline.stages):
        return {}
    with Reader() as reader:
        reader.timeout = timeout
        formats = [each.surveyed(reader, counts=pipeline.counts(each)).format for each in sets]
    found = [each.expected.types for each in formats if isinstance(each, Parquet) and each.expected]
    pairs = [(name, plain(kind)) for types in found for name, kind in types.items()]
    last = dict(pairs)
    disputed = {name for name, kind in pairs if kind != last[name]}
    return {name: kind for name, kind in last.items() if name not in disputed}
