"""Copy rows out of mapped token shards, with a fixed number of NumPy calls however many shards a batch touches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.base import Rows
from stoker.sources.identity import Files
from stoker.sources.tokens import index, megatron
from stoker.sources.tokens.files import PathLike, TokenFile
from stoker.sources.tokens.index import RowFormat
from stoker.sources.tokens.packing import Positions
from stoker.system import mapped

_SPARE_MAPPINGS = 5_000


def check_shard_count(shards: int, indexes: int) -> None:
    """Each shard and each of its indexes takes one of the process's memory mappings."""
    if shards > (most := (mapped.most_mappings() - _SPARE_MAPPINGS) // (1 + indexes)):
        raise ValueError(
            f"{shards:,} shards are more than the {most:,} that one process can map here. "
            "Join them into larger shards, or raise the vm.max_map_count sysctl."
        )


class RowReader:
    def __init__(
        self, files: Files, shards: Sequence[TokenFile], row_format: RowFormat, cache: PathLike, *, marks: bool
    ) -> None:
        """``marks``: whether ``starts`` will be called."""

        def documents(at: int) -> Iterator[Positions]:
            shard = shards[at]
            if shard.idx is not None:
                return megatron.documents(files, shard.idx)
            return index.find_bos(shard, self.tokens_of(at), row_format.bos_id)

        self._format, self._lengths = row_format, [shard.tokens for shard in shards]
        self._map(files, shards)
        self._has_bos = np.array([shard.idx is None for shard in shards])
        self._only_bos = bool(self._has_bos.all())
        if marks and not self._only_bos and row_format.packing != "best_fit":
            listed = np.flatnonzero(~self._has_bos).tolist()
            found = index.load([shards[at] for at in listed], lambda at: documents(listed[at]), index.DOCUMENTS, cache)
            spans = zip(listed, found.offsets.tolist(), found.rows.tolist(), strict=True)
            self._documents = {shard: found.words[offset : offset + count] for shard, offset, count in spans}
        if row_format.packing == "stream":
            counts = np.array([max(0, shard.tokens - 1) // (row_format.width - 1) for shard in shards], np.int64)
            self.kept = int(counts.sum()) * (row_format.width - 1) + int(np.count_nonzero(counts))
        else:
            self._index = index.load(shards, documents, row_format, cache)
            counts, self.kept = self._index.rows, int(self._index.kept.sum())
        self.ends = np.cumsum(counts)
        self._shifts = counts - self.ends
        """Added to a row's number, it gives the row's place in its shard, or that of its entry in the indexes."""
        if row_format.packing != "stream":
            self._shifts += self._index.offsets + 2 * self._index.segments

    def tokens_of(self, shard: int) -> NDArray[Any]:
        tokens: NDArray[Any] = self._flat[self._kinds[shard]][self._bases[shard] :][: self._lengths[shard]]
        return tokens

    def _map(self, files: Files, shards: Sequence[TokenFile]) -> None:
        shelf = mapped.Shelf([shard.stamp[0] for shard in shards])
        for number, shard in enumerate(shards):
            with files.open(shard.path) as file:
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

    def starts(self, rows: Rows, tokens: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of the rows' ``tokens`` begin a document."""
        is_start: NDArray[np.bool_] = tokens == self._format.bos_id
        if self._only_bos:
            return is_start
        shards, width = self.ends.searchsorted(rows, "right"), self._format.width
        for shard in np.unique(shards[~self._has_bos[shards]]).tolist():
            chosen = np.flatnonzero(shards == shard)
            places, marks = rows[chosen] + self._shifts[shard], np.zeros(len(chosen) * width, bool)
            if self._format.packing == "best_fit":
                _, _, lengths = self._segments(places, shards[chosen])
                marks[lengths.cumsum() - lengths] = True
            else:
                documents, firsts = self._documents[shard], self._firsts(places)
                low, high = documents.searchsorted([firsts, firsts + width])
                shifts = np.arange(len(chosen)) * width - firsts
                marks[documents[_spans(low, high - low)] + shifts.repeat(high - low)] = True
            is_start[chosen] = marks.reshape(-1, width)
        return is_start

    def _read(self, rows: Rows, shards: Rows, kind: int) -> NDArray[Any]:
        places = rows + self._shifts[shards]
        if self._format.packing == "best_fit":
            return self._join(places, shards, kind)
        gathered: NDArray[Any] = self._windows[kind][self._firsts(places) + self._bases[shards]]
        return gathered

    def _firsts(self, places: Rows) -> Rows:
        """Where in their shards rows start that are one slice each."""
        return self._index.words[places] if self._format.packing == "bos" else places * (self._format.width - 1)

    def _segments(self, places: Rows, shards: Rows) -> tuple[Rows, Rows, Rows]:
        """The shard, start and length of each part of these rows."""
        words = self._index.words
        firsts = words[places]
        counts = words[places + 1] - firsts
        owners = shards.repeat(counts)
        entries = self._index.offsets[owners] + 2 * _spans(firsts, counts)
        return owners, words[entries], words[entries + 1]

    def _join(self, places: Rows, shards: Rows, kind: int) -> NDArray[Any]:
        owners, starts, lengths = self._segments(places, shards)
        tokens: NDArray[Any] = self._flat[kind].take(_spans(starts + self._bases[owners], lengths))
        if len(marked := (lengths.cumsum() - lengths)[self._has_bos[owners]]):
            tokens[marked] = self._format.bos_id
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
