"""A stream without a loader: its length, and its rows one by one in this process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from stoker.engine.options import Options
from stoker.engine.task import RunKey
from stoker.errors import ShardError, add_note
from stoker.streams.epoch import Epoch, Runtime, Setting, Start
from stoker.streams.inputs import Indices
from stoker.streams.picks import Picks
from stoker.streams.pipeline import LastMaps, Pipeline

_ROWS_AT_ONCE = 4096


def known_length(pipeline: Pipeline) -> int | None:
    """None unless it is known without reading rows."""
    source = pipeline.inputs[0].source
    if not pipeline.is_counted:
        return pipeline.length([])
    return pipeline.length([source.length if isinstance(source, Indices) else source.rows()])


def rows_in_order(pipeline: Pipeline) -> Iterator[Any]:
    options, key, maps = Options(workers=0, reseed_generators=True), RunKey(0, pipeline.seed(0)), LastMaps(pipeline)
    with contextlib.closing(Epoch(Setting(pipeline, options, key), Start(), Runtime())) as epoch:
        done, end = 0, sys.maxsize if pipeline.limit is None else pipeline.limit
        while done < end and not epoch.has_ended:
            stop = int(min(end, done + _ROWS_AT_ONCE, max(done + 1, epoch.at_hand(done))))
            picks, done = epoch.read(done, stop)[0], stop
            count = picks.rows_at_once()
            for at in range(0, len(picks), count):
                yield from _mapped(picks[at : at + count], maps)


def _mapped(picks: Picks, maps: LastMaps) -> Iterator[Any]:
    for at, (value, input) in enumerate(zip(picks.values(), picks.inputs(), strict=True)):
        if type(value) is ShardError:
            raise value
        try:
            value = maps.apply(value, input)
        except Exception as error:
            add_note(error, f"It was loading sample {picks.describe(at)}.")
            raise
        yield value
