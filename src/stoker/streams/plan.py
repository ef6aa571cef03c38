"""Which rows of an input go to which lane, window by window. Pure arithmetic, on which saved states depend.

A pass lays the extents end to end, each as long as its rows if they are counted and else as its bytes, and cuts that
line into lanes. So a lane may begin or end within an extent, and have a share of its rows.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.engine.random import seeds

_SNAP = 32
"""A cut by bytes moves by up to 1/32 of a lane to an extent's end, so that two lanes need not fetch one extent."""
_MOST_EXTENTS = 32
_LEAST_ROWS, _MOST_BYTES = 4096, 384 << 20
"""A window of counted rows takes more extents until it has that many rows, or that many stored bytes."""
_DEALS_KEPT = 4

Ints = NDArray[np.int64]


class Extents(NamedTuple):
    shard: Ints
    start: Ints
    stop: Ints
    weight: Ints
    window: Ints
    """How many stored bytes of such extents make a window."""


class Address(NamedTuple):
    """Of a window."""

    pass_number: int = 0
    piece: int = 0
    """How many of the lane's pieces in that pass are before it."""


class Piece(NamedTuple):
    extent: int
    low: int
    high: int
    weight: int
    stride: int = 0
    """If it is not 0, the piece is every so many rows from row ``low``."""

    def rows_of(self, count: int) -> range:
        if self.stride:
            return range(self.low, count, self.stride)
        return range(count * self.low // self.weight, count * self.high // self.weight)


class Plan:
    def __init__(self, extents: Extents, *, counted: bool, lanes: int, key: int | None) -> None:
        """``key`` is None for file order."""
        self.extents, self.counted, self.key = extents, counted, key
        self.total = int(extents.weight.sum())
        self.lanes = lanes
        self._deals: dict[int, tuple[Ints, Ints, list[int]]] = {}

    def window(self, lane: int, address: Address) -> tuple[list[Piece], Address]:
        """With the address of the next."""
        extents, (order, ends, cuts) = self.extents, self._deal(address.pass_number)
        # Lanes of uncounted rows differ in length, so they take turns at each share.
        share = lane if self.counted else (lane + address.pass_number) % self.lanes
        if self.key is None and len(order) == 1:  # Lanes that stride give its rows in order.
            first = (lane - address.pass_number * self.total) % self.lanes if self.counted else share
            return [Piece(0, first, self.total, self.total, self.lanes)], Address(address.pass_number + 1)
        low, high = cuts[share], cuts[share + 1]
        at = int(np.searchsorted(ends, low, "right")) + address.piece
        pieces: list[Piece] = []
        stored = rows = 0
        while low < high:
            extent, end = int(order[at]), int(ends[at])
            weight = int(extents.weight[extent])
            piece = Piece(extent, max(0, low - end + weight), min(weight, high - end + weight), weight)
            pieces.append(piece)
            if end >= high:
                break
            at, rows = at + 1, rows + piece.high - piece.low
            stored += len(piece.rows_of(int(extents.stop[extent] - extents.start[extent])))
            wants_rows = self.counted and rows < _LEAST_ROWS and stored < _MOST_BYTES
            if len(pieces) == _MOST_EXTENTS or (stored >= extents.window[extent] and not wants_rows):
                return pieces, address._replace(piece=address.piece + len(pieces))
        return pieces, Address(address.pass_number + 1)

    def _deal(self, number: int) -> tuple[Ints, Ints, list[int]]:
        if number not in self._deals:
            order = np.arange(len(self.extents.weight))
            if self.key is not None:
                key = np.uint64(seeds.digest(self.key, number))
                order = np.argsort(seeds.mix(order.astype(np.uint64) + key), kind="stable")
            ends = np.cumsum(self.extents.weight[order])
            kept = list(self._deals.items())[1 - _DEALS_KEPT :]
            self._deals = {**dict(kept), number: (order, ends, self._cuts(number, ends))}
        return self._deals[number]

    def _cuts(self, number: int, ends: Ints) -> list[int]:
        total, lanes = self.total, self.lanes
        if self.counted:  # A pass then fills exactly the next ``total`` places.
            sizes = (len(range((lane - number * total) % lanes, total, lanes)) for lane in range(lanes))
            return [0, *np.cumsum(list(sizes)).tolist()]
        cuts = [total * lane // lanes for lane in range(lanes + 1)]
        for lane, cut in enumerate(cuts):
            at = int(np.searchsorted(ends, cut))
            nearest = min(ends[max(0, at - 1) : at + 1].tolist(), key=lambda end: abs(end - cut), default=cut)
            cuts[lane] = nearest if abs(nearest - cut) * _SNAP * lanes <= total else cut
        return [0, *cuts[1:]]
