"""Which of a shard's tokens make each row. Pure arithmetic on where its documents start, a stretch at a time.

Saved states count rows, so a change in what comes out here changes what a resumed run reads.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Positions = NDArray[np.int64]
Segment = tuple[int, int]
"""A start and a length. In a shard with BOS tokens, its first is read as one, whatever the shard has there."""

_WINDOW = 16_384
"""Best fit chooses among this many documents at a time."""
_MOST_DROPPED = 0.019


class Packed(NamedTuple):
    rows: list[list[Segment]]
    kept: int
    """Tokens of the shard that are in these rows."""


def bos_rows(documents: Iterable[Positions], tokens: int, width: int) -> Iterator[Positions]:
    """The start of each row. Whole documents and a cut one after them are one slice of the shard."""
    free = 0
    for starts in documents:
        starts = starts[starts <= tokens - width]
        following = np.searchsorted(starts, starts + width).tolist()
        at, chosen = int(np.searchsorted(starts, free)), []
        while at < len(following):
            chosen.append(at)
            at = following[at]
        if chosen:
            free = int(starts[chosen[-1]]) + width
            yield starts[chosen]


def best_fit_rows(documents: Iterable[Positions], tokens: int, width: int) -> Iterator[Packed]:
    """A document that is cut to fill a row loses its end, unless too much would be lost that way."""
    carried: list[Segment] = []
    rests: set[int] = set()
    allowance = 0.0
    for window, last in _windows(documents, tokens):
        long = [[(start, width)] for start, length in window if length >= width]
        short = [segment for segment in window if segment[1] < width]
        allowance += _MOST_DROPPED * sum(length for _, length in short)
        fit = _fill([*carried, *short], width, keep_rest=False)
        if fit.dropped(last) >= allowance - (0 if last else width):  # The shard's last row may yet be incomplete.
            whole = _fill([*carried, *short], width, keep_rest=True)
            # In a shard of a few rows the incomplete last one is most of the loss, and cannot be avoided.
            if not last or whole.dropped(last) < allowance or whole.dropped(last) + width < fit.dropped(last):
                fit = whole
        allowance, carried = allowance - fit.cut, fit.left
        rows = sorted([*long, *fit.rows])
        waiting, rests = len(rests), {*rests, *fit.rests}.intersection(start for start, _ in carried)
        yield Packed(rows, len(rows) * width - (len(fit.rests) + waiting - len(rests)))


def _windows(documents: Iterable[Positions], tokens: int) -> Iterator[tuple[list[Segment], bool]]:
    edges = itertools.chain(itertools.chain.from_iterable(starts.tolist() for starts in documents), [tokens])
    segments = ((start, end - start) for start, end in itertools.pairwise(edges))
    window = list(itertools.islice(segments, _WINDOW))
    while window:
        following = list(itertools.islice(segments, _WINDOW))
        yield window, not following
        window = following


class _Fit(NamedTuple):
    rows: list[list[Segment]]
    left: list[Segment]
    """What did not make a whole row."""
    cut: int
    rests: list[int]
    """The starts of the segments that continue a cut document. Their BOS is an added one."""

    def dropped(self, last: bool) -> int:
        return self.cut + (sum(length for _, length in self.left) if last else 0)


class DocumentPool:
    """The documents that are still to be placed, by length."""

    def __init__(self, segments: list[Segment]) -> None:
        self._starts: dict[int, list[int]] = {}
        for start, length in reversed(segments):
            self._starts.setdefault(length, []).append(start)
        self.lengths = sorted(self._starts)

    def add(self, start: int, length: int) -> None:
        if length not in self._starts:
            bisect.insort(self.lengths, length)
        self._starts.setdefault(length, []).append(start)

    def take(self, at: int) -> Segment:
        length = self.lengths[at]
        starts = self._starts[length]
        if len(starts) == 1:
            del self._starts[length], self.lengths[at]
        return starts.pop(), length

    def best_for(self, room: int) -> int:
        """An exact fit; else the longest that leaves room for another; else whatever overflows least."""
        lengths = self.lengths
        at = bisect.bisect_left(lengths, room)
        if at < len(lengths) and lengths[at] == room:
            return at
        if 2 * lengths[0] <= room:
            return bisect.bisect_right(lengths, room - lengths[0]) - 1
        return at if at < len(lengths) and lengths[at] <= 2 * lengths[0] else 0


def _fill(segments: list[Segment], width: int, *, keep_rest: bool) -> _Fit:
    """With ``keep_rest``, the rest of a cut document becomes a document itself."""
    pool, rows, cut, rests = DocumentPool(segments), [], 0, []
    row: list[Segment] = []
    room = width
    while pool.lengths:
        start, length = pool.take(pool.best_for(room) if row else -1)  # The longest is the hardest to place.
        if length > room and keep_rest:
            pool.add(start + room - 1, length - room + 1)
            rests.append(start + room - 1)
        elif length > room:
            cut += length - room
        row.append((start, min(length, room)))
        room -= length
        if room <= 0:
            rows.append(row)
            row, room = [], width
    return _Fit(rows, row, cut, rests)
