"""A torch ``DataLoader`` over a ``stoker.stream``, which splits itself over ranks and workers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, default_collate, default_convert

from stoker.common import torch_internals as internals
from stoker.engine.dispatcher import Delivery
from stoker.engine.job import WorkerInfo
from stoker.engine.options import Options
from stoker.loader import ranks
from stoker.loader.session import Session
from stoker.loader.state import State
from stoker.loader.streaming import start, states
from stoker.loader.streaming.batches import StreamBatches
from stoker.loader.streaming.order import Batching
from stoker.streams.description import Stream
from stoker.streams.jobs import Assembly
from stoker.torch import collate, pinning
from stoker.torch.iterator import TorchBatches

_SEED = 0
"""Ranks are often seeded apart, and must agree on the order, so ``shuffle(seed)`` alone chooses it."""


class _Batches(StreamBatches, TorchBatches):
    pass


def stream_of(loader: Any) -> Stream | None:
    dataset = getattr(loader, "dataset", None)
    return dataset if isinstance(dataset, Stream) else None


def batch_count(loader: DataLoader[Any], stream: Stream) -> int:
    return start.batch_count(stream.pipeline, _batching(loader))


def _batching(loader: DataLoader[Any]) -> Batching:
    return Batching(loader.batch_size, ranks.current(), loader.drop_last, pad=True)


def unstarted(session: Session, options: Options) -> State:
    return states.unstarted(_SEED, start.lane_count(session, options.lanes, ranks.current().world))


def iterate(loader: DataLoader[Any], stream: Stream, session: Session, options: Options) -> StreamBatches:
    persistent = loader.persistent_workers and options.workers != 0
    kept = session.kept(internals.kept_iterator(loader) if persistent else None)
    delivery = Delivery(True, loader.prefetch_factor or 2, finish=pinning.pinner_for(loader), keeps_workers=persistent)
    on_start = functools.partial(_start_worker, loader.worker_init_fn)
    request = start.Request(stream.pipeline, _batching(loader), _assembly(loader, stream), options, delivery, on_start)
    saved, last = session.pending, session.state()
    number = 0 if last is None else last.epoch + (last.finished or saved is None)
    seed = _SEED if last is None else last.order["seed"]
    batches = start.start(session, kept if isinstance(kept, _Batches) else _Batches(), request, seed, number)
    if persistent:
        internals.keep_iterator(loader, batches)
    return batches


def _assembly(loader: DataLoader[Any], stream: Stream) -> Assembly:
    function, batched = loader.collate_fn, loader.batch_size is not None
    if function not in (default_collate, default_convert) or not collate.is_stock(internals.collate_map):
        return Assembly(function, batched, by_user=True)
    if stream.pipeline.makes_batches:
        return Assembly(default_convert, batched=False)
    return Assembly(function, batched)


def _start_worker(init: Callable[[int], None] | None, worker: WorkerInfo) -> None:
    if worker.kind == "process":
        internals.set_worker_info(worker.index, worker.workers, worker.seed + worker.index, None)
        internals.collate_map.update(collate.faster_entries(internals.collate_map, as_worker=True))
    if init is not None and worker.kind != "inline":
        init(worker.index)
