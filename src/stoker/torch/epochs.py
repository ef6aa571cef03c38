"""Start an epoch of any torch ``DataLoader`` on the engine, from the loader's attributes alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from stoker.engine.options import Options
from stoker.engine.random import generators, seeds
from stoker.engine.task import Epoch
from stoker.integrations import lightning
from stoker.loader import ranks
from stoker.loader.batches import Batches
from stoker.loader.holder import session_of
from stoker.loader.session import Request, Session
from stoker.loader.state import State, decode_generators, encode_generators
from stoker.torch import accelerate, internals, pinning
from stoker.torch.jobs import job_for
from stoker.torch.order import SamplerOrder


class TorchSession(Session):
    def __init__(self) -> None:
        super().__init__()
        self.seed_group: Any = None
        self.accelerate_passes: dict[int, int] = {}
        self.iterations = 0

    def state(self, identity: dict[str, Any], **view: Any) -> State | None:
        """Later epochs are drawn from the global generators, which Lightning leaves out of its checkpoints."""
        state = super().state(identity, **view)
        if state is not None and view:
            states = encode_generators(generators.save(generators.global_generators()))
            state.order["trainer"] = {"seed": str(torch.initial_seed()), "generators": states}
        return state

    def load(self, state: State | None) -> None:
        super().load(state)
        if state is None or (trainer := state.order.pop("trainer", None)) is None or not lightning.is_resuming():
            return
        # Every rank gets the state of rank 0, and ranks that were seeded apart must stay so.
        if state.order["rank"][0] == ranks.current().rank or trainer["seed"] == str(torch.initial_seed()):
            generators.restore(generators.global_generators(), decode_generators(trainer["generators"]))


class TorchBatches(Batches):
    stop_iteration_ends_the_loop = True
    index_sampler: Any = None

    def __len__(self) -> int:
        return len(self.index_sampler)

    def __bool__(self) -> bool:
        return True

    def _shutdown_workers(self) -> None:
        """Programs written for torch call this to end persistent workers."""
        self.close()


def iterate(loader: DataLoader[Any], options: Options) -> Iterator[Any]:
    options = fitted(loader, options)
    if options.workers == 0 and loader.num_workers == 0 and loader.timeout:
        raise AssertionError("timeout needs num_workers > 0: a batch that is loaded inline cannot be interrupted.")
    if options.workers != 0 and loader.prefetch_factor is not None and loader.prefetch_factor <= 0:
        raise AssertionError("prefetch_factor must be greater than 0 when there are workers.")
    session_of(loader, TorchSession).iterations += 1
    return lightning.iterate(loader, lambda: _start(loader, options))


def fitted(loader: DataLoader[Any], options: Options) -> Options:
    """The options, with what torch's own arguments say about them."""
    start, context = options.start, loader.multiprocessing_context
    if start == "auto" and context is not None and not options.worker_gpus:
        start = "fork" if context.get_start_method() == "fork" else "clean"
    if (
        options.executor == "thread"
        and isinstance(loader.dataset, IterableDataset)
        and options.workers not in ("auto", 0, 1)
    ):
        raise ValueError(
            'executor="thread" reads an iterable dataset with one worker, since threads have no get_worker_info() '
            'to split it by. Pass num_workers=1, or executor="process".'
        )
    return dataclasses.replace(options, start=start, timeout=loader.timeout or options.timeout)


def _start(loader: DataLoader[Any], options: Options) -> Batches:
    session = session_of(loader, TorchSession)
    options = session.with_saved_streams(options)
    fitted(loader, dataclasses.replace(options, workers=session.streams or options.workers))
    saved, prepared = session.pending, accelerate.prepared(loader)
    persistent = loader.persistent_workers and options.workers != 0
    kept = session.reusable(internals.kept_iterator(loader) if persistent else None)
    finish = pinning.pinner_for(loader)
    order = SamplerOrder(loader, spares=options.on_error == "skip" and ranks.current().world > 1)
    if saved is not None and not saved.finished:
        order.resume(saved)
        epoch = Epoch(saved.epoch, saved.seed)
    elif kept is not None:
        epoch = _later_epoch(loader, order, session, kept.crew.brief.epoch)
    elif saved is not None and persistent and saved.epoch >= 0:
        epoch = _later_epoch(loader, order, session, Epoch(saved.epoch, saved.seed))
    else:
        epoch = _first_epoch(loader, order, session, with_workers=options.workers != 0)
    if prepared is not None and options.seeding == "batch":
        epoch = _accelerate_epoch(loader, prepared, session, persistent=persistent)
    request = Request(
        job=job_for(loader, with_workers=options.workers != 0),
        options=options,
        epoch=epoch._replace(extra=order.shared_seed),
        order=order,
        saved=_for_this_rank(saved),
        persistent=persistent,
        prefetch_factor=loader.prefetch_factor or 2,
        ordered=getattr(loader, "in_order", True),
        finish=finish,
        sampler=internals.index_sampler(loader),
    )
    batches: Any = session.open(request, TorchBatches, kept)
    batches.index_sampler = internals.index_sampler(loader)
    if persistent:
        internals.keep_iterator(loader, batches)
    return batches  # type: ignore[no-any-return]


def _first_epoch(loader: DataLoader[Any], order: SamplerOrder, session: TorchSession, *, with_workers: bool) -> Epoch:
    """Draw from the generators exactly as torch does for a new iterator."""
    _share_seed(loader, order, session)
    order.open()
    seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())
    if with_workers:
        order.open()
        first = order.shared_seed  # Workers get this one; torch draws a second and discards it.
        _share_seed(loader, order, session)
        order.shared_seed = first
    return Epoch(0, seed)


def _later_epoch(loader: DataLoader[Any], order: SamplerOrder, session: TorchSession, last: Epoch) -> Epoch:
    """Persistent workers keep their base seed."""
    order.open()
    _share_seed(loader, order, session)
    return Epoch(last.number + 1, last.seed)


def _share_seed(loader: DataLoader[Any], order: SamplerOrder, session: TorchSession) -> None:
    if isinstance(loader.dataset, IterDataPipe):
        if session.seed_group is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            session.seed_group = torch.distributed.new_group(backend="gloo")
        order.shared_seed = internals.draw_shared_seed(loader.generator, session.seed_group)


def _accelerate_epoch(
    loader: DataLoader[Any], prepared: accelerate.Prepared, session: TorchSession, *, persistent: bool
) -> Epoch:
    """A resumed Trainer restores its generators only after ``iter()``, so the base seed cannot be a draw."""
    # An epoch that was left early does not advance Accelerate's count, and must not repeat itself.
    passes = session.accelerate_passes.get(prepared.epoch, 0)
    session.accelerate_passes = {prepared.epoch: passes + 1}
    number = prepared.epoch + (passes << 32)
    seed = (loader.generator or torch.default_generator).initial_seed()
    return Epoch(number, seeds.digest(seed, 0 if persistent else number), first_batch=prepared.skipped)


def _for_this_rank(saved: State | None) -> State | None:
    """Lightning gives every rank the state of rank 0, whose init function left other roots."""
    if saved is not None and saved.order["rank"][0] != ranks.current().rank:
        return dataclasses.replace(saved, roots=None)
    return saved
