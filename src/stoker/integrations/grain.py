"""What a loader must know of Grain's datasets. Grain is never imported here."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from stoker.common.patches import Patches
from stoker.engine.random import generators, seeds
from stoker.errors import StateError, StokerError
from stoker.system.imports import when_imported

_GRAINS_WORKERS = ("ProcessPrefetchIterDataset", "MultiprocessPrefetchIterDataset")
"""The second is that of older releases."""
_PARTS_TRIED = 16
"""An interleave's list of iterators has None in the places that are not in use."""
_NESTED = (
    "The dataset uses Grain's mp_prefetch, whose processes and shared memory cannot be kept inside a loader's worker. "
    "Give the loader no workers (num_workers=0, or workers=0), since the pipeline has its own, or drop mp_prefetch."
)


def _is(value: Any, *names: str) -> bool:
    return _derives(type(value), names)  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _derives(kind: type, names: tuple[str, ...]) -> bool:
    return any(cls.__name__ in names and _is_stock(cls) for cls in kind.__mro__)


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith(("grain.", "stoker.grain."))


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
    return _parts_of(dataset, _is_dataset)


def _parts_of(whole: Any, is_part: Callable[[Any], bool]) -> Iterator[Any]:
    pending, seen = [whole], set()
    while pending:
        if id(node := pending.pop()) in seen:
            continue
        seen.add(id(node))
        yield node
        for value in list(vars(node).values()):
            parts = value if type(value) in (list, tuple) else [value]
            if any(map(is_part, parts[:_PARTS_TRIED])):  # A source may be a list of millions.
                pending += filter(is_part, parts)


def has_exact_state(source: Any) -> bool:
    """True for an ``IterDataset``, with two exceptions.

    From its second epoch on, the state of an interleave, which Grain's own ``mp_prefetch`` is, says that its open
    datasets have ended. And a user's iterator in Grain's workers is out of the reach of ``forgets``.
    """
    if not _is(source, "IterDataset"):
        return False

    def below(*names: str) -> list[Any]:
        return [part for node in nodes_of(source) if _is(node, *names) for part in nodes_of(node)]

    return not (
        any(_is(part, "InterleaveIterDataset") for part in below("RepeatIterDataset"))
        or any(_is(part, "IterDataset") and not _is_stock(type(part)) for part in below(*_GRAINS_WORKERS))
    )


def forgets(iterator: Any) -> bool:
    """Whether a step's ``get_state`` or ``set_state`` is a stub. Grain demands both, also of those who never resume."""
    return any(_has_stub(type(part)) for part in _parts_of(iterator, is_iterator))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _has_stub(kind: Any) -> bool:
    return _ignores(kind.get_state, 0) or _ignores(kind.set_state, 1)


def _ignores(function: Any, argument: int) -> bool:
    code = getattr(function, "__code__", None)
    if code is None or code.co_argcount <= argument:
        return False
    loads = [
        each.argval for each in dis.get_instructions(code) if "LOAD_" in each.opname and each.opname != "LOAD_CONST"
    ]
    name = code.co_varnames[argument]
    uses_super = argument == 0 and "__class__" in code.co_freevars
    return not (uses_super or any(name in (each if type(each) is tuple else [each]) for each in loads))


def order_of(dataset: Any) -> int:
    """A digest of the shuffles' seeds and the sources' lengths. Grain's state means nothing under others."""
    found = set()
    for node in nodes_of(dataset):
        if "Shuffle" in type(node).__name__:
            found |= {repr(value) for name, value in vars(node).items() if name.endswith("seed")}
        elif _is(node, "MapDataset") and not node.parents:
            found.add(f"{len(node)} records")
    return seeds.digest(sorted(found))


def restore(source: Any, iterator: Any, state: Any, order: int) -> None:
    cure = "Build the pipeline as it was, with fixed seeds, or start without the state."
    if not is_iterator(iterator) or order != order_of(source):
        raise StateError(f"This state is from a Grain pipeline with other shuffle seeds or source lengths. {cure}")
    try:
        iterator.set_state(state)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise StateError(f"This state does not fit the Grain pipeline: set_state raised {error!r}. {cure}") from error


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
