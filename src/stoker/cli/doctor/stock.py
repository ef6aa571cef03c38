"""A loader that is not stoker's, measured from outside into the counters that a report is made of."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import psutil

from stoker.cli.doctor.stacks import request_dumps
from stoker.cli.doctor.watch import Watcher
from stoker.engine.counters import Counters
from stoker.engine.gauge import Gauge
from stoker.explain.diagnosis import diagnose
from stoker.explain.observer import Observer
from stoker.explain.report import Report
from stoker.explain.subject import Subject, Workers
from stoker.workers.stacks import readable

by_owner: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The ``StockLoader`` of each of the script's loaders and iterators."""


@dataclass(eq=False)
class StockWorker:
    index: int
    pid: int
    completed: int = 0


class StockLoader:
    stages: Sequence[str] = ("waiting",)
    """The stages of loading that can be timed from outside."""

    def __init__(self, watcher: Watcher, name: str) -> None:
        self.name = name
        self.counters = Counters()
        self.gauge: Gauge[StockWorker] = Gauge()
        self.observer = Observer(self.counters, self.gauge)
        self.workers: list[StockWorker] = []
        self.start = ""
        self.watcher = watcher
        self._left_at = 0.0
        self._owners = 0
        watcher.add(self)

    def follow(self, owner: Any) -> None:
        """``owner`` is the script's loader or an iterator of it. Once all are gone, only the report is kept."""
        by_owner[owner] = self
        self._owners += 1
        weakref.finalize(owner, self._owner_died).atexit = False

    def _owner_died(self) -> None:
        self._owners -= 1
        if not self._owners:
            self.watcher.retire(self, self.report)

    def begin(self, subject: Subject) -> None:
        self._left_at = 0.0
        self.observer.begin(subject)

    def collect(self) -> None:
        """Add what the workers have done to the counters."""

    def stacks(self) -> dict[str, str]:
        self.collect()
        alive = {each.pid for each in psutil.Process().children(recursive=True)}
        workers = [each for each in self.workers if each.pid in alive]
        dumps = request_dumps(self.watcher.folder, [each.pid for each in workers])
        return {f"worker {each.index} of {self.name}": readable(dumps.get(each.pid, "")) for each in workers}

    def next(self, plain: Any, iterator: Any) -> Any:
        counters, asked = self.counters, perf_counter()
        counters.stepped += asked - (self._left_at or asked)
        if self.workers:
            self.gauge.look(self.workers, closely=False)
        try:
            with self.watcher.waiting(self):
                batch = plain(iterator)
        except BaseException as error:
            self._after(asked, None, ending=isinstance(error, StopIteration))
            raise
        counters.batches += 1
        self._after(asked, batch, ending=False)
        return batch

    def _after(self, asked: float, batch: Any, *, ending: bool) -> None:
        self.counters.waited += perf_counter() - asked
        self.collect()
        if self.observer.delivered(asked) or ending:
            self.observer.look(self._workers(), batch, ending=ending)
        self._left_at = perf_counter()

    def _workers(self) -> Workers:
        return Workers(len(self.workers), self.workers)

    def report(self) -> Report:
        self.collect()
        course = self.observer.course()
        diagnosis = diagnose(self.observer, self._workers(), course, threads=1, start=self.start)
        report = Report.of(
            self.counters,
            diagnosis,
            course,
            workers=len(self.workers),
            threads=self.observer.monitor.busy_threads or 1,
            start=self.start,
            why="the script's loader is set that way",
            advice=[],
        )
        return dataclasses.replace(report, seconds={stage: report.seconds[stage] for stage in self.stages})


def advance(plain: Any, iterator: Any) -> Any:
    """Stands in for an iterator's ``__next__``."""
    return by_owner[iterator].next(plain, iterator) if iterator in by_owner else plain(iterator)
