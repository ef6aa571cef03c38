"""Run a map's chunks on the engine."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator
from time import perf_counter

from stoker.engine.chunker import Chunker
from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.options import Options
from stoker.engine.random import seeds
from stoker.engine.run import Run
from stoker.engine.task import Draw, RunKey
from stoker.explain.report import Report
from stoker.explain.reporting import ReportingEngine
from stoker.explain.subject import Subject
from stoker.mapping.chunks import Agenda, Chunk, Done
from stoker.mapping.job import MapJob
from stoker.mapping.progress import Bar
from stoker.system.limits import local_world_size, usable_workers

_AWAITED_UNITS = 1000
_ASSIGNED_CHUNKS = 256

latest: Report | None = None
"""Of the map that ended last in this process."""


class Driver:
    """One call of ``map`` or ``imap``, which may run several jobs: one for each split, and one for sort keys."""

    def __init__(self, options: Options, label: str | None, *, progress: bool) -> None:
        self.options = options
        self.label = label or "Map"
        self.progress = progress
        self._engine = ReportingEngine()
        self._run: Run | None = None
        self._passes = 0

    @property
    def is_remote(self) -> bool:
        return self.options.executor == "ray" and self.options.workers != 0

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, *exception: object) -> None:
        global latest
        try:
            if self._engine.pid == os.getpid():
                latest = self.report()
        finally:
            self.close()

    def close(self) -> None:
        self._engine.close()

    def report(self) -> Report:
        return self._engine.report()

    def stream(
        self, job: MapJob, chunks: Iterator[Chunk], options: Options, *, ordered: bool, partial: bool = False
    ) -> Run:
        """One pass over ``chunks``, on the workers of the pass before unless ``dismiss`` came between."""
        origin = Origin(RunKey(self._passes, seeds.digest(job.roots)))
        delivery = Delivery(ordered, long_tasks=True, keeps_workers=True, partial=partial)
        self._passes += 1
        self._engine.announce(job, options, Subject(collected=True))
        with _serial_tokenizers():
            self._run = self._engine.run(job, map(Draw, chunks), options, origin, delivery, after=self._run)
        return self._run

    def dismiss(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def options_for(self, units: int | None) -> Options:
        """No more workers than there is work for, and the cores divided among them."""
        options, cores = self.options, own_cores()
        workers, threads = options.workers, options.threads_per_worker
        if units is not None and (units < cores and not self.is_remote if workers == "auto" else units < workers):
            workers = units
        if threads == "auto" and workers not in ("auto", 0) and not self.is_remote:
            threads = max(1, cores // int(workers))
        return dataclasses.replace(options, workers=workers, threads_per_worker=threads)

    def chunker(self, job: MapJob, units: int | None, most: int, longest: float = math.inf) -> Chunker:
        options = self.options
        if options.seeding == "worker":  # Which worker gets which rows then decides the result.
            fixed = min(most, max(1, (units or 0) // _ASSIGNED_CHUNKS))
            return Chunker(job.unit, least=fixed, most=fixed)
        least = 1
        if job.call.is_async:
            workers = own_cores() if options.workers == "auto" else max(1, options.workers)
            least = _AWAITED_UNITS if units is None else min(_AWAITED_UNITS, -(-units // workers))
        return Chunker(job.unit, least=least, most=most, longest=min(longest, (options.timeout or math.inf) / 8))

    def run(
        self, job: MapJob, agenda: Agenda, cut: Callable[[range], Chunk], most: int = 1 << 40, note: str = ""
    ) -> Iterator[Done]:
        """Every chunk that this process finishes, as it does. ``most`` bounds the units of a chunk."""
        grain = agenda.grain
        options, chunker = self.options_for(grain.units), self.chunker(job, grain.units, most)
        job.has_ranks = options.workers not in (0, 1)
        began = perf_counter()

        def chunks() -> Iterator[Chunk]:
            while taken := agenda.take(chunker.size(left=agenda.left, workers=self._workers(options) * agenda.ranks)):
                chunk = cut(taken)
                if options.seeding == "batch":
                    chunk.seconds = chunker.patience(len(chunk), perf_counter() - began)
                yield chunk

        with Bar(self.label + note, grain.rows, agenda.done, shown=self.progress) as bar:
            try:
                # Rows that are handed back after the last chunk went out, or that a dead rank had, need another pass.
                while agenda.done < grain.rows:
                    for done in self.stream(job, chunks(), options, ordered=False, partial=bool(agenda.done)):
                        agenda.settle(done)
                        chunker.observe(done.stop - done.start, done.seconds, perf_counter() - began)
                        bar.show(agenda.done)
                        yield done
                    for _ in agenda.wait():
                        bar.show(agenda.done)
                bar.show(agenda.done)
            finally:
                self.dismiss()

    def _workers(self, options: Options) -> int:
        if self._run is not None:
            return self._run.pool.scheduler.roster.size
        return own_cores() if options.workers == "auto" else options.workers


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
