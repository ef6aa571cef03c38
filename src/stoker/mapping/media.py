"""The files that a dataset's ``Image``, ``Audio``, ``Video`` and like columns name, where they hold no bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stoker.mapping import unify

_ROWS_AT_ONCE = 1 << 16


def paths_in(table: pa.Table, order: pa.Table | None = None) -> Iterator[tuple[str, list[str]]]:
    """A column's name and some of its paths at a time. ``order`` holds the numbers of the rows that count."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not _has_media(column.type) or not any(len(paths) for each in column.chunks for paths in _paths(each)):
            continue
        rows = column if order is None else column.take(order.column(0))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            found = (paths for each in rows.slice(start, _ROWS_AT_ONCE).chunks for paths in _paths(each))
            yield name, [_local(path) for paths in found for path in paths.to_pylist()]


def _is_media(kind: pa.DataType) -> bool:
    is_pair = pa.types.is_struct(kind) and sorted(field.name for field in kind) == ["bytes", "path"]
    return bool(is_pair and kind.field("path").type in (pa.string(), pa.large_string()))


def _has_media(kind: pa.DataType) -> bool:
    return any(map(_is_media, unify.within(kind)))


def _paths(array: Any) -> Iterator[pa.Array]:
    if _is_media(array.type):
        fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        yield fields["path"].filter(pc.is_null(fields["bytes"])).drop_null()
    elif pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _paths(field)
    elif unify.is_list(array.type) and _has_media(array.type):
        yield from _paths(array.flatten())


def _local(path: str) -> str:
    """``zip://a.png::/data/all.zip`` is read from the archive."""
    return path.rpartition("::")[2].removeprefix("file://") if "://" in path else path
