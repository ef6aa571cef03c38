"""What limits a loader, and the findings about its workers' number. Pure functions of measurements."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal, NamedTuple

from stoker.common.units import format_bytes
from stoker.engine.counters import Counters
from stoker.engine.task import Timing
from stoker.explain.finding import Finding
from stoker.explain.words import counted

Verdict = Literal["consumer", "cpu", "io", "memory"]

_FED_SHARE = 0.1
_CROWDED, _QUEUED_SHARE = 1.5, 0.3
_ENOUGH_TASKS, _ENOUGH_SECONDS = 3, 0.02
_STEEPEST = 3
"""If reads slow down by more than this many times the rise in readers, the cause is a cache miss, not contention."""


class TaskTimes(NamedTuple):
    """Seconds that tasks took, summed over workers, within ``elapsed``."""

    wall: float
    cpu: float
    runqueue: float
    elapsed: float

    @property
    def blocked(self) -> float:
        return max(0.0, self.wall - self.cpu - self.runqueue)

    @property
    def waits_on_io(self) -> bool:
        return self.blocked > self.cpu


@dataclass(frozen=True)
class Resources:
    workers: int
    threads: int
    threaded: bool
    cores: float
    memory_room: int | None
    """Bytes that the batches in flight may take."""
    worker_bytes: int
    memory_is_low: bool
    is_map: bool = False


def verdict(counters: Counters, work: TaskTimes, resources: Resources) -> tuple[Verdict, str]:
    """What limits the loop, and why that is believed."""
    lost = counters.waited + counters.overhead
    if not counters.batches and not lost:
        return "consumer", "No batch has been asked for yet."
    share = lost / (lost + counters.stepped)
    giver, taker, doing = ("map", "caller", "mapping") if resources.is_map else ("loader", "trainer", "loading")
    if share < _FED_SHARE:
        return "consumer", f"The {giver} keeps up, and takes {share:.1%} of the {taker}'s time."
    start = f"The {giver} takes {share:.0%} of the {taker}'s time"
    if counters.overhead > counters.waited:
        parts = {"the sampler": counters.sampler, "pinning and device copies": counters.finishing}
        name = next(
            (name for name, seconds in parts.items() if seconds > counters.overhead / 2), "handing over batches"
        )
        return "cpu", f"{start}, mostly in its own process, for {name}."
    if resources.memory_room is not None and resources.memory_room < resources.workers * counters.batch_bytes:
        return "memory", (
            f"{start}. The memory limit leaves {format_bytes(resources.memory_room)} for batches of "
            f"{format_bytes(counters.batch_bytes)}, too little to keep {counted(resources.workers, 'worker')} busy."
        )
    if not work.wall:
        return "io", f"{start}, and no batch has been finished."
    if _is_held_back(counters, work, resources):
        return "memory", f"{start}. There are idle cores, but the memory limit has no room for another worker."
    # Threads that wait for the GIL look blocked too.
    saturated = work.cpu > 0.8 * work.elapsed * (1 if resources.threaded else resources.cores)
    if work.waits_on_io and not saturated:
        blocked = f"{doing} is blocked for {work.blocked / work.wall:.0%} of its time"
        if resources.memory_is_low:
            return "memory", f"{start}. Memory is nearly used up, and {blocked}, probably on paging."
        return "io", f"{start}, and {blocked} on storage, the network or locks."
    computing = min(1.0, (work.cpu + work.runqueue) / work.wall)
    return "cpu", f"{start}, and {doing} computes or waits for a core for {computing:.0%} of its time."


def _is_held_back(counters: Counters, work: TaskTimes, resources: Resources) -> bool:
    """Whether the tuner would add workers if they fitted."""
    if (
        resources.memory_room is None
        or not resources.workers
        or not any(e.kind == "tuning" for e in list(counters.events))
    ):
        return False
    full = resources.memory_room < (resources.workers + 1) * counters.batch_bytes + resources.worker_bytes
    return full and (work.waits_on_io or resources.workers + 1 <= resources.cores)


def too_many_workers(work: TaskTimes, resources: Resources, ranks: int) -> Iterator[Finding]:
    workers, threads, cores = resources.workers, resources.threads, resources.cores
    computing = min(1.0, work.cpu / max(1e-9, work.wall - work.runqueue))
    wanted = ranks * workers * threads * computing
    queued = min(1.0, work.runqueue / work.wall) if work.wall >= _ENOUGH_SECONDS else 0.0
    if wanted > _CROWDED * max(1.0, cores) and queued > _QUEUED_SHARE:
        fitting = max(1, int(cores / ranks / computing))
        yield Finding(
            "too-many-workers",
            "There are more workers and threads than cores",
            f"{counted(ranks, 'rank')} x {counted(workers, 'worker')} x {counted(threads, 'thread')} want "
            f"{wanted:.0f} cores, and there are {cores:g}. Workers spent {queued:.0%} of their time waiting for one.",
            f'Use {counted(fitting, "worker")} of one thread on each rank, or leave the count to "auto".',
            {"ranks": ranks, "workers": workers, "threads": threads, "cores": cores},
        )


def io_contention(tasks: Sequence[Timing], calls: Sequence[tuple[float, float]]) -> Iterator[Finding]:
    """Whether a sample's blocked time rises in step with the number of tasks that run beside it.

    Only tasks that the consumer waited on count: otherwise few run at once because reads are quick, not the reverse.
    """
    tasks = [task for task in tasks if task.wall > 0 and task.samples]
    pairs = sorted(
        (concurrency, blocked / task.samples)
        for task, concurrency in zip(tasks, _concurrency(tasks), strict=True)
        if (blocked := task.wall - task.cpu - task.runqueue) > task.cpu and _in_a_wait(task.started + task.wall, calls)
    )
    if len(pairs) < 2 * _ENOUGH_TASKS:
        return
    top = pairs[-_ENOUGH_TASKS][0]
    crowded = [pair for pair in pairs if pair[0] >= 0.9 * top]
    calm = [pair for pair in pairs if pair[0] <= 0.7 * top]
    if len(calm) < _ENOUGH_TASKS:
        return
    (few, quick), (many, slow) = ((fmean(n for n, _ in part), median(s for _, s in part)) for part in (calm, crowded))
    if max(1.4, 0.8 * many / few) <= slow / quick <= _STEEPEST * many / few:
        yield Finding(
            "io-contention",
            "The workers slow each other's reads",
            f"A sample is blocked for {quick * 1e3:.3g} ms with {counted(round(few), 'worker')} loading, and for "
            f"{slow * 1e3:.3g} ms with {many:.0f}, so the extra workers bring next to nothing.",
            'Use fewer workers, or leave the count to "auto"; or copy the data to faster storage.',
            {"few": few, "few_seconds": quick, "many": many, "many_seconds": slow},
        )


def _in_a_wait(moment: float, calls: Sequence[tuple[float, float]]) -> bool:
    before = bisect.bisect(calls, moment, key=lambda call: call[0])
    return before > 0 and moment <= calls[before - 1][1]


def _concurrency(tasks: Sequence[Timing]) -> list[float]:
    """For each task, the mean number that were running during it."""
    starts, ends = sorted(task.started for task in tasks), sorted(task.started + task.wall for task in tasks)
    origin = starts[0] if starts else 0.0
    sums = [list(itertools.accumulate((at - origin for at in times), initial=0.0)) for times in (starts, ends)]

    def worked_until(moment: float) -> float:
        begun, ended = bisect.bisect(starts, moment), bisect.bisect(ends, moment)
        return (begun - ended) * (moment - origin) - sums[0][begun] + sums[1][ended]

    # Tasks that ran beside the first and last ones on record may be missing from it, which errs towards no finding.
    return [(worked_until(task.started + task.wall) - worked_until(task.started)) / task.wall for task in tasks]
