"""The block shuffle: blocks of consecutive rows in random order, with the rows of a few blocks at a time mixed.

Saved states depend on every bit of the order: a change here needs a new state format.
"""

from __future__ import annotations

import functools

import numpy as np

from stoker.engine.random import seeds
from stoker.sources.base import Permute, Rows, Shuffle

_BLOCKS_AT_ONCE = 1024


class BlockShuffle:
    """A position is first permuted within its window. That gives a place in the shuffled blocks, and so a row."""

    def __init__(self, length: int, block: int, window: int, permute: Permute) -> None:
        self._length, self._block, self._mixes = length, block, window > 1
        self._window = min(length, block * window)
        self._whole_blocks = length // block
        self._blocks = permute(max(1, self._whole_blocks), "blocks")
        self._key = int(permute(1 << 32, "key")(np.zeros(1, np.int64))[0])
        # Otherwise the short last block would end every epoch.
        self._rotation = self._key % (self._whole_blocks + 1) * block
        self._last_window = length - length % self._window
        self._in_window = permute(self._window, "window")
        self._in_last_window = permute(max(1, length % self._window), "last window")
        self._listed = functools.lru_cache(4)(functools.partial(_list_blocks, self._blocks, self._whole_blocks))

    def __call__(self, positions: Rows) -> Rows:
        places = ((self._mixed(positions) if self._mixes else positions) + self._rotation) % self._length
        slots, within = np.divmod(places, self._block)
        if whole := int(np.count_nonzero(is_whole := slots < self._whole_blocks)):
            distinct, which = np.unique(slots if whole == len(slots) else slots[is_whole], return_inverse=True)
            slots[is_whole] = self._blocks(distinct)[which]
        return np.asarray(slots * self._block + within)

    def _mixed(self, positions: Rows) -> Rows:
        windows, within = np.divmod(positions, self._window)
        shifts = (seeds.mix((windows + self._key).astype(np.uint64)) % np.uint64(self._window)).astype(np.int64)
        mixed = self._in_window((within + shifts) % self._window)
        if (last := positions >= self._last_window).any():
            mixed[last] = self._in_last_window(within[last])
        return np.asarray(windows * self._window + mixed)

    def upcoming(self, own: range, step: range, *, first: bool) -> list[range]:
        """With mixed windows every rank needs the whole next window, so each step asks for a share of it."""
        if not self._mixes:
            return self._blocks_from(own.start, own.stop, partly=True)
        start = step.start - step.start % self._window if first else step.start + self._window
        return self._blocks_from(start, min(self._length, step.stop + self._window), partly=first)

    def _blocks_from(self, start: int, stop: int, *, partly: bool) -> list[range]:
        """The blocks that begin between two places. With ``partly``, also the rest of the one that holds ``start``."""
        found = []
        while start < stop:
            slot, within = divmod((start + self._rotation) % self._length, self._block)
            page, at = divmod(slot, _BLOCKS_AT_ONCE)
            row = (self._listed(page)[at] if slot < self._whole_blocks else slot) * self._block
            rows = range(row + within, min(self._length, row + self._block))
            if partly or not within:
                found.append(rows if self._mixes else rows[: stop - start])
            start += len(rows)
        return found


def _list_blocks(blocks: Shuffle, count: int, page: int) -> list[int]:
    listed: list[int] = blocks(np.arange(page * _BLOCKS_AT_ONCE, min(count, (page + 1) * _BLOCKS_AT_ONCE))).tolist()
    return listed
