"""Run a map's chunks on the engine."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from time import perf_counter

from stoker.engine.chunker import Chunker
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.options import Options
from stoker.engine.random import seeds
from stoker.engine.run import Run
from stoker.engine.task import Draw, RunKey
from stoker.errors import StokerError
from stoker.explain.report import Report
from stoker.explain.reporting import ReportingEngine
from stoker.explain.subject import Subject
from stoker.mapping.chunks import Backlog, Chunk, ChunkResult
from stoker.mapping.job import MapJob, MapSpec
from stoker.mapping.progress import ProgressBar
from stoker.mapping.sorting import Length, sorted_order
from stoker.system.limits import local_world_size, usable_workers

_AWAITED_UNITS = 1000
"""The fewest units in a chunk of coroutines, since only those of one chunk run at once."""
_ASSIGNED_CHUNKS = 256
"""Under ``seeding="worker"`` a map is cut into about this many equal chunks, whatever they take."""

_latest: Report | None = None


def latest_report() -> Report:
    """The report of the ``map`` or ``imap`` that ended last in this process, whether it succeeded or not."""
    if _latest is None:
        raise StokerError("No map has run in this process yet. Call stoker.map first.")
    return _latest


class MapRunner:
    """One call of ``map`` or ``imap``, which may run several jobs: one for each split, and one for sort keys."""

    def __init__(self, options: Options, label: str | None, *, progress: bool) -> None:
        self.options = options
        self.label = label or "Map"
        self.progress = progress
        self._engine = ReportingEngine()
        self._passes = 0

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
        return self._engine.report()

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
        return dataclasses.replace(options, workers=workers, threads_per_worker=threads), chunker

    def start_pass(
        self, job: MapJob, chunks: Iterator[Chunk], options: Options, delivery: Delivery, after: Run | None = None
    ) -> Run:
        """One pass over ``chunks``, on the workers of ``after`` if that is given."""
        origin = Origin(RunKey(self._passes, seeds.digest(job.roots)))
        self._passes += 1
        self._engine.announce(job, options, Subject(collected=True))
        with _serial_tokenizers():
            return self._engine.run(job, map(Draw, chunks), options, origin, delivery, after)

    def run(self, spec: MapSpec, job: MapJob, backlog: Backlog) -> Iterator[ChunkResult]:
        """Every chunk that this process finishes, as it does."""
        rows, order, began = spec.partition.rows, sorted_order(spec.partition, spec.lengths), perf_counter()
        options, chunker = self.fit(job, rows, spec.source.most_rows)
        first_workers = own_cores() if options.workers == "auto" else options.workers
        run: Run | None = None

        def chunks() -> Iterator[Chunk]:
            while True:
                workers = first_workers if run is None else run.pool.scheduler.roster.size
                if not (taken := backlog.take(chunker.size(left=backlog.left, workers=workers * backlog.ranks))):
                    return
                chunk = Chunk(taken.start, taken.stop, order(taken))
                chunk.payload = spec.source.payload(chunk)
                if options.seeding == "batch":
                    chunk.seconds = chunker.patience(len(chunk), perf_counter() - began)
                yield chunk

        label = self.label + (" (sort_by)" if isinstance(spec.call.function, Length) else "")
        with ProgressBar(label, rows, backlog.done, shown=self.progress) as bar:
            try:
                # Rows that are handed back after the last chunk went out, or that a dead rank had, need another pass.
                while backlog.done < rows:
                    delivery = Delivery(ordered=False, long_tasks=True, keeps_workers=True, partial=bool(backlog.done))
                    run = self.start_pass(job, chunks(), options, delivery, run)
                    for result in run:
                        backlog.settle(result)
                        chunker.observe(result.stop - result.start, result.seconds, perf_counter() - began)
                        bar.show(backlog.done)
                        yield result
                    for _ in backlog.wait():
                        bar.show(backlog.done)
                bar.show(backlog.done)
            finally:
                if run is not None:
                    run.close()


def own_cores() -> int:
    return max(1, usable_workers() // local_world_size())


@contextlib.contextmanager
def _serial_tokenizers() -> Iterator[None]:
    """``tokenizers`` prints a warning in the child of a fork unless the variable is set by then."""
    name = "TOKENIZERS_PARALLELISM"
    before, os.environ[name] = os.environ.get(name), "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before
