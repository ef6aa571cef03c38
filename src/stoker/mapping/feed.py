"""The caller's side of a map over a stream: it reads the rows of each chunk, by reference, as they are claimed."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.errors import ShardError
from stoker.mapping.chunks import Backlog, Chunk
from stoker.mapping.reading import Reading
from stoker.streams.picks import Picks
from stoker.streams.pipeline import Pipeline

_CHUNK_BYTES = 32 << 20
_MOST_ROWS = 1 << 18


class Feed:
    def __init__(self, reading: Reading, pipeline: Pipeline, *, drops_last: bool) -> None:
        self.most_rows = _MOST_ROWS
        """How many rows, like the latest, a chunk may have."""
        self._reading, self._pipeline, self._drops_last = reading, pipeline, drops_last
        self._held: dict[range, Picks] = {}
        """Rows stay until they are mapped, since a worker may hand some back."""

    def admit(self, rows: range, backlog: Backlog) -> range:
        """Read them, with their whole window if they are to be sorted. Gives those that the stream has."""
        self._held = {span: picks for span, picks in self._held.items() if not backlog.is_done(span)}
        (total, unit, window), start, stop = backlog.partition, rows.start, rows.stop
        if window is not None:
            start -= start % window
            stop = min(total, start + window)
        for span in sorted(self._held, key=lambda span: span.start):
            if start < span.start < stop:
                self._read(start, span.start, backlog)
            if span.start < stop:
                start = max(start, span.stop)
        if start < stop and (end := start + self._read(start, stop, backlog)) < stop:
            backlog.end_at(end - end % unit if self._drops_last else end)
        return range(rows.start, min(rows.stop, backlog.partition.rows))

    def _read(self, start: int, stop: int, backlog: Backlog) -> int:
        if not self._reading.can_read(start):
            self._reading.seek(start, backlog.cursor_before(start))
        if len(picks := self._reading.read(start, stop).pruned()):
            self._held[range(start, start + len(picks))] = picks
            self.most_rows = min(_MOST_ROWS, len(picks) * _CHUNK_BYTES // self._bytes_kept(picks))
            backlog.note_cursor(start, self._reading.cursor(start))
        return len(picks)

    def _bytes_kept(self, picks: Picks) -> int:
        """About how much memory the rows keep in use, with those between them that a filter has dropped."""
        total, is_shuffled = 1, any(each.shuffle is not None for each in self._pipeline.inputs)
        for table, places in picks.by_table():
            positions = picks.refs[places, 1]
            if table.pickled is not None:
                total += table.row_bytes * (len(positions) if is_shuffled else int(np.ptp(positions)) + 1)
                continue
            row_bytes = table.row_bytes
            with contextlib.suppress(Exception):  # Rows that stay in this process need no pickle.
                row_bytes = len(pickle.dumps(table.contents.take(positions[:1])))
            total += max(self._pipeline.block_size.nbytes, row_bytes * len(positions))
        return total

    def _between(self, start: int, stop: int) -> Picks:
        spans = sorted((span for span in self._held if span.start < stop and start < span.stop), key=lambda s: s.start)
        return Picks.joined([self._held[span][max(0, start - span.start) : stop - span.start] for span in spans])

    def picks(self, chunk: Chunk) -> Picks:
        if chunk.order is None:
            return self._between(chunk.start, chunk.stop).pruned()
        first = min(chunk.order)
        return self._between(first, max(chunk.order) + 1)[np.array(chunk.order) - first].pruned()

    def lengths(self, length: Callable[[Any], float], start: int, stop: int) -> list[float]:
        """A damaged row fails, or is skipped, when it is mapped."""
        picks = self._between(start, stop)
        step = picks.rows_at_once()
        rows = (row for at in range(0, len(picks), step) for row in picks[at : at + step].values())
        return [0.0 if type(row) is ShardError else length(row) for row in rows]

    def close(self) -> None:
        self._held.clear()
        self._reading.close()
