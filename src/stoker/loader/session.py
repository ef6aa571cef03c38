"""What every loader does from epoch to epoch: start a stream, keep its workers, save and resume."""

from __future__ import annotations

import atexit
import dataclasses
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.engine.counters import Counters
from stoker.engine.crew import Crew
from stoker.engine.delivery import Delivery
from stoker.engine.job import Job
from stoker.engine.options import Options
from stoker.engine.pacing import Pacing
from stoker.engine.pilot import Pilot
from stoker.engine.pool import Plan
from stoker.engine.position import Cursor, Position
from stoker.engine.random import generators, seeds
from stoker.engine.starter import Starter
from stoker.engine.stream import Stream
from stoker.engine.task import Brief, Checkpoint, Draw, Epoch
from stoker.errors import warn
from stoker.explain.diagnosis import Examiner
from stoker.explain.observer import Observer
from stoker.explain.report import Report
from stoker.explain.subject import Staff, Subject
from stoker.loader.batches import Batches
from stoker.loader.state import State
from stoker.system import limits

AUTO_READ_AHEAD = 32
"""Under ``"auto"``, a sampler is read this many times ``prefetch_factor`` ahead, whatever the tuner does."""
_WAIT_WORTH_ADVICE = 0.2


class Order(Protocol):
    at_will: bool
    """Whether nobody can tell how far ahead it is read."""

    def draws(self, start: Position, read_ahead: int) -> tuple[Iterator[Draw] | None, Any]:
        """The steps from ``start`` on, or None for a streaming job, and the mark of ``start``."""

    def save(self, state: State) -> None:
        """Fill in the front door's part of a state."""


@dataclass
class AsGiven:
    """The order of a front door that keeps its position itself."""

    tasks: Iterator[Any]
    at_will: bool = True

    def draws(self, start: Position, read_ahead: int) -> tuple[Iterator[Draw], None]:
        return map(Draw, self.tasks), None

    def save(self, state: State) -> None:
        pass


@dataclass
class Request:
    """One epoch, as a front door asks for it."""

    job: Job
    options: Options
    epoch: Epoch
    order: Order
    saved: State | None
    persistent: bool
    prefetch_factor: int = 2
    ordered: bool = True
    finish: Callable[[Any], Any] | None = None
    pacing: type[Pacing] = Pacing
    delivery: type[Delivery] = Delivery
    sampler: Any = None
    """torch's sampler of batches, for the report to examine."""
    collected: bool = False
    """Whether keeping the results is the point, and so no fault."""


class Session:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self.pending: State | None = None
        """A state that was loaded and takes effect at the next ``iter()``."""
        self.streams: int | None = None
        self._streams_are_saved = False
        self._counters = Counters()
        self._starter = Starter()
        self._pilot = Pilot(self._counters)
        self.observer = Observer(self._counters, self._pilot.gauge)
        self._examiner = Examiner(self.observer)
        self._iterators: weakref.WeakSet[Batches] = weakref.WeakSet()
        self._last: tuple[Cursor, Order, bool] | None = None
        self._streaming = False
        self._must_drain = False
        _sessions.add(self)

    def load(self, state: State | None) -> None:
        self.pending, self._last = state, None
        self.streams = None if state is None else state.streams
        self._streams_are_saved = self.streams is not None

    def with_saved_streams(self, options: Options) -> Options:
        """Where the count is part of the data, a resumed loader keeps the one that it was saved with."""
        if not self._streams_are_saved or self.streams is None:
            return options
        if self.pending is not None and options.workers not in ("auto", self.streams):
            warn(
                f"This state was saved with {self.streams} worker(s), and their number decides the batches. "
                f"The loader keeps {self.streams} in place of {options.workers}."
            )
        return (
            options
            if options.workers == "auto" and self.streams
            else dataclasses.replace(options, workers=self.streams)
        )

    def reusable(self, kept: Any) -> Batches | None:
        """``kept``, if it is this loader's iterator and its workers can serve the next epoch."""
        if not isinstance(kept, Batches) or kept not in self._iterators:
            return None
        if self.pending is not None:
            kept.close()
        return None if kept.closed else kept

    def open(self, request: Request, kind: type[Batches], kept: Batches | None = None) -> Batches:
        """Start an epoch, on the workers of ``kept`` if it is given."""
        request.options = request.options.settled(releases_gil=request.job.releases_gil)
        if kept is None:
            brief = self._first_brief(request)
            crew = Crew(
                Plan(request.job, request.options, request.epoch.seed, self._counters, _pinned_count(request.options)),
                brief,
                self._starter,
            )
            batches = kind(crew, persistent=request.persistent, on_rest=self._rest)
            batches.observer = self.observer
            self._iterators.add(batches)
        else:
            batches = kept
        try:
            if kept is not None:
                self._turn_over(kept, request.epoch)
            self._launch(request, batches)
        except BaseException:
            batches.close()
            raise
        self.pending = None  # Only now: after a failed start, the next try must still resume.
        return batches

    def _rest(self, stream: Stream) -> None:
        self._pilot.rest(stream)

    def _first_brief(self, request: Request) -> Brief:
        job, options, saved = request.job, request.options, request.saved
        in_processes = options.executor != "thread" and options.workers != 0
        learns_roots = job.has_init and in_processes and options.seeding == "batch" and not job.streaming
        brief = Brief(request.epoch, None if learns_roots else seeds.roots_of(request.epoch.seed), self._lanes(request))
        if saved is not None:
            brief.resumed = True
            if not saved.finished or (request.persistent and saved.epoch >= 0):
                brief.roots = saved.roots or brief.roots
            if not saved.finished or request.persistent or options.workers == 0:
                brief.opening, brief.latest = dict(saved.opening), dict(saved.position.lanes)
            if any(checkpoint.replay for checkpoint in brief.latest.values()):
                warn(
                    "The dataset has no state_dict(), so the resume reads its stream again and discards what was "
                    "delivered. That is exact only if the stream is reproducible."
                )
        return brief

    def _lanes(self, request: Request) -> int | None:
        """How many workers tasks are pinned to, or None if any worker gives the same batch."""
        job, options = request.job, request.options
        self._streaming = job.streaming and not job.one_stream
        self._must_drain = not job.pure and (
            job.stateful or options.seeding == "worker" or bool(generators.held_by(job.user_objects()))
        )
        pinned = job.streaming or (options.executor != "thread" and (self._must_drain or bool(self.streams)))
        if not pinned:
            return None
        if options.workers != "auto":
            self.streams = int(options.workers)
        elif not self.streams:
            self.streams = 1 if job.streaming else _pinned_count(options)
        return max(1, self.streams)

    def _turn_over(self, batches: Batches, epoch: Epoch) -> None:
        old = batches.crew.brief
        if batches.delivery is not None and old.lanes and (self._must_drain or not batches.crew.plan.job.streaming):
            batches.delivery.stream.drain()
        batches.end_epoch()
        batches.crew.begin(Brief(epoch, old.roots, old.lanes, _carried(old.opening, old.latest)))

    def _launch(self, request: Request, batches: Batches) -> None:
        crew, saved = batches.crew, request.saved
        options, brief = crew.plan.options, crew.brief
        read_ahead = request.prefetch_factor * (AUTO_READ_AHEAD if options.workers == "auto" else int(options.workers))
        start = Position() if saved is None or saved.finished else saved.position
        draws, mark = request.order.draws(start, read_ahead)
        start = start._replace(mark=mark)
        if options.workers == 0 and brief.lanes:
            checkpoint = brief.latest.get(0) or brief.opening.get(0)
            if checkpoint is None:
                brief.opening, brief.resumed = {0: crew.inline_runner().opening()}, False
            elif not request.job.streaming:
                crew.inline_runner().adopt(checkpoint, brief.epoch)
        pacing = request.pacing(max(1, read_ahead), 0, strict=options.memory_limit is not None)
        exact = not request.order.at_will or options.workers == 0
        stream = Stream(crew, pacing, start, draws, read_ahead=read_ahead, exact=exact, ordered=request.ordered)
        cursor = Cursor(brief, start)
        self._last = (cursor, request.order, request.persistent or options.workers == 0)
        self.observer.begin(_subject_of(request, crew))
        batches.begin_epoch(request.delivery(stream, cursor, request.finish))
        self._pilot.launch(stream, persistent=request.persistent)
        stream.start()

    def state(self, identity: dict[str, Any], *, one_back: bool = False, last_batch: int | None = None) -> State | None:
        """None before the first epoch. An epoch that has delivered ``last_batch`` batches counts as finished."""
        if self.pending is not None or self._last is None:
            return self.pending
        cursor, order, outlives_epoch = self._last
        brief, finished = cursor.brief, cursor.finished
        position = cursor.previous if one_back and not finished else cursor.position
        finished = finished or (last_batch is not None and position.batches >= last_batch)
        streams = self.streams if self.streams is not None else brief.lanes
        state = State(
            identity,
            brief.epoch.number,
            brief.epoch.seed,
            finished,
            brief.roots,
            streams,
            position,
            brief.opening,
        )
        order.save(state)
        if finished:
            state.opening = _carried(brief.opening, position.lanes) if outlives_epoch else {}
            state.position = Position(position.number, position.batches)
        return state

    def report(self) -> Report:
        counters, advice = self._counters, []
        if self._streaming and self.streams == 1 and counters.waited > _WAIT_WORTH_ADVICE * counters.stepped:
            advice.append(
                "An iterable dataset is read as one stream, and the consumer waits for it. If the dataset "
                "splits its work by get_worker_info(), more workers would help: set their number."
            )
        if self._pilot.ledger_problem:
            advice.append(self._pilot.ledger_problem)
        pilot, starter = self._pilot, self._starter
        live = next((batches for batches in list(self._iterators) if batches.crew.pool is not None), None)
        staff = Staff() if live is None else live.staff()
        course = self.observer.course()
        return Report.of(
            counters,
            self._examiner.diagnose(
                staff._replace(size=pilot.workers), course, threads=pilot.threads, start=starter.how
            ),
            course,
            workers=pilot.workers,
            threads=pilot.threads,
            start=starter.how,
            why=starter.why,
            advice=advice,
        )

    def close(self) -> None:
        if self.pid == os.getpid():
            for batches in list(self._iterators):
                batches.close()
            self._starter.close()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():  # By then the exit handler has closed it, and this module's names may be gone.
            self.close()


def _subject_of(request: Request, crew: Crew) -> Subject:
    job, options = crew.plan.job, crew.plan.options
    objects = job.user_objects()
    collate = objects.get("collate", objects.get("collate_fn", ...))
    stacks = job.pure or collate is None or getattr(collate, "__name__", "") == "default_collate"
    return Subject(
        objects=objects,
        init=getattr(job, "worker_init_fn", None),
        sampler=request.sampler,
        streams=(crew.brief.lanes or 0) if job.streaming and request.ordered and request.sampler is not None else 0,
        resumed=request.saved is not None and not request.saved.finished,
        threaded=options.executor == "thread",
        remote=options.executor == "ray",
        worker_gpus=options.worker_gpus,
        collected=request.collected,
        fresh_batches=job.copies and stacks,
    )


def _carried(opening: dict[int, Checkpoint], latest: dict[int, Checkpoint]) -> dict[int, Checkpoint]:
    """What each worker brings into the next epoch."""
    return {lane: checkpoint._replace(replay=0) for lane, checkpoint in {**opening, **latest}.items()}


def _pinned_count(options: Options) -> int:
    """It decides the batches, so it depends on nothing that varies from run to run on one machine."""
    if options.workers != "auto":
        return int(options.workers)
    return max(1, min(AUTO_READ_AHEAD, limits.usable_workers() // limits.local_world_size()))


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for session in list(_sessions):
        session.close()
