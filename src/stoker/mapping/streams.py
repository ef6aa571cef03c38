"""``map`` for a ``stoker.stream``. Its rows are dicts, so the function is called as for a ``Dataset``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from stoker.errors import ShardError, add_note, require
from stoker.mapping import folders, reading, sequences
from stoker.mapping.arguments import MapArguments
from stoker.mapping.chunks import UNCOUNTED, Backlog, Chunk
from stoker.mapping.feed import Feed
from stoker.mapping.job import MapInput, MapSpec, Passed, Places
from stoker.mapping.runner import MapRunner
from stoker.streams.batching import columns_of
from stoker.streams.epoch import Runtime
from stoker.streams.inline import known_length
from stoker.streams.inputs import Indices
from stoker.streams.picks import Load
from stoker.streams.pipeline import LastMaps, Pipeline

_ROWS_AHEAD = 1024
_GUESSED_ROW_BYTES = 1024


def map_stream(runner: MapRunner, pipeline: Pipeline, asked: MapArguments) -> Any:
    with _spec_of(runner, pipeline, asked) as spec:
        if asked.output is None:
            return sequences.map_to_list(runner, spec)
        require("pyarrow", "streams")
        from stoker.mapping.passing import StreamTypes
        from stoker.mapping.stored import map_to_rows

        folders.check_unread(asked.output, reading.local_shards(pipeline))
        identity = reading.identity(pipeline), (asked.input_columns, asked.remove_columns, asked.drop_last_batch)
        return map_to_rows(runner, spec, identity, asked, StreamTypes(pipeline, runner.options.timeout))


@contextlib.contextmanager
def _spec_of(runner: MapRunner, pipeline: Pipeline, asked: MapArguments) -> Iterator[MapSpec]:
    reading.check("map", pipeline, runner.options)
    asked.refuse("Stream", "features", "disable_nullable", "cache_file")
    if asked.batched and asked.batch_size is None:
        raise ValueError("One batch of a whole stream may not fit in memory. Pass a positive batch_size.")
    if asked.sort_by is not None and pipeline.batch_stages:  # The caller needs the finished rows to measure them.
        pipeline = reading.finished_in_blocks(pipeline, _same, "sort_by")
    runner.streams = Runtime()
    rows = reading.Reading(pipeline, runner.options, runner.streams)
    with contextlib.closing(Feed(rows, pipeline, drops_last=asked.batched and asked.drop_last_batch)) as feed:
        # A stream whose every shard is damaged counts no rows, and has to be read for the error.
        count = known_length(pipeline)
        spec = asked.spec(StreamRows(feed, pipeline, asked, runner), count or _guess(pipeline), runner.options)
        if not count:
            spec.partition = spec.partition._replace(rows=UNCOUNTED)
        if spec.length is not None:
            spec.lengths = functools.partial(feed.lengths, spec.length)
        yield spec


def _same(row: Any) -> Any:
    return row


def _guess(pipeline: Pipeline) -> int:
    """It decides only how many single rows share a seed."""
    sources = [each.source for each in pipeline.inputs]
    rows = sum(
        each.length if isinstance(each, Indices) else sum(shard.size for shard in each.shards) // _GUESSED_ROW_BYTES
        for each in sources
    )
    return rows if pipeline.limit is None else min(rows, pipeline.limit)


class _Payload:
    """A chunk's rows, which are read from the opened shards a few at a time."""

    are_indices = False

    def __init__(self, load: Load) -> None:
        self.load = load
        self._first = 0
        self._values: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Payload, (self.load,)

    def values(self, places: Places) -> list[Any]:
        picks, first, stop = self.load.picks, places[0], places[-1] + 1
        if not self._first <= first < stop <= self._first + len(self._values):
            stop = max(stop, first + min(_ROWS_AHEAD, picks.rows_at_once()))
            self._first, self._values = first, picks[first:stop].values()
        return [self._values[place - self._first] for place in places]


class StreamRows(MapInput):
    """The stream's last maps run with the function, in the worker that reads the row."""

    def __init__(self, feed: Feed, pipeline: Pipeline, asked: MapArguments, runner: MapRunner) -> None:
        self._feed, self._runner = feed, runner
        self._stages, self._input_count = pipeline.batch_stages, len(pipeline.inputs)
        self._maps = LastMaps(pipeline)
        self._inputs, self._removed = asked.input_columns, asked.remove_columns
        self._is_stored = asked.output is not None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_feed", "_runner")}

    def user_objects(self) -> dict[str, Any]:
        return {f"stage {at + 1}": stage.function for at, (stage, _) in enumerate(self._stages)}

    def admit(self, rows: range, backlog: Backlog) -> range:
        rows = self._feed.admit(rows, backlog)
        self.most_rows = self._feed.most_rows
        if self._runner.streams is not None and self._runner.streams.engine.counters.skips:
            backlog.mark_skips()
        return rows

    def payload(self, chunk: Chunk) -> _Payload:
        return _Payload(Load(self._feed.picks(chunk), (), leaves=self._runner.is_remote))

    def _rows(self, payload: _Payload, places: Places) -> list[Any]:
        rows, picks = payload.values(places), payload.load.picks
        for at, (place, row) in enumerate(zip(places, rows, strict=True)):
            if type(row) is ShardError:
                raise ShardError(*row.args)
            if not self._stages:
                continue
            row = dict(row) if type(row) is dict else row  # A batch that fails is read again.
            source = picks[place : place + 1].inputs()[0] if self._input_count > 1 else 0
            try:
                row = self._maps.apply(row, source)
            except Exception as error:
                add_note(error, f"It was loading sample {picks.describe(place)}.")
                raise
            rows[at] = row
        return rows

    def read(self, chunk: Chunk, places: Places, batched: bool) -> tuple[list[Any], Any]:
        rows = self._rows(chunk.payload, places)
        if not all(type(row) is dict or isinstance(row, Mapping) for row in rows):
            if self._inputs is not None or self._removed:
                raise TypeError("input_columns and remove_columns need rows that are dicts, and this stream's are not.")
            return [rows] if batched else rows, None
        stored = columns_of(rows) if batched else rows[0]
        given = dict(stored)
        if missing := [name for name in self._inputs or () if name not in given]:
            raise ValueError(f"input_columns names {missing}, but the row's columns are {list(given)}.")
        return [given] if self._inputs is None else [given[name] for name in self._inputs], (stored, given)

    def merge(self, memo: Any, returned: Any, batched: bool) -> Any:
        if memo is None or not (returned is None or isinstance(returned, Mapping)):
            return sequences.checked_result(returned, batched)
        stored, given = memo
        merged = dict(stored if returned is None else given)
        for name in self._removed:
            merged.pop(name, None)
        if returned is not None and returned is not given:
            merged.update(sequences.checked_result(returned, batched))
        if batched and len(set(map(len, merged.values()))) > 1:
            counts = {name: len(values) for name, values in merged.items()}
            raise ValueError(
                f"The columns of a batch differ in length: {counts}. A function that changes the number of rows "
                "must return each of the input's columns, unless remove_columns names it."
            )
        for name, value in stored.items() if self._is_stored else ():
            if name in merged and merged[name] is value:
                merged[name] = Passed(value if batched else [value])
        return merged
