"""What ``Loader``'s workers run."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stoker.engine.job import Code, Description, WorkerInfo
from stoker.engine.task import RunKey
from stoker.engine.worker.step import EndOfStream, NothingLeft, Step
from stoker.loader import iterables, ranks, sources
from stoker.loader.collate import collate as default_collate
from stoker.loader.ranks import Shard
from stoker.sources.base import Foreseen, Source, makes_batches
from stoker.sources.batch_transforms import TransformsBatches
from stoker.transport import arena
from stoker.vision.job import ReplacingJob

_PLAIN_DEPTH = 4


def is_plain_data(source: Any, leaves: tuple[type, ...] = ()) -> bool:
    """Whether reading ``source`` runs no code of the user's. Of a list, the ends stand for the rest."""
    if type(source) in (np.ndarray, np.memmap):
        return not source.dtype.hasobject
    if type(source) in (list, tuple):
        return all(_is_plain(each, leaves, _PLAIN_DEPTH) for each in (*source[:4], *source[-4:]))
    return type(source) is range or type(source) in leaves


def _is_plain(value: Any, leaves: tuple[type, ...], depth: int) -> bool:
    if type(value) in (list, tuple, dict):
        parts = value.values() if type(value) is dict else value[:64]
        return depth > 0 and all(_is_plain(part, leaves, depth - 1) for part in parts)
    return type(value) in (bool, int, float, str, bytes, np.ndarray, *leaves) or isinstance(value, np.generic)


class _LoaderJob(ReplacingJob):
    def __init__(
        self,
        source: Any,
        transform: Callable[[Any], Any] | None,
        collate: Callable[[Any], Any] | None,
        *,
        batched: bool,
    ) -> None:
        self.source = source
        self.transform = transform
        self.collate = collate
        self.batched = batched
        self.runs_user_steps = transform is not None or collate is not None

    def _describe(self, code: Code, *settings: Any, streaming: bool = False) -> None:
        contents = (*map(id, self.user_objects().values()), *settings)
        stateful, portable = sources.has_state(self.source), self.batched and self.collate is None and not streaming
        self.description = Description(code, streaming, stateful, False, self.batched, contents, portable)

    def user_objects(self) -> dict[str, Any]:
        return {"source": self.source, "transform": self.transform, "collate": self.collate}

    def _assemble(self, samples: list[Any], step: Step) -> Any:
        if self.batched:
            return step.collate(self.collate or default_collate, samples)
        return samples[0] if self.collate is None else step.collate(self.collate, samples[0])

    def _transformed(self, samples: list[Any], step: Step) -> list[Any]:
        if self.transform is None:
            return samples
        transform, step.samples = self.transform, step.samples - len(samples)
        remaining = iter(samples)
        return step.read_each(lambda _: transform(next(remaining)), step.names)


class IndexedJob(_LoaderJob):
    def __init__(self, *arguments: Any, batched: bool) -> None:
        super().__init__(*arguments, batched=batched)
        pure = not self.runs_user_steps and is_plain_data(self.source)
        self._describe(Code.BUILT_IN if pure else Code.USER, len(self.source))
        self._gathers = pure and batched and isinstance(self.source, np.ndarray) and self.source.dtype.kind not in "US"

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        iterables.set_epoch(self.source, key.extra)
        sources.load_indexed_state(self.source, state)

    def save(self) -> Any:
        return sources.indexed_state(self.source)

    def load(self, indices: list[int], step: Step) -> Any:
        if self._gathers:
            return self._gather(indices, step)
        if type(indices) is Foreseen:
            self.source.expect(indices.upcoming)
        # A built-in source's is for torch's loader, and may give tensors.
        is_for_torch = makes_batches(self.source) and not isinstance(self.source, TransformsBatches)
        many = self.batched and getattr(self.source, "__getitems__", None) and not is_for_torch
        if many and not step.excluded:
            samples = step.read_many(self.source.__getitems__, indices)
            if not isinstance(samples, list) and not self.runs_user_steps:
                return samples  # It has made the batch itself.
            if self.transform is not None and isinstance(samples, (Mapping, tuple)):
                raise TypeError(
                    f"transform takes one sample, but the source's __getitems__ returned a {type(samples).__name__} "
                    "in place of a list of samples. Return a list, or pass the function as collate=."
                )
            return self._assemble(self._transformed(samples, step), step)
        read: Callable[[Any], Any] = functools.partial(operator.getitem, self.source)
        if (transform := self.transform) is not None:
            return self._assemble(step.read_each(lambda index: transform(read(index)), indices), step)
        return self._assemble(step.read_each(read, indices), step)

    def _gather(self, indices: list[int], step: Step) -> Any:
        source = np.asarray(self.source)
        step.samples += len(indices)
        if not source.flags.c_contiguous:
            return np.ascontiguousarray(source[indices])  # np.take would copy the whole source first.
        batch = arena.empty((len(indices), *source.shape[1:]), source.dtype)
        # The order gives only valid indices, and the default mode would gather into a buffer first.
        return np.take(source, indices, axis=0, out=batch, mode="clip")


class SparseJob(IndexedJob):
    """For a source in which None marks a gap. A batch of only gaps is not delivered, unless ranks must keep step."""

    def __init__(self, *arguments: Any, batched: bool, keeps_step: bool) -> None:
        super().__init__(*arguments, batched=batched)
        self._keeps_step = keeps_step
        self._describe(self.description.code, len(self.source), keeps_step)

    def load(self, indices: list[int], step: Step) -> Any:
        samples = self._present(indices, step)
        if not samples and self._keeps_step:
            samples = self._stand_in(indices[-1], step)
        if not samples:
            raise NothingLeft
        step.excluded = {}  # They are positions among the indices, and have been left out.
        return self._assemble(self._transformed(samples, step), step)

    def _present(self, indices: list[int], step: Step) -> list[Any]:
        samples = step.read_each(functools.partial(operator.getitem, self.source), indices)
        step.names = [name for name, sample in zip(step.names, samples, strict=True) if sample is not None]
        return [sample for sample in samples if sample is not None]

    def _stand_in(self, last: int, step: Step) -> list[Any]:
        """The next element that there is. Where there is none, no rank has a batch."""
        length, step.excluded = len(self.source), {}
        for distance in range(1, length):
            if samples := self._present([(last + distance) % length], step):
                return samples
        return []


class SourceJob(ReplacingJob):
    """A built-in source, which makes each batch itself."""

    def __init__(self, source: Source) -> None:
        self.source = source
        code = Code.USER if source.runs_user_code else Code.NATIVE
        self.description = Description(code, contents=(id(source), len(source)))
        self._cores = 1
        source.prepare()

    def user_objects(self) -> dict[str, Any]:
        return {"source": self.source}

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        self._cores = worker.cores

    def load(self, indices: Any, step: Step) -> Any:
        return self.source.load(indices, step, self._cores)


class IterableJob(iterables.ReadingJob, _LoaderJob):
    """Every rank reads the whole iterable and keeps its part of each step."""

    def __init__(self, *arguments: Any, batch_size: int | None, shard: Shard, drop_last: bool, pad: bool) -> None:
        super().__init__(*arguments, batched=batch_size is not None)
        self._wanted = (batch_size or 1) * shard.world
        self._shard = shard
        self._drop_last = drop_last
        self._pad = pad
        self._shares_draws = False
        """True if the transform's draws move the generators that the iterable draws from, so a replay must run it."""
        self._describe(Code.USER, batch_size, shard, drop_last, pad, streaming=True)
        self._will_read(iterables.Traits(self.source, batch_size or 1, ranks.current().rank if shard.world == 1 else 0))

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        self._shares_draws = self.runs_user_steps and not worker.seeded and worker.kind != "thread"

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        iterables.set_epoch(self.source, key.extra)
        super().begin(key, state, resuming=resuming)

    def catch_up(self, step: Step) -> None:
        assert self._reader is not None
        self._reader.catch_up(step)

    def save(self) -> Any:
        if self._reader is not None:
            self.progress = self._reader.count
        return super().save()

    def replay(self, progress: int, step: Step) -> None:
        assert self._reader is not None
        while self._shares_draws and self._reader.count + self._wanted <= progress and not self._reader.ended:
            with contextlib.suppress(Exception, NothingLeft, EndOfStream):  # The consumer met those the first time.
                self.run(None, step)
        self._reader.pass_over(progress, step)

    def load(self, indices: None, step: Step) -> Any:
        assert self._reader is not None
        samples = self._reader.read(self._wanted, step)
        if not samples or (self._drop_last and len(samples) < self._wanted):
            raise EndOfStream if self._reader.ended else NothingLeft
        names, part = step.names, self._shard.part(len(samples))
        # Single samples of the other ranks stand in if this one has none left.
        stand_ins = [range(at, at + 1) for at in range(len(samples)) if at not in part] if self._pad else []
        for chosen in filter(None, (part, *stand_ins)):
            step.names = names[chosen.start : chosen.stop]
            try:
                return self._finish(samples[chosen.start : chosen.stop], step)
            except NothingLeft:
                continue
        raise NothingLeft

    def _finish(self, samples: list[Any], step: Step) -> Any:
        if not self.runs_user_steps:
            return self._assemble(samples, step)
        # The iterable may draw from the global generators too, and must be the same on every rank.
        with step.seeded_apart(step.names):
            return self._assemble(self._transformed(samples, step), step)
