"""``map`` for a ``datasets.Dataset``."""

from __future__ import annotations

import copy
import dataclasses
import functools
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from stoker.mapping import folders, hf, seeding, sorting, stored
from stoker.mapping.arguments import Arguments
from stoker.mapping.chunks import Chunk, Grain
from stoker.mapping.columns import VALUE, ColumnTypes
from stoker.mapping.driver import Driver
from stoker.mapping.features import FeatureTypes
from stoker.mapping.job import Call
from stoker.mapping.parts import Finished, Layout
from stoker.mapping.pieces import USUAL_WINDOW
from stoker.mapping.stored import StoredMap

_IN_MEMORY_BYTES = 16 << 20
"""A result that is not cached is read into memory up to this size, and mapped from a temporary folder beyond."""
_SENT_BYTES = 16 << 20


def map_dataset(driver: Driver, dataset: Any, asked: Arguments) -> Any:
    asked.check_columns(dataset.column_names)
    _check_cache_file(dataset, asked.cache_file)
    if not asked.grain(len(dataset)).rows:
        if asked.output is not None:
            folders.publish([], asked.output, stored.random_key())
        # Where drop_last_batch leaves the function uncalled, ``datasets`` changes nothing.
        return dataset if len(dataset) else dataset.map(remove_columns=asked.remove_columns or None)
    roots, work = seeding.draw_roots(), _work(driver, dataset, asked)
    reuse = asked.reuse if asked.reuse is not None else asked.output is not None or datasets.is_caching_enabled()
    home = _home(dataset, asked)
    key = None
    if reuse or home is not None:
        identity = (asked.identity(), work.call, driver.options.seeding, dataset)
        key = stored.key_of(*identity, trusted=asked.new_fingerprint is not None, lasting=home is not None)
    if home is None:
        return _map_in_scratch(dataset, asked, functools.partial(work.run, driver, roots=roots), key)
    key = key or stored.random_key()
    if asked.output is not None:
        folders.check_replaceable(asked.output, key)
    finished = work.run(driver, home / key, roots, reuse=reuse)
    if asked.output is not None:
        stored.publish(finished, asked.output, key)
    if asked.cache_file is not None and finished.arrow:
        folders.link(finished.arrow[0], asked.cache_file)
        finished = finished._replace(arrow=[asked.cache_file])
    return _result(dataset, asked, finished, key, in_memory=asked.keep_in_memory)


def _check_cache_file(dataset: Any, file: Path | None) -> None:
    if file is not None and file.resolve() in {Path(each["filename"]).resolve() for each in dataset.cache_files}:
        raise ValueError(f"The result would replace {file}, which holds the input. Choose another cache_file_name.")


def _map_in_scratch(dataset: Any, asked: Arguments, run: Any, key: str | None) -> Any:
    scratch = folders.ScratchFolder(hf.scratch_root(), key)
    try:
        finished = run(scratch.path / "map", reuse=True)
        in_memory = asked.keep_in_memory or sum(path.stat().st_size for path in finished.arrow) <= _IN_MEMORY_BYTES
        before = scratch.path
        scratch.retire()
        finished = finished._replace(arrow=[scratch.path / path.relative_to(before) for path in finished.arrow])
        result = _result(dataset, asked, finished, key or stored.random_key(), in_memory=in_memory)
    except BaseException:
        scratch.close()
        raise
    if in_memory:
        scratch.close()
    else:
        scratch.keep_until_exit()
    return result


def _result(dataset: Any, asked: Arguments, finished: Finished, key: str, *, in_memory: bool) -> Any:
    if not finished.arrow:
        return dataset
    name = asked.new_fingerprint or key[:16] + (f"-{finished.skipped}" if finished.skipped else "")
    return hf.rebuild(dataset, finished.arrow, name, in_memory=in_memory)


def _home(dataset: Any, asked: Arguments) -> Path | None:
    """The folder that holds the folders of this dataset's maps, or None if they are not cached."""
    if asked.output is not None:
        return asked.output / folders.HIDDEN
    if asked.cache_file is not None:
        return asked.cache_file.parent / folders.HIDDEN
    if asked.keep_in_memory or not datasets.is_caching_enabled() or not dataset.cache_files:
        return None
    first = Path(dataset.cache_files[0]["filename"])
    home = folders.beside(first)
    return home if not folders.is_scratch(first) and folders.is_writable(home) else None


def _work(driver: Driver, dataset: Any, asked: Arguments) -> StoredMap:
    call, grain = asked.call(len(dataset)), asked.grain(len(dataset))
    rows = hf.DatasetSource(dataset, asked.input_columns, asked.remove_columns)
    rows.count(len(dataset))
    types = FeatureTypes(
        dataset.features,
        asked.features,
        tries_old=asked.try_original_type or not asked.batched,
        uses_json=asked.use_json,
        nullable=not asked.disable_nullable,
    )
    layout = Layout(parquet=asked.parquet, single=asked.cache_file is not None)
    work = _sending(driver, StoredMap(call, grain, rows, types, asked.writer_batch_size or USUAL_WINDOW, layout), rows)
    if isinstance(asked.sort_by, str):
        work.lengths = functools.partial(rows.lengths, asked.sort_by)
        work.lengths(0, 1)  # A column without a length is refused before any worker starts.
    elif (length := asked.length(driver.options)) is not None:
        whole = hf.DatasetSource(dataset, None, dataset.column_names)
        single = Grain.of(grain.rows, None, sorts=False)
        measure = StoredMap(Call(functools.partial(_measure, length)), single, whole, ColumnTypes(), note=" (sort_by)")
        work.lengths = _sending(driver, measure, whole)
    return work


def _measure(length: sorting.Length, row: Any) -> dict[str, float]:
    return {VALUE: length(row)}


def _sending(driver: Driver, work: StoredMap, rows: hf.DatasetSource) -> StoredMap:
    """Another machine need not see the input's files, so it gets the rows with each chunk."""
    if not driver.is_remote:
        return work
    bare = copy.copy(rows)
    bare.data = bare.indices = None
    return dataclasses.replace(
        work, source=bare, load=functools.partial(_load, rows), most=_SENT_BYTES // rows.row_bytes
    )


def _load(rows: hf.DatasetSource, chunk: Chunk) -> pa.Buffer:
    table = rows.stored(chunk.rows(range(len(chunk))))
    # A slice would be pickled with all of the buffers that it is cut from.
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    rows.count(len(chunk))
    return stream.getvalue()
