"""``map`` for a ``datasets.Dataset``."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import datasets

from stoker.mapping import claims, fingerprint, folders, hf, journal, seeding, stored
from stoker.mapping.arguments import MapArguments
from stoker.mapping.features import FeatureTypes
from stoker.mapping.fingerprint import Key
from stoker.mapping.pieces import DEFAULT_WRITER_BATCH, Storage
from stoker.mapping.runner import MapRunner

_IN_MEMORY_BYTES = 16 << 20
"""A result that is not cached is read into memory up to this size, and mapped from a temporary folder beyond."""


def map_dataset(runner: MapRunner, dataset: Any, asked: MapArguments) -> Any:
    asked.check_columns(dataset.column_names)
    _check_cache_file(dataset, asked.cache_file)
    rows = hf.DatasetRows(dataset, asked.input_columns, asked.remove_columns, sent=runner.is_remote)
    spec = asked.spec(rows, len(dataset), runner.options)
    if not spec.partition.rows:
        if asked.output is not None:
            folders.publish([], asked.output, Key.random().name)
        # Where drop_last_batch leaves the function uncalled, ``datasets`` changes nothing.
        return dataset if len(dataset) else dataset.map(remove_columns=asked.remove_columns or None)
    rows.count_read(len(dataset))  # Releases the pages that opening the dataset touched.
    if isinstance(asked.sort_by, str):
        spec.lengths = functools.partial(rows.lengths, asked.sort_by)
        spec.lengths(0, 1)  # A column without a length is refused before any worker starts.
    roots, storage, home = seeding.draw_roots(), _storage(dataset, asked), _home(dataset, asked)
    reuse = asked.reuse if asked.reuse is not None else asked.output is not None or datasets.is_caching_enabled()
    key = None
    if reuse or home is not None:
        identity = (asked.identity(), spec.call, runner.options.seeding, dataset)
        key = fingerprint.key_of(*identity, trusted=asked.new_fingerprint is not None, warns=home is not None)
    if home is not None:
        key = key or Key.random()
        folder = stored.folder_for(home, key, asked.output, reuse=reuse)
        paths, _, skipped = stored.map_to_folder(runner, spec, storage, folder, roots, reuse=reuse)
        if paths and not key.newest and journal.predates_claims(paths[0].parent):
            key = Key.of(key.name)  # Later maps are cached under the fingerprint that these very rows had.
        if asked.cache_file is not None and paths:
            folders.link(paths[0], asked.cache_file)
            paths = [asked.cache_file]
        return _result(dataset, asked, paths, skipped, key, in_memory=asked.keep_in_memory)
    with contextlib.closing(folders.ScratchFolder(hf.scratch_root(), None if key is None else key.name)) as scratch:
        key = key or Key.random()
        folder = claims.claim(scratch.path / "map", key, reuse=reuse)
        paths, _, skipped = stored.map_to_folder(runner, spec, storage, folder, roots, reuse=True)
        in_memory = asked.keep_in_memory or sum(path.stat().st_size for path in paths) <= _IN_MEMORY_BYTES
        result = _result(dataset, asked, scratch.retire(paths), skipped, key, in_memory=in_memory)
        scratch.is_mapped = not in_memory
        return result


def _check_cache_file(dataset: Any, file: Path | None) -> None:
    if file is not None and file.resolve() in {Path(each["filename"]).resolve() for each in dataset.cache_files}:
        raise ValueError(f"The result would replace {file}, which holds the input. Choose another cache_file_name.")


def _result(dataset: Any, asked: MapArguments, paths: list[Path], skipped: int, key: Key, *, in_memory: bool) -> Any:
    name = asked.new_fingerprint or key.whole[:16] + (f"-{skipped}" if skipped else "")
    return hf.rebuild(dataset, paths, name, in_memory=in_memory) if paths else dataset


def _home(dataset: Any, asked: MapArguments) -> Path | None:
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


def _storage(dataset: Any, asked: MapArguments) -> Storage:
    types = FeatureTypes(
        dataset.features,
        asked.features,
        tries_old=asked.try_original_type or not asked.batched,
        uses_json=asked.use_json,
        nullable=not asked.disable_nullable,
    )
    writer_batch = asked.writer_batch_size or DEFAULT_WRITER_BATCH
    return Storage(types, writer_batch, asked.output, asked.parquet, single_file=asked.cache_file is not None)
