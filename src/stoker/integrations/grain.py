"""What a loader must know of Grain's datasets. Grain is never imported here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from stoker.common.patches import Patches
from stoker.engine.random import generators
from stoker.errors import StokerError
from stoker.system.imports import when_imported

_GRAINS_WORKERS = ("ProcessPrefetchIterDataset", "MultiprocessPrefetchIterDataset")
"""The second is that of older releases."""
_NESTED = (
    "The dataset uses Grain's mp_prefetch, whose processes and shared memory cannot be kept inside a loader's worker. "
    "Give the loader no workers (num_workers=0, or workers=0), since the pipeline has its own, or drop mp_prefetch."
)


def _is(value: Any, *names: str) -> bool:
    return any(cls.__name__ in names and "grain" in cls.__module__.split(".") for cls in type(value).__mro__)


def has_gaps(source: Any) -> bool:
    """True for a ``MapDataset``, in which None stands for an element that was filtered out."""
    return _is(source, "MapDataset")


def is_iterator(value: Any) -> bool:
    return _is(value, "DatasetIterator")


def start_prefetch(iterator: Any) -> None:
    """Once it was asked for its state, Grain's ``mp_prefetch`` would start each worker only when its turn comes."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        iterator.start_prefetch()


def _is_dataset(value: Any) -> bool:
    return _is(value, "MapDataset", "IterDataset")


def nodes_of(dataset: Any) -> Iterator[Any]:
    """A dataset and all that it is made from, each once. Not all of those are among its ``parents``."""
    pending, seen = [dataset], set()
    while pending:
        if id(node := pending.pop()) in seen:
            continue
        seen.add(id(node))
        yield node
        for value in vars(node).values():
            parts = value if type(value) in (list, tuple) else [value]
            if parts and _is_dataset(parts[0]):  # A source may be a list of millions.
                pending += filter(_is_dataset, parts)


def has_exact_state(source: Any) -> bool:
    """True for an ``IterDataset``, unless it repeats an interleave, as Grain's own ``mp_prefetch`` is.

    From the second epoch on, the state of that says that its open datasets have ended, and a resume would lose them.
    """
    if not _is(source, "IterDataset"):
        return False
    repeated = (node for node in nodes_of(source) if _is(node, "RepeatIterDataset"))
    return not any(_is(part, "InterleaveIterDataset") for node in repeated for part in nodes_of(node))


def _holds(source: Any, *names: str) -> bool:
    if "grain" not in sys.modules:
        return False
    found = generators.reachable({"source": source}, is_leaf=lambda kind: hasattr(kind, "parents"))
    return any(_is(node, *names) for _, value in found if _is_dataset(value) for node in nodes_of(value))


def has_workers(source: Any) -> bool:
    """Whether it is or holds a pipeline with Grain's ``mp_prefetch``, or with stoker's."""
    return _holds(source, *_GRAINS_WORKERS, "PrefetchDataset")


def refuse_its_workers(source: Any) -> None:
    """For a worker's process: raise if the source holds Grain's ``mp_prefetch``, or as soon as it makes one."""
    if _holds(source, *_GRAINS_WORKERS):
        raise StokerError(_NESTED)

    def mp_prefetch(plain: Any, *arguments: Any, **keywords: Any) -> Any:
        if _holds(dataset := plain(*arguments, **keywords), *_GRAINS_WORKERS):
            raise StokerError(_NESTED)
        return dataset

    when_imported(
        "grain", lambda grain: Patches().wrap(getattr(grain, "IterDataset", None), "mp_prefetch", mp_prefetch)
    )
