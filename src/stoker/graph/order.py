"""Which seeds each rank takes at each step, and how a step that is over the budget is split.

As in ``Loader``, all ranks walk one sequence of seeds. A step that is too large on any rank is halved on all of them,
until every part fits. Each rank finds that out alone, by measuring every rank's share, so they never communicate.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stoker.engine.engine import Engine
from stoker.engine.job import Code, Description, Job
from stoker.engine.options import Options
from stoker.engine.random import seeds
from stoker.engine.task import Draw
from stoker.engine.worker.step import Step
from stoker.graph.arrays import Array, id_dtype
from stoker.graph.sampler import Sampler
from stoker.graph.seeds import SampleTask
from stoker.loader.order import Steps
from stoker.loader.ranks import Shard
from stoker.loader.state import State
from stoker.system.limits import usable_workers


class Stretch(NamedTuple):
    """Positions in the sequence, from ``start`` to ``ends[0]``. Further ends are those of the step's later parts."""

    start: int
    ends: tuple[int, ...]
    whole: bool = True
    """True for a step that was not split."""
    too_large: tuple[int, ...] = ()
    """Positions of the seeds that do not fit even alone."""


def shuffled(length: int, key: int) -> Array:
    """The seeds are in memory anyway, and listing an order takes a twentieth of the time of computing it by index."""
    rows = np.arange(length, dtype=id_dtype(length))
    np.random.RandomState([key >> 32, key & 0xFFFFFFFF]).shuffle(rows)  # NumPy keeps this generator's stream fixed.
    return rows


@dataclass
class SeedWalk:
    """One epoch's way through the seeds."""

    rows: Array
    steps: Steps
    key: int
    run_user_code: Callable[[SampleTask], Any] | None = None

    def stretches(self, done: int, ends: tuple[int, ...] = ()) -> Iterator[Stretch]:
        """``ends`` are those of the parts that are left of a step that was split."""
        for at, end in enumerate(ends):
            yield Stretch(done, ends[at:], whole=False)
            done = end
        while size := self.steps.size(done):
            yield Stretch(done, (done + size,))
            done += size

    def key_of(self, stretch: Stretch) -> int:
        """The same for all parts of a step, and on all ranks."""
        return int(seeds.mix(self.key + stretch.ends[-1])) >> 1

    def task(self, stretch: Stretch, shard: Shard) -> SampleTask:
        part = shard.part(stretch.ends[0] - stretch.start)
        first = stretch.start + part.start
        return SampleTask(self.rows[first : stretch.start + part.stop], self.key_of(stretch), first)

    def draw(self, stretch: Stretch) -> Draw | None:
        shard, pad, size = self.steps.shard, self.steps.pad, stretch.ends[0] - stretch.start
        task = self.task(stretch, shard)
        if not len(task.rows) and not pad:
            return None
        if not len(task.rows) and stretch.whole and not stretch.too_large:
            task = self.task(stretch, Shard(shard.rank % size, shard.world))
        if stretch.too_large:
            too_large = tuple([(int(self.rows[each]), each) for each in stretch.too_large])
            task = task._replace(too_large=too_large, may_be_empty=pad and len(too_large) < size)
        if self.run_user_code is not None:
            task = task._replace(given=self.run_user_code(task))
        return Draw(task, (stretch.ends[0], stretch.ends[1:]))


class Splitter(Job):
    """Halves a step until every rank's share of each part is within the limit."""

    description = Description(Code.NATIVE)

    def __init__(self, walk: SeedWalk, sampler: Sampler, limit: int) -> None:
        self._walk = walk
        self._sampler = sampler
        self._limit = limit
        self.threads = 2 * walk.steps.shard.world

    def run(self, stretch: Stretch, step: Step) -> list[Stretch]:
        return list(self.split(stretch, step.check_cancelled))

    def split(self, stretch: Stretch, check: Callable[[], None] = lambda: None) -> Iterator[Stretch]:
        check()
        start, ends, world = stretch.start, stretch.ends, self._walk.steps.shard.world
        size = ends[0] - start
        over = (rank for rank in range(min(world, size)) if not self._fits(stretch, Shard(rank, world)))
        if size <= world:
            yield stretch._replace(too_large=tuple(start + rank for rank in over))
        elif next(over, None) is None:
            yield stretch
        else:
            middle = start + (size // world + 1) // 2 * world
            yield from self.split(Stretch(start, (middle, *ends), whole=False), check)
            yield from self.split(Stretch(middle, ends, whole=False), check)

    def _fits(self, stretch: Stretch, shard: Shard) -> bool:
        try:
            return self._sampler.measure(self._walk.task(stretch, shard), self._limit) is not None
        except ValueError:
            return True  # The batch's own task will fail in the same way, and the epoch can go on after it.


@dataclass
class GraphOrder:
    walk: SeedWalk
    seed: int
    saved: State | None
    splitter: Splitter | None
    inline: bool

    def draws(self) -> tuple[Iterator[Draw], Any]:
        saved = {} if self.saved is None or self.saved.finished else self.saved.order
        # The parts of a step were cut for one world size.
        ends = tuple(saved["ends"]) if saved.get("world") == self.walk.steps.shard.world else ()
        mark = (saved.get("done", 0), ends)
        stretches = self.walk.stretches(*mark)
        if self.splitter is not None:
            stretches = _split_ahead(self.splitter, stretches, self.inline)
        return filter(None, map(self.walk.draw, stretches)), mark

    def save(self, state: State) -> None:
        done, ends = state.position.mark or (0, ())
        state.order = {"seed": self.seed, "done": done, "ends": list(ends), "world": self.walk.steps.shard.world}


def _split_ahead(splitter: Splitter, stretches: Iterator[Stretch], inline: bool) -> Iterator[Stretch]:
    """Steps are measured on threads of their own, so each part is an ordinary task and none is made before its turn."""
    options = Options(workers=0 if inline else min(usable_workers(), splitter.threads), executor="thread")
    with contextlib.closing(Engine()) as engine:
        for parts in engine.run(splitter, map(Draw, stretches), options):
            yield from parts
