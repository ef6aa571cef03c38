"""Cut one rank's rows of an epoch into the tasks of its batches."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stoker.engine.task import Draw
from stoker.loader.order import SPARES, Steps
from stoker.loader.ranks import Shard
from stoker.loader.state import State
from stoker.streams.epoch import Epoch
from stoker.streams.picks import Load, Picks
from stoker.streams.plan import Ints

_ROWS_AHEAD = 8192


@dataclass(frozen=True)
class Batching:
    size: int | None
    shard: Shard
    drop_last: bool
    pad: bool

    def steps(self, length: int | None) -> Steps:
        """Without ``pad``, ranks need not keep step, and the global batches are the same to the last."""
        places = sys.maxsize if length is None else length
        return Steps(places, self.size or 1, self.shard, self.drop_last, self.pad, self.pad and length is not None)


class StreamOrder:
    """A mark is the count of global places that are behind."""

    def __init__(self, epoch: Epoch, batching: Batching, done: int, *, seed: int, bundles: bool) -> None:
        self.epoch, self._seed, self._bundles = epoch, seed, bundles
        self._batching = batching
        self._steps = self._steps_from(done)
        self._keeps_step = batching.pad and batching.shard.world > 1
        self._done = self._read_to = done
        self.forget_rows()

    def _steps_from(self, place: int) -> Steps:
        """``take`` counts rows, so each empty place moves its end."""
        length, limit = self.epoch.length, self.epoch.setting.pipeline.limit
        return self._batching.steps(limit + self.epoch.holes(place) if length is None and limit is not None else length)

    def forget_rows(self) -> None:
        self._picks = Picks.joined([])
        """The rows that have been read and not yet drawn."""
        self._places: Ints = np.empty(0, np.int64)

    def draws(self) -> tuple[Iterator[Draw], int]:
        return self._draws(), self._done

    def _draws(self) -> Iterator[Draw]:
        needs_spares = self._keeps_step and self.epoch.setting.options.on_error == "skip"
        while (count := self._step(0)) is not None:
            if count and self._bundles:
                yield self._bundle(count)
            else:
                load = self._take(count) if count else self._stand_in(0)
                yield Draw(load, self._done, self._spares() if needs_spares else ())
        self.epoch.finish()

    def _step(self, taken: int) -> int | None:
        """Go past the next batch, whose rows follow the first ``taken``, and count them. None at the end."""
        while True:
            self._reach(self._done + self._steps.batch_size * self._steps.shard.world)
            if not (size := (steps := self._steps).size(self._done)):
                return None
            stop = self._done + size
            if steps.drop_last:  # Lanes that have ended leave holes, which must not cost the other lanes' rows.
                while len(self._places) < taken + steps.batch_size:
                    if self.epoch.has_ended or self._read_to >= self._steps.length:
                        return None
                    self._reach(self._read_to + size)
                self._done = max(stop, int(self._places[taken + steps.batch_size - 1]) + 1)
                return steps.batch_size
            count = int(self._places.searchsorted(stop)) - taken
            if taken == len(self._places) and self.epoch.has_ended:
                return None
            self._done = stop
            if count or self._keeps_step:
                return count

    def _reach(self, stop: int) -> None:
        """Read on to that place, and as much further as is at hand."""
        while (start := self._read_to) < min(stop, (steps := self._steps).length):
            ahead = min(self.epoch.at_hand(start), start + _ROWS_AHEAD * steps.shard.world)
            self._read_to = int(min(steps.length, max(stop, ahead)))
            picks, places = self.epoch.read(start, self._read_to)
            self._picks = Picks.joined([self._picks.pruned(), picks])
            self._places = np.concatenate([self._places, places])
            self._steps = self._steps_from(self._read_to)

    def _take(self, count: int, sizes: tuple[int, ...] = ()) -> Load:
        load = self._load(self._picks[:count], self._places[:count], sizes)
        self._picks, self._places = self._picks[count:], self._places[count:]
        return load

    def _load(self, picks: Picks, places: Ints, sizes: tuple[int, ...] = ()) -> Load:
        return Load(picks, places.tolist(), sizes, leaves=self.epoch.setting.options.executor == "ray")

    def _bundle(self, count: int) -> Draw:
        """Reading a table costs much the same for a few rows as for a hundred."""
        sizes, marks, size = [count], [self._done], self._steps.batch_size
        most = self._picks.rows_at_once()
        while count + size <= min(most, len(self._places)) and (more := self._step(count)):
            count += more
            sizes.append(more)
            marks.append(self._done)
        return Draw(self._take(count, tuple(sizes)), marks=marks)

    def _stand_in(self, number: int) -> Load:
        """One of the epoch's first rows."""
        place = (self._steps.shard.rank + number * self._steps.shard.world) % self._steps.length
        return self._load(self.epoch.read_again(place), np.array([place]))

    def _spares(self) -> tuple[Load, ...]:
        """The rows that come next. The last batch has none, and gets the first of the epoch."""
        self._reach(self._done + SPARES * self._steps.shard.world)
        later = range(min(SPARES, len(self._places)))
        spares = tuple(self._load(self._picks[at : at + 1], self._places[at : at + 1]) for at in later)
        return spares or (self._stand_in(0), self._stand_in(1))

    def save(self, saved: State) -> None:
        done = saved.position.mark
        cursors = {} if saved.finished else {str(lane): each for lane, each in self.epoch.cursors(done).items()}
        lanes, holes = self.epoch.setting.lanes, self.epoch.holes(done)
        saved.order = {"seed": self._seed, "done": done, "holes": holes, "lanes": lanes, "cursors": cursors}
