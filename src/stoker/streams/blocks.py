"""A lane's rows after the stages that change their number. Each block of source rows is a task for any worker."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.engine.random import seeds
from stoker.engine.run import Run, raisable
from stoker.engine.task import BATCH, FAILED, Draw
from stoker.errors import ShardError, warn
from stoker.streams.lanes import EMPTY_PASSES, Cursor, SourceLane, Trail
from stoker.streams.picks import Load, Picks, Table, Values
from stoker.streams.pipeline import Pipeline

_MOST_ROWS = 1 << 16
_SUSPICIOUS_ROWS = 1_000_000


@dataclass
class Block:
    stop: int
    """In source rows."""
    passes: int
    source: Picks | None
    result: Picks | BaseException | None = None


class BlockLane:
    """Its cursor is the first row of a block, the source row where that block starts, and the source's cursor."""

    def __init__(self, source: SourceLane, cursor: Cursor | None, key: int, pool: BlockPool) -> None:
        self._source, self._key, self._pool = source, key, pool
        self._trail = Trail(cursor[:2] if cursor else (0, 0))
        self._first, self._drawn = self._trail.before(0)
        self.blocks: deque[Block] = deque()
        self.is_drawn = False
        """True once it has no more blocks to give out."""
        self._pass_with_rows = source.passes
        self._is_noted = False
        pool.lanes.append(self)

    def prepare(self, row: int) -> None:
        self._source.prepare(self._drawn)

    def draw(self) -> Load | None:
        """Add the next block. A shard that cannot be opened fails when its block's turn comes."""
        start, size = self._drawn, self._pool.pipeline.block_size
        try:
            row_bytes, window_rows = self._source.density(start)
            count = max(size.least_rows, min(int(size.nbytes / row_bytes), window_rows, _MOST_ROWS))
            limit = self._pool.pipeline.source_limit
            picks = self._source.read(start, start + count if limit is None else min(start + count, limit))
        except Exception as error:
            self.blocks.append(Block(start, 0, None, error))
            self.is_drawn = True
            return None
        self._drawn, self.is_drawn = start + len(picks), len(picks) < count
        if not len(picks):
            return None
        self.blocks.append(Block(self._drawn, self._source.passes, picks))
        return Load(picks, [seeds.digest(self._key, start)], leaves=self._pool.leaves)

    def read(self, start: int, stop: int) -> Picks:
        parts = []
        while start < stop and (block := self._pool.first_block(self)) is not None:
            if not isinstance(block.result, Picks):
                raise block.result or AssertionError()
            end = self._first + len(block.result)
            if not self._is_noted:
                self._is_noted = True
                self._trail.add(end, block.stop)
                self._check_for_rows(block, end > self._first)
            if start < end:
                parts.append(block.result[start - self._first : stop - self._first])
                start = min(stop, end)
            if start >= end:
                self.blocks.popleft()
                self._first, self._is_noted = end, False
        return Picks.joined(parts)

    def at_hand(self, row: int) -> int:
        results = itertools.takewhile(lambda result: isinstance(result, Picks), (each.result for each in self.blocks))
        return max(0, self._first + sum(map(len, results)) - row)  # type: ignore[arg-type]

    def _check_for_rows(self, block: Block, has_rows: bool) -> None:
        pool = self._pool
        if has_rows:
            self._pass_with_rows = block.passes
        elif pool.pipeline.is_endless and block.passes - self._pass_with_rows > EMPTY_PASSES * pool.lane_count:
            raise ShardError("The stream's stages leave no row, so repeat() would never give one. Check its filters.")
        elif not self._first and block.stop > _SUSPICIOUS_ROWS and not pool.has_warned:
            pool.has_warned = True
            warn(f"The stream's stages have left none of {block.stop:,} consecutive rows. Check its filters.")

    def cursor(self, row: int) -> Cursor:
        first, start = self._trail.before(row)
        return [first, start, self._source.cursor(start)]

    def close(self) -> None:
        self.blocks.clear()
        self.is_drawn = True
        self._source.close()


class BlockPool:
    """Keeps a few blocks of each lane ahead, on a run of the engine whose results come in any order."""

    def __init__(self, pipeline: Pipeline, lane_count: int, *, leaves: bool) -> None:
        self.pipeline, self.lane_count, self.leaves = pipeline, lane_count, leaves
        self.lanes: list[BlockLane] = []
        self.has_warned = False
        self._run: Run | None = None
        self._numbers = itertools.count()
        self._drawn: deque[Draw] = deque()
        self._open: dict[int, Block] = {}

    def start(self, run: Callable[[Iterator[Draw | None]], Run]) -> None:
        self._run = run(self._draws())

    def _draws(self) -> Iterator[Draw | None]:
        while True:
            while not self._drawn and (lane := self._neediest()) is not None:
                self._draw(lane)
            yield self._drawn.popleft() if self._drawn else None

    def _draw(self, lane: BlockLane) -> None:
        if (load := lane.draw()) is not None:
            self._open[number := next(self._numbers)] = lane.blocks[-1]
            self._drawn.append(Draw(load, number))

    def _neediest(self) -> BlockLane | None:
        workers = self._run.pool.scheduler.roster.size if self._run else 0
        ahead = 1 + max(1, -(-2 * workers // max(1, len(self.lanes))))
        waiting = [lane for lane in self.lanes if not lane.is_drawn and len(lane.blocks) < ahead]
        return min(waiting, key=lambda lane: len(lane.blocks), default=None)

    def first_block(self, lane: BlockLane) -> Block | None:
        """Wait for its result. None at the end of the lane."""
        if not lane.blocks and not lane.is_drawn:
            self._draw(lane)
        while lane.blocks and lane.blocks[0].result is None:
            self._take()
        return lane.blocks[0] if lane.blocks else None

    def collect(self) -> None:
        """Take the results that are there, so that the workers get more to do."""
        while self._run is not None and self._run.has_result():
            self._take()

    def _take(self) -> None:
        run = self._run
        assert run is not None
        kind, value = run.advance()
        if (block := self._open.pop(run.mark, None)) is None:
            if kind is FAILED:
                raise raisable(value)  # Too many rows were skipped in all.
            return
        block.result = self._rows(block, value) if kind is BATCH else raisable(value)
        block.source = None

    def _rows(self, block: Block, result: Any) -> Picks:
        source, (values, origins) = block.source, result
        assert source is not None
        if values is None:
            return source[np.array(origins, np.int64)]
        return Picks.of(Table(0, Values(values, lambda at: source.describe(origins[at]))), len(values))

    def finish(self) -> None:
        """At the end of an epoch. It raises if most rows were skipped."""
        if not self._open and all(lane.is_drawn for lane in self.lanes) and self._run and not self._run.closed:
            self._take()

    def close(self) -> None:
        self._run, self.lanes = None, []
        self._open.clear()
        self._drawn.clear()
