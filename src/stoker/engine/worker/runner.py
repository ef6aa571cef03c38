"""Run one worker's copy of a job: seeding, checkpoints and failures. The same under every executor."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, Literal

from stoker.engine.counters import Counters
from stoker.engine.job import Job, WorkerInfo
from stoker.engine.protocol import Begin, Ready, Setup, Work
from stoker.engine.random import generators, seeds
from stoker.engine.random.seeds import Roots
from stoker.engine.task import BATCH, END, FAILED, Checkpoint, Kind, Outcome, RunKey, Timing
from stoker.engine.worker import checkpoints
from stoker.engine.worker.audit import Audit
from stoker.engine.worker.step import Cancelled, EndOfStream, NothingLeft, Step
from stoker.errors import StateError, TooManyFailures, add_note, warn
from stoker.transport import board
from stoker.workers.sampler import Sampler

_NOT_REPEATED = (
    "The dataset was read again, after a resume or a worker's death, and gave other samples than the first time. "
    "Going on may lose some and repeat others.\n"
    "Seed whatever it shuffles or augments with: draw from random, np.random or torch, which the loader seeds, or make "
    "generators from a seed and the epoch. In WebDataset that is shardshuffle with detshuffle=True and seed=, and "
    ".shuffle(size, seed=). If it keeps anything from earlier epochs, give it a state_dict(). If only its noise or its "
    "files' paths differ, pass check_replays=False to go on."
)
_NOT_REPEATABLE = (
    "The resume reads its stream again: it iterated the dataset from its start, and got other samples than the first "
    'time. With seeding="worker" and no workers, the dataset draws from the trainer\'s generators. If it shuffles with '
    'them as it goes, this epoch loses some samples and repeats others. Leave out seeding="worker" to have it repeated '
    "exactly."
)


class Runner:
    def __init__(
        self, job: Job, setup: Setup, kind: Literal["process", "thread", "inline"], cells: board.Cells
    ) -> None:
        options = setup.options
        self._job = job
        self._streaming = job.description.streaming
        self._worker_index = -1 if kind == "inline" else setup.index
        self._cells = cells
        self._skipping = options.on_error == "skip"
        self._fills = options.fill_batches
        self._checks_replays = options.check_replays
        self._reseeds = options.reseed_generators and not job.description.pure
        self._by_batch = options.seeding == "batch"
        # A thread shares the trainer's generators, and so does torch's own loader without workers.
        self._owns_globals = not job.description.pure and (kind == "process" or (kind == "inline" and self._by_batch))
        self._worker = WorkerInfo(setup.index, setup.workers, setup.seed, kind, self._owns_globals and self._by_batch)
        self._seeds = self._worker.seeded or self._reseeds
        audited = job.description.portable and options.workers == "auto" and kind == "process" and not setup.index
        self._audit = Audit(job) if audited else None
        self._swaps = self._owns_globals and kind == "inline"
        self._borrows = kind == "inline" and not self._owns_globals
        self._hurries = False
        self.sampler = Sampler(setup.index)
        self._tell_of_draws: Counters | None = None
        self._stream_globals: tuple[Any, ...] | None = None
        self._held: dict[str, Any] = {}
        self._origin: generators.Saved | None = None
        self._roots = self._own_roots = seeds.roots_of(setup.seed)
        self._epoch = self._first_batch = self._number = 0
        self._assigned = self._saves = False
        self._pending: Begin | None = None
        self._init_error: Exception | None = None
        self._begin_error: Exception | None = None
        self._ended = False
        self._warmed_up = False
        """True once it has been through a run itself, and so needs no checkpoint of one."""

    def start(self, worker: int, pid: int = 0) -> Ready:
        self._in_own_globals(self._start) if self._swaps else self._start()
        return Ready(worker, pid, self._roots, self._carries_generators, self._init_error is not None)

    def _start(self) -> None:
        job, watched = self._job, generators.global_generators()
        if self._owns_globals and (self._streaming or job.description.has_init or not self._swaps):
            job.seed_worker(self._worker)
        before = generators.save(watched) if job.description.has_init else {}
        try:
            job.start(self._worker)
        except Exception as error:
            add_note(error, "It was starting the worker.")
            self._init_error = error
        after = generators.save(watched) if job.description.has_init else {}
        changed = {name: seeds.digest(state) for name, state in after.items() if state != before[name]}
        self._roots = _replace(seeds.roots_of(self._worker.seed), changed)
        self._own_roots = _replace(seeds.roots_of(self._worker.seed + self._worker.index), changed)
        if job.description.has_init:
            self._held = job.held_generators()

    def begin(self, begin: Begin) -> None:
        """The work waits for the first task, which then takes the blame if it crashes or stalls."""
        self._pending = begin

    def run(self, ticket: int, work: Work) -> Outcome:
        cells = self._cells
        cells[board.SAMPLE] = board.NO_SAMPLE
        cells[board.SINCE] = time.monotonic_ns()
        cells[board.TASK] = ticket
        if self._audit is None:
            return self._run(ticket, work)
        return self._audit.around(functools.partial(self._run, ticket, work))

    def run_inline(self, work: Work, *, hurried: bool) -> Outcome:
        self._hurries = hurried and not self._skipping
        if not self._reseeds or self._streaming:
            return self._in_own_globals(self._run, 1, work) if self._swaps else self._run(1, work)
        self._held = self._held or self._job.held_generators()
        trainers = generators.save(self._held)  # The sampler may draw from them too.
        try:
            return self._in_own_globals(self._run, 1, work) if self._swaps else self._run(1, work)
        finally:
            generators.restore(self._held, trainers)

    def run_beside_the_trainer(self, counters: Counters) -> None:
        """Seeding on another thread disturbs the trainer's draws, so it is given up if the job draws nothing itself."""
        if self._swaps and counters.draws is None:
            self._tell_of_draws = counters
        elif self._swaps and not counters.draws:
            self._worker = self._worker._replace(seeded=False)
            self._swaps, self._owns_globals, self._seeds = False, False, self._reseeds

    def _look_for_draws(self, counters: Counters, indices: Any) -> None:
        after = generators.save(generators.global_generators())
        generators.seed_globals(seeds.batch_seeds(self._roots, self._epoch, self._number, indices))
        counters.draws, self._tell_of_draws = after != generators.save(generators.global_generators()), None
        self.run_beside_the_trainer(counters)

    def opening(self, key: RunKey, held: dict[str, Any]) -> Checkpoint:
        """Of a job that has not begun. A stream's state may hold the global generators, and must get its own."""
        with generators.globals_preserved() if self._swaps and self._streaming else contextlib.nullcontext():
            if self._swaps and self._streaming:
                self._job.seed_worker(self._worker)
                self._seed_stream(key.number)
            return checkpoints.take(self._job, self._job.save(), held)

    def _in_own_globals(self, function: Callable[..., Any], *arguments: Any) -> Any:
        loan = generators.borrow_globals()
        try:
            if self._stream_globals is not None:
                generators.restore_globals(self._stream_globals)
            return function(*arguments)
        finally:
            if self._streaming:
                self._stream_globals = generators.capture_globals()
            generators.give_back_globals(loan)

    def _run(self, ticket: int, work: Work, *, sampled: bool = False) -> Outcome:
        started = time.perf_counter()
        if not sampled and self.sampler.is_due(started):  # Its start and stop stay out of the times that tuning reads.
            outcome, profile = self.sampler.around(self._run, ticket, work, sampled=True)
            outcome.profile = profile
            return outcome
        self._number = self._first_batch + work.number
        step = Step(self._cells, ticket, self._skipping, self._seed if self._seeds else None, self._fills)
        step.is_hurried = self._hurries
        kind, value = self._attempt(work, step)
        if self._tell_of_draws is not None and kind is BATCH:
            self._look_for_draws(self._tell_of_draws, work.indices)
        checkpoint = None
        if self._saves and kind is not Kind.CANCELLED and not (self._init_error or self._begin_error):
            try:
                checkpoint = self._checkpoint()
            except Exception as error:
                add_note(error, "It was saving the dataset's state_dict().")
                kind, value = FAILED, error
        wall = time.perf_counter() - started
        fetch = step.fetched_at - started if step.fetched_at else wall
        slowest, position = step.slowest_seconds, step.slowest_position
        timing = (wall, wall, 0.0, fetch, 0.0, step.samples, slowest, position, started, self._worker_index, None)
        steps = None if self._init_error else self._job.steps()
        steps = dict(steps) if steps else None
        return Outcome(
            kind, value, tuple.__new__(Timing, timing), checkpoint, tuple(step.skipped), steps, None, step.stages
        )

    def _attempt(self, work: Work, step: Step) -> tuple[Kind, Any]:
        try:
            step.check_cancelled()
            if self._pending is not None:
                self._enter_run(self._pending, step)
            if self._ended:
                return END, None
            if broken := self._init_error or self._begin_error:
                self._ended = self._streaming
                return FAILED, broken
            return BATCH, self._load(work, step)
        except Exception as error:
            return FAILED, error
        except NothingLeft:
            return Kind.EMPTY, None
        except EndOfStream:
            self._ended = True
            return END, None
        except Cancelled:
            return Kind.CANCELLED, None

    def _load(self, work: Work, step: Step) -> Any:
        if work.careful or work.excluded:
            step.careful, step.excluded = work.careful, dict(work.excluded)
        step.batch = (self._roots, self._epoch, self._number)
        step.may_reread = self._by_batch and not self._assigned
        for indices in (work.indices, *work.spares) if work.spares else (work.indices,):
            if step.seed is not None and not self._streaming:
                step.seed(indices)
            try:
                return self._job.run(indices, step)
            except NothingLeft:
                step.excluded = {}
        if work.spares:
            raise TooManyFailures(
                f"Every sample of a batch failed, and so did the {len(work.spares)} neighbours that could have "
                f"kept this rank in step. The latest was sample {step.skipped[-1].sample}: {step.skipped[-1].error}\n"
                "Check that the data is still there and readable."
            )
        raise NothingLeft

    def _seed(self, indices: Any) -> None:
        is_given = type(indices) is seeds.Given
        values = indices if is_given else seeds.batch_seeds(self._roots, self._epoch, self._number, indices)
        if self._worker.seeded:
            generators.seed_globals(values)
        if self._reseeds and not self._streaming:
            generators.reseed(self._held, values[0])

    def _seed_stream(self, epoch: int) -> None:
        if epoch:  # The first has the seeds that torch gives a worker.
            generators.seed_globals(seeds.batch_seeds(self._own_roots, epoch, 0, None))

    def _enter_run(self, begin: Begin, step: Step) -> None:
        self._pending = self._begin_error = None
        self._number += begin.key.first_batch - self._first_batch
        self._ended, self._first_batch = False, begin.key.first_batch
        self._epoch, self._roots, self._assigned = begin.key.number, begin.roots or self._roots, begin.assigned
        if self._init_error is None:
            try:
                self._restore(begin, step)
            except Exception as error:
                add_note(error, "It was beginning the epoch.")
                self._begin_error = error

    def _restore(self, begin: Begin, step: Step) -> None:
        job, opening, latest = self._job, None if self._warmed_up else begin.opening, begin.latest
        self._warmed_up = True
        self._assigned = begin.assigned or self._carries_generators
        if (self._assigned or self._reseeds) and not self._held:
            self._held = job.held_generators()
        changes = self._streaming or job.description.stateful or self._generators(with_globals=not self._by_batch)
        self._saves = self._assigned and bool(changes)
        if opening is not None:
            generators.restore(self._generators(with_globals=not self._by_batch), opening.generators)
        # Where the stream draws from the trainer's generators, those are past the replayed part already.
        with generators.globals_preserved() if self._borrows and latest is not None else contextlib.nullcontext():
            if self._streaming:
                self._prepare_stream(latest)
            self._catch_up(begin, opening, step)

    def _prepare_stream(self, latest: Checkpoint | None) -> None:
        if self._worker.seeded:
            self._seed_stream(self._epoch)
        if self._reseeds:
            generators.reseed(self._job.reseedable(self._held), seeds.digest(self._own_roots, self._epoch))
        unseeded = {**generators.global_generators(), **self._held} if self._borrows else self._held
        if latest is not None and latest.origin:  # A program that is started again has them in another state.
            generators.restore(unseeded, latest.origin)
        self._origin = generators.save(unseeded)

    def _catch_up(self, begin: Begin, opening: Checkpoint | None, step: Step) -> None:
        job, latest = self._job, begin.latest
        resuming = latest is not None and not latest.replay
        job.begin(begin.key, checkpoints.state_of(latest if resuming else opening), resuming=resuming)
        if latest is None:
            return
        unseen = Step(self._cells, step.ticket, self._skipping, step.seed, self._fills)
        if resuming:
            job.catch_up(unseen)
        else:
            job.replay(latest.replay, unseen)
            if self._checks_replays and latest.digest not in (None, job.digest):
                self._refuse_replay()
        # After a replay too, which need not run every step that draws from them.
        generators.restore(self._generators(), latest.generators)

    def _refuse_replay(self) -> None:
        """What a stream draws from the trainer's own generators, between the trainer's draws, can never come again."""
        now = generators.save(generators.global_generators()) if self._borrows else {}
        if all((self._origin or {}).get(name) == state for name, state in now.items()):
            raise StateError(_NOT_REPEATED)
        warn(_NOT_REPEATABLE)

    @property
    def _carries_generators(self) -> bool:
        return bool(self._held) and not self._reseeds

    def _generators(self, *, with_globals: bool = True) -> dict[str, Any]:
        return {**generators.global_generators(), **self._held} if with_globals and self._owns_globals else self._held

    def _checkpoint(self) -> Checkpoint:
        state = self._job.save()
        # Otherwise the global generators follow from the seeds: by batch, or by a replay of the run.
        with_globals = not self._by_batch or (self._streaming and state is not None)
        return checkpoints.take(self._job, state, self._generators(with_globals=with_globals), self._origin)


def _replace(roots: Roots, changed: dict[str, int]) -> Roots:
    return tuple(changed.get(name, root) for name, root in zip(generators.GLOBAL_NAMES, roots, strict=True))
