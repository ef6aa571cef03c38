"""Which functions took the loading time, from the sampled stacks, and the findings that follow from that."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stoker.engine.counters import Counters
from stoker.explain.finding import Finding
from stoker.workers.frames import ASLEEP, PILLOW, Frame, Stack, blamed, reads_a_dataset

LOADER = Frame("the loader itself", "", "library")
_ENOUGH_LOOKS = 10
_DECODING_SHARE, _DOMINANT_SHARE = 0.25, 0.5
_WORTHWHILE_GAIN = 1.1
_EXTRA = "stoker[images]"


@dataclass(frozen=True)
class Function:
    """Its time includes that of the libraries that it calls, and not that of another row."""

    name: str
    where: str
    share: float
    seconds: float


@dataclass(frozen=True)
class SampledStack:
    frames: list[str]
    """Outermost first."""
    seconds: float


def _seconds(counters: Counters) -> dict[Stack, float]:
    """Scaled to the tasks' measured time, since the latest tasks may not have been sampled."""
    sampled = _without_excess_sleep(dict(counters.stacks), counters.blocked)
    scale = (counters.wall - counters.transport) / (sum(sampled.values()) or 1.0)
    return {stack: seconds * scale for stack, seconds in sampled.items() if scale > 0}


def _without_excess_sleep(sampled: dict[Stack, float], blocked: float) -> dict[Stack, float]:
    """On a busy machine the sampler gets a core most easily when the task goes to sleep, and sees too much of it."""
    total, asleep = sum(sampled.values()), sum(each for stack, each in sampled.items() if ASLEEP in stack)
    if asleep <= blocked or all(ASLEEP in stack for stack in sampled):
        return sampled
    factors = {True: blocked / asleep, False: (total - blocked) / (total - asleep)}
    return {stack: each * factors[ASLEEP in stack] for stack, each in sampled.items() if factors[ASLEEP in stack] > 0}


def table(counters: Counters) -> list[Function]:
    """The slowest first."""
    rows: dict[Frame, float] = defaultdict(float)
    for stack, seconds in _seconds(counters).items():
        rows[blamed(stack) or LOADER] += seconds
    total, ranked = sum(rows.values()), sorted(rows.items(), key=lambda row: -row[1])
    return [Function(frame.name, frame.where, seconds / total, seconds) for frame, seconds in ranked]


def stacks(counters: Counters) -> list[SampledStack]:
    named: dict[tuple[str, ...], float] = defaultdict(float)
    for stack, seconds in _seconds(counters).items():
        named[tuple(frame.name for frame in (stack if blamed(stack) else (LOADER, *stack)))] += seconds
    return [SampledStack(list(names), seconds) for names, seconds in sorted(named.items())]


def findings(counters: Counters, *, computing: bool) -> Iterator[Finding]:
    """For a loader whose tasks the trainer waits for. ``computing`` is False if they are mostly blocked."""
    for row in table(counters)[:4]:
        own = {stack: each for stack, each in _seconds(counters).items() if (blamed(stack) or LOADER)[:2] == _key(row)}
        stack, gain = max(own, key=own.__getitem__), _best_gain(counters, row)
        if gain < _WORTHWHILE_GAIN:
            return
        if row.name == PILLOW and computing:
            if _surely_over(_DECODING_SHARE, row.share, counters.looks):
                yield _pillow_decoding(counters, row, stack, gain)
        elif _is_a_step(stack) and _surely_over(_DOMINANT_SHARE, row.share, counters.looks):
            asleep = sum(each for stack, each in own.items() if ASLEEP in stack)
            yield _slow_step(counters, row, gain, computing=asleep < row.seconds / 2)


def _key(row: Function) -> tuple[str, str]:
    return row.name, row.where


def _is_a_step(stack: Stack) -> bool:
    """That a dataset's time goes into its ``__getitem__`` is no news, and stoker's own steps leave nothing to cure."""
    frame = blamed(stack)
    return frame is not None and frame.role != "library" and frame.where != "stoker" and not reads_a_dataset(frame)


def _surely_over(least: float, share: float, looks: int) -> bool:
    return looks >= _ENOUGH_LOOKS and share - 2 * math.sqrt(max(0.0, share * (1 - share)) / looks) >= least


def _best_gain(counters: Counters, row: Function) -> float:
    """If it took no time at all. Loading then shrinks by its part, and the loop by no more than it waited."""
    part = row.seconds / counters.wall
    inline = all(task.worker < 0 for task in list(counters.recent)[-1:])
    saved = part * counters.waited if inline else min(counters.waited, part * counters.elapsed, row.seconds)
    return counters.elapsed / max(counters.elapsed - saved, counters.elapsed / 100) if saved else 1.0


def _evidence(counters: Counters, row: Function, gain: float) -> str:
    each = f", {row.seconds / counters.samples * 1e3:,.3g} ms a sample" if counters.samples else ""
    bound = f" If it took none, the loop would run at most {gain:.2g} times as fast." if gain < 10 else ""
    return f"takes {row.share:.0%} of the loading time{each}.{bound}"


def _numbers(counters: Counters, row: Function, function: str, gain: float) -> dict[str, object]:
    each = row.seconds / max(1, counters.samples)
    return {"function": function, "seconds_per_sample": each, "share": row.share, "best_gain": gain}


def _pillow_decoding(counters: Counters, row: Function, stack: Stack, gain: float) -> Finding:
    callers = [each.name for each in stack if each.role == "own" or reads_a_dataset(each)]
    caller = callers[-1] if callers else "the source"
    return Finding(
        "pillow-decoding",
        "Images are decoded with Pillow, and the trainer waits",
        f"Pillow's decoding, under {caller}, {_evidence(counters, row, gain)}",
        _cure_of_decoding(counters.steps, callers),
        _numbers(counters, row, caller, gain),
    )


def _cure_of_decoding(steps: Mapping[str, str], callers: list[str]) -> str:
    if any(_EXTRA in why for why in steps.values()):
        return "Install the faster decoder, which gives the same pixels: pip install '.[images]' in a clone of stoker."
    if not callers or any("decod" in name and not why for name, why in steps.items()):
        return "stoker's decoder is in use, and leaves these files to Pillow. Store them as RGB JPEGs, or smaller."
    if not steps and callers[-1].startswith("DatasetFolder."):
        return f"With {_EXTRA}, stoker.torch.DataLoader and `stoker run` decode JPEGs to the same pixels, sooner."
    return "For JPEGs use stoker.sources.Images, which decodes only the scale that the crop needs."


def _slow_step(counters: Counters, row: Function, gain: float, *, computing: bool) -> Finding:
    return Finding(
        "slow-step",
        f"Most of the loading time goes into {row.name}",
        f"{row.name} ({row.where}) {_evidence(counters, row, gain)}",
        "Give it less to do, as by cropping first; apply it to whole batches on the GPU; or store its results once."
        if computing
        else "Have it wait less: read larger pieces, or from nearer storage. More workers help unless they contend.",
        _numbers(counters, row, row.name, gain),
    )
