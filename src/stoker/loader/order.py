"""``Loader``'s order: which samples each rank loads at each step. Pure arithmetic.

All ranks walk one sequence of samples, and a step takes a stretch of it. How many samples are behind is
therefore all that a resume needs, at any world size.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stoker.engine.task import Draw
from stoker.loader.ranks import Shard
from stoker.sources.base import Foreseen, Foresight, Shuffle

SPARES = 8
_BLOCK = 16_384
"""Indices are permuted about this many at a time."""


@dataclass(frozen=True)
class Steps:
    length: int
    batch_size: int
    shard: Shard
    drop_last: bool
    pad: bool
    sees_the_end: bool = True
    """False for an iterable, which cannot shrink a step for the sake of the next."""

    def size(self, done: int) -> int:
        """How many samples all ranks together take next; 0 at the end."""
        left, world = max(0, self.length - done), self.shard.world
        full = self.batch_size * world
        if left < full:
            return 0 if self.drop_last else left
        if 0 < left - full < world and self.batch_size > 1 and self.sees_the_end and not self.drop_last:
            return left - world  # Leave the last step one sample for each rank, so that none is repeated.
        return full

    def positions(self, done: int) -> Iterator[tuple[range, int]]:
        """This rank's positions at each step, and how many samples are behind after it."""
        while size := self.size(done):
            part = self.shard.part(size)
            if part:
                yield range(done + part.start, done + part.stop), done + size
            elif self.pad:
                repeated = (self.shard.rank - size) % self.length
                yield range(repeated, repeated + 1), done + size
            done += size

    def count(self) -> int:
        full = self.batch_size * self.shard.world
        whole = max(0, self.length // full - 1)
        return whole + sum(1 for _ in self.positions(whole * full))

    def draws(self, done: int, permutation: Shuffle | None, *, spares: bool) -> Iterator[Draw]:
        steps, began = self.positions(done), done
        foresight = permutation if isinstance(permutation, Foresight) else None
        while block := list(itertools.islice(steps, max(1, _BLOCK // self.batch_size))):
            lengths = [len(part) + (SPARES if spares else 0) for part, _ in block]
            ends = np.cumsum(lengths)
            shifts = np.array([part.start for part, _ in block]) - (ends - lengths)
            positions = (np.repeat(shifts, lengths) + np.arange(ends[-1])) % self.length
            indices = iter((positions if permutation is None else permutation(positions)).tolist())
            for part, after in block:
                own = list(itertools.islice(indices, len(part)))
                if foresight is not None:
                    own = Foreseen(own)
                    own.upcoming, done = foresight.upcoming(part, range(done, after), first=done == began), after
                yield Draw(own, after, tuple([each] for each in itertools.islice(indices, SPARES)) if spares else ())

    def bundles(self, done: int, permutation: Shuffle | None, count: int) -> Iterator[Draw]:
        """The same steps, up to ``count`` to a draw: its indices have a row, and it has a mark, for each."""
        full = self.batch_size * self.shard.world
        own = np.arange(self.batch_size) + self.shard.rank * self.batch_size
        regular = range(done, self.length - 2 * full + 1, full)
        at_once = count * max(1, _BLOCK // (count * self.batch_size))
        for block in (regular[at : at + at_once] for at in range(0, len(regular), at_once)):
            positions = (np.arange(block.start, block.stop, full)[:, None] + own).reshape(-1)
            rows = (positions if permutation is None else permutation(positions)).reshape(len(block), -1)
            marks = range(block.start + full, block.stop + full, full)
            for at in range(0, len(block), count):
                yield Draw(rows[at : at + count], marks=marks[at : at + count])
        for draw in self.draws(done + len(regular) * full, permutation, spares=False):
            yield Draw(np.array([draw.indices]), marks=[draw.mark])
