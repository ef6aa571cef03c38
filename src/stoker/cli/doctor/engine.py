"""The doctor's view of stoker's own loaders, which measure themselves."""

from __future__ import annotations

import weakref
from typing import Any

from stoker.cli.doctor.watch import Watcher
from stoker.engine.engine import Engine
from stoker.engine.job import Job
from stoker.engine.run import Run
from stoker.explain.report import Report
from stoker.explain.reporting import ReportingEngine


class EngineLoader:
    def __init__(self, engine: ReportingEngine, job: Job) -> None:
        source = next(iter(job.user_objects().values()), job)
        self.name = f"stoker's loader of {'Stream' if engine.part or engine.is_part else type(source).__name__}"
        self.observer = engine.observer
        self._engine: Any = weakref.ref(engine)

    def report(self) -> Report:
        report: Report = self._engine().whole_report()
        return report

    def stacks(self) -> dict[str, str]:
        engines = {"worker": self._engine(), "block worker": getattr(self._engine(), "part", None)}
        return {
            f"{kind} {worker.index} of {self.name}": run.pool.executor.stack(worker.id)
            for kind, engine in engines.items()
            for run in list(getattr(engine, "runs", ()))
            if not run.closed
            for worker in list(run.pool.scheduler.roster.workers.values())
        }


def attach(watcher: Watcher) -> None:
    loaders: weakref.WeakValueDictionary[int, EngineLoader] = weakref.WeakValueDictionary()

    def watched(engine: Any) -> EngineLoader | None:
        if not (watcher.active and isinstance(engine, ReportingEngine)):
            return None
        return loaders.get(id((engine.whole() or engine).observer))

    def start(plain: Any, engine: Engine, job: Job, *arguments: Any, **keywords: Any) -> Any:
        if not (watcher.active and isinstance(engine, ReportingEngine)):
            return plain(engine, job, *arguments, **keywords)
        if (loader := watched(engine)) is None:
            whole = engine.whole() or engine
            loader = loaders[id(whole.observer)] = EngineLoader(whole, job)
            watcher.add(loader)
        with watcher.waiting(loader):
            return plain(engine, job, *arguments, **keywords)

    def advance(plain: Any, run: Run) -> Any:
        if (loader := watched(run.owner)) is None:
            return plain(run)
        with watcher.waiting(loader):
            return plain(run)

    def drop(plain: Any, engine: Any) -> None:
        try:
            if (loader := watched(engine)) is not None:
                watcher.retire(loader, engine.whole_report)
        finally:
            plain(engine)

    watcher.intercept(Engine, "run", start)
    watcher.intercept(Engine, "__del__", drop)
    watcher.intercept(Run, "advance", advance)
