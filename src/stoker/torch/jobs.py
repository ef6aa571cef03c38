"""What a torch ``DataLoader``'s workers run."""

from __future__ import annotations

import contextlib
import operator
import os
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    IterDataPipe,
    MapDataPipe,
    Subset,
    default_collate,
    default_convert,
    graph_settings,
)

from stoker.common import torch_internals as internals
from stoker.engine.job import Code, Description, Job, WorkerInfo
from stoker.engine.task import RunKey
from stoker.engine.worker.step import EndOfStream, NothingLeft, Step
from stoker.integrations import datasets
from stoker.loader import iterables, ranks, sources
from stoker.loader.jobs import SourceJob, is_plain_data
from stoker.sources.base import Source, makes_batches
from stoker.torch import arrow_rows, collate, gathering, memmaps
from stoker.vision import slots
from stoker.vision.job import ReplacingJob

Init = Callable[[int], None] | None


def job_for(loader: DataLoader[Any], *, with_workers: bool, replaces: bool, init: Init = None) -> Job:
    """``init`` is for a job without workers that is to be started as if it had one."""
    init = loader.worker_init_fn if with_workers else init
    source: Any = loader.dataset
    subsets: list[Any] = []
    while type(source) is Subset:
        source, subsets = source.dataset, [*subsets, source.indices]
    stock = loader.collate_fn is default_collate and collate.is_stock(internals.collate_map)
    if makes_batches(source) and stock and loader.batch_sampler is not None:
        job: _TorchJob = _SourceJob(loader, init, source, subsets, with_workers=with_workers)
    else:
        kind = _IterableJob if isinstance(loader.dataset, IterableDataset) else _IndexedJob
        job = kind(loader, init, with_workers=with_workers)
    job.replaces = replaces
    return job


class _TorchJob(ReplacingJob):
    def __init__(self, loader: DataLoader[Any], init: Init, *, with_workers: bool) -> None:
        self.dataset: Any = loader.dataset
        self.collate_fn: Callable[[Any], Any] = loader.collate_fn
        self.worker_init_fn = init
        self._batched = loader.batch_sampler is not None
        self._with_workers = with_workers
        self._shard = ranks.current()
        self._collate = self.collate_fn

    def _describe(self, code: Code, *, portable: bool = False) -> None:
        """torch refuses to change the other attributes that a job reads, once the loader is made."""
        has_init = self.worker_init_fn is not None
        contents = (id(self.dataset), id(self.collate_fn), id(self.worker_init_fn))
        stateful = sources.has_state(self.dataset)
        self.description = Description(
            Code.USER if has_init else code, False, stateful, has_init, self._batched, contents, portable
        )

    def user_objects(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "collate_fn": self.collate_fn}

    def seed_worker(self, worker: WorkerInfo) -> None:
        internals.seed_like_a_worker(worker.seed, worker.index)
        # Inline, the devices' generators are the trainer's. Visiting hidden ones would delay the first batch.
        if worker.kind == "process" and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            torch.manual_seed(worker.seed + worker.index)

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        in_process = worker.kind == "process"
        if in_process:
            internals.set_worker_info(worker.index, worker.workers, worker.seed + worker.index, self.dataset)
        if isinstance(self.dataset, (IterDataPipe, MapDataPipe)):
            rank, world = self._shard
            graph_settings.apply_sharding(self.dataset, max(1, worker.workers) * world, worker.index * world + rank)
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker.index)
        faster = collate.faster_entries(internals.collate_map, as_worker=self._with_workers)
        if in_process:
            internals.collate_map.update(faster)  # This way a user's collate_fn that calls torch's gains too.
            memmaps.speed_up_row_lists(into_arena=not self._batched)
        if self.collate_fn is default_collate:
            self._collate = collate.default_with(
                internals.collate_map if in_process else internals.collate_map | faster
            )


class _IndexedJob(_TorchJob):
    """With ``batch_size=None`` a task's indices are a list of one."""

    may_share_generators = True

    def __init__(self, loader: DataLoader[Any], init: Init, *, with_workers: bool) -> None:
        super().__init__(loader, init, with_workers=with_workers)
        stock = self.collate_fn in (default_collate, default_convert) and collate.is_stock(internals.collate_map)
        self._stacks = stock and self._batched and self.collate_fn is default_collate
        stock = stock and self.worker_init_fn is None
        self._gathers = stock and gathering.gather_for(self.dataset) is not None
        self._gather: gathering.Gather | None = None
        pure = (self._gathers and not gathering.has_hooks(self.dataset)) or (
            stock and is_plain_data(self.dataset, (torch.Tensor,))
        )
        self._describe(Code.BUILT_IN if pure else Code.USER, portable=stock and self._stacks)

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        self._gather = gathering.gather_for(self.dataset) if self._gathers and self._stacks else None
        self._is_table = self._stacks and self.worker_init_fn is None and datasets.is_table(self.dataset)
        self._places_samples = self._stacks and worker.kind == "process"
        # Python calls its own functions faster without a built-in in between.
        own = vars(type(self.dataset)).get("__getitem__")
        self._read = types.MethodType(own if type(own) is types.FunctionType else operator.getitem, self.dataset)

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        sources.load_indexed_state(self.dataset, state)

    def save(self) -> Any:
        return sources.indexed_state(self.dataset) if self.description.stateful else None

    def load(self, indices: Any, step: Step) -> Any:
        dataset = self.dataset
        rows = self._gather and gathering.rows_of(indices)
        if rows is not None and not step.excluded and (batch := self._gather(rows)) is not None:  # type: ignore[misc]
            step.samples += len(indices)
            return batch
        if self._is_table and type(indices) is list and not step.skipping and arrow_rows.reads_batches(dataset):
            return arrow_rows.read_batch(dataset, indices, step, self._collate)
        if self._batched and getattr(dataset, "__getitems__", None):
            return step.collate(self._collate, step.read_many(dataset.__getitems__, indices))
        if self._places_samples and type(indices) is list and "" in self.steps().values():
            return slots.current.load(dataset, self._collate, indices, step)
        samples = step.read_each(self._read, indices)
        return step.collate(self._collate, samples if self._batched else samples[0])


class _SourceJob(_TorchJob):
    """A built-in source, alone or under ``random_split``, makes the batch that the default collate would."""

    def __init__(
        self, loader: DataLoader[Any], init: Init, source: Source, subsets: list[Any], *, with_workers: bool
    ) -> None:
        super().__init__(loader, init, with_workers=with_workers)
        self._inner = SourceJob(source)
        self._subsets = subsets
        self._describe(self._inner.description.code)

    def start(self, worker: WorkerInfo) -> None:
        super().start(worker)
        self._inner.start(worker)

    def load(self, indices: Any, step: Step) -> Any:
        for subset in self._subsets:
            indices = [subset[index] for index in indices]
        return self._inner.source.as_torch(self._inner.run(indices, step))


class _IterableJob(iterables.ReadingJob, _TorchJob):
    """``progress`` counts batches, since a replay must collate too: that may draw random numbers."""

    def __init__(self, loader: DataLoader[Any], init: Init, *, with_workers: bool) -> None:
        super().__init__(loader, init, with_workers=with_workers)
        self._batch_size = loader.batch_size or 1
        self._drop_last = loader.drop_last
        self._describe(Code.USER)
        self._will_read(iterables.Traits(self.dataset, self._batch_size, self._shard.rank))

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        if isinstance(self.dataset, IterDataPipe):
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(key.extra))
        self.progress = 0
        super().begin(key, state, resuming=resuming)

    def catch_up(self, step: Step) -> None:
        assert self._reader is not None
        self.progress = -(-self._reader.catch_up(step) // self._batch_size)

    def replay(self, progress: int, step: Step) -> None:
        assert self._reader is not None
        try:
            while self.progress < progress:
                with contextlib.suppress(Exception, NothingLeft):  # The consumer met those the first time.
                    self.run(None, step)
        except EndOfStream:
            raise iterables.too_short(self._reader.count) from None

    def load(self, indices: None, step: Step) -> Any:
        assert self._reader is not None
        self.progress += 1
        samples = self._reader.read(self._batch_size, step)
        if not samples or (self._drop_last and len(samples) < self._batch_size):
            self.progress -= self._reader.ended
            raise EndOfStream if self._reader.ended else NothingLeft
        return step.collate(self._collate, samples if self._batched else samples[0])
