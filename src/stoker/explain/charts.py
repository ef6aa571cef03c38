"""The plots of a loader's run, for its report's page."""

from __future__ import annotations

import itertools

from stoker.common.units import format_bytes
from stoker.explain import page, plots
from stoker.explain.history import Course, stages_of, worker_name

_KINDS = ("fetch", "collate", "transport", "trainer waits", "trainer's step")
_TASKS_A_WORKER, _TASKS_DRAWN = 16, 600
_RATE_POINTS = 50


def timeline(course: Course) -> page.Html:
    workers = max(1, course.moments[-1].workers if course.moments else 0)
    tasks = course.tasks[-min(_TASKS_DRAWN, _TASKS_A_WORKER * workers) :]
    since = min(
        (task.started for task in tasks), default=course.calls[-_TASKS_A_WORKER:][0][0] if course.calls else 0.0
    )
    calls = [call for call in course.calls[-_TASKS_DRAWN:] if call[1] >= since]
    tracks = {"trainer": [(max(asked, since), got, _KINDS[3]) for asked, got in calls]}
    tracks["trainer"] += [(before[1], after[0], _KINDS[4]) for before, after in itertools.pairwise(calls)]
    for task in sorted(tasks, key=lambda each: each.worker):
        tracks.setdefault(worker_name(task), []).extend(stages_of(task))
    return plots.timeline(
        {name: [(start - since, end - since, kind) for start, end, kind in spans] for name, spans in tracks.items()},
        _KINDS,
    )


def rates(course: Course) -> list[plots.Point]:
    """Over stretches long enough that a burst of prefetched batches makes no spike."""
    if not course.moments:
        return []
    kept, least = [course.moments[0]], (course.moments[-1].time - course.origin) / _RATE_POINTS
    for moment in course.moments:
        if moment.time - kept[-1].time > least and moment.batches - kept[-1].batches > moment.workers:
            kept.append(moment)
    if len(kept) == 1 and course.moments[-1].time > course.origin:
        kept.append(course.moments[-1])
    return [
        (new.time - course.origin, (new.batches - old.batches) / (new.time - old.time))
        for old, new in itertools.pairwise(kept)
    ]


def workers(course: Course) -> page.Html:
    counts = [(each.time - course.origin, each.workers) for each in course.moments[1:]]
    return plots.lines({"workers": counts}, counts=True)


def memory(course: Course) -> page.Html:
    moments = course.moments[1:]
    series = {
        "trainer, resident": [(each.batches, each.trainer_bytes) for each in moments if each.trainer_bytes],
        "all workers, private": [(each.batches, each.worker_bytes) for each in moments if each.worker_bytes],
    }
    return plots.lines(
        series, x=lambda step: f"{step:,.0f}", y=lambda size: format_bytes(size).replace(".0 ", " "), binary=True
    )
