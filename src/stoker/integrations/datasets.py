"""What a loader must know of Hugging Face ``datasets``, private names included. It is never imported here."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from stoker.engine.random import generators


def is_of_datasets(value: Any, class_name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), class_name, ()))


def is_table(value: Any) -> bool:
    """True for a ``datasets.Dataset`` itself. A subclass may read its rows in another way."""
    return type(value) is getattr(sys.modules.get("datasets"), "Dataset", None)


def version_of(table: Any) -> Any:
    """It changes with the format."""
    return table._fingerprint


def row_numbers(table: Any) -> Any:
    """Where each row lies in ``table.data`` after a shuffle, a selection or a split. None if that is its own place."""
    return None if table._indices is None else table._indices.column(0).to_numpy().astype("int64")


def streams_in(source: Any) -> list[Any]:
    """The ``datasets.IterableDataset``s that a source is or holds."""
    if (kind := getattr(sys.modules.get("datasets"), "IterableDataset", None)) is None:
        return []
    found = generators.reachable({"source": source}, is_leaf=lambda each: issubclass(each, kind))
    return [value for _, value in found if issubclass(type(value), kind)]


def has_shuffle_buffer(stream: Any) -> bool:
    """Its state leaves out the rows in that buffer, so restoring it loses them."""
    return any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in _steps(stream._ex_iterable))


def is_cut_short(stream: Any) -> bool:
    """True after ``take()``, where another epoch would mean other rows."""
    return any(type(step).__name__ == "TakeExamplesIterable" for step in _steps(stream._ex_iterable))


def _steps(last: Any) -> Iterator[Any]:
    yield last
    for value in vars(last).values():
        for each in value[:64] if type(value) is list else [value]:
            if any(base.__name__ == "_BaseExamplesIterable" for base in type(each).__mro__):
                yield from _steps(each)


def is_split_by_rank(stream: Any) -> bool:
    return getattr(getattr(stream, "_distributed", None), "world_size", 1) > 1


def forget_loaded_state(stream: Any) -> None:
    """It would start every later pass of the same epoch from there too."""
    stream._starting_state_dict = None
