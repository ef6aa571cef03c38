"""An Arrow file's columns, as views of the mapped file wherever its bytes are what NumPy expects."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import require
from stoker.sources.table.catalog import Key
from stoker.sources.table.columns import ChunkedColumn, Column, DenseColumn, ObjectColumn
from stoker.system import mapped, shm

_FILE_MAGIC = b"ARROW1"
_STREAM_MAGIC = b"\xff\xff\xff\xff"


def read(path: str, choose: Callable[[list[Key]], list[Key]]) -> dict[Key, Column]:
    """Only the columns that ``choose`` keeps are decompressed."""
    file = mapped.map_file(path)
    head = file[:8].tobytes()
    if head.startswith(b"PAR1"):
        raise ValueError(f"{path} is a Parquet file, which cannot be mapped. Save it as uncompressed Arrow (Feather).")
    if not head.startswith((_FILE_MAGIC, _STREAM_MAGIC)):
        raise ValueError(
            f"{path} is not an Arrow file. Table reads one of those, a folder written by TensorDict.memmap_, "
            "a folder of .npy files, or a dict of arrays."
        )
    arrow = require("pyarrow", "table")
    reader = arrow.ipc.open_file if head.startswith(_FILE_MAGIC) else arrow.ipc.open_stream

    def open_with(fields: list[int] | None) -> Any:
        options = arrow.ipc.IpcReadOptions(included_fields=fields, use_threads=False)  # It may be in a fork.
        return reader(arrow.py_buffer(file), options=options)

    try:
        schema = open_with(None).schema
        keys = choose([key for field in schema for key in _keys(arrow, field)])
        fields = [at for at, name in enumerate(schema.names) if any(key[0] == name for key in keys)]
        if _is_compressed(file, open_with(None)):
            table = open_with(fields).read_all()
        else:
            table = open_with(None).read_all().select(fields)  # Asked for some fields only, pyarrow copies them.
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Write it again.") from None
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError(f"{path} has several columns of one name. Rename them, or leave them out with columns=.")
    return {key: _column(arrow, file, table, key) for key in keys}


def _is_compressed(file: shm.Bytes, reader: Any) -> bool:
    """pyarrow has no flag for it, but a decompressed batch lies outside the mapped file."""
    is_stream = not hasattr(reader, "get_batch")
    first = next(iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches)), None)
    buffers = [] if first is None else [buffer for column in first.columns for buffer in column.buffers() if buffer]
    return any(not 0 <= buffer.address - shm.address_of(file) < len(file) for buffer in buffers)


def _keys(arrow: Any, field: Any) -> list[Key]:
    if not arrow.types.is_struct(field.type):
        return [(field.name,)]
    return [(field.name, *key) for inner in field.type for key in _keys(arrow, inner)]


def _column(arrow: Any, file: shm.Bytes, table: Any, key: Key) -> Column:
    column = table.column(key[0])
    for name in key[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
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
