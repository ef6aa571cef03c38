"""One loader's life in one process: its engine, the state that it is to resume from, and its latest epoch."""

from __future__ import annotations

import dataclasses
import weakref
from typing import TYPE_CHECKING, Any, Protocol

from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.task import RunKey
from stoker.errors import StateError, warn
from stoker.explain.report import Report
from stoker.explain.reporting import ReportingEngine
from stoker.loader.batches import Batches, Cursor, Order
from stoker.loader.state import State, View

if TYPE_CHECKING:
    from stoker.streams.epoch import Runtime


class Progress(Protocol):
    def state(self, view: View | None = None) -> State: ...


class Session:
    def __init__(self) -> None:
        self.engine = ReportingEngine()
        self.pending: State | None = None
        """A state that was loaded and takes effect at the next ``iter()``."""
        self.latest: Progress | None = None
        self.saved_workers: int | None = None
        """The count of the state that was loaded, if with another there would be other batches."""
        self.saved_lanes: int | None = None
        """Those of the state that was loaded, if it is a stream's."""
        self.streams: Runtime | None = None
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those that hold more than a run of the engine's, and so need closing themselves."""

    def load(self, state: State | None) -> None:
        self.pending, self.latest = state, None
        self.saved_workers = None if state is None else state.streams
        self.saved_lanes = None if state is None else state.order.get("lanes")

    def state(self, view: View | None = None) -> State | None:
        """None before the first epoch."""
        return self.pending if self.pending is not None or self.latest is None else self.latest.state(view)

    def with_saved_workers(self, options: Options) -> Options:
        saved = self.saved_workers
        if saved is None or (options.workers == "auto" and saved):
            return options
        # Threads read a dataset that has a state one at a time, however many were asked for.
        if self.pending is not None and options.workers not in ("auto", saved) and options.executor != "thread":
            warn(
                f"This state was saved with {saved} worker(s), and their number decides the batches. "
                f"The loader keeps {saved} in place of {options.workers}."
            )
        return dataclasses.replace(options, workers=saved)

    def kept(self, iterator: Any) -> Batches | None:
        """``iterator``, if it is this loader's and its workers are still there for the next epoch."""
        if not isinstance(iterator, Batches) or iterator.run.owner is not self.engine:
            return None
        if self.pending is not None:
            iterator.close()
        return None if iterator.closed else iterator

    def open(
        self, batches: Batches, job: Job, order: Order, options: Options, key: RunKey, delivery: Delivery
    ) -> Batches:
        """Start an epoch in ``batches``, which is new or from ``kept``."""
        shares_dataset = options.executor == "thread" and job.description.stateful
        outlives_epoch = delivery.keeps_workers or options.workers == 0 or shares_dataset
        if shares_dataset and (self.saved_workers or 0) > 1:
            raise StateError(
                f"This state holds the dataset's state in each of {self.saved_workers} worker processes, and threads "
                'share one dataset. Resume with executor="process".'
            )
        origin = self._origin(key, keeps_workers=delivery.keeps_workers, outlives_epoch=outlives_epoch)
        draws, mark = order.draws()
        start = origin.position._replace(mark=mark)
        last = getattr(batches, "run", None)
        batches.run = run = self.engine.run(job, draws, options, origin._replace(position=start), delivery, last)
        plan = run.pool.scheduler.plan
        workers = 0 if options.workers == 0 and plan.assignment.fixed else self.saved_workers
        self.latest = batches.cursor = Cursor(order, plan, start, start, workers, outlives_epoch)
        self.pending = None  # Only now: after a failed start, the next try must still resume.
        return batches

    def _origin(self, key: RunKey, *, keeps_workers: bool, outlives_epoch: bool) -> Origin:
        saved, origin = self.pending, Origin(key, workers=self.saved_workers)
        if saved is None:
            return origin
        if saved.finished:
            roots = saved.roots if keeps_workers and saved.epoch >= 0 else None
            return origin._replace(roots=roots, opening=saved.opening if outlives_epoch else {})
        if any(checkpoint.replay for checkpoint in saved.position.checkpoints.values()):
            warn(
                "The dataset has no state_dict(), or one that leaves out its shuffle buffer, so the resume reads its "
                "stream again: it iterates the dataset from its start and discards what was delivered. That takes "
                "time, and the dataset must give the same samples as before."
            )
        return origin._replace(position=saved.position, roots=saved.roots, opening=saved.opening)

    def report(self) -> Report:
        return self.engine.whole_report()

    def close(self) -> None:
        for iterator in list(self.iterators):
            iterator.close()
        self.engine.close()
        if self.streams is not None:
            self.streams.engine.close()
