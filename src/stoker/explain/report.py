"""What a loader has done and why, as data, as text and as a page."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stoker.common.text import printable
from stoker.common.units import format_bytes
from stoker.engine.counters import Counters
from stoker.explain import charts, finding, forms, functions, page, plots, trace
from stoker.explain.diagnosis import Diagnosis
from stoker.explain.finding import Finding
from stoker.explain.functions import Function, SampledStack
from stoker.explain.history import Course
from stoker.explain.processes import Process
from stoker.explain.speed import Verdict
from stoker.explain.words import counted

FORMAT_VERSION = 1
_LINES_SHOWN, _ROWS_SHOWN, _SLOWEST_SHOWN = 20, 100, 5
_FUNCTIONS_SHOWN, _LEAST_SHARE = 12, 0.005
_HEADLINES = {
    "consumer": "The trainer sets the pace",
    "cpu": "Loading is short of CPU",
    "io": "Loading waits on I/O",
    "memory": "Loading is short of memory",
}


@dataclass(frozen=True, repr=False)
class Report:
    """What limits a loader, where its time and memory went, and what is wrong with the program.

    ``loader.report()`` returns it. ``print(report)`` gives the text, and a notebook shows it as a page. The fields are
    totals over the loader's life. Within an epoch the verdict, findings and memory are reused for a while, so a loop
    may ask for a report at every step.

    Attributes:
        verdict: What limits the training loop.

            - ``"consumer"``: the trainer itself. The loader takes under 10% of its time.
            - ``"cpu"``: loading mostly computes or waits for a core, or the trainer's own process is busy with the
              sampler or with device copies.
            - ``"io"``: loading is mostly blocked, on storage, the network, a lock or a sleep.
            - ``"memory"``: the memory limit has no room for the batches or workers that would help, or the machine
              has run out.
        reason: The evidence for the verdict, as a sentence.
        findings: The faults that were found, each a :class:`~stoker.explain.finding.Finding`.
        batches: How many batches were delivered.
        batches_per_second: Their rate within epochs.
        wait_share: The share of the trainer's time that it waited for batches.
        seconds: The time by stage: ``waiting``, ``sampler``, ``fetch``, ``collate``, ``transport`` and ``device``,
            which is pinning and copies. Time spent in workers is summed over them. A ``stoker.stream`` adds each stage,
            ``open shards`` (the part of ``waiting`` that was for shards) and ``start reader`` (the start of the process
            that reads them, which counts towards neither ``waiting``, the rate nor the verdict).
        slowest: The ten slowest samples, as ``(seconds, "sample 7")``. Sources that read a whole batch in one call
            name none. Without workers, samples under 50 µs are timed only after a batch has taken 20 ms.
        functions: Where the loading time went, slowest first, each with ``name``, ``where``, ``share`` and
            ``seconds``. A row is one of your functions, a library's transform, Pillow's decoding or one of stoker's
            faster steps. Each moment counts for the innermost of these, which so includes the libraries that it calls.
            Time beneath none of them goes to a library's function, or to ``the loader itself``.
        stacks: The flame graph's data, each with ``frames`` (outermost first) and ``seconds``. The frame ``(asleep)``
            is a wait in a system call.
        stack_samples: How many sampled stacks ``functions`` and ``stacks`` rest on. With 100, a share is good to
            about 10 points.
        steps: By the name of each transform that stoker might replace with a faster one: ``""`` if it did, or else
            the reason why not.
        processes: The trainer and then each worker, with ``name``, ``pid``, ``private_bytes``, ``shared_bytes``,
            ``gpu_bytes`` and ``estimated``. Private memory is what a process alone has written. Shared memory is the
            rest of what is resident, so do not add it up over workers. ``gpu_bytes`` needs the ``gpu`` extra. A worker
            that has ended keeps its last reading, which is ``estimated`` if it follows from another worker's.
        workers: The worker count last chosen. 0 means that the trainer's process loads.
        threads_per_worker: The threads that each worker has.
        decisions: Each change that ``workers="auto"`` made, with its evidence.
        start: How workers were started: ``"fork"`` or ``"clean"``, or empty if no process was.
        start_reason: Why they were started that way.
        incidents: Workers' deaths, stalls and healed deadlocks, as sentences.
        deaths: How many workers died.
        skips: How many samples ``on_error="skip"`` left out.
        skipped: Skipped samples, each a dict with the ``sample`` and its ``error``.
        dropped_fraction: The share of the tokens of a ``TokenShards`` that is in no row. None for other sources.
        advice: Notes that are not faults.
    """

    verdict: Verdict
    reason: str
    findings: list[Finding]
    workers: int
    threads_per_worker: int
    start: str
    start_reason: str
    batches: int
    batches_per_second: float
    wait_share: float
    seconds: dict[str, float]
    processes: list[Process]
    decisions: list[str]
    incidents: list[str]
    deaths: int
    skips: int
    skipped: list[dict[str, str]]
    slowest: list[tuple[float, str]]
    advice: list[str]
    _course: Course = field(compare=False)
    dropped_fraction: float | None = None
    steps: dict[str, str] = field(default_factory=dict)
    functions: list[Function] = field(default_factory=list)
    stacks: list[SampledStack] = field(default_factory=list)
    stack_samples: int = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Reports that an earlier release pickled lack the later fields."""
        vars(self).update({"steps": {}, "functions": [], "stacks": [], **state})

    @classmethod
    def of(
        cls,
        counters: Counters,
        diagnosis: Diagnosis,
        course: Course,
        *,
        workers: int,
        threads: int,
        start: str,
        why: str,
        advice: list[str],
    ) -> Report:
        elapsed = counters.elapsed
        return cls(
            **diagnosis._asdict(),
            workers=workers,
            threads_per_worker=threads,
            start=start,
            start_reason=why,
            batches=counters.batches,
            batches_per_second=counters.batches / elapsed if elapsed else 0.0,
            wait_share=counters.waited / elapsed if elapsed else 0.0,
            seconds={
                "waiting": counters.waited,
                "sampler": counters.sampler,
                "fetch": counters.fetch,
                "collate": max(0.0, counters.wall - counters.fetch - counters.transport),
                "transport": counters.transport,
                "device": counters.finishing,
                **counters.stages,
            },
            decisions=[event.text for event in course.events if event.kind == "tuning"],
            incidents=[event.text for event in course.events if event.kind != "tuning"],
            deaths=counters.deaths,
            skips=counters.skips,
            skipped=[each._asdict() for each in counters.skipped],
            slowest=sorted(counters.slowest, reverse=True),
            advice=advice,
            _course=course,
            steps=dict(counters.steps),
            functions=functions.table(counters),
            stacks=functions.stacks(counters),
            stack_samples=counters.looks,
        )

    def to_dict(self, *, flat: bool = False) -> dict[str, Any]:
        """The fields as plain data that JSON takes, with a ``"version"``.

        Args:
            flat: Give only numbers, for a logger, under keys such as ``"wait_share"`` and ``"seconds/fetch"``.
        """
        stacks = [] if flat else self.stacks
        whole = dataclasses.asdict(dataclasses.replace(self, _course=Course([], [], [], []), stacks=stacks))
        del whole["_course"]
        if not flat:
            return {"version": FORMAT_VERSION, **whole}
        trainer, *workers = self.processes
        return {
            **{name: value for name, value in whole.items() if isinstance(value, (int, float))},
            **{f"seconds/{stage}": seconds for stage, seconds in self.seconds.items()},
            "findings": len(self.findings),
            "private_bytes/trainer": trainer.private_bytes,
            "private_bytes/workers": sum(each.private_bytes for each in workers),
        }

    def to_html(self) -> str:
        """One page with plots, which runs no script and makes no request."""
        return page.document("stoker report", page_body(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a file.

        Args:
            path: Its ending chooses the form: ``.html``, ``.json``, ``.txt`` or ``.trace.json``. A trace shows the
                latest 2,048 batches on a track for the trainer and for each worker, in Perfetto or Chrome's DevTools.
        """
        forms.save(self, path, lambda: trace.of(self._course, self.processes[0].pid))

    def _repr_html_(self) -> str:
        """The height is a guess, since the frame may run no script to measure it."""
        return page.framed(self.to_html(), min(2000, 1400 + 110 * len(self.findings)))

    def __repr__(self) -> str:
        return printable("\n".join(self._lines()))

    def _lines(self) -> Iterator[str]:
        where = f"{counted(self.workers, 'worker')} of {counted(self.threads_per_worker, 'thread')}"
        where = where if self.workers else "inline"
        yield f"Verdict: {self.verdict}. {self.reason}"
        yield (
            f"{self.batches} batches at {self.batches_per_second:,.1f} a second, {where}; "
            f"the trainer waited {self.wait_share:.1%} of its time."
        )
        if self.dropped_fraction is not None:
            yield f"Dropped: {self.dropped_fraction:.1%} of the shards' tokens are in no row."
        if self.start:
            yield f"Start: {self.start}, because {self.start_reason}."
        yield "Seconds: " + ", ".join(f"{stage} {seconds:,.3f}" for stage, seconds in self.seconds.items())
        if self.slowest:
            shown = self.slowest[:_SLOWEST_SHOWN]
            yield "Slowest: " + ", ".join(f"{name} ({seconds * 1e3:,.1f} ms)" for seconds, name in shown)
        yield from _section(_functions_title(self), [_function_line(each) for each in _main_functions(self)])
        if replaced := [name for name, why in self.steps.items() if not why]:
            yield f"Replaced by faster steps: {', '.join(replaced)}"
        yield from _section("Not replaced", [f"{name}: {why}" for name, why in self.steps.items() if why], latest=False)
        yield from _section("Findings", [str(each).replace("\n", "\n  ") for each in self.findings])
        yield from _section("Memory", [_memory_of(each) for each in self.processes], latest=False)
        yield from _section("Tuning", self.decisions)
        yield from _section("Incidents", self.incidents)
        yield from _section(f"Skipped {self.skips}", [f"sample {e['sample']}: {e['error']}" for e in self.skipped])
        yield from _section("Advice", self.advice)


def _main_functions(report: Report) -> list[Function]:
    return [each for each in report.functions[:_FUNCTIONS_SHOWN] if each.share >= _LEAST_SHARE]


def _functions_title(report: Report) -> str:
    return f"Time by function, from {counted(report.stack_samples, 'sampled stack')}"


def _function_line(function: Function) -> str:
    where = f" ({function.where})" if function.where else ""
    return f"{function.share:4.0%} {function.seconds:9,.3f} s  {function.name}{where}"


def _memory_of(process: Process) -> str:
    gpu = "" if process.gpu_bytes is None else f", {format_bytes(process.gpu_bytes)} on the GPU"
    return (
        f"{process.name} (pid {process.pid}): {format_bytes(process.private_bytes)} private"
        f"{' (estimated)' * process.estimated}, {format_bytes(process.shared_bytes)} shared{gpu}"
    )


def _section(title: str, items: list[str], *, latest: bool = True) -> list[str]:
    if not items:
        return []
    hidden = [f"({len(items) - _LINES_SHOWN} more are in to_dict())"] if len(items) > _LINES_SHOWN else []
    shown = [*hidden, *items[-_LINES_SHOWN:]] if latest else [*items[:_LINES_SHOWN], *hidden]
    return [f"{title}:", *(f"  {item}" for item in shown)]


def joint_trace(reports: list[tuple[str, Report]]) -> dict[str, Any]:
    """One trace on one clock, in which each named report poses as a process."""
    origin = min((report._course.origin for _, report in reports if report._course.moments), default=0.0)
    whole = {**trace.of(Course([], [], [], []), 0), "traceEvents": []}
    for number, (name, report) in enumerate(reports, 1):
        for event in trace.of(report._course, number)["traceEvents"]:
            if "ts" in event:
                event["ts"] += round((report._course.origin - origin) * 1e6)
            elif event["name"] == "process_name":
                event["args"] = {"name": name}
            whole["traceEvents"].append(event)
    return whole


def page_body(report: Report) -> page.Html:
    course = report._course
    stages = {name: seconds for name, seconds in report.seconds.items() if name != "waiting"}
    by_stage = plots.bars(list(stages), {"seconds": list(stages.values())}, y=plots.seconds)
    slowest = [(name, plots.seconds(seconds)) for seconds, name in report.slowest[:_SLOWEST_SHOWN]]
    skipped = [(each["sample"], each["error"]) for each in report.skipped[:_ROWS_SHOWN]]
    processes = map(_process_row, report.processes[:_ROWS_SHOWN])
    rows = [
        (each.name, each.where, f"{each.share:.0%}", plots.seconds(each.seconds)) for each in _main_functions(report)
    ]
    steps = [(name, "no" if why else "yes", why) for name, why in report.steps.items()]
    verdict = f"Verdict: {report.verdict}. {report.reason}"
    parts = [
        page.banner(_HEADLINES[report.verdict], verdict, good=report.verdict == "consumer"),
        page.tiles(_figures(report)),
        finding.as_html(report.findings),
        page.section(_functions_title(report), page.table(("function", "in", "share", "time"), rows)),
        page.section("Flame graph", plots.flames((each.frames, each.seconds) for each in report.stacks)),
        page.section("Steps replaced by faster ones", page.table(("step", "replaced", "why not"), steps)),
        page.section("Worker timeline, for the latest batches", charts.timeline(course)),
        page.section("Batches a second", plots.lines({"batches": charts.rates(course)}), half=True),
        page.section("Workers", charts.workers(course), half=True),
        page.section("Memory, by batch number", charts.memory(course), half=True),
        page.section("Time by stage, summed over workers", by_stage, half=True),
        page.section("Processes", page.table(("process", "pid", "private", "shared", "GPU"), processes), half=True),
        page.section("Slowest samples", page.table(("sample", "time"), slowest), half=True),
        page.section("Tuning", page.listing(report.decisions[-_ROWS_SHOWN:])),
        page.section("Incidents", page.listing(report.incidents[-_ROWS_SHOWN:])),
        page.section(f"Skipped {report.skips:,}", page.table(("sample", "error"), skipped)),
        page.section("Advice", page.listing(report.advice)),
        page.paragraph(report.start and f"Start: {report.start}, because {report.start_reason}.", faint=True),
    ]
    return page.join(parts)


def _figures(report: Report) -> list[tuple[str, str]]:
    count, threads = report.workers, report.threads_per_worker
    who = f"worker{'s' * (count > 1)} of {counted(threads, 'thread')}" if count else "workers: inline"
    return [
        (f"{report.wait_share:.1%}", "of the time spent waiting"),
        (plots.number(report.batches_per_second), "batches a second"),
        (f"{report.batches:,}", "batches"),
        (str(count), who),
        (format_bytes(sum(each.private_bytes for each in report.processes[1:])), "private in workers"),
        *([] if report.dropped_fraction is None else [(f"{report.dropped_fraction:.1%}", "of the tokens dropped")]),
    ]


def _process_row(process: Process) -> tuple[object, ...]:
    private = "≈" * process.estimated + format_bytes(process.private_bytes)
    gpu = "-" if process.gpu_bytes is None else format_bytes(process.gpu_bytes)
    return process.name, process.pid, private, format_bytes(process.shared_bytes), gpu
