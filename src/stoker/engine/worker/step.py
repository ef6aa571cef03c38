"""The services that a job uses during one task: reading samples so that they can be named, skipped and cancelled."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePath
from time import perf_counter
from typing import Any

from stoker.common.text import short
from stoker.engine.random import generators, seeds
from stoker.engine.task import Skipped
from stoker.engine.worker.mismatch import find_mismatch, find_unsupported
from stoker.errors import add_note
from stoker.transport.board import CANCELLED, NO_SAMPLE, SAMPLE, Cells
from stoker.workers import gpus


class Interruption(BaseException):
    """Ends a task without a batch. No ``except Exception`` in a job catches it."""


class Cancelled(Interruption):
    pass


class EndOfStream(Interruption):
    pass


class NothingLeft(Interruption):
    """Every sample was skipped."""


class Step:
    __slots__ = (
        "_cells",
        "batch",
        "careful",
        "excluded",
        "fetched_at",
        "fills",
        "is_hurried",
        "may_reread",
        "names",
        "samples",
        "seed",
        "skipped",
        "skipping",
        "slowest_position",
        "slowest_seconds",
        "stages",
        "ticket",
    )

    def __init__(
        self, cells: Cells, ticket: int, skipping: bool, seed: Callable[[Any], None] | None, fills: bool = False
    ) -> None:
        self._cells = cells
        self.ticket = ticket
        self.skipping = skipping
        self.fills = fills
        """Whether a batch must keep its size when samples are skipped."""
        self.seed = seed
        """Seeds the global generators for given indices. None where they are not the engine's to seed."""
        self.batch: tuple[seeds.Roots, int, int] = ((0,), 0, 0)
        """The roots, the epoch and the number of the batch."""
        self.may_reread = False
        """Whether reading a sample twice leaves later batches as they would have been."""
        self.is_hurried = False
        """True if samples are too quick to be worth timing, and nobody could cancel the task or outlive it."""
        self.careful = False
        self.excluded: dict[int, str] = {}
        self.names: Sequence[Any] = ()
        """The indices of the samples that were read and not skipped."""
        self.skipped: list[Skipped] = []
        self.samples = 0
        self.fetched_at = 0.0
        self.slowest_seconds = 0.0
        self.slowest_position = NO_SAMPLE
        self.stages: dict[str, float] | None = None
        """Seconds by stage, for the report."""

    def private_seed(self, indices: Any) -> int:
        """For a generator of the task's own. It is the same under every executor and at every worker count."""
        return seeds.digest("private", seeds.batch_seeds(*self.batch, indices)[0])

    def check_cancelled(self) -> None:
        if self._cells[CANCELLED] >= self.ticket:
            raise Cancelled

    def read_each(self, read: Callable[[Any], Any], indices: Iterable[Any]) -> list[Any]:
        if self.is_hurried and type(indices) is list:
            return self._read_untimed(read, indices)
        cells, ticket, excluded = self._cells, self.ticket, self.excluded
        samples: list[Any] = []
        names: list[Any] = []
        skipped, slowest, last = len(self.skipped), self.slowest_seconds, perf_counter()
        for position, index in enumerate(indices):
            if cells[CANCELLED] >= ticket:
                raise Cancelled
            if excluded and position in excluded:
                self.skipped.append(Skipped(short(index), excluded[position]))
                continue
            cells[SAMPLE] = position
            try:
                samples.append(read(index))
                names.append(index)
            except Exception as error:
                self.fail_sample(index, error)
            now = perf_counter()
            if now - last > slowest:
                slowest, self.slowest_position = now - last, position
            last = now
        cells[SAMPLE] = NO_SAMPLE
        self.names, self.slowest_seconds = names, slowest
        self.samples += len(samples)
        if missing := len(self.skipped) - skipped:
            if not samples:
                raise NothingLeft
            if self.fills:
                samples += map(_copy, itertools.islice(itertools.cycle(samples[:]), missing))
                names += itertools.islice(itertools.cycle(names[:]), missing)
        return samples

    def _read_untimed(self, read: Callable[[Any], Any], indices: list[Any]) -> list[Any]:
        samples: list[Any] = []
        try:
            for index in indices:
                samples.append(read(index))
        except Exception as error:
            self.fail_sample(index, error)
        self.names = indices
        self.samples += len(samples)
        return samples

    def read_many(self, read: Callable[[Any], Any], indices: Any) -> Any:
        """One call for the whole batch. Only a failure makes it ask for the samples one by one."""
        divisible = isinstance(indices, Iterable)  # A batch sampler may yield slices.
        if divisible and (self.excluded or (self.careful and self.may_reread)):
            indices = self._readable(read, indices)
        try:
            samples = read(indices)
        except Exception as error:
            if not divisible:
                self.fail_sample(indices, error)
                raise NothingLeft from None
            if not self.skipping:
                add_note(error, f"It was loading {self._culprit(read, indices, error)}.")
                raise
            indices = self._readable(read, indices)
            try:
                samples = read(indices)
            except Exception as again:
                add_note(again, f"It was loading the batch of samples {short(indices)}, each of which loads alone.")
                raise
        self.names = indices
        self.samples += len(indices) if hasattr(indices, "__len__") else 1
        return samples

    def _readable(self, read: Callable[[Any], Any], indices: Any) -> list[Any]:
        counted = self.samples
        self.read_each(lambda index: read([index]), indices)
        self.samples, self.excluded = counted, {}
        if self.seed is not None and self.may_reread:
            self.seed(indices)
        return list(self.names)

    def _culprit(self, read: Callable[[Any], Any], indices: Any, error: Exception) -> str:
        if isinstance(indices, list) and len(indices) == 1:
            return f"sample {short(indices[0])}"
        for index in indices if self.may_reread else ():
            self.check_cancelled()
            try:
                read([index])
            except Exception as again:
                if type(again) is type(error):
                    return f"sample {short(index)}"
        return f"the batch of samples {short(indices)}"

    def now_reading(self, position: int) -> None:
        self.check_cancelled()
        self._cells[SAMPLE] = position

    def fail_sample(self, index: Any, error: Exception) -> None:
        """Record the sample as skipped, or raise ``error`` with its name."""
        if not self.skipping:
            add_note(error, f"It was loading sample {short(index)}.")
            raise error
        cure = " (Workers see no GPU unless worker_gpus=True.)" if gpus.was_missed(error) else ""
        text, path = f"{type(error).__name__}: {error}"[:500], _file_of(error)
        named = f" (reading {path})" if path and os.path.basename(path) not in text else ""
        self.skipped.append(Skipped(short(index), text + named + cure))

    def collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        self.fetched_at, self._cells[SAMPLE] = perf_counter(), NO_SAMPLE
        try:
            return collate(samples)
        except Exception as error:
            names = list(self.names) if isinstance(self.names, Iterable) else [self.names]
            add_note(error, f"It was collating samples {short(names)}.")
            if mismatch := find_unsupported(samples, names, error) or find_mismatch(samples, names):
                _extend_message(error, mismatch)
            raise

    @contextlib.contextmanager
    def seeded_apart(self, indices: Any) -> Iterator[None]:
        """Draw from the batch's own seeds, and leave the generators as the stream had them."""
        if self.seed is None:
            yield
        else:
            with generators.globals_preserved():
                self.seed(indices)
                yield


def _copy(sample: Any) -> Any:
    """A collate function may change the samples that it gets."""
    try:
        return copy.deepcopy(sample)
    except Exception:
        return sample


def _file_of(error: Exception) -> str | None:
    """The file that the failing code was at: the outermost of its variables that holds the path of one."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in list(frame.f_locals.values()):
            if (type(value) is str and len(value) < 4096) or isinstance(value, PurePath):
                with contextlib.suppress(ValueError):
                    if os.path.isfile(value):
                        return str(value)
    return None


def _extend_message(error: Exception, text: str) -> None:
    if type(error) in (RuntimeError, ValueError, TypeError) and len(error.args) == 1:
        error.args = (f"{error.args[0]}\n{text}",)
    else:
        add_note(error, text)
