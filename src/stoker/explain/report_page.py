"""A loader's report as the body of a page."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from stoker.common.units import format_bytes
from stoker.explain import finding, page, plots
from stoker.explain.history import Course, Moment, lane_of, stages_of

if TYPE_CHECKING:
    from stoker.explain.report import Report

_HEADLINES = {
    "consumer": "The trainer sets the pace",
    "cpu": "Loading is short of CPU",
    "io": "Loading waits on I/O",
    "memory": "Loading is short of memory",
}
_KINDS = ("fetch", "collate", "transport", "trainer waits", "trainer's step")
_TASKS_A_LANE, _TASKS_DRAWN = 16, 600
_RATE_POINTS = 50
_ROWS_SHOWN = 100


def body(report: Report, course: Course) -> page.Html:
    moments = course.moments[1:]
    counts = [(each.time - course.origin, each.workers) for each in moments]
    stages = {name: seconds for name, seconds in report.seconds.items() if name != "waiting"}
    by_stage = plots.bars(list(stages), {"seconds": list(stages.values())}, y=plots.seconds)
    parts = [
        page.banner(
            _HEADLINES[report.verdict],
            f"Verdict: {report.verdict}. {report.reason}",
            good=report.verdict == "consumer",
        ),
        page.tiles(_figures(report)),
        finding.as_html(report.findings),
        page.section("Worker timeline, for the latest batches", _timeline(course)),
        page.section("Batches a second", plots.lines({"batches": _rates(course)}), half=True),
        page.section("Workers", plots.lines({"workers": counts}, whole=True, stepped=True), half=True),
        page.section("Memory by step", _memory(moments), half=True),
        page.section("Time by stage, summed over workers", by_stage, half=True),
        page.section("Processes", _processes(report), half=True),
        page.section("Slowest samples", _slowest(report), half=True),
        page.section("Tuning", page.listing(report.decisions[-_ROWS_SHOWN:])),
        page.section("Incidents", page.listing(report.incidents[-_ROWS_SHOWN:])),
        page.section(f"Skipped {report.skips:,}", _skipped(report)),
        page.section("Advice", page.listing(report.advice)),
        page.paragraph(report.start and f"Start: {report.start}, because {report.start_reason}.", faint=True),
    ]
    return page.join(parts)


def height(report: Report) -> int:
    """A guess in pixels, for a frame that may run no script to measure it."""
    return min(1600, 1100 + 110 * len(report.findings))


def _figures(report: Report) -> list[tuple[str, str]]:
    in_workers = sum(each.private_bytes for each in report.processes[1:])
    who, threads = "worker" if report.workers == 1 else "workers", report.threads_per_worker
    return [
        (f"{report.wait_share:.1%}", "of the time spent waiting"),
        (plots.number(report.batches_per_second), "batches a second"),
        (f"{report.batches:,}", "batches"),
        (
            str(report.workers),
            f"{who} of {threads} thread{'s' * (threads > 1)}" if report.workers else "workers: inline",
        ),
        (format_bytes(in_workers), "private in workers"),
    ]


def _timeline(course: Course) -> page.Html:
    workers = max(1, course.moments[-1].workers if course.moments else 0)
    tasks = course.tasks[-min(_TASKS_DRAWN, _TASKS_A_LANE * workers) :]
    since = min((task.started for task in tasks), default=course.calls[-_TASKS_A_LANE:][0][0] if course.calls else 0.0)
    calls = [call for call in course.calls[-_TASKS_DRAWN:] if call[1] >= since]
    lanes = {"trainer": [(max(asked, since), got, _KINDS[3]) for asked, got in calls]}
    lanes["trainer"] += [(before[1], after[0], _KINDS[4]) for before, after in itertools.pairwise(calls)]
    for task in sorted(tasks, key=lambda each: each.worker):
        lanes.setdefault(lane_of(task), []).extend(stages_of(task))
    return plots.timeline(
        {name: [(start - since, end - since, kind) for start, end, kind in spans] for name, spans in lanes.items()},
        _KINDS,
    )


def _rates(course: Course) -> list[plots.Point]:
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


def _memory(moments: list[Moment]) -> page.Html:
    series = {
        "trainer, resident": [(each.batches, each.trainer_bytes) for each in moments if each.trainer_bytes],
        "all workers, private": [(each.batches, each.worker_bytes) for each in moments if each.worker_bytes],
    }
    return plots.lines(
        series, x=lambda step: f"{step:,.0f}", y=lambda size: format_bytes(size).replace(".0 ", " "), binary=True
    )


def _processes(report: Report) -> page.Html:
    rows = [
        (
            each.name,
            each.pid,
            "≈" * each.estimated + format_bytes(each.private_bytes),
            format_bytes(each.shared_bytes),
            "-" if each.gpu_bytes is None else format_bytes(each.gpu_bytes),
        )
        for each in report.processes[:_ROWS_SHOWN]
    ]
    return page.table(("process", "pid", "private", "shared", "GPU"), rows)


def _slowest(report: Report) -> page.Html:
    return page.table(("sample", "time"), [(name, plots.seconds(seconds)) for seconds, name in report.slowest[:5]])


def _skipped(report: Report) -> page.Html:
    return page.table(("sample", "error"), [(each["sample"], each["error"]) for each in report.skipped[:_ROWS_SHOWN]])
