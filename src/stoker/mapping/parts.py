"""Turn a map's pieces into its finished files: with one schema, in the input's order, and not too many of them."""

from __future__ import annotations

import base64
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker.common.files import replacing
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Engine
from stoker.engine.job import Code, Description, Job
from stoker.engine.options import Options
from stoker.engine.task import Draw
from stoker.engine.worker.step import Step
from stoker.mapping import pieces, schemas, unify
from stoker.mapping.columns import ROW
from stoker.mapping.journal import Journal, Piece
from stoker.mapping.pieces import Storage, TableWriter
from stoker.mapping.runner import MapRunner, own_cores

_MOST_PIECES = 512
_MOST_PARTS = 4096
"""A process may have only some 65,000 mappings."""
_PART_BYTES = 128 << 20
_TRIVIAL_BYTES = 4 << 20
_SLICE_BYTES = 4 << 20


class FinishedFiles(NamedTuple):
    arrow: list[Path]
    """Empty if the function returned only None."""
    parquet: list[Path]
    skipped: int


class _Part(NamedTuple):
    name: str
    sources: list[list[str]]
    """Each list is one piece, or the pieces of one sorted window."""

    def __repr__(self) -> str:
        return self.name


def finish(runner: MapRunner, journal: Journal, storage: Storage, *, batched: bool) -> FinishedFiles:
    with journal.finishing():
        if journal.sealed is None:
            journal.seal(_plan(journal, storage, batched))
        plan, folder = journal.sealed, journal.path
        assert plan is not None
        if plan["unchanged"]:
            return FinishedFiles([], [], 0)
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(plan["schema"])))
        job = _RewriteJob(folder, storage, schema, plan["restored"])
        parts = [_Part(part["name"], part["sources"]) for part in plan["parts"]]
        sizes = [part["weight"] for part in plan["parts"]]
        copies = [
            _Part(f"part-{number:05}.parquet", [[part.name] for part in group])
            for number, group in enumerate(_grouped(parts, sizes, _part_bytes(sum(sizes))))
        ]
        job.syncs = sum(sizes) > _PART_BYTES
        _write(runner, job, parts, sum(sizes), consume=True)
        if storage.parquet:
            _write(runner, job, copies, sum(sizes), consume=False)
        if any(part["size"] is None for part in plan["parts"]):
            done = [{**part, "size": (folder / part["name"]).stat().st_size} for part in plan["parts"]]
            journal.seal({**plan, "parts": done})
        journal.keep_only({part.name for part in (*parts, *copies)})
    parquet = [folder / part.name for part in copies if storage.parquet]
    return FinishedFiles([folder / part.name for part in parts], parquet, plan["skipped"])


def _plan(journal: Journal, storage: Storage, batched: bool) -> dict[str, Any]:
    everything = sorted(journal.pieces)
    stored = [piece for piece in everything if piece.rows] or [piece for piece in everything if piece.name][:1]
    if empty := next((piece for piece in everything if piece.returned_none), None):
        answered = [piece for piece in everything if not (piece.returned_none or piece.skipped)] or stored
        if answered:
            raise pieces.partly_none(empty.start, answered[0].start)
        return {"unchanged": True, "parts": []}
    head = stored[:1] if batched else [piece for piece in stored if piece.start < storage.writer_batch]
    choice = schemas.choose(journal.path, stored, head, storage.column_types)
    parts = []
    for number, part in enumerate(_parts(stored, journal.partition.window, storage.single_file) or [[]]):
        names = [[piece.name for piece in group] for group in part]
        stays = len(names) == 1 and names[0][0] in choice.fitting
        name = names[0][0] if stays else f"part-{number:05}.arrow"
        weight = sum(piece.size for group in part for piece in group)
        parts.append({"name": name, "sources": names, "weight": weight, "size": weight if stays else None})
    return {
        "unchanged": False,
        "rows": journal.partition.rows,
        "schema": base64.b64encode(choice.schema.serialize()).decode(),
        "restored": choice.restored,
        "skipped": sum(piece.skipped for piece in everything),
        "parts": parts,
    }


def _parts(stored: list[Piece], window: int | None, single_file: bool) -> list[list[list[Piece]]]:
    groups = [list(group) for _, group in itertools.groupby(stored, lambda piece: piece.start // (window or 1))]
    sizes = [sum(piece.size for piece in group) for group in groups]
    total = sum(sizes)
    if single_file or total < _TRIVIAL_BYTES:
        return _grouped(groups, sizes, total)
    return _grouped(groups, sizes, _part_bytes(total) if window or len(groups) > _MOST_PIECES else 0)


def _part_bytes(total: int) -> int:
    return max(_PART_BYTES, 2 * total // _MOST_PARTS)


def _grouped(items: list[Any], sizes: list[int], limit: int) -> list[list[Any]]:
    groups: list[list[Any]] = []
    room = -1
    for item, size in zip(items, sizes, strict=True):
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(item)
        room -= size
    return groups


def _write(runner: MapRunner, job: _RewriteJob, parts: list[_Part], size: int, *, consume: bool) -> None:
    missing = [part for part in parts if not (job.folder / part.name).exists()]
    if not missing:
        return
    if runner.is_remote and size > _PART_BYTES:
        options = Options(workers=runner.options.workers, executor=runner.options.executor)
    else:
        alone = len(missing) == 1 or runner.options.workers == 0
        options = Options(workers=0 if alone else min(len(missing), own_cores()), executor="thread")
    # An engine of its own, so that the report is about the user's function.
    with contextlib.closing(Engine()) as engine:
        for part in engine.run(job, map(Draw, missing), options, delivery=Delivery(ordered=False, long_tasks=True)):
            for name in itertools.chain(*part.sources) if consume else ():
                (job.folder / name).unlink()


class _RewriteJob(Job):
    description = Description(Code.BUILT_IN)

    def __init__(self, folder: Path, storage: Storage, schema: pa.Schema, restored: list[str]) -> None:
        self.folder = folder
        self._schema = schema
        self._restored = restored
        self._column_types = storage.column_types
        self._batch_rows = storage.batch_rows
        self.syncs = False
        """Whether the output is large enough to be worth guarding against a power cut."""

    def run(self, part: _Part, step: Step) -> _Part:
        parquet = part.name.endswith(".parquet")
        with (
            replacing(self.folder / part.name) as draft,
            contextlib.closing(TableWriter(draft, self._schema, self._batch_rows, parquet=parquet)) as writer,
        ):
            for table in itertools.chain.from_iterable(map(self._tables, part.sources)):
                step.check_cancelled()
                writer.add(table)
            writer.finish(sync=self.syncs)
        return part

    def _tables(self, names: list[str]) -> Iterator[pa.Table]:
        tables = [pieces.read(self.folder / name) for name in names]
        if ROW not in tables[0].column_names:
            for name, table in zip(names, tables, strict=True):
                yield from (self._conformed(pa.Table.from_batches([batch]), name) for batch in table.to_batches())
            return
        order = np.argsort(np.concatenate([table[ROW].to_numpy() for table in tables]))
        yield from _taken(pa.concat_tables(list(map(self._conformed, tables, names))), order)

    def _conformed(self, table: pa.Table, source: str) -> pa.Table:
        arrays = []
        for field in self._schema:
            stored = schemas.source_of(field.name, table.schema, json=unify.has_json(field.type))
            array = pa.nulls(table.num_rows) if stored is None else table[stored]
            try:
                arrays.append(self._column_types.cast(field.name, array, field.type, old=field.name in self._restored))
            except unify.CAST_ERRORS as error:
                raise TypeError(
                    f"Column {field.name!r} has {array.type} in the rows from {int(source.split('-')[1])} on, which "
                    f"do not fit the {field.type} that the others need ({error}). Name the type with features=."
                ) from None
        return pa.Table.from_arrays(arrays, schema=self._schema)


def _taken(table: pa.Table, order: Any) -> Iterator[pa.Table]:
    size = table.nbytes
    if size <= 4 * _SLICE_BYTES:
        yield table.take(order)
        return
    # ``take`` would first join each column in memory.
    batches = table.to_batches()
    starts = np.cumsum([0, *map(len, batches)])
    step = max(1, len(order) * _SLICE_BYTES // size)
    for at in range(0, len(order), step):
        rows = order[at : at + step]
        homes = np.searchsorted(starts, rows, side="right") - 1
        gathered = [batches[home].take(rows[homes == home] - starts[home]) for home in np.unique(homes)]
        yield pa.Table.from_batches(gathered).take(np.argsort(np.argsort(homes, kind="stable")))
