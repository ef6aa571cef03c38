"""Read and rebuild a ``datasets.Dataset`` as its own ``map`` does. All its private names are in this file."""

from __future__ import annotations

import copy
import dataclasses
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from datasets import formatting, table
from datasets.formatting.formatting import LazyDict

from stoker.common.objects import slots_of
from stoker.mapping import unify
from stoker.mapping.chunks import Chunk
from stoker.mapping.columns import ARROW, KEPT
from stoker.mapping.job import MapInput, Places
from stoker.system.files import MappedFiles
from stoker.system.pages import FilePages

_RELEASE_BYTES = 2 << 20
_SENT_BYTES = 16 << 20
INDICES = datasets.Features({"indices": datasets.Value("uint64")})
_INDICES_SCHEMA = INDICES.arrow_schema


@dataclasses.dataclass
class DatasetRows(MapInput):
    dataset: Any
    """None in a copy, which has only the tables and the formatter."""
    inputs: list[str] | None
    removed: list[str] | None
    """None keeps the function's result as it is, and none of the input's columns."""
    sent: bool
    """True if the rows go with each chunk, since another machine may not see the input's files."""

    def __post_init__(self) -> None:
        self.data, self.indices = self.dataset.data, self.dataset._indices
        kind, options = self.dataset._format_type, self.dataset._format_kwargs
        self._lazy = kind is None and not self.inputs
        lazily = {"lazy": True} if self._lazy else {}
        self._formatter = formatting.get_formatter(kind, features=self.dataset.features, **options, **lazily)
        sample = self.data.fast_slice(0, 1000)
        self._row_bytes = 1 + int(sample.nbytes // max(1, sample.num_rows))
        if self.sent:
            self.most_rows = _SENT_BYTES // self._row_bytes
        self._pages: FilePages | None = None
        self._unreleased = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(["dataset", "_pages", *(["data", "indices"] if self.sent else [])])}

    def for_sort_by(self) -> MapInput:
        return dataclasses.replace(self, inputs=None, removed=None)

    def stored(self, rows: Sequence[int]) -> pa.Table:
        if self.indices is None and isinstance(rows, range):
            return self.data.fast_slice(rows.start, len(rows))
        return formatting.query_table(self.data, rows, self.indices)

    def lengths(self, name: str, start: int, stop: int) -> Any:
        column = self.stored(range(start, stop))[name]
        if unify.is_list(column.type):
            column = pc.list_value_length(column)
        elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = pc.utf8_length(column)
        elif pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
            column = pc.binary_length(column)
        elif not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
            raise TypeError(f"Column {name!r} has {column.type}, which has no length. Give sort_by a function.")
        lengths = np.array(column.fill_null(0).to_numpy())
        self.count_read(stop - start)
        return lengths

    def count_read(self, rows: int) -> None:
        """Count rows that were read, and now and then release the input's pages, so that memory stays bounded."""
        self._unreleased += rows * self._row_bytes
        if self._unreleased >= _RELEASE_BYTES and self.data is not None:
            self._pages = self._pages or _pages(self.data)
            self._pages.release()
            self._unreleased = 0

    def payload(self, chunk: Chunk) -> pa.Buffer | None:
        """As a stream, because a slice would be pickled with all of the buffers that it is cut from."""
        if not self.sent:
            return None
        rows, stream = self.stored(chunk.rows(range(len(chunk)))), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, rows.schema) as writer:
            writer.write_table(rows.combine_chunks())
        self.count_read(len(chunk))
        return stream.getvalue()

    def columns(self, chunk: Chunk, places: Places) -> pa.Table:
        if chunk.payload is None:
            return self.stored(chunk.rows(places))
        if isinstance(chunk.payload, pa.Buffer):
            chunk.payload = table.InMemoryTable.from_buffer(chunk.payload)
        return formatting.query_table(chunk.payload, places)

    def read(self, chunk: Chunk, places: Places, batched: bool) -> tuple[list[Any], Any]:
        stored, names = self.columns(chunk, places), self.inputs
        self.count_read(len(places))
        chosen = stored if names is None else stored.select(list(dict.fromkeys(names)))
        given = self._formatter(chosen, "batch" if batched else "row")
        return [given] if names is None else [given[name] for name in names], (stored, given)

    def merge(self, memo: tuple[pa.Table, Any], returned: Any, batched: bool) -> Any:
        (stored, given), removed = memo, self.removed
        if removed is None or returned is None or (type(returned) is not dict and _is_table(returned)):
            return returned
        if isinstance(returned, LazyDict):
            unread = returned.keys_to_format
            returned = {name: value for name, value in returned.data.items() if not (name in unread or name in removed)}
        _check_result(returned, batched)
        if not isinstance(given, Mapping):
            return dict(returned)
        old = given.data if self._lazy else dict.fromkeys(stored.column_names)  # type: ignore[attr-defined]
        unread = given.keys_to_format if self._lazy else old  # type: ignore[attr-defined]
        merged = {
            name: value if name not in unread else stored[name] if batched else KEPT
            for name, value in old.items()
            if name not in removed
        }
        merged.update(returned)
        return merged


def _check_result(returned: Any, batched: bool) -> None:
    if not isinstance(returned, Mapping):
        raise TypeError(f"The function must return a dict of columns, a table or None, not {type(returned).__name__}.")
    for name, values in returned.items() if batched else ():
        if not isinstance(values, (list, *ARROW)) and not getattr(values, "shape", ()):
            raise TypeError(
                f"With batched=True each column must be a list, array, Series or tensor, "
                f"but {name!r} is {type(values).__name__}."
            )


def _is_table(result: Any) -> bool:
    polars = sys.modules.get("polars")
    return isinstance(result, (pa.Table, pd.DataFrame)) or (polars is not None and isinstance(result, polars.DataFrame))


def blocks_of(data: Any) -> list[Any]:
    return [block for row in data.blocks for block in row] if isinstance(data, table.ConcatenationTable) else [data]


def _addresses(block: Any) -> list[int]:
    """The addresses of a few buffers, which lie in the block's file unless they were computed from it."""
    stored = block.table.columns if isinstance(block, table.MemoryMappedTable) else ()
    return [buffer.address for column in stored if column.num_chunks for buffer in column.chunk(0).buffers() if buffer]


def _pages(data: Any) -> FilePages:
    return FilePages(address for block in blocks_of(data) for address in _addresses(block))


def settings_of(dataset: Any) -> tuple[Any, ...]:
    """All that a function can see of the dataset, apart from its stored rows."""
    shown_as = (dataset._format_type, dataset._format_kwargs, dataset._format_columns, dataset._output_all_columns)
    return len(dataset), dataset.features.to_dict(), dataset._indexes, *shown_as


def notes_of(dataset: Any) -> dict[str, str]:
    """Its split and the fields of its ``info``, by the names under which code reads them."""
    notes = {**vars(dataset.info), "split": dataset.split, "features": None}
    return {name: str(each) for name, each in notes.items() if each}


def added_to(dataset: Any) -> list[tuple[str, Any]]:
    """The attributes that the user or a subclass has given it."""
    usual = datasets.Dataset(table.InMemoryTable(pa.table({})), fingerprint="empty")
    return [each for each in (*vars(dataset).items(), *slots_of(dataset)) if each[0] not in vars(usual)]


def tables_of(dataset: Any) -> list[Any]:
    """Its rows and, after a shuffle or a selection, their order."""
    return list(filter(None, (dataset.data, dataset._indices)))


def file_of(block: Any, mapped: MappedFiles) -> str | None:
    """None also if the file was deleted or replaced: the dataset still has the rows that it was opened with."""
    found = (mapped.find(address, 1) for address in _addresses(block))
    return next((at[0].path for at in found if at), None)


def serialize(block: Any, write: Callable[[Any], None]) -> None:
    """Pass the block's rows to ``write`` as an Arrow stream without metadata."""
    bare = block.table.replace_schema_metadata()
    with pa.ipc.new_stream(types.SimpleNamespace(write=write, closed=False), bare.schema) as writer:
        writer.write_table(bare)


def features_of(schema: pa.Schema) -> Any:
    """``datasets`` ignores the stored feature of a field that is not nullable."""
    return datasets.Features.from_arrow_schema(
        pa.schema([each.with_nullable(True) for each in schema], schema.metadata)
    )


def scratch_root() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE).absolute() / "stoker"


def rebuild(source: Any, paths: list[Path], name: str, *, in_memory: bool) -> Any:
    """A dataset over the files, with the info, split and format of ``source``."""
    if in_memory:
        data = table.InMemoryTable(pa.concat_tables([table.InMemoryTable.from_file(str(path)).table for path in paths]))
    else:
        blocks = [table.MemoryMappedTable.from_file(str(path)) for path in paths]
        data = blocks[0] if len(blocks) == 1 else table.ConcatenationTable.from_blocks(blocks)
    info = source.info.copy()
    info.features = features_of(data.schema)
    result = datasets.Dataset(data, info=info, split=source.split, fingerprint=name)
    if source._format_type is not None or source._format_columns is not None or source._output_all_columns:
        shown = source._format_columns
        if shown is not None:
            shown = sorted(set(result.column_names) - (set(source.column_names) - set(shown)))
        result.set_format(source._format_type, shown, source._output_all_columns, **source._format_kwargs)
        result._fingerprint = name
    if not in_memory:
        _pages(result.data).release()
    return result


def order_of(dataset: Any) -> Any:
    """The stored row behind each of its rows, or None if they are the same."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def indices_table(order: Any, rows: list[int]) -> pa.Table:
    """A part of an indices mapping, for these rows of a dataset that has this order."""
    return pa.Table.from_arrays([pa.array(rows if order is None else order[rows], pa.uint64())], schema=_INDICES_SCHEMA)


def check_no_indexes(dataset: Any) -> None:
    if dataset.list_indexes():
        raise datasets.arrow_dataset.DatasetTransformationNotAllowedError(
            "A search index would point at the wrong rows after filter. Call drop_index(), filter, and add it again."
        )


def with_mapping(source: Any, indices: Any) -> Any:
    """The stored rows of ``source`` that the dataset ``indices`` names. The copy shares their memory."""
    result = copy.deepcopy(source)
    result._indices, result._fingerprint = indices.data, indices._fingerprint
    return result
