"""Measure what workers take of their GPU, and what is left of it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence

from stoker.engine.options import Options
from stoker.engine.roster import Worker
from stoker.errors import warn
from stoker.system import limits, nvml
from stoker.tuning.messages import CardMemory
from stoker.workers import gpus

LOOK_SECONDS = 0.5
_TIME_SHARE = 0.01
"""Of the consumer's time. In a container, a look reads the mappings of every process."""
_TRAINER_STEPS = 3
"""Until it has taken this many batches, the trainer has yet to allocate its activations and optimizer state."""
_UNMEASURABLE = (
    'The workers use a GPU whose memory cannot be read, so "auto" keeps to one worker. '
    "Install stoker's 'gpu' extra if it is missing, or give a worker count."
)


class CardGauge:
    def __init__(self) -> None:
        self._card = CardMemory()
        self._device = self._peak = 0
        self._ranks = 1
        self._before: dict[int, nvml.Gpu] = {}
        """Each GPU as it was without the present workers."""
        self._pids: set[int] = set()
        """Those that have retired too, since their memory takes a while to come back."""
        self._next_look = 0.0
        self._warned = False

    @classmethod
    def wanted_by(cls, options: Options) -> CardGauge | None:
        tuned_here = options.workers == "auto" and options.executor == "process"
        return cls() if tuned_here and options.worker_gpus and nvml.visible_count() else None

    def shared_by(self, loaders: int) -> CardMemory:
        """Nothing tells which of the machine's loaders and ranks are on this card, so all may be."""
        return dataclasses.replace(self._card, loaders=max(loaders, self._ranks))

    def start(self, kept: Sequence[Worker]) -> None:
        """Call it before a run starts any worker."""
        self._next_look = 0.0
        if kept:
            return
        self._device, self._ranks, self._peak = gpus.rank_device(), limits.local_world_size(), 0
        self._before, self._pids = {gpu.number: gpu for gpu in nvml.gpus()}, set()
        if (gpu := self._choose(list(self._before.values()), set())) is not None:
            self._card = CardMemory(gpu.total, gpu.total - gpu.used, 0, self._card.worker_bytes)

    def look(self, workers: Sequence[Worker], delivered: int) -> None:
        started = time.monotonic()
        if started < self._next_look or delivered < _TRAINER_STEPS or not any(each.completed for each in workers):
            return
        if not all(each.pid for each in workers):
            return  # What a starting worker has loaded would pass for a stranger's.
        pids = self._pids = self._pids | {each.pid for each in workers}
        if (gpu := self._choose(nvml.gpus(), pids)) is not None:
            sizes = self._sizes(gpu, pids)
            self._peak = max([self._peak, *sizes])
            self._card = CardMemory(gpu.total, gpu.total - gpu.used, sum(sizes), self._peak)
        elif not any(map(nvml.has_context, pids)):
            self._card = CardMemory(worker_bytes=0)
        else:
            self._card = CardMemory()
            if not self._warned:
                self._warned = True
                warn(_UNMEASURABLE)
        self._next_look = time.monotonic() + max(LOOK_SECONDS, (time.monotonic() - started) / _TIME_SHARE)

    def _choose(self, found: list[nvml.Gpu], pids: set[int]) -> nvml.Gpu | None:
        """The one on which the workers hold the most, or else their rank's."""

        def held(gpu: nvml.Gpu) -> int:
            return sum(each.used or 0 for each in gpu.holders if each.pid in pids)

        candidates = [gpu for gpu in found if gpu.total and (held(gpu) or gpu.ordinal == self._device)]
        return max(candidates, key=held, default=None)

    def _sizes(self, gpu: nvml.Gpu, pids: set[int]) -> list[int]:
        """What each worker holds there, as nearly as the driver tells."""
        sized = [each for each in gpu.holders if each.used]
        if own := [each.used or 0 for each in sized if each.pid in pids]:
            return own
        users, before = sum(map(nvml.has_context, pids)), self._before.get(gpu.number, gpu)
        if not sized:  # All that the card has gained is put down to the workers.
            return [max(0, gpu.used - before.used) // users for _ in range(users)]
        # With the host's pids, ours are among the newcomers. So may be other ranks' workers, and larger trainers.
        earlier = {each.driver_pid for each in before.holders}
        return sorted(each.used or 0 for each in sized if each.pid is None and each.driver_pid not in earlier)[:users]
