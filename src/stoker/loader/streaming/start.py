"""Start an epoch of a stream, for any front door."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from stoker.engine.dispatcher import Delivery
from stoker.engine.engine import Origin
from stoker.engine.options import Options
from stoker.engine.task import RunKey
from stoker.errors import warn
from stoker.loader.session import Session
from stoker.loader.streaming.batches import StreamBatches
from stoker.loader.streaming.order import Batching, StreamOrder
from stoker.loader.streaming.report import report_of
from stoker.streams.epoch import Epoch, Runtime, Setting, Start, check_seeding
from stoker.streams.inline import known_length
from stoker.streams.jobs import Assembly, BatchJob, OnStart
from stoker.streams.pipeline import Pipeline

_LANES = 8


@dataclass(frozen=True)
class Request:
    pipeline: Pipeline
    batching: Batching
    assembly: Assembly
    options: Options
    delivery: Delivery
    on_start: OnStart = None


def batch_count(pipeline: Pipeline, batching: Batching) -> int:
    if (length := known_length(pipeline)) is None:
        raise TypeError(
            "The loader has no length, as its stream's rows are not counted. repeat().take(n) gives it one."
        )
    return batching.steps(length).count()


def lane_count(session: Session, asked: int | None, world: int) -> int:
    return int(asked or session.saved_lanes or math.lcm(_LANES, world))


def start(session: Session, batches: StreamBatches, request: Request, seed: int, number: int) -> StreamBatches:
    """``batches`` is new, or from ``session.kept``. ``number`` is the epoch's."""
    pipeline, shard, saved = request.pipeline, request.batching.shard, session.pending
    _check(request)
    lanes, origin = lane_count(session, request.options.lanes, shard.world), Start()
    if saved is not None and not saved.finished:
        if request.options.lanes not in (None, saved.order["lanes"]):
            warn(f"This state has lanes={saved.order['lanes']}, which its epoch keeps in place of {lanes}.")
        lanes = saved.order["lanes"]
        cursors = {int(lane): each for lane, each in saved.order["cursors"].items()}
        origin = Start(saved.order["done"], cursors, saved.order["holes"])
    if (readers := shard.world // math.gcd(lanes, shard.world)) > 1:
        warn(
            f"{shard.world} ranks do not divide {lanes} lanes, so each lane is fetched and processed by {readers} "
            f"ranks. The batches are exact. For a new run, pass lanes={math.lcm(lanes, shard.world)}."
        )
    options = request.options.but(reseed_generators=request.options.executor != "thread")
    key, keeps = RunKey(number, pipeline.seed(seed)), request.delivery.keeps_workers
    setting = Setting(pipeline, options, key, lanes, *shard, request.on_start, keeps)
    opener = _Opener(request, setting, _runtime_of(session), seed)
    session.iterators.add(batches)
    try:
        order = opener.order(batches, origin)
        session.engine.announce(opener.job, opener.options)
        session.open(batches, opener.job, order, opener.options, key, request.delivery)
    except BaseException:
        batches.close()
        raise
    batches.reopen = opener.reopen
    return batches


def _runtime_of(session: Session) -> Runtime:
    if session.streams is None:
        session.streams = Runtime()
        session.engine.adopt(session.streams.engine, functools.partial(report_of, runtime=session.streams))
    return session.streams


def _check(request: Request) -> None:
    pipeline, batching = request.pipeline, request.batching
    check_seeding(request.options)
    if request.options.timeout and request.options.workers == 0:
        raise ValueError("timeout needs workers: a batch that is loaded inline cannot be interrupted.")
    if pipeline.makes_batches and batching.size not in (None, 1):
        raise ValueError(
            f"bucket makes the batches itself. Pass batch_size=None, not {batching.size}. Under transformers' Trainer, "
            "pass a batch size of 1 and data_collator=lambda batches: torch.utils.data.default_convert(batches[0])."
        )
    if batching.shard.world == 1 or pipeline.is_counted or pipeline.is_endless:
        return
    if pipeline.limit is not None:
        raise ValueError(
            f"Several ranks cannot count to take({pipeline.limit}) together, as this stream's rows are not counted and "
            "some of its lanes may end early. Put repeat() before it."
        )
    if batching.pad:
        raise ValueError(
            "The ranks cannot tell where this stream ends, as its rows are not counted, and one that ran out first "
            "would leave the others waiting. Add repeat(), or repeat().take(n) for an epoch of n rows over all ranks. "
            "If ranks need not keep step, as in evaluation, use stoker.Loader with pad=False."
        )


class _Opener:
    def __init__(self, request: Request, setting: Setting, runtime: Runtime, seed: int) -> None:
        self._request, self._setting, self._runtime, self._seed = request, setting, runtime, seed
        self.job = BatchJob(request.pipeline, request.assembly, request.on_start)
        self.job.replaces = request.options.replace_transforms

    @functools.cached_property
    def options(self) -> Options:
        """Rows that no stage is left for are read here, which costs no more than receiving them from a worker."""
        asked = self._setting.options
        if not self.job.description.pure:
            return asked
        is_finished_ahead = self._request.delivery.transfer is not None and asked.workers != 0
        return Options(
            int(is_finished_ahead), executor="thread", on_error=asked.on_error, fill_batches=asked.fill_batches
        )

    def order(self, batches: StreamBatches, origin: Start) -> StreamOrder:
        last, request = batches.order, self._request
        epoch = Epoch(self._setting, origin, self._runtime, None if last is None else last.epoch)
        if last is not None:
            last.forget_rows()
        bundles = self.job.description.pure and self.options.on_error == "raise" and request.delivery.transfer is None
        batches.order = StreamOrder(epoch, request.batching, origin.done, seed=self._seed, bundles=bundles)
        return batches.order

    def reopen(self, batches: StreamBatches) -> None:
        cursor, engine = batches.cursor, batches.run.owner
        before: Any = cursor.order
        done = cursor.position.mark
        cursor.order = order = self.order(batches, Start(done, before.epoch.cursors(done), before.epoch.holes(done)))
        origin, delivery = Origin(self._setting.key, cursor.position), self._request.delivery
        batches.run = engine.run(self.job, order.draws()[0], self.options, origin, delivery)  # type: ignore[attr-defined]
