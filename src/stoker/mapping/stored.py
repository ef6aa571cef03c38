"""A map whose results go to disk: find its folder, run what is left of it, and finish it."""

from __future__ import annotations

import bisect
import dataclasses
import errno
import itertools
import operator
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from stoker.engine.random.seeds import Roots
from stoker.errors import add_note, warn
from stoker.mapping import fingerprint, folders, journal, parts, pieces, seeding, sorting
from stoker.mapping.chunks import Chunk, Grain
from stoker.mapping.columns import NOTHING, VALUE, ColumnTypes
from stoker.mapping.driver import Driver
from stoker.mapping.job import Call, MapJob, Source
from stoker.mapping.pieces import FileSink
from stoker.mapping.sequences import Items

_WHOLE = "-whole"


@dataclasses.dataclass
class StoredMap:
    call: Call
    grain: Grain
    source: Source
    column_types: ColumnTypes
    window: int = pieces.USUAL_WINDOW
    layout: parts.Layout = parts.Layout()  # noqa: RUF009
    lengths: sorting.Lengths | StoredMap | None = None
    """For ``sort_by``: the lengths, or the map that measures them."""
    load: Callable[[Chunk], Any] | None = None
    """The rows of a chunk, if they are to be sent with it."""
    most: int = 1 << 40
    """Rows in one chunk."""
    note: str = ""

    def run(self, driver: Driver, folder: Path, roots: Roots, *, reuse: bool) -> parts.Finished:
        if reuse and driver.options.on_error == "raise" and (folder / journal.SKIPS).exists():
            folder = folder.with_name(folder.name + _WHOLE)
        files = FileSink(folder, self.column_types, self.window, wraps=isinstance(self.source, Items))
        try:
            with journal.opened(folder, self.grain, roots, reuse=reuse) as agenda:
                earlier = agenda.sealed["skipped"] if agenda.sealed and agenda.sealed["parts"] else 0
                if earlier := earlier or sum(piece.skipped for piece in agenda.pieces):
                    warn(f"{earlier} row(s) were skipped in the run that this map goes on from, and stay so.")
                job = MapJob(self.call, self.source, files, self.grain.unit, agenda.roots)
                lengths = None if agenda.done == self.grain.rows else self._measure(driver, agenda)
                cut = self._loading(sorting.Cutter(self.grain, lengths))
                for _ in driver.run(job, agenda, cut, self.most // self.grain.unit, self.note):
                    pass
                return parts.finish(driver, agenda, files, self.layout, batched=self.call.batch_size is not None)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                add_note(error, f"There is no room in {folder}. Make some and repeat the call, or change output=.")
            raise

    def _measure(self, driver: Driver, agenda: journal.Journal) -> sorting.Lengths | None:
        if not isinstance(self.lengths, StoredMap):
            return self.lengths
        found = self.lengths.run(driver, agenda.path / "lengths", agenda.roots, reuse=True)
        column = pa.concat_tables([pieces.read(path) for path in found.arrow])[VALUE]
        if len(column) != self.grain.rows:
            raise ValueError("sort_by could not measure every row. Sort by a column instead.")
        return lambda start, stop: column.slice(start, stop - start).to_numpy()

    def _loading(self, cut: sorting.Cutter) -> Callable[[range], Chunk]:
        def loaded(places: range) -> Chunk:
            chunk = cut(places)
            chunk.payload = None if self.load is None else self.load(chunk)
            return chunk

        return loaded


def key_of(*identity: Any, trusted: bool, lasting: bool) -> str | None:
    """The name of the map's folder, or None if the hash cannot tell whether an earlier map was the same."""
    key, opaque = fingerprint.of(*identity)
    if opaque and not trusted:
        if lasting:
            warn(
                f"The function holds a {opaque[0]}, which cannot be hashed, so this map can neither be resumed nor "
                "shared by ranks. Pass new_fingerprint=, and change it whenever that object changes."
            )
        return None
    return key


def random_key() -> str:
    return secrets.token_hex(16)


def publish(finished: parts.Finished, output: Path, key: str) -> None:
    folders.publish(finished.parquet or finished.arrow, output, key)


def map_items(
    driver: Driver,
    items: Any,
    call: Call,
    grain: Grain,
    length: sorting.Length | None,
    output: Path,
    *,
    parquet: bool,
    name: str | None,
    reuse: bool,
) -> StoredRows:
    roots = seeding.draw_roots()
    work = StoredMap(call, grain, Items(items), ColumnTypes(), layout=parts.Layout(parquet))
    if length is not None:
        single = Grain.of(grain.rows, None, sorts=False)
        work.lengths = StoredMap(Call(length), single, work.source, ColumnTypes(), note=" (sort_by)")
    identity = (name, call, tuple(grain), length, driver.options.seeding, items)
    key = key_of(*identity, trusted=name is not None, lasting=True) or random_key()
    folders.check_replaceable(output, key)
    finished = work.run(driver, output / folders.HIDDEN / key, roots, reuse=reuse)
    publish(finished, output, key)
    return StoredRows(finished.arrow)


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
