"""The engine as front doors use it: with an observer that watches its runs, and a report."""

from __future__ import annotations

import dataclasses
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from stoker.engine.counters import Counters
from stoker.engine.engine import Engine, settled
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.run import Run
from stoker.engine.task import END, Kind
from stoker.explain.alerts import Alerts
from stoker.explain.diagnosis import Diagnosis, diagnose
from stoker.explain.observer import Observer
from stoker.explain.report import Report
from stoker.explain.subject import Subject, Workers

_TIME_SHARE = 0.02


class ReportingEngine(Engine):
    def __init__(self, *, is_part: bool = False) -> None:
        super().__init__()
        self.is_part = is_part
        """True if it runs a stream's blocks, and so is no loader by itself."""
        self.part: ReportingEngine | None = None
        self.whole: Callable[[], ReportingEngine | None] = lambda: None
        """The engine whose ``part`` this is."""
        self._merge: Callable[[ReportingEngine], Report] = ReportingEngine.report
        self.observer = Observer(self.counters, self.tuner.gauge)
        self._alerts = Alerts(self.observer)
        self._last: tuple[tuple[int, int], float, Diagnosis] | None = None

    def adopt(self, part: ReportingEngine, merge: Callable[[ReportingEngine], Report]) -> None:
        """``merge`` makes one report of both, given this engine."""
        self.part, self._merge, part.whole = part, merge, weakref.ref(self)

    def whole_report(self) -> Report:
        return self._merge(self)

    def announce(self, job: Job, options: Options, known: Subject = Subject()) -> None:  # noqa: B008
        """Call it before each run, with what only the front door knows of it."""
        objects, options = job.user_objects(), settled(options, job)
        collate = objects.get("collate", objects.get("collate_fn", ...))
        stacks = job.description.pure or collate is None or getattr(collate, "__name__", "") == "default_collate"
        subject = dataclasses.replace(
            known,
            objects=objects,
            threaded=options.executor == "thread",
            remote=options.executor == "ray",
            worker_gpus=bool(options.worker_gpus),
            fresh_batches=job.description.copies and stacks,
        )
        self.observer.begin(subject)

    def delivered(self, run: Run, kind: Kind, value: Any, asked_at: float) -> None:
        if self.observer.delivered(asked_at) or kind is END:
            batch = value if kind is Kind.BATCH else None
            self.observer.look(_workers_of(run), batch, ending=kind is Kind.END, soon=run.soon)
            self._alerts.check(forked=self.launcher.how == "fork", ending=kind is Kind.END)

    def started(self, run: Run) -> None:
        has_forked = run.pool.options.in_processes and run.pool.scheduler.roster.size and self.launcher.how == "fork"
        if has_forked and not run.pool.job.description.pure:
            self._alerts.forked()

    def report(self, advice: Sequence[str] = (), judged: Counters | None = None) -> Report:
        """Within an epoch the diagnosis is reused for a while, so that a loop may ask at every step."""
        setting, launcher, course = self.tuner.setting, self.launcher, self.observer.course()
        threads = self.counters.own_threads or setting.threads
        stage = (self.observer.epoch_boundaries, self.counters.batches.bit_length())
        if self._last is None or self._last[0] != stage or time.monotonic() >= self._last[1]:
            began, live = time.thread_time(), (_workers_of(run) for run in list(self.runs) if not run.closed)
            workers = next((each for each in live if each.size), Workers())._replace(size=setting.workers)
            diagnosis = diagnose(self.observer, workers, course, threads=threads, start=launcher.how, judged=judged)
            self._last = (stage, time.monotonic() + (time.thread_time() - began) / _TIME_SHARE, diagnosis)
        return Report.of(
            judged or self.counters,
            self._last[2],
            course,
            workers=setting.workers,
            threads=threads,
            start=launcher.how,
            why=launcher.why,
            advice=[*advice, *filter(None, [self.tuner.ledger.problem])],
        )


def _workers_of(run: Run) -> Workers:
    scheduler = run.pool.scheduler
    processes = [worker for worker in list(scheduler.roster.workers.values()) if worker.pid]
    return Workers(scheduler.roster.size, processes, scheduler.pacing.budget)
