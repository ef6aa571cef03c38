"""A stream's rows by number, in the order of ``iter(stream)``, for work that is to go on after a crash."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from stoker.engine.options import Options
from stoker.engine.task import RunKey
from stoker.loader.streaming import states
from stoker.sources.identity import version_of
from stoker.streams.epoch import Epoch, Runtime, Setting, Start, check_seeding
from stoker.streams.formats import FORMATS
from stoker.streams.inputs import ShardSet
from stoker.streams.lanes import Cursor
from stoker.streams.picks import Picks
from stoker.streams.pipeline import Pipeline, Scoped
from stoker.streams.stages import Caller, Rows, Stage


def check(who: str, pipeline: Pipeline, options: Options) -> None:
    if pipeline.is_endless and pipeline.limit is None:
        raise ValueError(f"This stream has no end, so stoker.{who} would never finish. Drop repeat(), or add take(n).")
    check_seeding(options)


def local_shards(pipeline: Pipeline) -> list[str]:
    sets = (each.source for each in pipeline.inputs if isinstance(each.source, ShardSet))
    return [shard.name for each in sets for shard in each.shards if not shard.address]


def identity(pipeline: Pipeline) -> tuple[Any, ...]:
    """All that decides its rows. The shards' digest has only samples of a large file, so its times count too."""
    sets = [each.source for each in pipeline.inputs if isinstance(each.source, ShardSet)]
    local = version_of(local_shards(pipeline))
    formats = [type(each.format).__name__ for each in sets]
    urls = [shard.name for each in sets if type(each.format) is FORMATS["tar"] for shard in each.shards]  # In its rows.
    for stage, _ in pipeline.stages:  # A partial pickles otherwise once its attributes were looked at, as a run does.
        getattr(stage.function, "__dict__", None)
    stages = [(stage.function, scope.start, scope.stop) for stage, scope in pipeline.stages]
    return states.identity(pipeline), pipeline.limit, formats, urls, local.digest, stages


class _Last(Stage):
    """A map that needs a block, and so brings all maps before it into the blocks."""

    keeps_count = True

    def apply(self, rows: Rows, call: Caller) -> Rows:
        return call.each(self.function, rows)


def finished_in_blocks(pipeline: Pipeline, function: Any, name: str) -> Pipeline:
    """Its picks are the function's results, or a ``ShardError`` for a row that is to be skipped."""
    last = Scoped(_Last(function, name), range(len(pipeline.inputs)))
    limit = None if pipeline.block_stages else pipeline.limit  # Iterating would touch no row after it.
    return dataclasses.replace(pipeline, stages=(*pipeline.stages, last), source_limit=limit)


class Reading:
    """It starts nothing before the first ``seek``. The rows that it gives have yet to pass the batch stages."""

    def __init__(self, pipeline: Pipeline, options: Options, runtime: Runtime) -> None:
        options = options.but(reseed_generators=options.executor != "thread")
        self._setting = Setting(pipeline, options, RunKey(0, pipeline.seed(0)), keeps_workers=True)
        self._runtime = runtime
        self._epoch: Epoch | None = None
        self._next_row = 0

    def can_read(self, row: int) -> bool:
        return self._epoch is not None and row >= self._next_row

    def seek(self, row: int, cursor: Cursor | None) -> None:
        """``cursor`` is that of this row or an earlier one. Without it, reading passes over all rows before."""
        start, last, self._epoch = Start(row, {} if cursor is None else {0: cursor}), self._epoch, None
        self._epoch, self._next_row = Epoch(self._setting, start, self._runtime, last), row

    def read(self, start: int, stop: int) -> Picks:
        """Fewer at the end."""
        assert self._epoch is not None
        limit = self._setting.pipeline.limit
        end = min(stop, sys.maxsize if limit is None else limit)
        picks, self._next_row = self._epoch.read(start, max(start, end))[0], stop
        if len(picks) < stop - start or stop == self._epoch.length:
            self._epoch.finish()
        else:
            self._epoch.top_up()
        return picks

    def cursor(self, row: int) -> Cursor:
        """For a row that was read lately."""
        assert self._epoch is not None
        return self._epoch.cursors(row)[0]

    def close(self) -> None:
        epoch, self._epoch = self._epoch, None
        try:
            if epoch is not None:
                epoch.close()
        finally:
            self._runtime.engine.close()
