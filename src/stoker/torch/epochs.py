"""Start an epoch of any torch ``DataLoader`` on the engine, from the loader's attributes alone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from stoker.common import torch_internals as internals
from stoker.engine.dispatcher import Delivery
from stoker.engine.options import IMPLIED, UNSET, Options
from stoker.engine.random import generators, seeds
from stoker.engine.task import Checkpoint, RunKey
from stoker.engine.worker import checkpoints
from stoker.errors import warn
from stoker.explain.subject import Subject
from stoker.integrations import accelerate, lightning
from stoker.loader import iterables, ranks, sources
from stoker.loader.batches import Batches, Order
from stoker.loader.holder import session_of
from stoker.loader.state import State
from stoker.torch import transfers
from stoker.torch.iterator import TorchBatches
from stoker.torch.jobs import job_for
from stoker.torch.kinds import asks_for_threads, stream_of
from stoker.torch.left_out import RepeatableOrder, cannot_be_tried, is_used_up, lacks_worker_info, may_need_a_worker
from stoker.torch.order import SamplerOrder, chain_of
from stoker.torch.session import TorchSession as TorchSession
from stoker.transport import codec

_TRIED_AND_LOST = (
    "The dataset needs get_worker_info(), so the loader begins again with a worker. If its first try in this process "
    'took samples out of an iterator or a queue, this epoch lacks them. Pass num_workers="auto".'
)


def iterate(loader: DataLoader[Any], options: Options) -> Iterator[Any]:
    options = fitted(loader, options)
    if options.workers == 0 and loader.num_workers == 0 and loader.timeout:
        raise AssertionError("timeout needs num_workers > 0: a batch that is loaded inline cannot be interrupted.")
    if options.workers != 0 and loader.prefetch_factor is not None and loader.prefetch_factor <= 0:
        raise AssertionError("prefetch_factor must be greater than 0 when there are workers.")
    session_of(loader, TorchSession).iterations += 1
    if stream_of(loader) is not None:
        from stoker.torch import streaming

        return streaming.iterate(loader, options)
    return lightning.iterate(loader, lambda: _start(loader, options))


def fitted(loader: DataLoader[Any], options: Options) -> Options:
    """The options, with what torch's own arguments say about them."""
    start, context = options.start, loader.multiprocessing_context
    if options.executor in ("auto", "thread") and asks_for_threads(loader):
        options = options.but(executor="thread")
    elif start != "fork" and context is not None and not options.worker_gpus:
        forks = context.get_start_method() == "fork"
        start = "fork" if forks and start == "auto" else "clean"
        # Under torch, spawn and forkserver are how workers get to use CUDA. On Ray each would claim a whole GPU.
        if not forks and options.worker_gpus is UNSET and options.executor in ("auto", "process"):
            options = options.but(worker_gpus=IMPLIED)
    if (
        options.executor == "thread"
        and isinstance(loader.dataset, IterableDataset)
        and stream_of(loader) is None
        and options.workers not in ("auto", 0, 1)
    ):
        raise ValueError(
            'executor="thread" reads an iterable dataset with one worker, since threads have no get_worker_info() '
            'to split it by. Pass num_workers=1, or executor="process".'
        )
    return options.but(start=start, timeout=loader.timeout or options.timeout)


def _start(loader: DataLoader[Any], options: Options) -> Batches:
    session, left_out = session_of(loader, TorchSession), getattr(loader.num_workers, "left_out", False)
    if left_out and session.needs_workers is None and isinstance(loader.dataset, IterableDataset):
        session.needs_workers = cannot_be_tried({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
    saved = session.pending
    if left_out and session.saved_workers == 0 and saved and not (saved.finished or saved.position.number):
        session.saved_workers = None  # It was saved before anything was tried.
    if left_out and (session.saved_workers or session.needs_workers):
        options, left_out = options.but(workers="auto"), False
    options = session.with_saved_workers(options)
    fitted(loader, options.but(workers=session.saved_workers or options.workers))
    persistent = loader.persistent_workers and options.workers != 0
    kept = session.kept(internals.kept_iterator(loader) if persistent else None)
    order = SamplerOrder(loader, spares=options.on_error == "skip" and ranks.current().world > 1)
    key = _key(loader, order, session, kept, options, as_with_workers=left_out or options.workers != 0)
    batches = kept or TorchBatches()
    if saved is not None and saved.order["rank"][0] != ranks.current().rank:
        saved.adopt()
    epoch = _Epoch(
        RepeatableOrder(order) if left_out else order, order.draws_freely, key._replace(extra=order.shared_seed)
    )
    _open(loader, batches, epoch, options, left_out=left_out)
    if left_out and session.saved_workers is None:
        batches.before_first = functools.partial(_see_if_it_needs_workers, loader, epoch, options, saved)
    if persistent:
        internals.keep_iterator(loader, batches)
    return batches


class _Epoch(NamedTuple):
    order: Order
    draws_freely: bool
    key: RunKey


def _open(loader: DataLoader[Any], batches: Batches, epoch: _Epoch, options: Options, *, left_out: bool) -> None:
    session, with_workers = session_of(loader, TorchSession), options.workers != 0
    make_job = functools.partial(job_for, loader, replaces=options.replace_transforms)
    job, sampler, saved = make_job(with_workers=with_workers), internals.index_sampler(loader), session.pending
    if left_out and loader.worker_init_fn is not None and options.seeding == "batch" and not job.description.pure:
        job = make_job(with_workers=False, init=functools.partial(_on_the_cpu, loader.worker_init_fn))
    count, ordered = session.saved_workers or options.workers, getattr(loader, "in_order", True)
    subject = Subject(
        init=loader.worker_init_fn if with_workers else None,
        sampler=sampler,
        shuffled=iterables.shuffled_in(loader.dataset) if job.description.streaming else None,
        streams=(1 if count in ("auto", 0) else int(count)) if job.description.streaming and ordered else 0,
        resumed=saved is not None and not saved.finished,
        left_out=left_out,
        reseeds=options.reseed_generators,
    )
    session.engine.announce(job, options, subject)
    transfer, persistent = transfers.transfer_for(loader), loader.persistent_workers and with_workers
    delivery = Delivery(
        ordered, loader.prefetch_factor or 2, epoch.draws_freely, transfer=transfer, keeps_workers=persistent
    )
    session.open(batches, job, epoch.order, options, epoch.key, delivery)
    vars(batches)["index_sampler"] = sampler
    batches.promised = internals.length_told(loader) if job.description.streaming else None


def _on_the_cpu(seeding: Callable[[int], None], worker: int) -> None:
    """Run Lightning's init function, from which the seeds follow, without reseeding the trainer's devices."""
    original, torch.manual_seed = torch.manual_seed, torch.default_generator.manual_seed
    try:
        seeding(worker)
    finally:
        torch.manual_seed = original


def _see_if_it_needs_workers(
    loader: DataLoader[Any], epoch: _Epoch, options: Options, saved: State | None, batches: Batches
) -> None:
    """Load the first batch. If the dataset cannot do that outside a worker, begin the epoch again with workers."""
    run, session = batches.run, session_of(loader, TorchSession)
    job, first = run.pool.job, run.peek()
    if first is None or not ((certain := lacks_worker_info(first)) or may_need_a_worker(first, job)):
        return
    opening, session.needs_workers = run.pool.scheduler.plan.opening.get(0), certain
    run.close()
    if job.description.streaming and is_used_up(job.user_objects()):
        warn(_TRIED_AND_LOST)
    if opening is not None:
        generators.restore(job.held_generators(), opening.generators)
        sources.load_indexed_state(loader.dataset, checkpoints.state_of(opening))
    counters, latest, pending = session.engine.counters, session.latest, session.pending
    counters.note("tuning", "The first batch raised AttributeError outside a worker, so the loader has workers.")
    is_latest, session.pending = latest is batches.cursor, saved
    try:
        _open(loader, batches, epoch, options.but(workers="auto"), left_out=False)
    finally:
        if not is_latest:
            session.latest, session.pending = latest, pending


def _key(
    loader: DataLoader[Any],
    order: SamplerOrder,
    session: TorchSession,
    kept: Batches | None,
    options: Options,
    *,
    as_with_workers: bool,
) -> RunKey:
    """Open the epoch's order, and find its number and seed."""
    saved, persistent = session.pending, loader.persistent_workers and options.workers != 0
    if saved is not None and not saved.finished:
        order.resume(saved)
        key = RunKey(saved.epoch, saved.seed)
    elif kept is not None:
        key = _later_epoch(loader, order, session, kept.cursor.plan.key)
    elif saved is not None and persistent and saved.epoch >= 0:
        key = _later_epoch(loader, order, session, RunKey(saved.epoch, saved.seed))
    else:
        key = _first_epoch(loader, order, session, with_workers=as_with_workers)
    prepared = accelerate.prepared(loader, [*chain_of(loader.batch_sampler), *chain_of(loader.sampler)])
    if prepared is None or options.seeding != "batch":
        return key
    own = _accelerate_epoch(loader, prepared, session, persistent=persistent)
    return own if kept is None else own._replace(seed=key.seed)


def _first_epoch(loader: DataLoader[Any], order: SamplerOrder, session: TorchSession, *, with_workers: bool) -> RunKey:
    """Draw from the generators exactly as torch does for a new iterator."""
    _share_seed(loader, order, session)
    order.open()
    seed = _draw_seed(loader.generator)
    if session.pending is not None:
        seed = session.pending.order.get("first_seed", seed)
    if with_workers:
        order.open()
        first = order.shared_seed  # Workers get this one; torch draws a second and discards it.
        _share_seed(loader, order, session)
        order.shared_seed = first
    return RunKey(0, seed)


def _draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())


def save_unread_iterable(loader: DataLoader[Any], saved: State) -> None:
    """Save an iterable's state before the first ``iter()``, with the seed that ``iter()`` would draw now.

    That state may include the global generators, and would give other samples with another seed.
    """
    dataset, own = loader.dataset, loader.generator
    if isinstance(dataset, IterableDataset) and not hasattr(dataset, "__next__") and sources.has_state(dataset):
        with generators.globals_preserved(), contextlib.suppress(Exception):  # It may have no state until it begins.
            seed = _draw_seed(own and torch.Generator(own.device).set_state(own.get_state()))
            if (state := iterables.Traits(dataset, 1).save_unread()) is not None:
                saved.opening, saved.order["first_seed"] = {0: Checkpoint({}, codec.dumps(state), 0)}, seed


def _later_epoch(loader: DataLoader[Any], order: SamplerOrder, session: TorchSession, last: RunKey) -> RunKey:
    """Persistent workers keep their base seed."""
    order.open()
    _share_seed(loader, order, session)
    return RunKey(last.number + 1, last.seed)


def _share_seed(loader: DataLoader[Any], order: SamplerOrder, session: TorchSession) -> None:
    if isinstance(loader.dataset, IterDataPipe):
        if session.seed_group is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            session.seed_group = torch.distributed.new_group(backend="gloo")
        order.shared_seed = internals.draw_shared_seed(loader.generator, session.seed_group)


def _accelerate_epoch(
    loader: DataLoader[Any], prepared: accelerate.Prepared, session: TorchSession, *, persistent: bool
) -> RunKey:
    """A resumed Trainer restores its generators only after ``iter()``, so the base seed cannot be a draw."""
    number = session.accelerate_epoch(prepared.epoch)
    seed = (loader.generator or torch.default_generator).initial_seed()
    return RunKey(number, seeds.digest(seed, 0 if persistent else number), first_batch=prepared.skipped)
