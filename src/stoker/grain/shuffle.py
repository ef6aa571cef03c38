"""Grain's ``index_shuffle`` for many places at once. One at a time, it costs more than the rest of a quick record.

It is four rounds of the Simon cipher, repeated until the result is in range, with keys from C++'s ``seed_seq``.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

ROUNDS = 4
_AHEAD = 2048
_CALLS_BETWEEN = 256
"""So that places which only seem evenly spaced cannot waste much."""
_LENGTHS = range(1 << 14, 1 << 48)
"""Grain's cipher has at least 16 bits, so for fewer records most of its results are out of range."""
_WORD = 0xFFFFFFFF


class Shuffler:
    """Computes ahead while the places that it is asked for are evenly spaced. Several threads may call it."""

    def __init__(self, stock: Callable[[int, int, int, int], int], length: int, *, looks_ahead: bool) -> None:
        self._stock, self._length = stock, length
        self._looks_ahead = looks_ahead and length in _LENGTHS
        self._ahead: tuple[int, dict[int, int]] = (0, {})
        self._last = self._step = self._calls = 0

    def __call__(self, place: int, seed: int) -> int:
        self._calls += 1
        for_seed, known = self._ahead
        if seed == for_seed and place in known:
            return known[place]
        found, step = int(self._stock(place, self._length - 1, seed, ROUNDS)), place - self._last
        if self._looks_ahead and step == self._step > 0 and self._calls > _CALLS_BETWEEN:
            places = range(place, self._length, step)[:_AHEAD]
            values = shuffled(np.array(places, np.uint64), self._length - 1, seed).tolist()
            self._looks_ahead, self._calls = values[0] == found, 0  # Another build of Grain may differ.
            self._ahead = seed, dict(zip(places, values, strict=True)) if self._looks_ahead else {}
        self._last, self._step = place, step
        return found


def shuffled(places: NDArray[np.uint64], last: int, seed: int) -> NDArray[np.uint64]:
    width, keys = max(8, (math.ceil(math.log2(last)) + 1) // 2), _keys(seed)
    found = _encrypted(places, width, keys)
    while len(outside := np.flatnonzero(found > last)):
        found[outside] = _encrypted(found[outside], width, keys)
    return found


def _encrypted(values: NDArray[np.uint64], width: int, keys: list[int]) -> NDArray[np.uint64]:
    mask = (1 << width) - 1
    left, right = (values >> width) & mask, values & mask
    for key in keys:
        by_1, by_2, by_8 = ((right << by) | (right >> (width - by)) for by in (1, 2, 8))
        left, right = right, (left ^ (by_1 & by_8) ^ by_2 ^ key) & mask
    return np.asarray((left << width) | right, np.uint64)


def _keys(seed: int) -> list[int]:
    keys = [0x8B8B8B8B] * ROUNDS
    for turn in range(2 * ROUNDS):
        at, after, far, is_first_pass = turn % ROUNDS, (turn + 1) % ROUNDS, (turn + 2) % ROUNDS, turn < ROUNDS
        if is_first_pass:
            mixed = keys[at] ^ keys[after] ^ keys[at - 1]
            one = (1664525 * (mixed ^ (mixed >> 27))) & _WORD
            other = (one + (1 if turn == 0 else at + seed * (turn == 1))) & _WORD
            keys[after], keys[far] = (keys[after] + one) & _WORD, (keys[far] + other) & _WORD
        else:
            mixed = (keys[at] + keys[after] + keys[at - 1]) & _WORD
            one = (1566083941 * (mixed ^ (mixed >> 27))) & _WORD
            other = (one - at) & _WORD
            keys[after], keys[far] = keys[after] ^ one, keys[far] ^ other
        keys[at] = other
    return keys
