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
        self.name = f"stoker's loader of {type(source).__name__}"
        self.observer = engine.observer
        self._engine: Any = weakref.ref(engine)

    def report(self) -> Report:
        report: Report = self._engine().report()
        return report

    def stacks(self) -> dict[str, str]:
        pools = [run.pool for run in list(getattr(self._engine(), "runs", ())) if not run.closed]
        return {
            f"worker {worker.index} of {self.name}": pool.executor.stack(worker.id)
            for pool in pools
            for worker in list(pool.scheduler.roster.workers.values())
        }


def attach(watcher: Watcher) -> None:
    loaders: weakref.WeakValueDictionary[int, EngineLoader] = weakref.WeakValueDictionary()

    def watched(engine: Any) -> EngineLoader | None:
        return loaders.get(id(engine.observer)) if watcher.active and isinstance(engine, ReportingEngine) else None

    def start(plain: Any, engine: Engine, job: Job, *arguments: Any, **keywords: Any) -> Any:
        if not (watcher.active and isinstance(engine, ReportingEngine)):
            return plain(engine, job, *arguments, **keywords)
        if (loader := watched(engine)) is None:
            loader = loaders[id(engine.observer)] = EngineLoader(engine, job)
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
                watcher.retire(loader, engine.report)
        finally:
            plain(engine)

    watcher.intercept(Engine, "run", start)
    watcher.intercept(Engine, "__del__", drop)
    watcher.intercept(Run, "advance", advance)
