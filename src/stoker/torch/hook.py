"""The one patch on torch: ``DataLoader`` gets its iterator from the engine, for some loaders.

Those are loaders whose ``num_workers`` carries stoker's options or whose dataset is a stream, and after ``install``
all others.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch.utils.data import DataLoader, IterableDataset

from stoker.common import torch_internals as internals
from stoker.engine.options import Options
from stoker.errors import warn
from stoker.explain.report import Report
from stoker.integrations import accelerate, lightning, transformers
from stoker.loader.base import BaseLoader
from stoker.loader.batches import Batches
from stoker.loader.holder import session_of
from stoker.streams import is_stream
from stoker.system.imports import when_imported
from stoker.torch import epochs
from stoker.torch.kinds import asks_for_threads, stream_of

_attached = _attached_to_torchdata = False
_installed: Options | None = None
_overrides_count = False


def attach() -> None:
    global _attached
    if _attached:
        return
    _attached = True
    when_imported("stoker.streams.description", lambda _: _register_streams())
    stock_len, stock_setattr = DataLoader.__len__, cast(Any, DataLoader.__setattr__)
    stock_iter, stock_get_iterator = DataLoader.__iter__, internals.iterator_factory(DataLoader)

    @functools.wraps(stock_iter)
    def __iter__(loader: DataLoader[Any]) -> Iterator[Any]:
        options, kept = _options_for(loader), internals.kept_iterator(loader)
        if options is None:
            if isinstance(kept, Batches):
                internals.keep_iterator(loader, None)
            return stock_iter(loader)
        if not internals.has_own_iterator(loader):
            return _iterate(loader, options)
        return _through_subclass(loader) if kept is None or isinstance(kept, Batches) else stock_iter(loader)

    @functools.wraps(stock_get_iterator)
    def get_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
        options = _options_for(loader)
        if options is not None:
            return _iterate(loader, options)
        if _carried_by(loader) is not None:
            warn(f"stoker leaves this {type(loader).__name__} to torch, without its options: {why_left(loader)}.")
        stock: Iterator[Any] = stock_get_iterator(loader)
        return stock

    @functools.wraps(stock_len)
    def __len__(loader: DataLoader[Any]) -> int:
        if stream_of(loader) is None:
            return stock_len(loader)
        from stoker.torch import streaming

        return streaming.batch_count(loader)

    @functools.wraps(stock_setattr)
    def __setattr__(loader: DataLoader[Any], name: str, value: Any) -> None:
        stock_setattr(loader, name, value)
        if name == "dataset" and is_stream(accelerate.unsharded(value)):
            _attach_to_torchdata()

    DataLoader.__len__ = __len__  # type: ignore[method-assign]
    DataLoader.__iter__ = __iter__  # type: ignore[method-assign, assignment]
    DataLoader.__setattr__ = __setattr__  # type: ignore[method-assign, assignment]
    internals.replace_iterator_factory(get_iterator)


def _register_streams() -> None:
    """torch and the trainers give a sampler to every dataset that is not an ``IterableDataset``."""
    from stoker.streams.description import Stream

    IterableDataset.register(Stream)


def _attach_to_torchdata() -> None:
    """Each of its workers would give all of a stream's rows. Accelerate imports it only as it builds such a loader."""
    global _attached_to_torchdata
    if _attached_to_torchdata or (module := sys.modules.get("torchdata.stateful_dataloader")) is None:
        return
    from stoker.torch import streaming

    _attached_to_torchdata, kind = True, module.StatefulDataLoader
    kind.__iter__ = _for_streams(kind.__iter__, lambda loader: _iterate(loader, _options_for(loader) or Options(0)))
    kind.state_dict = _for_streams(kind.state_dict, streaming.state_dict)
    kind.load_state_dict = _for_streams(kind.load_state_dict, streaming.load_state_dict)


def _for_streams(stock: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        return (stock if stream_of(loader) is None else own)(loader, *args, **kwargs)

    return method


def _iterate(loader: DataLoader[Any], options: Options) -> Iterator[Any]:
    if (original := transformers.original_of(loader)) is not None:  # Its batches belong in the original's report.
        session_of(loader, epochs.TorchSession).engine = session_of(original, epochs.TorchSession).engine
    return epochs.iterate(loader, options)


def _through_subclass(loader: DataLoader[Any]) -> Iterator[Any]:
    """A subclass that wraps torch's iterator, as PyG's samplers do, wraps the engine's. Any other keeps its own."""
    session = session_of(loader, epochs.TorchSession)
    before = session.iterations
    iterator: Iterator[Any] = internals.iterator_factory(loader)()
    if session.iterations == before and loader.persistent_workers:
        internals.keep_iterator(loader, iterator)
    return iterator


def _carried_by(loader: DataLoader[Any]) -> Options | None:
    """A subclass that only wraps another loader may never have run torch's ``__init__``."""
    return getattr(getattr(loader, "num_workers", None), "options", None)


def _keeps_its_threads(loader: DataLoader[Any]) -> bool:
    """The engine's threads have no ``get_worker_info()``, which MONAI's init function needs."""
    return asks_for_threads(loader) and not isinstance(loader, BaseLoader)


def why_left(loader: DataLoader[Any]) -> str:
    """Why iterating this loader does not reach the engine, given that it does not."""
    if _keeps_its_threads(loader):
        return "its multiprocessing_context makes threads of its own"
    if _installed is None and _carried_by(loader) is None:
        return "stoker.torch.install() is not in effect"
    return "its class has an iterator of its own"


def _options_for(loader: DataLoader[Any]) -> Options | None:
    if _keeps_its_threads(loader):
        return None
    carried = _carried_by(loader)
    if carried is None and _installed is None and stream_of(loader) is not None:
        return Options(workers=loader.num_workers)  # Each of torch's workers would give all its rows.
    if carried is not None or _installed is None:
        return carried
    # An iterable's count is part of its data: one that doesn't split its work is repeated by each worker.
    if _overrides_count and (stream_of(loader) or not isinstance(loader.dataset, IterableDataset)):
        return _installed
    return dataclasses.replace(_installed, workers=loader.num_workers)


def install(**options: Any) -> None:
    """Run every torch ``DataLoader`` of this process on stoker's engine, including those that exist already.

    Two kinds of loader are left to torch:

    - Those whose class has an iterator of its own, such as LitData's ``StreamingDataLoader``. So are torchdata's
      ``StatefulDataLoader`` and Accelerate's ``use_stateful_dataloader=True``, except over a :func:`stoker.stream`.
    - Those whose ``multiprocessing_context`` makes threads, such as MONAI's ``ThreadDataLoader`` with
      ``use_thread_workers=True``.

    Args:
        **options: The engine options, see :class:`~stoker.engine.options.Options`. Each loader keeps its own
            ``num_workers`` unless you pass ``workers``. A loader of an iterable dataset always keeps it, since with
            another number of workers it would give other batches.
    """
    global _installed, _overrides_count
    _installed, _overrides_count = Options(**options), "workers" in options
    attach()


def uninstall() -> None:
    """Undo :func:`install`. stoker's own ``DataLoader`` and loaders with :func:`workers` stay on the engine."""
    global _installed
    _installed = None


def report(loader: Any) -> Report:
    """Return the :class:`stoker.Report` of a loader that has no ``report()`` of its own, or that is out of reach.

    Args:
        loader: Any loader that ran on the engine, also inside the wrapper of Accelerate or Fabric. Or a ``Trainer``
            of transformers or Lightning, which stands for its training loader in this process.

    Raises:
        TypeError: It is none of those, or it is a ``Trainer`` with several training loaders.
    """
    if transformers.is_trainer(loader) or lightning.is_trainer(loader):
        loader = _training_loader(loader)
        if loader is None:
            return dataclasses.replace(epochs.TorchSession().report(), reason="It has not trained in this process.")
    loader = lightning.unwrapped(accelerate.unwrapped(loader))
    if isinstance(loader, BaseLoader):
        return loader.report()
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"report() needs a DataLoader, one of stoker's loaders, or a Trainer of transformers or Lightning that "
            f"trains on one, but got a {type(loader).__name__}. Pass the loader itself."
        )
    session = session_of(loader, epochs.TorchSession)
    found = session.report()
    if session.iterations or found.batches or (type(loader) is DataLoader and _options_for(loader) is not None):
        return found
    return dataclasses.replace(found, reason=f"No batch has been asked for yet, or {why_left(loader)}.")


def _training_loader(trainer: Any) -> Any:
    if transformers.is_trainer(trainer):
        return transformers.training_loader(trainer)
    loaders = lightning.training_loaders(trainer)
    if len(loaders) > 1:
        raise TypeError(f"This Trainer has {len(loaders)} training loaders. Pass one from trainer.train_dataloader.")
    return next(iter(loaders), None)
