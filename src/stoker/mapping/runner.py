"""Run a map's chunks on the engine."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Generator, Iterator
from time import perf_counter
from typing import TYPE_CHECKING

from stoker.common.patches import Patches
from stoker.common.progress import ProgressBar
from stoker.engine.chunker import Chunker
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.options import Options
from stoker.engine.random import seeds
from stoker.engine.run import Run
from stoker.engine.skips import SkipGuard
from stoker.engine.task import Draw, RunKey
from stoker.errors import StokerError, warn
from stoker.explain.report import Report
from stoker.explain.reporting import ReportingEngine
from stoker.explain.subject import Subject
from stoker.mapping.chunks import UNCOUNTED, Backlog, Chunk, ChunkResult
from stoker.mapping.job import MapJob, MapSpec
from stoker.mapping.sorting import Length, sorted_order
from stoker.system.limits import local_world_size, usable_workers

if TYPE_CHECKING:
    from stoker.streams.epoch import Runtime

_AWAITED_UNITS = 1000
"""The fewest units in a chunk of coroutines, since only those of one chunk run at once."""
_ASSIGNED_CHUNKS = 256
"""Under ``seeding="worker"`` a map is cut into about this many equal chunks, whatever they take."""
_TRIAL_ROWS = 256
_TRIAL_SECONDS = 0.05
"""The trial, a first chunk in the caller's process, lasts about as long as the start of the workers, or one batch."""

_latest: Report | None = None


def latest_report() -> Report:
    """The report of the ``map``, ``imap`` or ``filter`` that ended last in this process, even if it failed."""
    if _latest is None:
        raise StokerError("No map has run in this process yet. Call stoker.map first.")
    return _latest


class MapRunner:
    """One call of ``map`` or ``imap``, which may run several jobs: one for each split, and one for sort keys."""

    def __init__(self, options: Options, label: str | None, *, progress: bool, has_trial: bool) -> None:
        """With ``has_trial``, each job's first chunk runs in this process, to show if workers may do the rest."""
        self.options = options
        self.label = label or "Map"
        self.progress = progress
        self.streams: Runtime | None = None
        """What reads the input, if that is a stream."""
        self._engine = ReportingEngine()
        self._engine.observer.monitor.may_estimate_trainer = True  # Every map ends with a report.
        self._passes = 0
        self._has_trial = has_trial
        self._stays_in_process = False
        self._has_warned = False

    @property
    def promises_one_process(self) -> bool:
        """Whether a function that changes what it holds is to give the result of one process."""
        return self._has_trial or self.options.workers == 0

    def stay_in_process(self, reason: str) -> None:
        """Run all that is left of this call in this process, later splits too."""
        if self._has_trial and not self._stays_in_process:
            self._stays_in_process = True
            self._engine.counters.note("tuning", f"no workers, since the function {reason}")

    @property
    def is_remote(self) -> bool:
        return self.options.executor == "ray" and self.options.workers != 0

    def __enter__(self) -> MapRunner:
        return self

    def __exit__(self, *exception: object) -> None:
        global _latest
        try:
            if self._engine.pid == os.getpid():
                _latest = self.report()
        finally:
            self._engine.close()

    def report(self) -> Report:
        if self.streams is None:
            return self._engine.report()
        from stoker.loader.streaming.report import report_of  # It loads the streams, which other maps do without.

        return report_of(self._engine, self.streams)

    def fit(self, job: MapJob, rows: int | None, most_rows: int, longest: float = math.inf) -> tuple[Options, Chunker]:
        """No more workers than there is work for, the cores divided among them, and the bounds on a chunk."""
        options, cores, most = self.options, own_cores(), max(1, most_rows // job.unit)
        units = None if rows is None else max(1, -(-rows // job.unit))
        workers, threads = options.workers, options.threads_per_worker
        if options.seeding == "worker":  # Which worker gets which rows then decides the result.
            least = most = min(most, max(1, (units or 0) // _ASSIGNED_CHUNKS))
        elif job.call.is_async:
            each = None if units is None else -(-units // (cores if workers == "auto" else max(1, workers)))
            least = min(_AWAITED_UNITS, each or _AWAITED_UNITS)
        else:
            least = 1
        chunker = Chunker(job.unit, least=least, most=most, longest=min(longest, (options.timeout or math.inf) / 8))
        if units is not None and (units < cores and not self.is_remote if workers == "auto" else units < workers):
            workers = units
        if threads == "auto" and workers not in ("auto", 0) and not self.is_remote:
            threads = max(1, cores // int(workers))
        job.has_ranks = workers not in (0, 1)
        job.is_watched = options.in_processes
        return dataclasses.replace(options, workers=workers, threads_per_worker=threads), chunker

    def trial_rows(self, job: MapJob, rows: int | None, chunker: Chunker) -> int:
        """The most rows of the first chunk, or 0 if there is no trial. Not every row need change the function."""
        if not self._has_trial:
            return 0
        most = _TRIAL_ROWS if rows is None else min(_TRIAL_ROWS, rows // 4)
        return max(most - most % job.unit, chunker.size())

    def start_pass(
        self, job: MapJob, chunks: Iterator[Chunk], options: Options, delivery: Delivery, after: Run | None = None
    ) -> Run:
        """One pass over ``chunks``, on the workers of ``after`` if that is given. A job's first is its trial."""
        if self._has_trial:
            delivery = dataclasses.replace(delivery, partial=True)  # ``judging_skips`` sees the whole map.
            if after is None or self._stays_in_process:
                job, options = job.on_trial(), Options(workers=0, on_error=options.on_error)
            if after is None:
                chunks = map(_timed, chunks)
        origin = Origin(RunKey(self._passes, seeds.digest(job.roots)))
        self._passes += 1
        self._engine.announce(job, options, Subject(collected=True))
        with _serial_tokenizers():
            return self._engine.run(job, map(Draw, chunks), options, origin, delivery, after)

    def act_on_finding(self, result: ChunkResult, *, is_first: bool) -> bool:
        """Act on what a chunk showed of the function. True if it changed what it holds."""
        if (finding := result.finding) is None:
            return False
        if is_first or self._stays_in_process:
            self.stay_in_process(finding.text)
        if not self._stays_in_process and self.options.workers != 0:
            cure = "Pass num_proc=0" if self._has_trial else "Leave out num_proc and the options for workers"
            self._warn(
                f"The function {finding.text} in a worker. Each worker changes a copy of its own, so the result may "
                f"differ from that of one process, and your own object is not updated. {cure} to map in this "
                "process. A cache, or a model that is loaded at first use, does no harm."
            )
        return finding.is_change

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    @contextlib.contextmanager
    def judging_skips(self, *, partial: bool) -> Iterator[None]:
        """Refuse a map of which most was skipped. The engine would judge the trial and the rest each by itself."""
        counters, guard = self._engine.counters, SkipGuard(None, partial=partial or not self._has_trial)
        loaded, skipped = counters.samples, len(counters.skipped)
        yield
        guard.add(counters.samples - loaded, counters.skipped[skipped:])
        if (error := guard.at_end()) is not None:
            raise error

    def run(self, spec: MapSpec, job: MapJob, backlog: Backlog) -> Iterator[ChunkResult]:
        """Every chunk that this process finishes, as it does."""
        mapped, changes = 0, False
        with (
            self.judging_skips(partial=bool(backlog.done)),
            contextlib.closing(self._run(spec, job, backlog)) as results,
        ):
            for result in results:
                if self.act_on_finding(result, is_first=not mapped):
                    changes = True
                    backlog.mark_tainted(True)
                mapped += result.stop - result.start
                backlog.settle(result)
                yield result
        if changes and (self._stays_in_process or self.options.workers == 0):
            if mapped == backlog.partition.rows:
                backlog.mark_tainted(False)
            else:
                self._warn(
                    "The function changes what it holds, but another process has mapped some of the rows, so the "
                    "result may differ from that of one process. Repeat the call in one process alone to start again."
                )

    def _run(self, spec: MapSpec, job: MapJob, backlog: Backlog) -> Generator[ChunkResult, None, None]:
        """The caller settles each result with the backlog."""
        rows = None if backlog.partition.rows == UNCOUNTED else backlog.partition.rows
        order, began = sorted_order(backlog, spec.lengths), perf_counter()
        options, chunker = self.fit(job, rows, spec.source.most_rows)
        job.is_watched |= options.workers == 0 and backlog.is_durable
        first_workers = own_cores() if options.workers == "auto" else options.workers
        run: Run | None = None

        def take(size: int) -> Chunk | None:
            taken = backlog.take(min(size, max(1, spec.source.most_rows // job.unit) * job.unit))
            if not (taken := taken and spec.source.admit(taken, backlog)):
                return None
            chunk = Chunk(taken.start, taken.stop, order(taken))
            chunk.payload = spec.source.payload(chunk)
            if options.seeding == "batch":
                chunk.seconds = chunker.patience(len(chunk), perf_counter() - began)
            return chunk

        def next_chunks() -> Iterator[Chunk]:
            while True:
                workers = first_workers if run is None or run.closed else run.pool.scheduler.roster.size
                if (chunk := take(chunker.size(left=backlog.left, workers=workers * backlog.ranks))) is None:
                    return
                yield chunk

        label = self.label + (" (sort_by)" if isinstance(spec.call.function, Length) else "")
        with ProgressBar(label, rows, backlog.done, shown=self.progress) as bar:
            try:
                # Rows that are handed back after the last chunk went out, or that a dead rank had, need another pass.
                while backlog.done < backlog.partition.rows:
                    chunks = next_chunks()
                    if run is None and (size := self.trial_rows(job, rows, chunker)):
                        if (first := take(size)) is None:  # Other ranks have claimed all that is left.
                            for _ in backlog.wait():
                                bar.show(backlog.done)
                            continue
                        chunks = iter([first])
                    delivery = Delivery(ordered=False, long_tasks=True, keeps_workers=True, partial=bool(backlog.done))
                    run = self.start_pass(job, chunks, options, delivery, run)
                    for result in run:
                        yield result
                        chunker.observe(result.stop - result.start, result.seconds, perf_counter() - began)
                        bar.show(backlog.done)
                    for _ in backlog.wait():
                        bar.show(backlog.done)
                bar.show(backlog.done)
            finally:
                if run is not None:
                    run.close()


def _timed(chunk: Chunk) -> Chunk:
    chunk.seconds = _TRIAL_SECONDS
    return chunk


def own_cores() -> int:
    return max(1, usable_workers() // local_world_size())


@contextlib.contextmanager
def _serial_tokenizers() -> Iterator[None]:
    """``tokenizers`` prints a warning in the child of a fork unless the variable is set by then."""
    with Patches() as undo:
        undo.set_variable("TOKENIZERS_PARALLELISM", "false")
        yield
