"""A torch ``DataLoader`` over a ``stoker.stream``, which splits itself over ranks and workers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, default_collate, default_convert

from stoker.common import torch_internals as internals
from stoker.engine.dispatcher import Delivery
from stoker.engine.job import WorkerInfo
from stoker.engine.options import Options
from stoker.integrations import accelerate, lightning, transformers
from stoker.loader import ranks, state
from stoker.loader.holder import session_of
from stoker.loader.state import State
from stoker.loader.streaming import start, states
from stoker.loader.streaming.batches import StreamBatches
from stoker.loader.streaming.order import Batching
from stoker.streams.description import Stream
from stoker.streams.jobs import Assembly
from stoker.streams.pipeline import Pipeline
from stoker.torch import collate, prepared, transfers
from stoker.torch.iterator import TorchBatches
from stoker.torch.session import TorchSession

_SEED = 0
"""Ranks are often seeded apart, and must agree on the order, so ``shuffle(seed)`` alone chooses it."""


class _Batches(StreamBatches, TorchBatches):
    count: Callable[[], int]

    def __len__(self) -> int:
        return self.count()


def _pipeline(loader: DataLoader[Any]) -> Pipeline:
    stream: Stream = accelerate.unsharded(loader.dataset)
    return stream.pipeline


def batch_count(loader: DataLoader[Any]) -> int:
    return start.batch_count(_pipeline(loader), _batching(loader))


def _batching(loader: DataLoader[Any]) -> Batching:
    shard = ranks.Shard(*(accelerate.rank_for(loader) or ranks.current()))
    return Batching(loader.batch_size, shard, loader.drop_last, pad=True)


def unstarted(loader: DataLoader[Any]) -> State:
    asked = getattr(loader.num_workers, "options", Options()).lanes
    return states.unstarted(_SEED, start.lane_count(session_of(loader, TorchSession), asked, ranks.current().world))


def state_dict(loader: DataLoader[Any]) -> dict[str, Any]:
    """The drop-in's, for a loader of another class."""
    saved = session_of(loader, TorchSession).state(lightning.view_of(loader)) or unstarted(loader)
    return state.encode(dataclasses.replace(saved, identity=states.identity(_pipeline(loader))))


def load_state_dict(loader: DataLoader[Any], state_dict: Mapping[str, Any]) -> None:
    session_of(loader, TorchSession).load(state.decode(state_dict, states.identity(_pipeline(loader))))


def iterate(loader: DataLoader[Any], options: Options) -> Iterator[Any]:
    if (wrapper := accelerate.wrapper_of(loader)) is None:
        return lightning.iterate(loader, lambda: _start(loader, _request(loader, options)))
    original = transformers.original_of(loader)
    owner = loader if original is None else original
    session, request = session_of(owner, TorchSession), _request(loader, options)
    if original is not None and session.pending is not None:
        wrapper.skip_batches = 0  # The state is past them already.
    prepared.warn_if_uneven(request)
    if (served := accelerate.ranks_served(wrapper)) > 1:
        prepared.check_dispatching(wrapper, request, served)
        if session.saved_lanes is None:
            lanes = start.lane_count(session, options.lanes, served)
            request = dataclasses.replace(request, options=options.but(lanes=lanes))
    number = session.accelerate_epoch(wrapper.iteration) if session.saved_lanes is None else None
    return prepared.batches(wrapper, session, lambda: _start(owner, request, number))


def _request(loader: DataLoader[Any], options: Options) -> start.Request:
    persistent, pipeline = loader.persistent_workers and options.workers != 0, _pipeline(loader)
    transfer = transfers.transfer_for(loader)
    delivery = Delivery(True, loader.prefetch_factor or 2, transfer=transfer, keeps_workers=persistent)
    on_start = functools.partial(_start_worker, loader.worker_init_fn)
    return start.Request(pipeline, _batching(loader), _assembly(loader, pipeline), options, delivery, on_start)


def _start(loader: DataLoader[Any], request: start.Request, number: int | None = None) -> StreamBatches:
    """Without an epoch's ``number``, the loader goes on from its state."""
    session, persistent = session_of(loader, TorchSession), request.delivery.keeps_workers
    kept = session.kept(internals.kept_iterator(loader) if persistent else None)
    last = session.state()
    if number is None:
        number = 0 if last is None else last.epoch + (last.finished or session.pending is None)
    batches = kept if isinstance(kept, _Batches) else _Batches()
    batches.count = functools.partial(start.batch_count, request.pipeline, request.batching)
    start.start(session, batches, request, _SEED if last is None else last.order["seed"], number)
    if persistent:
        internals.keep_iterator(loader, batches)
    return batches


def _assembly(loader: DataLoader[Any], pipeline: Pipeline) -> Assembly:
    function, batched = loader.collate_fn, loader.batch_size is not None
    if function not in (default_collate, default_convert) or not collate.is_stock(internals.collate_map):
        return Assembly(function, batched, by_user=True)
    if pipeline.makes_batches:
        return Assembly(default_convert, batched=False)
    return Assembly(function, batched)


def _start_worker(init: Callable[[int], None] | None, worker: WorkerInfo) -> None:
    if worker.kind == "process":
        internals.set_worker_info(worker.index, worker.workers, worker.seed + worker.index, None)
        internals.collate_map.update(collate.faster_entries(internals.collate_map, as_worker=True))
    if init is not None and worker.kind != "inline":
        init(worker.index)
