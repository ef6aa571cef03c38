"""A loader's course in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from stoker.explain.history import Course, stages_of, worker_name

FORMAT_VERSION = 1
_TRAINER = 1


def of(course: Course, pid: int) -> dict[str, Any]:
    events = [{"pid": pid, "tid": _TRAINER, **event} for event in _events(course)]
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": FORMAT_VERSION}}


def _events(course: Course) -> Iterator[dict[str, Any]]:
    def at(time: float) -> int:
        """Whole microseconds, so that rounding never makes neighbours overlap."""
        return max(0, round((time - course.origin) * 1e6))

    def span(start: float, end: float, name: str, track: int = _TRAINER, **args: Any) -> dict[str, Any]:
        return {"ph": "X", "name": name, "tid": track, "ts": at(start), "dur": at(end) - at(start), "args": args}

    tracks = {_TRAINER: "trainer"} | {task.worker + 3: worker_name(task) for task in course.tasks}
    yield {"ph": "M", "name": "process_name", "args": {"name": "stoker"}}
    yield from (
        {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}} for track, name in tracks.items()
    )
    yield from (span(asked, got, "wait") for asked, got in course.calls)
    yield from (span(before[1], after[0], "step") for before, after in itertools.pairwise(course.calls))
    for task in course.tasks:
        yield from (span(*stage, task.worker + 3, samples=task.samples) for stage in stages_of(task))
    for moment in course.moments[1:]:
        for name in ("batches", "workers", "trainer_bytes", "worker_bytes"):
            yield {"ph": "C", "name": name, "ts": at(moment.time), "args": {"value": getattr(moment, name)}}
    for event in course.events:
        yield {"ph": "i", "s": "p", "name": event.kind, "ts": at(event.time), "args": {"text": event.text}}
