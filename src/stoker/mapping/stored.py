"""A map whose results go to disk: find its folder, run what is left of it, and finish it."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from stoker.common.files import NO_ROOM
from stoker.engine.random.seeds import Roots
from stoker.errors import add_note, warn
from stoker.mapping import claims, fingerprint, folders, journal, parts, pieces, seeding
from stoker.mapping.arguments import MapArguments
from stoker.mapping.columns import NOTHING, VALUE, ColumnTypes
from stoker.mapping.fingerprint import Key
from stoker.mapping.job import MapJob, MapSpec
from stoker.mapping.pieces import PieceWriter, Storage
from stoker.mapping.runner import MapRunner
from stoker.mapping.sorting import Lengths

_WHOLE = "-whole"
"""Ends the name of the folder for a map that must not reuse one from which rows are missing."""


def folder_for(home: Path, key: Key, output: Path | None, *, reuse: bool) -> Path:
    if output is not None:
        folders.check_replaceable(output, key.name)
    return claims.claim(home / key.name, key, reuse=reuse)


def map_to_folder(
    runner: MapRunner, spec: MapSpec, storage: Storage, folder: Path, roots: Roots, *, reuse: bool
) -> parts.FinishedFiles:
    """With ``storage.output``, the name of ``folder`` is the map's key."""
    key = folder.name
    if reuse and runner.options.on_error == "raise" and (folder / journal.SKIPS).exists():
        folder = folder.with_name(key + _WHOLE)
    if reuse and runner.promises_one_process and (folder / journal.TAINTED).exists():
        reuse = False
        runner.stay_in_process("changed what it holds in an earlier call")
        warn(
            "This map starts again in one process: its function changes what it holds, and the state that went with "
            'the earlier rows is lost. If no result depends on that state, pass num_proc="auto" to keep those rows.'
        )
    try:
        with journal.opened(folder, spec.partition, roots, reuse=reuse) as backlog:
            earlier = backlog.sealed["skipped"] if backlog.sealed and backlog.sealed["parts"] else 0
            if earlier := earlier or sum(piece.skipped for piece in backlog.pieces):
                warn(f"{earlier} row(s) were skipped in the run that this map goes on from, and stay so.")
            if spec.length is not None and spec.lengths is None and backlog.done < spec.partition.rows:
                spec.lengths = _measure(runner, spec.measuring(), backlog)
            open_writer = functools.partial(PieceWriter, folder, storage, spec.source, spec.call.batched)
            for _ in runner.run(spec, MapJob(spec, open_writer, backlog.roots), backlog):
                pass
            finished = parts.finish(runner, backlog, storage, batched=spec.call.batched)
    except OSError as error:
        if error.errno in NO_ROOM:
            add_note(error, f"There is no room in {folder}. Make some and repeat the call, or change output=.")
        raise
    if storage.output is not None:
        folders.publish(finished.parquet or finished.arrow, storage.output, key)
    return finished


def _measure(runner: MapRunner, spec: MapSpec, backlog: journal.Journal) -> Lengths:
    """The lengths are stored too, so that ranks share the work and a resumed map sorts as before."""
    found = map_to_folder(runner, spec, Storage(), backlog.path / "lengths", backlog.roots, reuse=True)
    column = pa.concat_tables([pieces.read(path) for path in found.arrow])[VALUE]
    if len(column) != spec.partition.rows:
        raise ValueError("sort_by could not measure every row. Sort by a column instead.")
    return lambda start, stop: column.slice(start, stop - start).to_numpy()


def map_to_rows(runner: MapRunner, spec: MapSpec, items: Any, asked: MapArguments, types: ColumnTypes) -> StoredRows:
    assert asked.output is not None
    roots, name = seeding.draw_roots(), asked.new_fingerprint
    identity = (name, spec.call, tuple(spec.partition), spec.length, runner.options.seeding, items)
    key, reuse = fingerprint.key_of(*identity, trusted=name is not None) or Key.random(), asked.reuse is not False
    folder = folder_for(asked.output / folders.HIDDEN, key, asked.output, reuse=reuse)
    storage = Storage(types, output=asked.output, parquet=asked.parquet)
    return StoredRows(map_to_folder(runner, spec, storage, folder, roots, reuse=reuse).arrow)


class StoredRows(Sequence[Any]):
    """The results of a sequence, read from their files on demand. ``table`` has them as Arrow."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._written = [path.stat().st_mtime_ns for path in paths]
        self.table = pa.concat_tables([pieces.read(path) for path in paths])
        self._batches = self.table.to_batches()
        self._starts = [0, *itertools.accumulate(map(len, self._batches))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[operator.index(index)]
        at = bisect.bisect_right(self._starts, row) - 1
        return _results(self._batches[at].slice(row - self._starts[at], 1))[0]

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            for start in range(0, len(batch), 1024):
                yield from _results(batch.slice(start, 1024))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (list, StoredRows)):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"StoredRows({len(self)} rows in {self._paths[0].parent})"

    def __stoker_fingerprint__(self) -> Any:
        """With the files' times: a map that is run again may write other rows under the same names."""
        return self._paths, self._written

    def __reduce__(self) -> Any:
        return StoredRows, (self._paths,)


def _results(batch: pa.RecordBatch) -> list[Any]:
    if batch.schema.names == [NOTHING]:
        return [{} for _ in range(len(batch))]
    bare = batch.num_columns == 1 and ColumnTypes().features_of(batch.schema)
    return list((batch.column(0) if bare else batch).to_pylist())
