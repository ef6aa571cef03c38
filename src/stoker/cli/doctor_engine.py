"""The doctor's view of stoker's own loaders, which measure themselves."""

from __future__ import annotations

import weakref
from typing import Any

from stoker.cli.doctor_stock import intercept
from stoker.cli.doctor_watch import Watcher
from stoker.explain.report import Report
from stoker.loader.batches import Batches
from stoker.loader.session import Request, Session


class EngineLoader:
    def __init__(self, session: Session, request: Request) -> None:
        source = next(iter(request.job.user_objects().values()), request.job)
        self.name = f"stoker's loader of {type(source).__name__}"
        self.observer = session.observer
        self.iterators: weakref.WeakSet[Batches] = weakref.WeakSet()
        self._session: Any = weakref.ref(session)

    def report(self) -> Report:
        report: Report = self._session().report()
        return report

    def stacks(self) -> dict[str, str]:
        pools = [pool for batches in list(self.iterators) if (pool := batches.crew.pool) is not None]
        return {
            f"worker {worker.index} of {self.name}": worker.stack() for pool in pools for worker in list(pool.workers)
        }


def attach(watcher: Watcher) -> None:
    loaders: weakref.WeakValueDictionary[int, EngineLoader] = weakref.WeakValueDictionary()

    def open_epoch(plain: Any, session: Session, request: Request, *arguments: Any, **keywords: Any) -> Any:
        if not watcher.active:
            return plain(session, request, *arguments, **keywords)
        if (loader := loaders.get(id(session.observer))) is None:
            loader = loaders[id(session.observer)] = EngineLoader(session, request)
            watcher.add(loader)
        with watcher.waiting(loader):
            batches = plain(session, request, *arguments, **keywords)
        loader.iterators.add(batches)
        return batches

    def advance(plain: Any, batches: Batches) -> Any:
        loader = loaders.get(id(batches.observer)) if watcher.active else None
        if loader is None:
            return plain(batches)
        with watcher.waiting(loader):
            return plain(batches)

    def drop(plain: Any, session: Session) -> None:
        try:
            if watcher.active and (loader := loaders.get(id(session.observer))) is not None:
                watcher.retire(loader, session.report)
        finally:
            plain(session)

    intercept(Session, "open", open_epoch)
    intercept(Session, "__del__", drop)
    intercept(Batches, "_advance", advance)
