"""How much memory the process holds at one moment, on the host and on devices."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.explain.memory import jax_arrays
from stoker.explain.memory.ledger import DEVICE, HOST, ArrayLedger, Copy
from stoker.explain.memory.source import Line
from stoker.system import nvml
from stoker.system.resident import Resident


class Level(NamedTuple):
    host: int = 0
    live: int = 0
    cache: int = 0
    context: int = 0
    outside: int = 0


class Interval(NamedTuple):
    """What happened while one line was the innermost of the user's."""

    line: Line
    before: Level
    after: Level
    host_peak: int
    live_peak: int
    host_tensors_peak: int
    freed: int
    copies: list[Copy]


class TimeBudget:
    """Keeps a measurement to a share of the running time, after a first allowance."""

    def __init__(self, share: float, allowance: float) -> None:
        self._share = share
        self.due = time.perf_counter() - allowance / share

    def spend(self, since: float) -> None:
        self.due += (time.perf_counter() - since) / self._share


class Meter:
    def __init__(self, ledger: ArrayLedger) -> None:
        self.driver = DriverMemory()
        self._ledger = ledger
        self._resident = Resident()
        self.resident = self._resident.read()[0]
        self._resident_peak = self._growth = self._host_arrays = 0
        self._other_host = self.resident
        self._cache = self._untracked = self._framework_peak = 0
        self.level = Level()
        self.read(fresh=True, exact=True)

    def read_host(self) -> int:
        """Take a reading for ``read`` to use, and return how much the process has grown."""
        now, self._resident_peak = self._resident.read()
        self._growth, self.resident = now - self.resident, now
        return self._growth

    def read(self, *, fresh: bool, exact: bool) -> Interval:
        """What has happened since the last call.

        Unless ``fresh``, only the ledger is consulted. ``exact`` asks the driver too, whatever that costs.
        """
        ledger, card = self._ledger, self._ledger.card
        host, host_peak = self.resident, max(self.resident, self._resident_peak)
        if card is not None:
            host, host_peak = self._without_the_card(host_peak - host)
            level = Level(host, ledger.live[DEVICE], card.allocator.reserved - ledger.live[DEVICE], card.context)
            live_peak = ledger.peak[DEVICE]
        else:
            live_peak = max(ledger.peak[DEVICE] + self._untracked, self._ask_frameworks(exact) if fresh else 0)
            live = ledger.live[DEVICE] + self._untracked
            level = Level(host, live, max(0, self._cache), self.driver.context, self.driver.outside)
        self._resident_peak = self._growth = 0
        peaks = host_peak, max(live_peak, level.live), ledger.peak[HOST]
        interval = Interval(ledger.line, self.level, level, *peaks, ledger.freed[DEVICE], ledger.copies)
        self.level = level
        ledger.start_interval()
        return interval

    def _without_the_card(self, passed: int) -> tuple[int, int]:
        """A pretended card's tensors churn the host's heap, so where they may have, only host arrays are counted."""
        ledger = self._ledger
        arrays = ledger.live[HOST]
        if ledger.touched[DEVICE] or (ledger.touched[HOST] and ledger.line.runs > 1):
            passed = ledger.peak[HOST] - arrays
        else:
            self._other_host += self._growth - (arrays - self._host_arrays)
        self._host_arrays = arrays
        return self._other_host + arrays, self._other_host + arrays + passed

    def close(self) -> None:
        self._resident.close()

    def _ask_frameworks(self, exact: bool) -> int:
        """The script may read their peaks itself, so those are never reset, and tell only when they rise."""
        pools = [*_torch_pools(), *jax_arrays.pools()]
        live, reserved, peak = (sum(pool[field] for pool in pools) for field in range(3))
        if pools:
            self._untracked, self._cache = live - self._ledger.live[DEVICE], reserved - live
        self.driver.update(reserved, exact=exact)
        before, self._framework_peak = self._framework_peak, peak
        return peak if peak > before else 0


def _torch_pools() -> Iterator[tuple[int, int, int]]:
    """Live, reserved and peak bytes of each device."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    if hasattr(cuda, "memory_stats_as_nested_dict") and cuda.is_initialized():
        for stats in filter(None, map(cuda.memory_stats_as_nested_dict, range(cuda.device_count()))):
            live, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            yield live["current"], reserved["current"], live["peak"]


class DriverMemory:
    """Splits what NVML charges this process beyond the frameworks' pools.

    NVML gives one sum. What is there when the process first shows on a GPU is taken for the context.
    """

    def __init__(self) -> None:
        self.context = self.outside = self._contexts = 0
        self.gpus: dict[str, nvml.Gpu] = {}
        found = nvml.gpus()
        self.present = bool(found)
        self._earlier = {holder.driver_pid for gpu in found for holder in gpu.holders}
        self._may_appear = self.present and not nvml.has_context(os.getpid())
        self._others = self._earlier - {os.getpid()} if self._may_appear else set()
        self._alias: int | None = None
        self._reserved = 0
        self._budget = TimeBudget(0.02, 0.5)

    def update(self, reserved: int, *, exact: bool) -> None:
        began = time.perf_counter()
        if not self.present or not (exact or reserved != self._reserved or began > self._budget.due):
            return
        held = self._held(nvml.gpus())
        rest = max(0, sum(held.values()) - reserved)
        if any(gpu.uuid not in self.gpus for gpu in held):
            self._contexts = max(0, rest - self.outside)
        self.gpus.update((gpu.uuid, gpu) for gpu in held)
        self.context = min(self._contexts, rest)
        self.outside, self._reserved = rest - self.context, reserved
        self._budget.spend(began)

    def _held(self, found: list[nvml.Gpu]) -> dict[nvml.Gpu, int]:
        """Where a container hides which holder we are, we are the only one that appeared with our context."""
        holders = [(gpu, each) for gpu in found for each in gpu.holders if each.driver_pid not in self._others]
        unknown = {each.driver_pid for _, each in holders if each.pid is None}
        if any(each.pid == os.getpid() for _, each in holders):
            self._may_appear = False
        if self._may_appear and (appeared := unknown - self._earlier) and nvml.has_context(os.getpid()):
            self._may_appear, self._alias = False, appeared.pop() if len(appeared) == 1 else None
        self._earlier = unknown
        ours = ((gpu, each) for gpu, each in holders if each.pid == os.getpid() or each.driver_pid == self._alias)
        return {gpu: each.used for gpu, each in ours if each.used}
