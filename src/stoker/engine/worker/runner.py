"""Run one worker's copy of a job: seeding, checkpoints and failures. The same under every executor."""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.engine.job import Job, Place
from stoker.engine.options import Options
from stoker.engine.random import generators, seeds
from stoker.engine.random.seeds import Roots
from stoker.engine.task import Brief, Checkpoint, Epoch, Kind, Outcome, Task, Timing
from stoker.engine.worker.step import Cancelled, EndOfStream, NothingLeft, Step
from stoker.errors import TooManyFailures, add_note
from stoker.transport import board, codec


class Begin(NamedTuple):
    """One worker's part of a ``Brief``."""

    epoch: Epoch
    roots: Roots | None
    pinned: bool
    opening: Checkpoint | None
    latest: Checkpoint | None

    @classmethod
    def of(cls, brief: Brief, worker: int) -> Begin:
        pinned = brief.lanes is not None
        return cls(brief.epoch, brief.roots, pinned, brief.opening.get(worker), brief.latest.get(worker))


class Ready(NamedTuple):
    """What the job's init function left behind."""

    roots: Roots
    holds_generators: bool
    failed: bool


class Order(NamedTuple):
    """The part of a ``Task`` that its worker needs."""

    ticket: int
    number: int
    indices: Any
    spares: tuple[Any, ...]
    excluded: tuple[tuple[int, str], ...]
    careful: bool

    @classmethod
    def of(cls, task: Task) -> Order:
        return cls(task.ticket, task.number, task.draw.indices, task.draw.spares, task.excluded, task.careful)


class Runner:
    def __init__(self, job: Job, place: Place, options: Options, cells: board.Cells) -> None:
        self._job = job
        self._place = place
        self._cells = cells
        self._skipping = options.on_error == "skip"
        self._by_batch = options.seeding == "batch"
        # A thread shares the trainer's generators, and so does torch's own loader without workers.
        self._owns_globals = not job.pure and (
            place.executor == "process" or (place.executor == "inline" and self._by_batch)
        )
        self._swaps = self._owns_globals and place.executor == "inline"
        self._stream_globals: tuple[Any, ...] | None = None
        self._held: dict[str, Any] = {}
        self._roots = self._own_roots = seeds.roots_of(place.seed)
        self._epoch = self._first_batch = 0
        self._pinned = False
        self._pending: Begin | None = None
        self._init_error: Exception | None = None
        self._begin_error: Exception | None = None
        self._ended = False
        self._seasoned = False
        """Whether it has been through an epoch itself, and so needs no checkpoint of one."""

    def start(self) -> Ready:
        return self._in_own_globals(self._start)  # type: ignore[no-any-return]

    def _start(self) -> Ready:
        job, watched = self._job, generators.global_generators()
        if self._owns_globals:
            job.seed_worker(self._place)
        before = generators.save(watched) if job.has_init else {}
        try:
            job.start(self._place)
        except Exception as error:
            add_note(error, "It was starting the worker.")
            self._init_error = error
        after = generators.save(watched) if job.has_init else {}
        changed = {name: seeds.digest(state) for name, state in after.items() if state != before[name]}
        self._roots = _replace(seeds.roots_of(self._place.seed), changed)
        self._own_roots = _replace(seeds.roots_of(self._place.seed + self._place.worker), changed)
        if job.has_init:
            self._held = generators.held_by(job.user_objects())
        return Ready(self._roots, bool(self._held), self._init_error is not None)

    def begin(self, begin: Begin) -> None:
        """The work waits for the first task, which then takes the blame if it crashes or stalls."""
        self._pending = begin

    def run(self, order: Order) -> Outcome:
        cells = self._cells
        cells[board.SAMPLE] = board.NO_SAMPLE
        cells[board.SINCE] = time.monotonic_ns()
        cells[board.TASK] = order.ticket
        return self._in_own_globals(self._run, order) if self._swaps else self._run(order)

    def _in_own_globals(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self._swaps:
            return function(*arguments)
        trainers = generators.capture_globals()
        try:
            if self._stream_globals is not None:
                generators.restore_globals(self._stream_globals)
            return function(*arguments)
        finally:
            if self._job.streaming:
                self._stream_globals = generators.capture_globals()
            generators.restore_globals(trainers)

    def _run(self, order: Order) -> Outcome:
        started = time.perf_counter()
        seed = functools.partial(self._seed, order.number) if self._by_batch and self._owns_globals else None
        step = Step(self._cells, order.ticket, self._skipping, seed)
        kind, value = self._attempt(order, step)
        checkpoint = None
        if self._pinned and kind != Kind.CANCELLED and not (self._init_error or self._begin_error):
            try:
                checkpoint = self.checkpoint()
            except Exception as error:
                add_note(error, "It was saving the dataset's state_dict().")
                kind, value = Kind.FAILED, error
        now = time.perf_counter()
        fetch = (step.fetched_at or now) - started
        slowest = (step.slowest_seconds, step.slowest_position)
        worker = -1 if self._place.executor == "inline" else self._place.worker
        timing = Timing(now - started, 0.0, 0.0, fetch, 0.0, step.samples, *slowest, started, worker)
        return Outcome(kind, value, timing, checkpoint, tuple(step.skipped))

    def _attempt(self, order: Order, step: Step) -> tuple[Kind, Any]:
        try:
            step.check_cancelled()
            if self._pending is not None:
                self._enter_epoch(self._pending, step)
            if self._ended:
                return Kind.END, None
            if broken := self._init_error or self._begin_error:
                self._ended = self._job.streaming
                return Kind.FAILED, broken
            return Kind.BATCH, self._load(order, step)
        except Exception as error:
            return Kind.FAILED, error
        except NothingLeft:
            return Kind.EMPTY, None
        except EndOfStream:
            self._ended = True
            return Kind.END, None
        except Cancelled:
            return Kind.CANCELLED, None

    def _load(self, order: Order, step: Step) -> Any:
        step.careful, step.excluded = order.careful, dict(order.excluded)
        step.batch = (self._roots, self._epoch, self._first_batch + order.number)
        step.may_reread = self._by_batch and not self._pinned
        for indices in (order.indices, *order.spares):
            if step.seed is not None and not self._job.streaming:
                step.seed(indices)
            try:
                return self._job.run(indices, step)
            except NothingLeft:
                step.excluded = {}
        if order.spares:
            raise TooManyFailures(
                f"Every sample of a batch failed, and so did the {len(order.spares)} neighbours that could have "
                f"kept this rank in step. The latest was sample {step.skipped[-1].sample}: {step.skipped[-1].error}\n"
                "Check that the data is still there and readable."
            )
        raise NothingLeft

    def _seed(self, number: int, indices: Any) -> None:
        generators.seed_globals(seeds.batch_seeds(self._roots, self._epoch, self._first_batch + number, indices))

    def _enter_epoch(self, begin: Begin, step: Step) -> None:
        self._pending = self._begin_error = None
        self._ended, self._first_batch = False, begin.epoch.first_batch
        self._epoch, self._roots, self._pinned = begin.epoch.number, begin.roots or self._roots, begin.pinned
        if self._init_error is None:
            try:
                self._restore(begin, step)
            except Exception as error:
                add_note(error, "It was beginning the epoch.")
                self._begin_error = error

    def _restore(self, begin: Begin, step: Step) -> None:
        job, opening, latest = self._job, None if self._seasoned else begin.opening, begin.latest
        self._seasoned = True
        self._pinned = begin.pinned or bool(self._held)
        if self._pinned:
            self._held = self._held or generators.held_by(job.user_objects())
        if opening is not None:
            generators.restore(self._generators(with_globals=not self._by_batch), opening.generators)
        if job.streaming and self._by_batch and self._owns_globals and self._epoch:
            generators.seed_globals(seeds.batch_seeds(self._own_roots, self._epoch, 0, None))
        # Where the stream draws from the trainer's generators, those are past the replayed part already.
        borrows = latest is not None and not self._owns_globals and self._place.executor == "inline"
        with generators.globals_preserved() if borrows else contextlib.nullcontext():
            self._catch_up(begin, opening, step)

    def _catch_up(self, begin: Begin, opening: Checkpoint | None, step: Step) -> None:
        job, latest = self._job, begin.latest
        resuming = latest is not None and not latest.replay
        source = latest if resuming else opening
        job.begin(begin.epoch, pickle.loads(source.state) if source and source.state else None, resuming=resuming)
        if latest is not None:
            if latest.replay:
                job.replay(latest.replay, Step(self._cells, self._cells[board.TASK], self._skipping, step.seed))
            # After a replay too, which need not run every step that draws from them.
            generators.restore(self._generators(), latest.generators)

    def _generators(self, *, with_globals: bool = True) -> dict[str, Any]:
        return {**generators.global_generators(), **self._held} if with_globals and self._owns_globals else self._held

    def opening(self) -> Checkpoint:
        """The checkpoint of a job that has not begun."""
        self._held = generators.held_by(self._job.user_objects())
        checkpoint = self.checkpoint()
        return checkpoint._replace(generators=generators.save(self._held))

    def adopt(self, checkpoint: Checkpoint, epoch: Epoch) -> None:
        """Restore a job that is not streaming now: its epoch may have no task left, and its objects outlive it."""
        generators.restore(generators.held_by(self._job.user_objects()), checkpoint.generators)
        self._job.begin(epoch, pickle.loads(checkpoint.state) if checkpoint.state else None, resuming=True)

    def checkpoint(self) -> Checkpoint:
        state = self._job.save()
        # Otherwise the global generators follow from the seeds: by batch, or by a replay of the epoch.
        with_globals = not self._by_batch or (self._job.streaming and state is not None)
        saved = generators.save(self._generators(with_globals=with_globals))
        if state is None:
            return Checkpoint(saved, None, self._job.progress)
        return Checkpoint(saved, codec.dumps(state), 0)


def _replace(roots: Roots, changed: dict[str, int]) -> Roots:
    return tuple(changed.get(name, root) for name, root in zip(generators.GLOBAL_NAMES, roots, strict=True))
