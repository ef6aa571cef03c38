"""The one patch on torch: ``DataLoader.__iter__`` sends some loaders to the engine.

Those are loaders whose ``num_workers`` carries stoker's options, and after ``install`` all others.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from stoker.engine.options import Options
from stoker.explain.report import Report
from stoker.loader.batches import Batches
from stoker.loader.holder import session_of
from stoker.torch import epochs, internals

_attached = False
_installed: Options | None = None
_overrides_count = False


def attach() -> None:
    global _attached
    if _attached:
        return
    _attached = True
    original = DataLoader.__iter__

    @functools.wraps(original)
    def __iter__(loader: DataLoader[Any]) -> Iterator[Any]:
        options = _options_for(loader)
        if options is not None:
            return epochs.iterate(loader, options)
        if isinstance(internals.kept_iterator(loader), Batches):
            internals.keep_iterator(loader, None)
        return original(loader)

    DataLoader.__iter__ = __iter__  # type: ignore[method-assign, assignment]


def _options_for(loader: DataLoader[Any]) -> Options | None:
    if internals.has_own_iterator(loader):
        return None
    carried: Options | None = getattr(loader.num_workers, "options", None)
    if carried is not None or _installed is None:
        return carried
    return _installed if _overrides_count else dataclasses.replace(_installed, workers=loader.num_workers)


def install(**options: Any) -> None:
    """Put the engine behind every torch ``DataLoader`` of this process, those that exist already included.

    The arguments are engine options. Each loader keeps its own ``num_workers`` unless ``workers`` is given.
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
