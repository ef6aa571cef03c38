"""The doctor's view of stoker's own loaders, which measure themselves."""

from __future__ import annotations

import functools
import weakref
from typing import Any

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
        self._session = session

    def report(self) -> Report:
        return self._session.report()

    def stacks(self) -> dict[str, str]:
        pools = [pool for batches in list(self.iterators) if (pool := batches.crew.pool) is not None]
        return {
            f"worker {worker.index} of {self.name}": worker.stack() for pool in pools for worker in list(pool.workers)
        }


def attach(watcher: Watcher) -> None:
    plain_open, plain_advance = Session.open, Batches._advance
    loaders: weakref.WeakValueDictionary[int, EngineLoader] = weakref.WeakValueDictionary()

    @functools.wraps(plain_open)
    def open_epoch(session: Session, request: Request, *arguments: Any, **keywords: Any) -> Batches:
        if not watcher.active:
            return plain_open(session, request, *arguments, **keywords)
        if (loader := loaders.get(id(session.observer))) is None:
            loader = loaders[id(session.observer)] = EngineLoader(session, request)
            watcher.add(loader)
        with watcher.waiting(loader):
            batches = plain_open(session, request, *arguments, **keywords)
        loader.iterators.add(batches)
        return batches

    @functools.wraps(plain_advance)
    def advance(batches: Batches) -> Any:
        loader = loaders.get(id(batches.observer)) if watcher.active else None
        if loader is None:
            return plain_advance(batches)
        with watcher.waiting(loader):
            return plain_advance(batches)

    Session.open = open_epoch  # type: ignore[method-assign, assignment]
    Batches._advance = advance  # type: ignore[method-assign, assignment]
