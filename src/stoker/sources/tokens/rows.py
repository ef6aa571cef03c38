"""Copy rows out of mapped token shards, with a fixed number of NumPy calls however many shards a batch touches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.base import Rows
from stoker.sources.tokens import index
from stoker.sources.tokens.files import PathLike, TokenFile, stamp_of
from stoker.sources.tokens.index import RowFormat
from stoker.system import mapped

_SPARE_MAPPINGS = 5_000


def check_shard_count(shards: int) -> None:
    """Each shard and each index takes one of the process's memory mappings."""
    if shards > (most := (mapped.most_mappings() - _SPARE_MAPPINGS) // 2):
        raise ValueError(
            f"{shards:,} shards are more than the {most:,} that one process can map here. "
            "Join them into larger shards, or raise the vm.max_map_count sysctl."
        )


class RowReader:
    def __init__(self, shards: Sequence[TokenFile], row_format: RowFormat, cache: PathLike) -> None:
        self._format = row_format
        self._map(shards)
        if row_format.packing == "stream":
            counts = np.array([max(0, shard.tokens - 1) // (row_format.width - 1) for shard in shards], np.int64)
            self.kept = int(counts.sum()) * (row_format.width - 1) + int(np.count_nonzero(counts))
        else:
            tokens = [
                self._flat[kind][base : base + shard.tokens]
                for shard, kind, base in zip(shards, self._kinds.tolist(), self._bases.tolist(), strict=True)
            ]
            self._index = index.load(shards, tokens, row_format, cache)
            counts, self.kept = self._index.rows, int(self._index.kept.sum())
        self.ends = np.cumsum(counts)
        self._shifts = counts - self.ends
        """Added to a row's number, it gives the row's place in its shard, or that of its entry in the indexes."""
        if row_format.packing != "stream":
            self._shifts += self._index.offsets + 2 * self._index.segments

    def _map(self, shards: Sequence[TokenFile]) -> None:
        shelf = mapped.Shelf([shard.stamp[0] for shard in shards])
        for number, shard in enumerate(shards):
            with open(shard.path, "rb", buffering=0) as file:
                if stamp_of(file.fileno()) != shard.stamp:
                    raise ValueError(f"{shard.path} changed while it was being opened. Open it again.")
                shelf.place(number, file.fileno())
        dtypes = list(dict.fromkeys(shard.dtype for shard in shards))
        self._kinds = np.array([dtypes.index(shard.dtype) for shard in shards])
        starts = zip(shelf.offsets.tolist(), shards, strict=True)
        self._bases = np.array([(at + shard.offset) // shard.dtype.itemsize for at, shard in starts], np.int64)
        self._flat = [shelf.bytes.view(dtype) for dtype in dtypes]
        self._windows = [_windows(flat, self._format.width) for flat in self._flat]

    def read(self, rows: Rows) -> NDArray[Any]:
        """The rows in the type that their files have."""
        shards = self.ends.searchsorted(rows, "right")
        if len(self._flat) == 1:
            return self._read(rows, shards, 0)
        mixed = np.empty((len(rows), self._format.width), np.int64)
        for kind in range(len(self._flat)):
            chosen = self._kinds[shards] == kind
            mixed[chosen] = self._read(rows[chosen], shards[chosen], kind)
        return mixed

    def _read(self, rows: Rows, shards: Rows, kind: int) -> NDArray[Any]:
        places, packing = rows + self._shifts[shards], self._format.packing
        if packing == "best_fit":
            return self._join(places, shards, kind)
        starts = self._index.words[places] if packing == "bos" else places * (self._format.width - 1)
        gathered: NDArray[Any] = self._windows[kind][starts + self._bases[shards]]
        return gathered

    def _join(self, places: Rows, shards: Rows, kind: int) -> NDArray[Any]:
        words = self._index.words
        firsts = words[places]
        counts = words[places + 1] - firsts
        owners = shards.repeat(counts)
        entries = self._index.offsets[owners] + 2 * _spans(firsts, counts)
        lengths = words[entries + 1]
        tokens: NDArray[Any] = self._flat[kind].take(_spans(words[entries] + self._bases[owners], lengths))
        tokens[lengths.cumsum() - lengths] = self._format.bos_id
        return tokens.reshape(len(places), self._format.width)


def _windows(flat: NDArray[Any], width: int) -> NDArray[Any]:
    if len(flat) < width:
        return np.empty((0, width), flat.dtype)
    return np.lib.stride_tricks.sliding_window_view(flat, width)


def _spans(starts: Rows, lengths: Rows) -> Rows:
    """``arange(start, start + length)`` for each pair, joined."""
    joined: Rows = (starts - (lengths.cumsum() - lengths)).repeat(lengths)
    joined += np.arange(len(joined))
    return joined
