"""TensorDict's memory-mapped folders, read with neither tensordict nor torch, and batches as TensorDicts."""

from __future__ import annotations

import copy
import functools
import json
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common import dtypes
from stoker.errors import require
from stoker.sources.identity import Files
from stoker.sources.table.catalog import BatchShapes, Key, Opener
from stoker.sources.table.columns import Column, DenseColumn, ObjectColumn

_FORMAT_VERSION = 1
_ESCAPES = {code: f"%{code:02X}" for code in (*range(32), 127, *b'/<>:"|?*\\ %')}


def is_saved_in(folder: str) -> bool:
    """A folder of ``.npy`` files may have a ``meta.json`` of its own."""
    try:
        return "_type" in _meta(folder)
    except ValueError:
        if any(name.lower().endswith(".npy") for name in os.listdir(folder)):
            return False
        raise
    except FileNotFoundError:
        return False


def read(
    files: Files, folder: str, shapes: BatchShapes, prefix: Key = (), length: int = 0
) -> Iterator[tuple[Key, Opener]]:
    """The folder's columns. Its batch sizes are added to ``shapes``."""
    meta = _meta(folder, files)
    if isinstance(version := meta.get("_format_version", 0), int) and version > _FORMAT_VERSION:
        raise ValueError(
            f"{folder} has TensorDict's format version {version}, and this stoker reads up to version "
            f"{_FORMAT_VERSION}. Upgrade stoker, or pass TensorDict.load_memmap(folder) in place of the folder."
        )
    if not isinstance(meta.get("shape"), list):
        if os.path.isdir(inner := os.path.join(folder, "_tensordict")):  # A tensorclass.
            yield from read(files, inner, shapes, prefix, length)
        else:
            yield prefix, functools.partial(_non_tensor, folder, meta, length)
        return
    shapes[prefix] = tuple(meta["shape"][1:])
    for name, entry in meta.items():
        if isinstance(entry, dict) and "type" in entry:
            yield from read(files, _path(folder, name, ""), shapes, (*prefix, name), next(iter(meta["shape"]), length))
        elif isinstance(entry, dict) and "dtype" in entry:
            yield (*prefix, name), functools.partial(_tensor, files, _path(folder, name, ".memmap"), entry)


def _meta(folder: str, files: Files | None = None) -> dict[str, Any]:
    path = os.path.join(folder, "meta.json")
    with open(path, "rb") if files is None else files.open(path) as file:
        try:
            meta = json.loads(file.read())
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}). Save the TensorDict again.") from None
    return meta if isinstance(meta, dict) else {}


def _path(folder: str, name: str, suffix: str) -> str:
    """Older releases escaped nothing."""
    escaped = {"": "%", ".": "%2E", "..": "%2E%2E"}.get(name) or name.translate(_ESCAPES)
    path, plain = os.path.join(folder, escaped + suffix), os.path.join(folder, name + suffix)
    return plain if name.strip(".") and "/" not in name and not os.path.exists(path) and os.path.exists(plain) else path


def _tensor(files: Files, path: str, entry: dict[str, Any]) -> Column:
    if not isinstance(sizes := entry.get("shape"), list) or not all(type(size) is int and size >= 0 for size in sizes):
        raise ValueError(f"The meta.json beside {path} is damaged: it gives the shape {sizes}. Save it again.")
    dtype, shape = dtypes.from_torch(entry["dtype"]), tuple(sizes)
    if dtype is None:
        raise ValueError(f"{path} holds {entry['dtype']}, which this stoker does not know. Leave it out with columns=.")
    if not shape:
        raise ValueError(f"{path} holds a single value, which has no rows. Leave it out with columns=.")
    if not entry.get("is_nested"):
        return DenseColumn(_map(files, path, shape, dtype))
    shapes = _map(files, path.removesuffix(".memmap") + ".shape.memmap", shape, np.dtype(np.int64))
    edges = np.concatenate([[0], shapes.prod(axis=1).cumsum()])
    values = _map(files, path, (int(edges[-1]),), dtype)
    return ObjectColumn(len(shapes), lambda row: values[edges[row] : edges[row + 1]].reshape(shapes[row]).copy())


def _map(files: Files, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A file that was written over may be longer than its tensor, and an empty tensor has none."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    memory = files.map(path)
    if len(memory) < size:
        raise ValueError(
            f"{path} is truncated: {dtype} of shape {shape} make {size:,} bytes, but the file has {len(memory):,}. "
            "Save the TensorDict again."
        )
    return np.ndarray(shape, dtype, memory)


def _non_tensor(folder: str, meta: dict[str, Any], length: int) -> Column:
    data = meta.get("data")
    if "stack_dim" in meta and isinstance(data, list):
        return ObjectColumn.of(data)
    if "stack_dim" not in meta and "data" in meta:
        return ObjectColumn(length, lambda _: copy.deepcopy(data))
    raise ValueError(
        f"{folder} holds pickled objects or a lazy stack, which Table does not read from a folder. "
        "Leave it out with columns=, or pass TensorDict.load_memmap(folder) in place of the folder."
    )


def build(values: dict[Any, Any], rows: tuple[int, ...], batch_shapes: BatchShapes, at: Key = ()) -> Any:
    """``rows`` is the batch's length, or empty for one sample."""
    tensordict = require("tensordict", "table")
    entries = {}
    for name, value in values.items():
        if isinstance(value, dict) and (*at, name) in batch_shapes:
            entries[name] = build(value, rows, batch_shapes, (*at, name))
        elif hasattr(value := dtypes.column_to_torch(value), "is_cpu"):
            entries[name] = value
        elif rows:
            entries[name] = _stack(tensordict, list(value), len(batch_shapes[at]))
        else:
            entries[name] = _stack(tensordict, value, len(batch_shapes[at]) - 1)
    return tensordict.TensorDict(entries, batch_size=(*rows, *batch_shapes[at]))


def _stack(tensordict: Any, values: Any, depth: int) -> Any:
    if depth < 0 or not isinstance(values, list) or not values:
        return tensordict.NonTensorData(values)
    return tensordict.NonTensorStack(*(_stack(tensordict, each, depth - 1) for each in values))
