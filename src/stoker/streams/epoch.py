"""One rank's rows of one epoch, by global place. It owns the reader process and the workers of the blocks.

Place ``i`` is row ``i // L`` of lane ``i % L``, and belongs to rank ``i % W``.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

import numpy as np

from stoker.engine.dispatcher import Delivery, Tasks
from stoker.engine.engine import Origin
from stoker.engine.options import Options
from stoker.engine.random import seeds
from stoker.engine.run import Run
from stoker.engine.skips import SkipGuard
from stoker.engine.task import RunKey, Skipped
from stoker.errors import ShardError, StokerError
from stoker.explain.reporting import ReportingEngine
from stoker.streams.blocks import BlockLane, BlockPool
from stoker.streams.inputs import Indices
from stoker.streams.jobs import BlockJob, OnStart
from stoker.streams.lanes import Cursor, InputLane, Lane, MixLane, SourceLane
from stoker.streams.picks import Picks, Table
from stoker.streams.pipeline import Mixture, Pipeline
from stoker.streams.plan import Ints, Plan
from stoker.streams.reader import Reader
from stoker.streams.tables import IndexTables, ShardTables

_SPOOL_BYTES = 1 << 30


def check_seeding(options: Options) -> None:
    if options.seeding == "worker":
        raise ValueError('A stream seeds each row by its position. Leave out seeding="worker".')


@dataclass(frozen=True)
class Setting:
    pipeline: Pipeline
    options: Options
    key: RunKey = RunKey()  # noqa: RUF009
    lanes: int = 1
    rank: int = 0
    world: int = 1
    on_start: OnStart = None
    keeps_workers: bool = False


class Start(NamedTuple):
    done: int = 0
    cursors: Mapping[int, Cursor] = {}
    holes: int = 0
    """The places before ``done`` that were empty, as their lanes had ended."""


@dataclass
class Runtime:
    """What outlasts an epoch."""

    engine: ReportingEngine = field(default_factory=lambda: ReportingEngine(is_part=True))
    """It runs the blocks."""
    shard_wait: float = 0.0
    """The time spent waiting for the reader process, once it has started."""
    start_wait: float = 0.0
    """The time spent waiting for each reader process's first answer, which is mostly for its imports."""
    reader_is_new: bool = False
    topping_up: float = 0.0
    """The time in ``Epoch.top_up`` since each epoch's first batch."""

    def add_wait(self, seconds: float) -> None:
        if self.reader_is_new:
            self.start_wait, self.reader_is_new = self.start_wait + seconds, False
        else:
            self.shard_wait += seconds


class Epoch:
    def __init__(self, setting: Setting, start: Start, runtime: Runtime, last: Epoch | None = None) -> None:
        """``last`` is the epoch before. It is ended, and this one takes over its reader and its workers."""
        self.setting, self._runtime, self._closed = setting, runtime, False
        self._lanes: dict[int, Lane] = {}
        self._holes = start.holes
        self._was_topped_up = False
        self._ended: dict[int, int] = {}
        """For each lane that has ended, the first row that it was found to lack."""
        self._reader: Reader | None = None
        self._blocks: Run | None = None
        if last is not None:
            last.end()
            self._reader, self._blocks, last._reader, last._blocks = last._reader, last._blocks, None, None
        self._pool = BlockPool(setting.pipeline, setting.lanes, leaves=setting.options.executor == "ray")
        skips = setting.options.on_error == "skip"
        self._guard = SkipGuard(runtime.engine.counters, partial=start.done > 0) if skips else None
        try:
            self._open(start)
        except BaseException:
            self.close()
            raise

    def _open(self, start: Start) -> None:
        setting, pipeline = self.setting, self.setting.pipeline
        self._inputs = [self._input(number) for number in range(len(pipeline.inputs))]
        self.length = pipeline.length([plan.total for plan, _ in self._inputs])
        """In places. None if it is not known."""
        step = math.gcd(setting.lanes, setting.world)
        for lane in range(setting.rank % step, setting.lanes, step):
            self._lanes[lane] = self._lane(lane, start.cursors.get(lane))
        for lane in sorted(self._lanes, key=lambda lane: (lane - start.done) % setting.lanes):
            self._lanes[lane].prepare(self._row(lane, start.done))
        if pipeline.block_stages:
            self._pool.start(self._run_blocks)

    def _input(self, number: int) -> tuple[Plan, ShardTables | IndexTables]:
        setting, (source, shuffle, _) = self.setting, self.setting.pipeline.inputs[number]
        counts = setting.pipeline.counts(source)
        tables: ShardTables | IndexTables
        if isinstance(source, Indices):
            tables = IndexTables(number, source)
        else:
            reader, limit = self._started_reader(), setting.options.memory_bytes
            budget = _SPOOL_BYTES if limit is None else limit // 2
            tables = ShardTables(number, source, source.surveyed(reader, counts=counts), reader, budget, self._judge)
        key = None if shuffle is None else seeds.digest(setting.key.seed, setting.key.number, shuffle, number)
        return Plan(tables.extents, counted=counts, lanes=setting.lanes, key=key), tables

    def _started_reader(self) -> Reader:
        if self._reader is None or self._reader.has_died(wait=False):
            self._reader, self._runtime.reader_is_new = Reader(), True
        self._reader.timeout, self._reader.count_wait = self.setting.options.timeout, self._runtime.add_wait
        return self._reader

    def _judge(self, name: str, damage: ShardError | None) -> None:
        if self._guard is None:
            if damage is not None:
                raise ShardError(*damage.args)
        elif error := self._guard.add(damage is None, [Skipped(name, f"ShardError: {damage}")] if damage else ()):
            raise error

    def _lane(self, lane: int, cursor: Cursor | None) -> Lane:
        pipeline, key = self.setting.pipeline, self.setting.key
        if not pipeline.block_stages:
            return self._source_lane(lane, pipeline.mixture, itertools.count(), cursor)
        source = self._source_lane(lane, pipeline.mixture, itertools.count(), cursor and cursor[2])
        return BlockLane(source, cursor, seeds.digest(key.seed, key.number, lane), self._pool)

    def _source_lane(
        self, lane: int, mixture: Mixture | None, inputs: Iterator[int], cursor: Cursor | None
    ) -> SourceLane:
        if mixture is None:
            number = next(inputs)
            return InputLane(*self._inputs[number], self.setting.pipeline.inputs[number].passes, lane, cursor)
        parts = [self._source_lane(lane, part, inputs, cursor and cursor[at]) for at, part in enumerate(mixture.parts)]
        return MixLane(parts, mixture, seeds.digest("mix", lane))

    def _run_blocks(self, tasks: Tasks) -> Run:
        setting, engine = self.setting, self._runtime.engine
        job = BlockJob(setting.pipeline, setting.on_start)
        job.replaces = setting.options.replace_transforms
        engine.announce(job, setting.options)
        delivery = Delivery(ordered=False, long_tasks=True, keeps_workers=setting.keeps_workers)
        self._blocks = engine.run(job, tasks, setting.options, Origin(setting.key), delivery, self._blocks)
        return self._blocks

    def _row(self, lane: int, done: int) -> int:
        """How many of the lane's rows are before that place."""
        return -((lane - done) // self.setting.lanes)

    @property
    def has_ended(self) -> bool:
        return len(self._ended) == len(self._lanes)

    def at_hand(self, start: int) -> float:
        """Up to which place rows can be read without waiting."""
        rows = ((lane, self._row(lane, start)) for lane in self._lanes if lane not in self._ended)
        ends = ((row + self._lanes[lane].at_hand(row)) * self.setting.lanes + lane for lane, row in rows)
        return min(ends, default=math.inf)

    def read(self, start: int, stop: int) -> tuple[Picks, Ints]:
        """This rank's rows between two places, and their places. ``start`` is never before the last ``stop``."""
        world, period = self.setting.world, len(self._lanes)
        places = np.arange(start + (self.setting.rank - start) % world, stop, world)
        stride = world * period // self.setting.lanes
        refs = np.full((len(places), 2), -1)
        tables: dict[int, Table] = {}
        for at, place in enumerate(places[:period].tolist()):
            row, lane = divmod(place, self.setting.lanes)
            if lane not in self._ended:
                own = refs[at::period]
                picks = self._lanes[lane].read(row, row + (len(own) - 1) * stride + 1)
                found = picks.refs[::stride]
                own[: len(found)] = found
                tables.update(picks.tables)
                if len(found) < len(own):
                    self._ended[lane] = row + len(picks)
        if self._closed:  # A closed lane looks like one that has ended.
            raise StokerError("The loader was closed while a batch was being waited for.")
        present = refs[:, 0] >= 0 if self._ended else slice(None)
        return Picks(refs[present], tables), places[present]

    def read_again(self, place: int) -> Picks:
        """The row of any rank's place."""
        row, number = divmod(place, self.setting.lanes)
        lane = self._lane(number, None)
        try:
            return lane.read(row, row + 1)
        finally:
            lane.close()

    def cursors(self, done: int) -> dict[int, Cursor]:
        return {number: lane.cursor(self._row(number, done)) for number, lane in self._lanes.items()}

    def holes(self, done: int) -> int:
        """How many places before ``done`` are empty. It is 0 on several ranks, since none of them sees every lane."""
        later = (max(0, self._row(lane, done) - row) for lane, row in self._ended.items())
        return self._holes + sum(later) if self.setting.world == 1 else 0

    def top_up(self) -> None:
        """Give the workers of the blocks more to do."""
        began = perf_counter()
        self._pool.collect()
        self._runtime.topping_up += (perf_counter() - began) * self._was_topped_up
        self._was_topped_up = True

    def finish(self) -> None:
        """After the last row. It raises if most rows or shards were skipped."""
        self._pool.finish()
        if self._guard is not None and (error := self._guard.at_end()):
            raise error

    def has_lost_its_reader(self) -> bool:
        return self._reader is not None and self._reader.has_died(wait=True)

    def end(self) -> None:
        """Let go of all but the cursors and the processes."""
        self._inputs, self._closed = [], True
        for lane in self._lanes.values():
            lane.close()
        self._pool.close()

    def close(self) -> None:
        reader, blocks, self._reader, self._blocks = self._reader, self._blocks, None, None
        self.end()
        if blocks is not None:
            blocks.close()
        if reader is not None:
            reader.close()
