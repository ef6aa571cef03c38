"""Parquet files, converted once into an Arrow stream in a cache folder, which can be mapped."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.common.files import create_synced, replacing, target_of
from stoker.common.progress import ProgressBar
from stoker.engine.random import seeds
from stoker.errors import require
from stoker.sources import caches
from stoker.sources.identity import Files
from stoker.sources.table import catalog
from stoker.sources.table.arrow import chosen_fields
from stoker.system import mapped, shm

VERSION = 1
_MAGIC = b"PAR1"
_SUFFIXES = (".parquet", ".parq", ".pq")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SPLIT = re.compile(r"(?:^|/)(train|test|val|valid|validation|dev)(?=[-_./])", re.IGNORECASE)
_BYTES_AT_ONCE, _ROWS_AT_ONCE, _ROWS_MEASURED = 8 << 20, 1 << 20, 16
_READ_BUFFER = 1 << 20


def find(origin: str) -> list[str]:
    """The Parquet files that a file, a folder or a glob stands for, in the order of their names."""
    if os.path.isfile(origin):
        return [origin] if _is_parquet(origin) else []
    if not os.path.isdir(origin):
        return sorted(filter(os.path.isfile, glob.glob(origin, recursive=True)))
    found: list[str] = []
    for folder, folders, names in os.walk(origin, followlinks=True):
        folders[:] = [name for name in folders if not _is_bookkeeping(name)]
        found += filter(_is_parquet, (os.path.join(folder, name) for name in names if not _is_bookkeeping(name)))
    splits = {match[1] for path in found if (match := _SPLIT.search(os.path.relpath(path, origin)))}
    if len(splits) > 1:
        raise ValueError(
            f"{origin} holds the Parquet files of several splits: {', '.join(sorted(splits))}. Pass those of one, "
            'by a glob such as "data/train-*.parquet", or all of them by "data/**/*.parquet".'
        )
    return sorted(found)


def _is_bookkeeping(name: str) -> bool:
    """Spark's ``_SUCCESS`` and ``_temporary`` are. A partition such as ``_id=1`` is not."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_parquet(path: str) -> bool:
    if path.lower().endswith(_SUFFIXES):
        return True
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def converted(files: Files, origin: str, paths: list[str], wanted: list[Any] | None, cache: str | None) -> shm.Bytes:
    """The mapped copy of the ``wanted`` columns. Of processes that start together, one converts and the others wait."""
    root = origin if os.path.isdir(origin) else os.path.commonpath([os.path.dirname(path) for path in paths])
    if paths[0] not in files:
        files.include(*(os.fsencode(os.path.relpath(os.path.dirname(path), root)) for path in paths))
    files.note(*paths)
    key = seeds.digest(files.version().digest, list(map(os.fsencode, paths)), repr(wanted))
    target = Path(cache or caches.default_folder("tables"), f"{key:016x}.v{VERSION}.arrows")
    if (copy := _whole(target)) is not None:
        return copy
    try:
        with _alone(target):
            if (copy := _whole(target)) is not None:
                return copy
            with replacing(target) as draft:
                with create_synced(draft) as sink:
                    _Conversion(root, paths, wanted).write(sink, f"Converting {os.path.basename(origin)}")
                files.verify()
                with open(draft, "rb") as file:
                    return mapped.map_file(file)
    except OSError as error:
        raise OSError(
            error.errno,
            f"{origin} could not be converted into {target.parent} ({error}). Pass cache_dir= a folder that can be "
            "written and has room for the uncompressed columns.",
        ) from None


def _whole(path: Path) -> shm.Bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if (copy := mapped.map_file(file))[-len(_END_OF_STREAM) :].tobytes() == _END_OF_STREAM:
            return copy
    return None


@contextlib.contextmanager
def _alone(target: Path) -> Iterator[None]:
    """Where the file system has no locks, each process converts for itself."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.with_suffix(".lock"), "ab") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            for path in target.parent.iterdir():
                if target_of(path.name) == target.name:  # Its writer was killed.
                    path.unlink()
        yield


class _Conversion:
    def __init__(self, root: str, paths: list[str], wanted: list[Any] | None) -> None:
        self._arrow = arrow = require("pyarrow", "table")
        self._paths, self._rows, self._partitions = paths, 0, _partitions(root, paths)
        schemas = {}
        for path in paths:
            with self._opened(path) as file:
                self._rows += file.metadata.num_rows
                schema = file.schema_arrow
            added = [arrow.field(name, value.type) for name, value in self._partitions[path].items()]
            schemas[path] = arrow.schema([*schema, *(each for each in added if each.name not in schema.names)])
        everything = {field.name: field for schema in schemas.values() for field in schema}
        keys, _ = chosen_fields(
            arrow,
            arrow.schema(everything.values()) if len(paths) > 1 else schemas[paths[0]],
            lambda keys: keys if wanted is None else catalog.choose(keys, wanted),
            paths[0],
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
            with (
                open(path, "rb") as data,
                parquet.ParquetFile(
                    data, buffer_size=_READ_BUFFER, pre_buffer=False, page_checksum_verification=True
                ) as file,
            ):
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
            groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
            row_bytes = max((group.total_byte_size / group.num_rows for group in groups if group.num_rows), default=1)
            for first in file.iter_batches(_ROWS_MEASURED, **options):  # Encoded values may be far smaller.
                row_bytes = max(1, row_bytes, first.nbytes / max(1, len(first)))
                break
            yield from file.iter_batches(min(_ROWS_AT_ONCE, math.ceil(_BYTES_AT_ONCE / max(1, row_bytes))), **options)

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


def _partitions(root: str, paths: list[str]) -> dict[str, dict[str, Any]]:
    """The columns that each file has by lying in folders such as ``label=3``."""
    if not any("=" in os.path.dirname(path)[len(root) :] for path in paths):
        return {path: {} for path in paths}
    arrow, dataset = require("pyarrow", "table"), require("pyarrow.dataset", "table")
    found = dataset.dataset(paths, format="parquet", partitioning="hive", partition_base_dir=root)
    types = found.partitioning.schema
    keys = {each.path: dataset.get_partition_keys(each.partition_expression) for each in found.get_fragments()}
    return {path: {each.name: arrow.scalar(keys[path].get(each.name), each.type) for each in types} for path in paths}
