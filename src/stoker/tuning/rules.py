"""The rules that turn evidence at one setting into the next move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stoker.tuning import estimate
from stoker.tuning.evidence import Evidence
from stoker.tuning.messages import Limits
from stoker.tuning.search import Search

# How many measurements in a row must agree before workers are given up.
PATIENCE = 4


@dataclass(frozen=True)
class Move:
    workers: int
    why: str
    on_trial: bool = False
    threads: int | None = None


def grow(seen: Evidence, workers: int, most: int, limits: Limits, search: Search) -> Move | None:
    count = search.above(workers, min(most, estimate.useful_workers(seen, limits.cores)))
    if count is None:
        return None
    if not seen.starved:
        return Move(count, f"the trainer is about to wait: {_pace(seen)}", on_trial=True)
    return Move(count, f"the trainer waited {seen.wait_share:.0%} of the time; {_task(seen)}", on_trial=True)


def shrink(history: Sequence[Evidence], workers: int, limits: Limits, search: Search) -> Move | None:
    """Give up workers that the cores cannot run or the trainer does not need."""
    seen = history[-1]
    swamped = seen.runqueue_share > 0.4 and workers >= 2 * estimate.core_capacity(seen, limits.cores)
    if len(history) < PATIENCE and not swamped:
        return None
    recent = [seen] if swamped else history
    if workers > max(estimate.core_capacity(past, limits.cores, slack=1.1) for past in recent):
        count = max(estimate.core_capacity(past, limits.cores) for past in recent)
        return Move(count, f"this loader has {limits.cores:.3g} cores, trainer included; {_task(seen)}")
    if any(past.starved for past in recent):
        return None
    need = max(estimate.trainer_need(past) for past in recent)
    if search.too_few is not None and need <= search.too_few:
        need += 1
    return Move(need, f"the trainer did not wait: {_pace(seen)}") if need < workers else None


def back_off(seen: Evidence, workers: int, search: Search) -> Move | None:
    """Try fewer workers where they may be getting in each other's way."""
    slowdown = search.slowdown(seen)
    computing = seen.blocked_share < 0.2
    # Workers that compute gain little from being fewer, and among uneven tasks a trial cannot show it.
    if seen.wait_share < 0.05 or (computing and (workers <= 2 or seen.spread > 0.5)):
        return None
    if slowdown is not None and not search.is_past_the_peak(seen):
        return None
    count = search.below(seen, workers, gently=computing)
    if count is None:
        return None
    why = "the workers may slow each other" if slowdown is None else f"tasks take {slowdown:.1f}x as long"
    return Move(count, f"trying fewer, since {why}; {_task(seen)}", on_trial=True)


def go_inline(seen: Evidence, limits: Limits, search: Search) -> Move | None:
    if not limits.inline_allowed or search.inline_lost or not estimate.may_be_cheaper_inline(seen):
        return None
    why = f"a batch takes {_time(seen.service)} to load and {_time(seen.loader_cost)} to get from a worker"
    return Move(0, why, on_trial=True)


def leave_inline(seen: Evidence, most: int, limits: Limits, pool_cost: float) -> Move | None:
    """``pool_cost`` is what a batch cost the consumer when it last had workers."""
    if most == 0 or seen.loader_cost < 1.5 * pool_cost:
        return None
    count = min(most, estimate.trainer_need(seen), max(1, round(limits.cores)))
    return Move(count, f"a batch now takes {_time(seen.wall)} to load inline", on_trial=True)


def add_threads(seen: Evidence, workers: int, threads: int, limits: Limits, search: Search) -> Move | None:
    """Where the count cannot rise, give the idle cores to each worker's thread pools."""
    count = int((limits.cores - seen.trainer_cores + 0.25) / workers)
    if limits.fixed_threads is not None or search.threads_lost or count < 2 * threads:
        return None
    if seen.wait_share < 0.1 or seen.blocked_share > 0.5:
        return None
    why = f"the trainer waited {seen.wait_share:.0%} of the time, cores are idle and the count cannot rise"
    return Move(workers, why, on_trial=True, threads=count)


def undo_reason(gain: float, seen: Evidence) -> str:
    change = f"fell {1 - gain:.0%}" if gain < 0.99 else f"rose only {max(0, gain - 1):.0%}"
    if not seen.workers:
        return f"inline, a batch cost the trainer {_time(seen.loader_cost)}, more than from a worker"
    return f"throughput {change}, {_task(seen)}"


def _task(seen: Evidence) -> str:
    if seen.runqueue_share > max(0.1, seen.blocked_share):
        return f"tasks waited {seen.runqueue_share:.0%} of their time for a core"
    if seen.blocked_share > 0.1:
        return f"tasks took {_time(seen.wall)} and waited {seen.blocked_share:.0%} of it for I/O"
    return f"tasks took {_time(seen.wall)}, nearly all of it computing"


def _pace(seen: Evidence) -> str:
    return f"a task takes {_time(seen.wall)} and a step {_time(seen.step)}"


def _time(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
