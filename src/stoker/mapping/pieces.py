"""Write a chunk's results to Arrow files in the worker. A new file starts where a column needs a wider type."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import pyarrow as pa

from stoker.errors import StokerError, add_note
from stoker.mapping import unify
from stoker.mapping.chunks import Chunk
from stoker.mapping.columns import ARROW, BARE, KEPT, NOTHING, ROW, ColumnTypes, TypedTable
from stoker.mapping.job import MapInput, Passed, Places, check_one_each, name_rows
from stoker.mapping.journal import MANIFEST, Piece

DEFAULT_WRITER_BATCH = 1000
_BUFFER_BYTES = 4 << 20
_BUFFER_TABLES = 64
_WORTH_SYNCING_SECONDS = 1.0


class TableWriter:
    """Writes an Arrow stream or a Parquet file. It joins small tables: readers keep an object for each record batch."""

    def __init__(self, path: Path, schema: pa.Schema, batch_rows: int | None, *, parquet: bool = False) -> None:
        self.path = path
        self.schema = schema
        self.rows = 0
        self._batch_rows = None if parquet else batch_rows
        self._tables: list[pa.Table] = []
        self._bytes = 0
        self._limit = _BUFFER_BYTES * (8 if parquet else 1)
        self._file = pa.OSFile(str(path), "wb")
        if parquet:
            from pyarrow.parquet import ParquetWriter

            self._writer = ParquetWriter(self._file, schema)
        else:
            self._writer = pa.ipc.new_stream(self._file, schema, options=pa.ipc.IpcWriteOptions(use_threads=False))

    def add(self, table: pa.Table) -> None:
        self._tables.append(table)
        self.rows += table.num_rows
        self._bytes += table.nbytes
        if self._bytes >= self._limit or len(self._tables) >= _BUFFER_TABLES:
            self._flush()

    def _flush(self) -> None:
        tables, self._tables, self._bytes = self._tables, [], 0
        if tables and (table := pa.concat_tables(tables).combine_chunks()).num_rows:
            self._writer.write_table(table, self._batch_rows)

    def finish(self, *, sync: bool) -> int:
        """Complete the file, and give its size."""
        self._flush()
        self._writer.close()
        if sync:
            os.fsync(self._file.fileno())
        self._file.close()
        return self.path.stat().st_size

    def close(self) -> None:
        """Let go of the file, whether it is complete or not."""
        for each in (self._writer, self._file):
            with contextlib.suppress(OSError, pa.ArrowException):
                each.close()


def read(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_stream(file).read_all()


class Storage(NamedTuple):
    """How a map's results are stored."""

    column_types: ColumnTypes = ColumnTypes()
    writer_batch: int = DEFAULT_WRITER_BATCH
    """``writer_batch_size``: how many single rows are converted to a table at once."""
    output: Path | None = None
    """The folder at whose top the finished files are linked."""
    parquet: bool = False
    single_file: bool = False

    @property
    def batch_rows(self) -> int | None:
        """The most rows in a record batch."""
        return None if self.writer_batch == DEFAULT_WRITER_BATCH else self.writer_batch


class PieceWriter:
    """Writes one chunk's results into a map's folder."""

    def __init__(self, folder: Path, storage: Storage, source: MapInput, batched: bool, chunk: Chunk) -> None:
        if not (folder / MANIFEST).exists():
            raise StokerError(
                f"This worker cannot see {folder}. Name a folder with output= that every machine "
                "has at the same path, and leave it alone while the map runs."
            )
        self._folder = folder
        self._storage = storage
        self._source = source
        self._chunk = chunk
        self._batched = batched
        self._began = perf_counter()
        self._pieces: list[Piece] = []
        self._start = chunk.start
        self._writer: TableWriter | None = None
        self._retyped: set[str] = set()
        self._places: list[int] = []
        self._rows: list[Mapping[str, Any]] = []
        self._first: dict[bool, int] = {}
        """The first row for which the function returned None, and the first for which it did not."""

    def add(self, places: Places, result: Any) -> None:
        types, rows = self._storage.column_types, self._storage.writer_batch
        if types.is_plain and not isinstance(result, Mapping):
            result = {BARE: result}
        if (result is None) not in self._first:
            self._first[result is None] = self._chunk[places[0]]
            if len(self._first) > 1:
                raise partly_none(self._first[True], self._first[False])
        if result is None:
            return
        if type(result) is not dict and not isinstance(result, Mapping):
            self._flush_rows()
            with self._naming(places):
                self._store(places, types.of_table(result))
        elif self._batched:
            if any(map(len, result.values())) or self._chunk.order is not None:
                with self._naming(places):
                    self._store(places, types.of_columns(result, head=self._chunk.start + places[0] == 0))
        else:
            start = self._chunk.start
            if self._places and (start + places[0]) // rows != (start + self._places[0]) // rows:
                self._flush_rows()
            self._places.append(places[0])
            self._rows.append(result)

    @contextlib.contextmanager
    def _naming(self, places: Places) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            add_note(error, f"It was storing the results of {name_rows(self._chunk.rows(places))}.")
            raise

    def _flush_rows(self) -> None:
        if not self._rows:
            return
        rows, self._rows, listed, self._places = self._rows, [], self._places, []
        places = range(listed[0], listed[-1] + 1) if listed[-1] - listed[0] + 1 == len(listed) else listed
        names = dict.fromkeys(name for row in rows for name in row)
        with self._naming(places):
            stored = self._source.columns(self._chunk, places)
            columns = {name: _column([row.get(name) for row in rows], name, stored) for name in names}
            head = self._chunk.start + places[0] < self._storage.writer_batch
            self._store(places, self._storage.column_types.of_columns(columns, head=head))

    def _store(self, places: Places, batch: TypedTable) -> None:
        table, writer = batch.table, self._writer
        if not self._batched and not table.num_columns:
            table = pa.table({NOTHING: pa.nulls(len(places))})
        if not self._batched and table.num_rows != len(places):
            raise ValueError(f"Without batched=True the function must return one row, not {table.num_rows}.")
        if self._chunk.order is not None:
            check_one_each(self._chunk, places, table.num_rows)
            table = table.append_column(ROW, pa.array(self._chunk.rows(places), pa.int64()))
        fitted = _fit(table, writer.schema) if writer is not None and (writer.rows or not table.num_rows) else None
        if writer is None or fitted is None:
            if writer is not None:
                self._end_piece(self._chunk.start + places[0])
            schema = self._storage.column_types.describe(table.schema, batch.features)
            path = self._folder / f"chunk-{self._start:012}-{secrets.token_hex(4)}.arrow"
            writer = self._writer = TableWriter(path, schema, self._storage.batch_rows)
            fitted = _conformed(table, schema)
        self._retyped |= batch.retyped
        writer.add(fitted)

    def _end_piece(self, stop: int, skipped: int = 0) -> None:
        returned_none, retyped = True in self._first, tuple(sorted(self._retyped))
        piece = Piece(self._start, stop, skipped=skipped, returned_none=returned_none, retyped=retyped)
        if (writer := self._writer) is not None:
            size = writer.finish(sync=perf_counter() - self._began > _WORTH_SYNCING_SECONDS)
            piece = piece._replace(name=writer.path.name, size=size, rows=writer.rows)
        self._pieces.append(piece)
        self._start, self._writer, self._retyped = stop, None, set()

    def close(self, stop: int, skipped: int) -> list[Piece]:
        self._flush_rows()
        self._end_piece(self._chunk.start + stop, skipped)
        return self._pieces

    def abort(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer.path.unlink(missing_ok=True)
        for piece in self._pieces:
            if piece.name:
                (self._folder / piece.name).unlink(missing_ok=True)


def _column(values: list[Any], name: str, stored: pa.Table) -> Any:
    if Passed in (kinds := set(map(type, values))):
        values = [value[0] if type(value) is Passed else value for value in values]
        return Passed(values) if kinds <= {Passed, type(None)} else values
    kept = sum(value is KEPT for value in values)
    if kept == len(values):
        return stored[name]
    if kept:
        values = [old if new is KEPT else new for new, old in zip(values, stored[name].to_pylist(), strict=True)]
    arrows = sum(isinstance(value, ARROW) for value in values)
    if arrows == len(values):
        return pa.concat_arrays([chunk for value in values for chunk in getattr(value, "chunks", [value])])
    return [value[0].as_py() if isinstance(value, ARROW) else value for value in values] if arrows else values


def _fit(table: pa.Table, schema: pa.Schema) -> pa.Table | None:
    """The table converted to the file's types, or None if that could change which types the finished map gets."""
    if table.schema == schema:
        return table
    if table.schema.names != schema.names:
        return None
    with contextlib.suppress(unify.NoCommonType, *unify.CAST_ERRORS):
        pairs = zip(schema.types, table.schema.types, strict=True)
        if all(unify.common(own, new, add_fields=False) == own for own, new in pairs):
            return _conformed(table, schema)
    return None


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays(list(map(unify.conform, table.columns, schema.types)), schema=schema)


def partly_none(empty: int, answered: int) -> TypeError:
    return TypeError(
        f"The function returned None for row {empty} and a result for row {answered}. Return a result for every "
        "row ({} leaves a row as it is), or None for all to leave the dataset unchanged."
    )
