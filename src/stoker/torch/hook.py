"""The one patch on torch: ``DataLoader`` gets its iterator from the engine, for some loaders.

Those are loaders whose ``num_workers`` carries stoker's options, and after ``install`` all others.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker.common import torch_internals as internals
from stoker.engine.options import Options
from stoker.explain.report import Report
from stoker.loader.batches import Batches
from stoker.loader.holder import session_of
from stoker.torch import epochs

_attached = False
_installed: Options | None = None
_overrides_count = False


def attach() -> None:
    global _attached
    if _attached:
        return
    _attached = True
    stock_iter, stock_get_iterator = DataLoader.__iter__, internals.iterator_factory(DataLoader)

    @functools.wraps(stock_iter)
    def __iter__(loader: DataLoader[Any]) -> Iterator[Any]:
        options, kept = _options_for(loader), internals.kept_iterator(loader)
        if options is None:
            if isinstance(kept, Batches):
                internals.keep_iterator(loader, None)
            return stock_iter(loader)
        if not internals.has_own_iterator(loader):
            return epochs.iterate(loader, options)
        return _through_subclass(loader) if kept is None or isinstance(kept, Batches) else stock_iter(loader)

    @functools.wraps(stock_get_iterator)
    def get_iterator(loader: DataLoader[Any]) -> Iterator[Any]:
        options = _options_for(loader)
        return stock_get_iterator(loader) if options is None else epochs.iterate(loader, options)

    DataLoader.__iter__ = __iter__  # type: ignore[method-assign, assignment]
    internals.replace_iterator_factory(get_iterator)


def _through_subclass(loader: DataLoader[Any]) -> Iterator[Any]:
    """A subclass that wraps torch's iterator, as PyG's samplers do, wraps the engine's. Any other keeps its own."""
    session = session_of(loader, epochs.TorchSession)
    before = session.iterations
    iterator: Iterator[Any] = internals.iterator_factory(loader)()
    if session.iterations == before and loader.persistent_workers:
        internals.keep_iterator(loader, iterator)
    return iterator


def _options_for(loader: DataLoader[Any]) -> Options | None:
    carried: Options | None = getattr(loader.num_workers, "options", None)
    if carried is not None or _installed is None:
        return carried
    # An iterable's count is part of its data: one that doesn't split its work is repeated by each worker.
    if _overrides_count and not isinstance(loader.dataset, IterableDataset):
        return _installed
    return dataclasses.replace(_installed, workers=loader.num_workers)


def install(**options: Any) -> None:
    """Put the engine behind every torch ``DataLoader`` of this process, those that exist already included.

    The arguments are engine options. Each loader keeps its own ``num_workers`` unless ``workers`` is given;
    that of an iterable dataset always does.
    """
    global _installed, _overrides_count
    _installed, _overrides_count = Options(**options), "workers" in options
    attach()


def uninstall() -> None:
    """Undo ``install``. Loaders that asked for stoker themselves keep it."""
    global _installed
    _installed = None


def report(loader: Any) -> Report:
    """``loader.report()`` for a plain torch loader that ran on the engine, or Accelerate's wrapper of one."""
    return session_of(getattr(loader, "base_dataloader", loader), epochs.TorchSession).report()
