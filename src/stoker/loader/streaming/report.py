"""One report from a stream's two engines and its reader process."""

from __future__ import annotations

import dataclasses
from typing import Any

from stoker.explain.history import Course
from stoker.explain.report import Report
from stoker.explain.reporting import ReportingEngine
from stoker.streams.epoch import Runtime

_FED_SHARE = 0.1
_LEAST_SHARD_SECONDS = 0.5
"""Opening the first shards takes a moment even on a local disk, which says nothing about the storage."""


def report_of(engine: ReportingEngine, runtime: Runtime) -> Report:
    """``engine`` makes the batches. Both engines are judged by the trainer's times."""
    counters, of_blocks = engine.counters, runtime.engine.counters
    times = _trainers_times(engine, runtime)
    batches = engine.report(judged=dataclasses.replace(counters, **times))
    blocks = runtime.engine.report(judged=dataclasses.replace(of_blocks, **times))
    main, other = (blocks, batches) if of_blocks.wall > counters.wall else (batches, blocks)
    judge = blocks if of_blocks.waited > counters.waited else batches
    verdict, reason = judge.verdict, judge.reason
    others = max(of_blocks.waited, counters.waited, times["overhead"], _LEAST_SHARD_SECONDS)
    if batches.wait_share >= _FED_SHARE and runtime.shard_wait > others:
        verdict = "io"
        reason = f"The trainer waited {runtime.shard_wait:,.1f} s for shards to be fetched and opened."
    seconds = {
        name: batches.seconds.get(name, 0.0) + blocks.seconds.get(name, 0.0)
        for name in blocks.seconds | batches.seconds
    }
    seconds |= {"waiting": times["waited"], "sampler": times["sampler"]}
    seconds |= {"open shards": runtime.shard_wait, "start reader": runtime.start_wait}
    del seconds["fetch"]  # The stages divide it.
    return dataclasses.replace(
        main,
        verdict=verdict,
        reason=reason,
        batches=batches.batches,
        batches_per_second=batches.batches_per_second,
        seconds=seconds,
        _course=_course_of(batches._course, blocks._course),
        workers=batches.workers + blocks.workers * bool(blocks.batches),
        start=main.start or other.start,
        start_reason=main.start_reason or other.start_reason,
        findings=list({each.title: each for each in (*other.findings, *main.findings)}.values()),
        processes=main.processes + other.processes[1:],
        steps=other.steps | main.steps,
        **{name: getattr(main, name) + getattr(other, name) for name in _SUMMED},
    )


def _trainers_times(engine: ReportingEngine, runtime: Runtime) -> dict[str, Any]:
    """The engine takes a wait for blocks or shards for overhead, misses it in ``iter()``, and a top-up for a step.

    The reader's start is left out of all, like that of workers.
    """
    counters, waits = engine.counters, runtime.engine.counters.waited + runtime.shard_wait
    topping_up = 0.0 if engine.observer.subject.collected else runtime.topping_up  # A map tops up as it draws.
    return {
        "waited": counters.waited + waits,
        "overhead": max(0.0, counters.overhead + topping_up - waits - runtime.start_wait),
        "sampler": max(0.0, counters.sampler - waits - runtime.start_wait),
        "stepped": max(0.0, counters.stepped - topping_up),
    }


def _course_of(batches: Course, blocks: Course) -> Course:
    """The trainer's calls and the tasks of both. The workers of the blocks are numbered after the others."""
    first = 1 + max((task.worker for task in batches.tasks), default=-1)
    tasks = [*batches.tasks, *(task._replace(worker=task.worker + first * (task.worker >= 0)) for task in blocks.tasks)]
    began = [each for each in blocks.moments[:1] if each.time < batches.origin]
    return batches._replace(
        moments=began + batches.moments[len(began) :],
        tasks=sorted(tasks, key=lambda task: task.started),
        events=sorted(batches.events + blocks.events, key=lambda event: event.time),
    )


_SUMMED = ("decisions", "incidents", "deaths", "skips", "skipped", "slowest")
