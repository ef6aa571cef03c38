"""Which source each row of a mixture comes from, and which row it is there, computed without a table.

A source's turns are the mixture's rows that it fills, counted from 0.
Saved states depend on every bit of this: a change here needs a new state format.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stoker.engine.random import seeds
from stoker.sources.base import Permute, Rows


def divide(values: Rows, factor: int, addend: int, divisor: int) -> tuple[Rows, Rows]:
    """``divmod(values * factor + addend, divisor)``, exact for numbers up to 2**48 however the product overflows."""
    estimate = (values * (factor / divisor)).astype(np.int64)
    more, remainder = np.divmod(values * factor + addend - estimate * divisor, divisor)
    return estimate + more, remainder


class _Branch(NamedTuple):
    """Of its first ``n`` turns, ``(n * share + phase) // total`` go left: within 1 of the exact proportion."""

    left: _Branch | int
    right: _Branch | int
    share: int
    total: int
    phase: int


class Interleaving:
    """Deals rows to sources through a Huffman tree. In any prefix, a source is within 4 rows of its exact share."""

    def __init__(self, counts: Sequence[int], key: int) -> None:
        heap: list[tuple[int, int, _Branch | int]] = sorted((count, at, at) for at, count in enumerate(counts) if count)
        self._paths: dict[int, list[tuple[int, int, int]]] = {at: [] for _, at, _ in heap}
        members = {at: [at] for at in self._paths}
        while len(heap) > 1:
            (share, name, left), (rest, other, right) = heapq.heappop(heap), heapq.heappop(heap)
            total = share + rest
            phase = seeds.digest(key, len(heap)) % total
            for at in members[name]:
                self._paths[at].append((share, total, phase))
            for at in members[other]:
                self._paths[at].append((rest, total, total - 1 - phase))
            members[name] += members.pop(other)
            heapq.heappush(heap, (total, name, _Branch(left, right, share, total, phase)))
        self._root = heap[0][2]

    def turn_at(self, row: int) -> tuple[int, int]:
        """The source, and how many turns it has had before."""
        node = self._root
        while isinstance(node, _Branch):
            went_left, remainder = divmod(row * node.share + node.phase, node.total)
            node, row = (
                (node.left, went_left) if remainder + node.share >= node.total else (node.right, row - went_left)
            )
        return node, row

    def split(self, rows: Rows) -> Iterator[tuple[int, Rows, Rows]]:
        """For each source that has any of ``rows``: their positions among them, and its turns."""
        pending = [(self._root, np.arange(len(rows)), rows)]
        while pending:
            node, positions, turns = pending.pop()
            if not len(turns):
                continue
            if not isinstance(node, _Branch):
                yield node, positions, turns
                continue
            went_left, remainder = divide(turns, node.share, node.phase, node.total)
            left = remainder >= node.total - node.share
            right = ~left
            pending.append((node.left, positions[left], went_left[left]))
            pending.append((node.right, positions[right], (turns - went_left)[right]))

    def turns_before(self, source: int, row: int) -> int:
        for share, total, phase in reversed(self._paths[source]):
            row = (row * share + phase) // total
        return row

    def rows_of(self, source: int, turns: Rows) -> Rows:
        for share, total, phase in self._paths[source]:
            turns = divide(turns, total, total - phase - 1, share)[0]
        return turns


class RowCycle:
    """Visits all of a source's rows before any again. Its stride spreads a part of a pass over the whole source."""

    def __init__(self, size: int, key: int) -> None:
        self._size = size = max(1, size)
        self._start = seeds.digest(key, "start") % size
        # Near the golden ratio the visited rows stay evenly spaced. The nearest strides may share a factor with size.
        nearest = (math.isqrt(5 * size * size) - size) // 2
        strides = [each for each in range(max(1, nearest - 16), nearest + 256) if math.gcd(each, size) == 1][:12]
        self._stride = min(strides or [1], key=lambda stride: _largest_quotient(stride % size, size))

    def row(self, turn: int) -> int:
        return (turn * self._stride + self._start) % self._size

    def rows(self, turns: Rows) -> Rows:
        return divide(turns, self._stride % self._size, self._start, self._size)[1]


def _largest_quotient(stride: int, size: int) -> int:
    """In the continued fraction of ``stride / size``. A large one means that the walk bunches at some scale."""
    largest = 0
    while stride:
        largest, size, stride = max(largest, size // stride), stride, size % stride
    return largest


class MixShuffle:
    """Each source's rows trade places among themselves, so every stretch keeps its proportions."""

    def __init__(self, pattern: Interleaving, counts: Sequence[int], permute: Permute) -> None:
        self._pattern = pattern
        self._epoch_pattern = Interleaving(counts, int(permute(1 << 32, "pattern")(np.zeros(1, np.int64))[0]))
        self._permutations = {at: permute(count, at) for at, count in enumerate(counts) if count}

    def __call__(self, positions: Rows) -> Rows:
        rows = np.empty_like(positions)
        for source, where, turns in self._epoch_pattern.split(positions):
            rows[where] = self._pattern.rows_of(source, self._permutations[source](turns))
        return rows
