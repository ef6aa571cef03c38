"""Negative pairs. A link's are a function of the key and its position in the epoch, so a split batch keeps them."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from stoker.engine.random.seeds import mix
from stoker.graph import arrays
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import Array, read_only
from stoker.system.native import kernel

Mode = Literal["binary", "triplet", "per source", "absent"]
"""Random pairs; destinations for each link's source; the same with that source repeated; pairs that are not edges."""

_BY_LINK, _BY_DRAW = np.uint64(0xD1B54A32D192ED03), np.uint64(0x9E3779B97F4A7C15)
_ATTEMPTS = 64
"""Rounds of drawing for pairs that are not edges. A nearly complete graph gives fewer than were asked for."""
_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Candidates:
    """The nodes that one end of a negative is drawn from."""

    count: int
    cumulative: Array | None = None

    @classmethod
    def weighted(cls, count: int, weights: Any, what: str, unit: str) -> Candidates:
        if weights is None:
            return cls(count)
        found = arrays.weights(weights, count, what, unit)
        if not found.any():
            raise ValueError(f"{what} is 0 everywhere. Give at least one {unit} a positive weight.")
        return cls(count, np.cumsum(found / found.max()))

    def draw(self, positions: Array, key: int, each: int) -> Array:
        """``each`` nodes for each link."""
        starts = mix(positions.astype(np.uint64) * _BY_LINK + np.uint64(key))
        bits = mix(starts[:, None] + np.arange(1, each + 1, dtype=np.uint64) * _BY_DRAW)
        if self.cumulative is None:
            return np.asarray((bits % np.uint64(max(1, self.count))).view(np.int64))
        points = (bits >> np.uint64(11)) * (2.0**-53 * self.cumulative[-1])
        points = points.clip(max=np.nextafter(self.cumulative[-1], 0))
        return np.asarray(np.searchsorted(self.cumulative, points, "right"))


@dataclass(frozen=True)
class Negatives:
    """How one type of link gets its negatives: ``amount`` for each link, rounded up for a batch."""

    mode: Mode
    amount: float
    src: Candidates
    dst: Candidates
    edges: Adjacency | None = None
    """This and the rest are for ``"absent"``."""
    edge_type: int = 0
    loops: bool = True
    repeats: bool = True

    def count(self, links: int) -> int:
        return math.ceil(links * self.amount)

    def draw(self, positions: Array, key: int, src: Array) -> tuple[Array, Array]:
        """The sources, of which triplets have none, and the destinations."""
        if self.mode == "binary":
            return self._pairs(positions, key, 0)
        if self.mode == "absent":
            return self._absent(positions, key)
        dst = self.dst.draw(positions, mix(key + 2), int(self.amount)).reshape(-1)
        return _NONE if self.mode == "triplet" else np.repeat(src, int(self.amount)), dst

    def _pairs(self, positions: Array, key: int, attempt: int) -> tuple[Array, Array]:
        src, dst = (
            nodes.draw(positions, mix(key + 2 * attempt + end), math.ceil(self.amount)).T.reshape(-1)[
                : self.count(len(positions))
            ]
            for end, nodes in enumerate((self.src, self.dst), 1)
        )
        return src, dst

    def _absent(self, positions: Array, key: int) -> tuple[Array, Array]:
        assert self.edges is not None
        indptr = read_only(self.edges.indptr[self.edges.schema.row_starts[self.edge_type] :])
        found, wanted, stride = _NONE, self.count(len(positions)), max(1, self.src.count)
        for attempt in range(_ATTEMPTS):
            src, dst = self._pairs(positions, key, attempt)
            keep = np.ones(len(src), bool) if self.loops else src != dst
            _strike_edges(indptr, read_only(self.edges.indices), read_only(src), read_only(dst), keep)
            found = np.concatenate([found, (dst * stride + src)[keep]])
            found = found if self.repeats else found[np.sort(np.unique(found, return_index=True)[1])]
            if len(found) >= wanted:
                break
        return found[:wanted] % stride, found[:wanted] // stride


@kernel
def _strike_edges(indptr: Any, indices: Any, src: Any, dst: Any, keep: Any) -> None:
    for at in range(len(src)):
        matches = 0
        for source in indices[indptr[dst[at]] : indptr[dst[at] + 1]]:
            matches += source == src[at]
        keep[at] &= matches == 0


def checked_amount(amount: Any, mode: Mode, what: str, batch_size: int) -> float:
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real):
        raise TypeError(f"{what} must be the number of negatives for each link, not {amount!r}.")
    if not 0 <= float(amount) * batch_size < arrays.INT32_LIMIT:
        raise ValueError(f"{what} must be 0 or more, and give a batch under {arrays.INT32_LIMIT} pairs; got {amount}.")
    if mode in ("triplet", "per source") and amount % 1:
        raise ValueError(f"{what} must be a whole number when each link has negatives of its own, not {amount}.")
    return float(amount)
