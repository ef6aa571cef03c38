"""How many workers and batches fit in memory, and when a worker that leaks should be replaced."""

from __future__ import annotations

import math

from stoker.common.units import format_bytes
from stoker.tuning.messages import MAX_WORKERS, CardMemory, Limits, Window

_MB = 2**20
# Assumed for a worker and its batches until the first one has been measured.
_UNMEASURED_BYTES = 1024 * _MB
_EXTRA_BYTES_A_WORKER = 64 * _MB
_MAX_PREFETCH = 2048
_CARD_RESERVE = 0.1
"""Of a GPU, left for the trainer to grow into. Workers retire once half of it has gone."""


class Footprint:
    """The sizes of workers and batches seen so far."""

    def __init__(self) -> None:
        self.batch_bytes = 0
        self.worker_bytes = 0
        self._growth = 0.0

    def note(self, window: Window) -> None:
        self.batch_bytes = max(self.batch_bytes, window.batch_bytes)
        if window.worker_bytes:
            # Workers take a while to retire, so plan for the size that they are about to have.
            grown = window.worker_bytes - (self.worker_bytes or window.worker_bytes)
            self._growth = max(0.9 * self._growth, min(3.0 * grown, 0.25 * window.worker_bytes))
            self.worker_bytes = window.worker_bytes

    def max_workers(self, limits: Limits, spread: float = 0.0, *, growing: bool) -> int:
        """The most workers that the limits allow; 0 if not even one fits.

        Growth stops short of where retiring starts, so that a budget that wavers changes nothing.
        """
        most = min(MAX_WORKERS, limits.read_ahead or MAX_WORKERS, workers_on(limits.card, growing=growing))
        if limits.memory is None:
            return most
        if not self.batch_bytes and not self.worker_bytes:
            return min(most, max(1, limits.memory // _UNMEASURED_BYTES)) if growing else most
        # Uneven tasks need room for the batches that finish out of turn, or workers stand idle.
        batches_each = 1 + min(3.0, 2 * max(0.0, spread - 0.25)) if growing else 1
        each = self.worker_bytes + self._growth + batches_each * self.batch_bytes
        return max(0, min(most, int((0.99 if growing else 1) * limits.memory / each)))

    def max_prefetch(self, workers: int, limits: Limits) -> int:
        most = limits.read_ahead or _MAX_PREFETCH
        if limits.memory is None or not self.batch_bytes:
            return most
        room = limits.memory - workers * (self.worker_bytes + self._growth)
        return max(1, min(most, int(room / self.batch_bytes)))

    def prefetch(self, workers: int, tail: float, limits: Limits) -> int:
        """With delivery in order, workers need room to go on during a task ``tail`` times the mean."""
        if workers == 0:
            return 1
        if not self.batch_bytes:
            return min(2 * workers + 2, self.max_prefetch(workers, limits))
        # A slow trainer fills whatever depth there is, so one hiccup must not cost it all of its memory.
        # Faulting in that memory also makes tasks slow, which would ask for yet more depth.
        extra = min(math.ceil(workers * (tail - 2)), workers * _EXTRA_BYTES_A_WORKER // self.batch_bytes)
        return min(2 * workers + 2 + extra, self.max_prefetch(workers, limits))


def workers_on(card: CardMemory | None, *, growing: bool) -> int:
    """The most workers that a GPU has room for. One always stays, and is the only one until it has been measured."""
    if card is None or card.worker_bytes == 0:
        return MAX_WORKERS
    if card.worker_bytes is None:
        return 1
    spare = card.free - card.total * _CARD_RESERVE * (1 if growing else 0.5)
    return max(1, int((card.held + spare / card.loaders) / card.worker_bytes))


def replacement_reason(baseline: int, previous: int, current: int, share: int) -> str | None:
    """Say why a worker should be replaced between tasks, or ``None`` if it should stay.

    The arguments are the worker's private bytes after its first few tasks, at the reading before this one
    and now, and its share of the memory budget. A worker that is large from the start, or has filled a
    cache and stopped, stays: its replacement would only grow to the same size.
    """
    grown = current - baseline
    if current <= previous or grown < max(32 * _MB, baseline // 4):
        return None
    if current + 2 * (current - previous) < baseline + 0.75 * (share - baseline):
        return None
    return (
        f"its private memory grew from {format_bytes(baseline)} to {format_bytes(current)} and is still "
        f"growing; its share of the budget is {format_bytes(share)}"
    )
