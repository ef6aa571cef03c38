"""An Arrow file's columns, as views of the mapped file wherever its bytes are what NumPy expects."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import require, warn
from stoker.sources.table.catalog import Key
from stoker.sources.table.columns import ChunkedColumn, Column, DenseColumn, ObjectColumn
from stoker.system import shm

_FILE_MAGIC = b"ARROW1"

Choose = Callable[[list[Key]], list[Key]]


def read(file: shm.Bytes, path: str, choose: Choose) -> dict[Key, Column]:
    """Only the columns that ``choose`` keeps are decompressed."""
    arrow = require("pyarrow", "table")
    is_stream = file[: len(_FILE_MAGIC)].tobytes() != _FILE_MAGIC
    source = arrow.BufferReader(arrow.py_buffer(file))

    def open_with(fields: list[int] | None) -> Any:
        options = arrow.ipc.IpcReadOptions(included_fields=fields, use_threads=False)  # It may be in a fork.
        source.seek(0)
        return (arrow.ipc.open_stream if is_stream else arrow.ipc.open_file)(source, options=options)

    schema = None
    try:
        schema = open_with(None).schema
        keys, fields = chosen_fields(arrow, schema, choose, path)
        compressed = _is_compressed(file, open_with(None))
        reader = open_with(fields if compressed else None)  # Asked for some fields only, pyarrow copies them.
        table = _read_stream(arrow, reader, source, path) if is_stream else reader.read_all()
    except (arrow.ArrowException, OSError) as error:
        if schema is None and is_stream:
            raise ValueError(
                f"{path} is not an Arrow file, or is truncated ({error}). Table reads Arrow and Parquet files, a "
                "folder written by TensorDict.memmap_, a folder of .npy files, or a dict of arrays."
            ) from None
        raise ValueError(f"{path} is truncated or damaged ({error}). Write it again.") from None
    table = table if compressed else table.select(fields)
    leaves = dict(_leaves(arrow, table.schema, table.columns))
    return {key: _column(arrow, file, leaves[key]) for key in keys}


def chosen_fields(arrow: Any, schema: Any, choose: Choose, path: str) -> tuple[list[Key], list[int]]:
    """The chosen columns, and the positions of the schema's fields that hold them."""
    keys = choose([key for key, _ in _leaves(arrow, schema)])
    names = {key[0] for key in keys}
    fields = [at for at, name in enumerate(schema.names) if name in names]
    if len(fields) > len(names):
        raise ValueError(f"{path} has several columns of one name. Rename them, or leave them out with columns=.")
    return keys, fields


def _read_stream(arrow: Any, reader: Any, source: Any, path: str) -> Any:
    """A stream holds no count of its rows. Only the marker at its end shows that it is whole."""
    batches, end = [], source.tell()
    for batch in reader:
        batches.append(batch)
        end = source.tell()
    table = arrow.Table.from_batches(batches, reader.schema)
    if source.tell() == end:
        warn(
            f"The Arrow stream {path} has no end marker, so it may have been cut after these {len(table):,} rows. "
            "Copy it again, or close its writer."
        )
    elif any(source.read(64)):
        warn(
            f"The Arrow stream {path} goes on after its end marker, and only the {len(table):,} rows before that are "
            "read. If files were joined, write their rows as one stream."
        )
    return table


def _is_compressed(file: shm.Bytes, reader: Any) -> bool:
    """pyarrow has no flag for it, but a decompressed batch lies outside the mapped file."""
    is_stream = not hasattr(reader, "get_batch")
    first = next(iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches)), None)
    buffers = [] if first is None else [buffer for column in first.columns for buffer in column.buffers() if buffer]
    return any(not 0 <= buffer.address - shm.address_of(file) < len(file) for buffer in buffers)


def _leaves(arrow: Any, fields: Any, columns: Any = None, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Each field that is no struct, at any depth, with its column if ``columns`` are given."""
    for field, column in zip(fields, columns or itertools.repeat(None), strict=False):
        if arrow.types.is_struct(field.type):
            yield from _leaves(arrow, field.type, columns and column.flatten(), (*prefix, field.name))
        else:
            yield (*prefix, field.name), column


def _column(arrow: Any, file: shm.Bytes, column: Any) -> Column:
    chunks = [chunk for chunk in column.chunks if len(chunk)]
    found = itertools.takewhile(lambda array: array is not None, (array_of(arrow, chunk) for chunk in chunks))
    arrays: list[Any] = list(found)
    if len(arrays) < len(chunks) or len({(array.shape[1:], array.dtype) for array in arrays}) != 1:
        return ObjectColumn(len(column), functools.partial(_object, arrow, column))
    if len(arrays) == 1:
        return DenseColumn(arrays[0])
    start = shm.address_of(file)
    if all(
        each.nbytes and each.flags.c_contiguous and 0 <= shm.address_of(each) - start < len(file) for each in arrays
    ):
        return ChunkedColumn(file, arrays)
    return DenseColumn(np.concatenate(arrays))


def array_of(arrow: Any, chunk: Any) -> NDArray[Any] | None:
    """None unless the rows are numbers of one shape. A missing float is NaN, and a missing time NaT."""
    kind, types = chunk.type, arrow.types
    if types.is_floating(kind) or types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind):
        return np.asarray(chunk.to_numpy(zero_copy_only=False))
    if chunk.null_count:
        return None
    if types.is_integer(kind) or types.is_boolean(kind):
        return np.asarray(chunk.to_numpy(zero_copy_only=False))
    if isinstance(kind, arrow.BaseExtensionType):
        array = array_of(arrow, chunk.storage)
        return _as_tensors(array, kind) if array is not None and isinstance(kind, arrow.FixedShapeTensorType) else array
    if types.is_fixed_size_list(kind):
        width = kind.list_size
    elif types.is_list(kind) or types.is_large_list(kind):
        widths = np.diff(chunk.offsets.to_numpy())
        width = int(widths[0]) if len(widths) else 0
        if (widths != width).any():
            return None
    else:
        return None
    inner = array_of(arrow, chunk.flatten())
    return None if inner is None else inner.reshape(len(chunk), width, *inner.shape[1:])


def _as_tensors(array: NDArray[Any], kind: Any) -> NDArray[Any]:
    array = array.reshape(len(array), *kind.shape)
    return array.transpose(0, *(axis + 1 for axis in kind.permutation)) if kind.permutation else array


def _object(arrow: Any, column: Any, row: int) -> Any:
    value = column[row]
    array = array_of(arrow, value.values) if isinstance(value, arrow.ListScalar) and value.is_valid else None
    return value.as_py() if array is None else array.copy()
