"""Enter every torch ``DataLoader`` that is iterated in the tally, whether or not it reaches the engine."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from stoker.cli.summary import watch
from stoker.cli.summary.request import Request
from stoker.cli.summary.tally import Entry, Tally
from stoker.common.patches import Patches
from stoker.engine.options import Options
from stoker.loader.holder import session_of
from stoker.torch import epochs, hook

_request: Request | None = None
"""None where a watched class has arrived by value, in a pickle."""


def loaders(request: Request) -> None:
    global _request
    _request, patches = request, Patches()
    patches.wrap(epochs, "iterate", _taken)
    patches.set(DataLoader, "__init_subclass__", classmethod(_subclassed))
    _watch(DataLoader)


def _subclassed(kind: type[DataLoader[Any]], /, **keywords: Any) -> None:
    super(DataLoader, kind).__init_subclass__(**keywords)
    _watch(kind)


def _watch(kind: type[DataLoader[Any]]) -> None:
    """A subclass's ``__iter__`` may never call torch's, and so needs watching itself."""
    if not hasattr(kind.__iter__, "stoker_watches") and (wrapper := Patches().wrap(kind, "__iter__", _iterated)):
        wrapper.stoker_watches = True


def _iterated(plain: Any, loader: DataLoader[Any], *arguments: Any, **keywords: Any) -> Any:
    """It counts as left until it reaches the engine, which a generator does only at its first batch."""
    if _request and (tally := watch.tally(_request)) is not None and not tally.knows(loader):
        entry = _entry_of(tally, loader)
        if entry.loaders == 1:
            entry.why_left = hook.why_left(loader)
    return plain(loader, *arguments, **keywords)


def _taken(plain: Any, loader: DataLoader[Any], options: Options) -> Any:
    if _request and (tally := watch.tally(_request)) is not None:
        entry = _entry_of(tally, loader)
        entry.why_left = ""
        takes_the_flag = type(loader.num_workers) is int and not isinstance(loader.dataset, IterableDataset)
        entry.could_have_workers = takes_the_flag and options.workers == loader.num_workers == 0
        tally.follow(session_of(loader, epochs.TorchSession).engine, entry)
    return plain(loader, options)


def _entry_of(tally: Tally, loader: DataLoader[Any]) -> Entry:
    return tally.entry_of(loader, type(loader).__name__, getattr(loader, "dataset", None))
