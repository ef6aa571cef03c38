"""The two patches of ``install``: ``IterDataset.mp_prefetch`` and ``DataLoader.__iter__`` go to the engine."""

from __future__ import annotations

from typing import Any

import grain

from stoker.common.patches import Patches
from stoker.engine.options import Options
from stoker.grain import internals
from stoker.grain.dataloader import ENGINE_OPTIONS, DataLoader
from stoker.grain.prefetch import mp_prefetch

_attached = False
_installed: dict[str, Any] | None = None


def install(**options: Any) -> None:
    """Make every ``grain.DataLoader`` in this process, and every later ``mp_prefetch``, use stoker's workers.

    That includes ``grain.load``. A ``DataLoader`` subclass that builds its own pipeline is left to Grain, except for
    any ``mp_prefetch`` in it. ``stoker run`` calls this when the script imports Grain.

    Args:
        **options: The engine options, see :class:`~stoker.engine.options.Options`. The script's worker counts are kept,
            since another count gives other elements. Only ``workers="auto"`` has an effect, and only on a
            ``DataLoader`` with ``worker_count=0``.
    """
    global _attached, _installed
    Options(**options)
    _installed = options
    if not _attached:
        _attached = True
        Patches().wrap(grain.DataLoader, "__iter__", _iterate)
        if internals.INTERLEAVES_WORKERS:
            Patches().wrap(grain.IterDataset, "mp_prefetch", _prefetch)


def uninstall() -> None:
    """Undo :func:`install`. Datasets that ``mp_prefetch`` has returned meanwhile keep stoker's workers."""
    global _installed
    _installed = None


def _engine_options() -> dict[str, Any]:
    return {name: value for name, value in (_installed or {}).items() if name in ENGINE_OPTIONS}


def _prefetch(stock: Any, dataset: Any, *arguments: Any, **keywords: Any) -> Any:
    if _installed is None:
        return stock(dataset, *arguments, **keywords)
    keywords |= _engine_options()
    return mp_prefetch(dataset, *arguments, **keywords)


def why_left(loader: Any) -> str:
    """Empty if iterating this loader of Grain's reaches its stand-in."""
    if _installed is None:
        return "stoker.grain.install() is not in effect"
    return "" if internals.builds_stock_pipeline(loader) else "its class builds a pipeline of its own"


def stand_in_for(loader: Any) -> DataLoader:
    """The loader keeps it, since it counts the passes and holds the report."""
    stand_in: DataLoader | None
    made_for, stand_in = vars(loader).get("_stoker_stand_in", (None, None))
    if stand_in is None or made_for != _installed:
        theirs, options = loader.multiprocessing_options, _engine_options()
        count: Any = theirs.num_workers or ("auto" if (_installed or {}).get("workers") == "auto" else 0)
        if count == 0:
            options.pop("timeout", None)  # It is meant for the loaders that have workers.
        arguments = internals.arguments_of(loader)
        stand_in = DataLoader(
            **arguments, worker_count=count, worker_buffer_size=theirs.per_worker_buffer_size, **options
        )
        vars(loader)["_stoker_stand_in"] = _installed, stand_in
    return stand_in


def _iterate(stock: Any, loader: Any) -> Any:
    return stock(loader) if why_left(loader) else iter(stand_in_for(loader))
