"""Write the rows of Parquet files as one uncompressed Arrow stream, a few megabytes at a time."""

from __future__ import annotations

import contextlib
import math
import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from stoker.common.progress import ProgressBar
from stoker.common.text import printable
from stoker.errors import require
from stoker.sources.table import catalog
from stoker.sources.table.arrow import chosen_fields

_BYTES_AT_ONCE, _ROWS_AT_ONCE, _ROWS_MEASURED = 8 << 20, 1 << 16, 16
_READING = {
    "buffer_size": 1 << 20,
    "pre_buffer": False,
    "page_checksum_verification": True,
    "coerce_int96_timestamp_unit": "us",  # As nanoseconds, Spark's year 9999 would wrap around.
}
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")
_NULL = "__HIVE_DEFAULT_PARTITION__"


class Conversion:
    def __init__(self, root: str, paths: list[str], wanted: list[Any] | None) -> None:
        self._arrow = arrow = require("pyarrow", "table")
        self._partitions = _partitions(arrow, root, paths)
        schemas, rows = {}, {}
        for path in paths:
            with self._opened(path) as file:
                rows[path], schema = file.metadata.num_rows, file.schema_arrow
            added = [arrow.field(name, value.type) for name, value in self._partitions[path].items()]
            schemas[path] = arrow.schema([*schema, *(each for each in added if each.name not in schema.names)])
        # The types of a file without rows are often a writer's guess.
        schemas = {path: schemas[path] for path in list(filter(rows.get, paths)) or paths[:1]}
        self._paths, self._rows = list(schemas), sum(rows.values())
        fields = {field.name: field for schema in schemas.values() for field in schema}
        for name in list(filter(_PANDAS_INDEX.fullmatch, fields)):  # pandas stores it only if it is no plain count.
            if not all(name in schema.names for schema in schemas.values()):
                del fields[name]
        keys, _ = chosen_fields(
            arrow,
            arrow.schema(fields.values()) if len(schemas) > 1 else schemas[self._paths[0]],
            lambda keys: catalog.choose(keys, wanted),
            self._paths[0],
        )
        self._names = list(dict.fromkeys(key[0] for key in keys))
        self._schema = self._unified(schemas)

    def _unified(self, schemas: dict[str, Any]) -> Any:
        arrow, unified = self._arrow, None
        for path, schema in schemas.items():
            if lacking := [name for name in self._names if schema.get_field_index(name) < 0]:
                raise ValueError(
                    f"{path} does not have exactly one column {lacking[0]!r}, unlike other files of the table. "
                    "Leave that out with columns=, or choose the files by a glob."
                )
            own = arrow.schema([schema.field(name) for name in self._names])
            try:
                unified = arrow.unify_schemas([own if unified is None else unified, own], promote_options="permissive")
            except arrow.ArrowException as error:
                raise ValueError(
                    f"{path} has other types than the files before it ({error}). Leave that column out with columns=."
                ) from None
        return unified

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[Any]:
        parquet = require("pyarrow.parquet", "table")
        try:
            with open(path, "rb") as data, parquet.ParquetFile(data, **_READING) as file:
                yield file
        except (self._arrow.ArrowException, OSError) as error:
            raise ValueError(f"{path} cannot be read as Parquet: {error}. Write or download it again.") from None

    def write(self, sink: Any, label: str) -> None:
        done = 0
        with (
            self._arrow.ipc.new_stream(sink, self._schema) as writer,
            ProgressBar(label, self._rows, shown=True) as bar,
        ):
            for path in self._paths:
                for batch in self._batches(path):
                    writer.write_batch(self._conformed(batch, path))
                    bar.show(done := done + len(batch))

    def _batches(self, path: str) -> Iterator[Any]:
        """A row group may be larger than memory, so it is read in parts."""
        with self._opened(path) as file:
            stored = set(file.schema_arrow.names)
            options = {"columns": [name for name in self._names if name in stored], "use_threads": False}
            row_bytes = self._stored_row_bytes(file.metadata)
            if first := next(file.iter_batches(_ROWS_MEASURED, **options), None):  # Encoded values may be far smaller.
                row_bytes = max(row_bytes, (first.nbytes - first.slice(0, 0).nbytes) / len(first))  # Less dictionaries.
            yield from file.iter_batches(min(_ROWS_AT_ONCE, math.ceil(_BYTES_AT_ONCE / row_bytes)), **options)

    def _stored_row_bytes(self, metadata: Any) -> float:
        """Of the chosen columns, in the row group whose rows are largest."""
        tops, largest = {name.partition(".")[0] for name in self._names}, 1.0
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            chunks = map(group.column, range(group.num_columns))
            size = sum(each.total_uncompressed_size for each in chunks if each.path_in_schema.partition(".")[0] in tops)
            largest = max(largest, size / max(1, group.num_rows))
        return largest

    def _conformed(self, batch: Any, path: str) -> Any:
        """A missing float becomes NaN now, since each process would otherwise copy its column to do that."""
        arrow, columns = self._arrow, []
        stored = dict(zip(batch.schema.names, batch.columns, strict=True))
        for field in self._schema:
            column = (
                stored[field.name]
                if field.name in stored
                else arrow.repeat(self._partitions[path][field.name], len(batch))
            )
            try:
                if arrow.types.is_decimal(column.type) and arrow.types.is_floating(field.type):
                    raise arrow.ArrowInvalid("decimals would be rounded")
                column = column if column.type == field.type else column.cast(field.type)
            except arrow.ArrowException as error:
                raise ValueError(
                    f"The column {field.name} of {path} does not fit the type that other files give it ({error}). "
                    "Write the files with one type, or leave it out with columns=."
                ) from None
            if column.null_count and arrow.types.is_floating(field.type):
                column = arrow.array(column.to_numpy(zero_copy_only=False))
            columns.append(column)
        return arrow.RecordBatch.from_arrays(columns, schema=self._schema)


def _partitions(arrow: Any, root: str, paths: list[str]) -> dict[str, dict[str, Any]]:
    """The columns that each file has by lying in folders such as ``label=3``."""
    found: dict[str, dict[str, Any]] = {}
    for path in paths:
        folders = printable(os.path.relpath(path, root)).split("/")[:-1]
        pairs = (map(urllib.parse.unquote, each.split("=", 1)) for each in folders if "=" in each)
        found[path] = {name: None if value == _NULL else value for name, value in pairs}
    pairs_of_text = (pair for each in found.values() for pair in each.items() if pair[1] is not None)
    texts = {name for name, value in pairs_of_text if not _PLAIN_INTEGER.fullmatch(value)}
    for each in found.values():
        for name, value in each.items():
            each[name] = arrow.scalar(value, arrow.string()).cast(arrow.string() if name in texts else arrow.int64())
    return found
