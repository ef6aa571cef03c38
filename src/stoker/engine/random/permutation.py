"""A keyed permutation that is computed for each position, so that a billion rows need no index array.

Saved states depend on every bit of this: a change here needs a new state format.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from stoker.engine.random import seeds

_ROUNDS = 8
_TABLE_LIMIT = 4096
"""A Feistel network over a few bits reaches few permutations, so up to this size one is listed instead."""
_LISTED_BITS = 14
"""Up to this width, looking a round's function up is several times as fast as computing it."""


class Permutation:
    def __init__(self, size: int, key: int) -> None:
        self._size = np.uint64(size)
        self._keys = [np.uint64(seeds.digest("shuffle", key, each)) for each in range(_ROUNDS)]
        self._half = ((size - 1).bit_length() + 1) // 2
        self._table = None
        self._rounds: list[NDArray[np.int64]] = []
        if size <= _TABLE_LIMIT:
            self._table = np.argsort(seeds.mix(np.arange(size, dtype=np.uint64) + self._keys[0]), kind="stable")
        elif self._half <= _LISTED_BITS:
            halves = np.arange(1 << self._half, dtype=np.uint64)
            self._rounds = [(seeds.mix(halves + key) & halves[-1]).view(np.int64) for key in self._keys]

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self._table is not None:
            return self._table[positions]
        values = self._encipher(positions.astype(np.uint64))
        # The network permutes up to four times the size. Going on from a value that is outside keeps it one-to-one.
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = self._encipher(values[outside])
            outside = outside[values[outside] >= self._size]
        return values.astype(np.int64)

    def _encipher(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        half, mask = np.uint64(self._half), np.uint64((1 << self._half) - 1)
        left, right = values >> half, values & mask
        if self._rounds:
            high, low = left.view(np.int64), right.view(np.int64)
            for listed in self._rounds:
                high ^= listed.take(low, mode="clip")
                high, low = low, high
            return np.asarray(high << self._half | low).view(np.uint64)
        for key in self._keys:
            left, right = right, left ^ (seeds.mix(right + key) & mask)
        return np.asarray(left << half | right)
