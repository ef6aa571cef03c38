"""The default collate of a stream's rows, which takes whatever a table can hold."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.common import exact, trees
from stoker.vision import slots

Collate = Callable[[Sequence[Any], str], Any]

NUMBERS = (int, float, complex, np.number, np.bool_)


def collate_rows(rows: list[Any], collate: Collate) -> Any:
    """``collate`` is the loader's default. A field that it cannot stack stays a list."""
    if are_records(rows):
        return _joined(columns_of(rows), rows[0], collate, "")
    return _column(rows, collate, "")


def are_records(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    return kinds == {dict} or (all(issubclass(kind, Mapping) for kind in kinds) and not trees.is_tensordict(values[0]))


def columns_of(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    """A field that a row lacks is None."""
    first = rows[0]
    if type(first) is dict and sum(map(len, rows)) == len(first) * len(rows):
        try:
            return {key: list(map(operator.itemgetter(key), rows)) for key in first}
        except KeyError:
            pass
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(itertools.chain.from_iterable(rows))}


def _joined(columns: dict[Any, list[Any]], model: Any, collate: Collate, path: str) -> Any:
    batch = {key: _column(values, collate, f"{path}[{key!r}]") for key, values in columns.items()}
    return batch if type(model) is dict or len(model) < len(batch) else trees.rebuild(model, list(batch.values()))


def _column(values: list[Any], collate: Collate, path: str) -> Any:
    first = values[0]
    if isinstance(first, (str, bytes)):
        return values
    if (numbers := exact.alike(values)) is not None:
        return numbers
    if (placed := slots.current.stacked(values)) is not None:
        return placed
    kinds = set(map(type, values))
    if are_records(values):
        # Dicts with other keys may be maps, such as counts of words, whose union would be huge.
        has_same_keys = all(each.keys() == first.keys() for each in values)
        return _joined(columns_of(values), first, collate, path) if has_same_keys else values
    is_mixed = len(kinds) > 1 and (str in kinds or bytes in kinds or any(map(trees.is_container, values)))
    if is_mixed or type(None) in kinds or _are_uneven_tensors(values):
        return values
    try:
        if _is_fields(first):
            return trees.join(lambda column, path: _column(list(column), collate, path), values, path)
        return _matrix(values, path) if isinstance(first, list) else collate(values, path)
    except (TypeError, ValueError):
        return values


def _is_fields(value: Any) -> bool:
    """A tuple, or a list such as the views of an image. Any other list is one value, such as a row of ids."""
    first = value[0] if isinstance(value, list) and value else None
    is_array = hasattr(first, "__array__") or hasattr(type(first), "__array_interface__")
    return isinstance(value, tuple) or (is_array and not isinstance(first, np.generic))


def _matrix(lists: list[list[Any]], path: str) -> Any:
    if len(set(map(len, lists))) > 1 or not lists[0]:
        return lists
    flat = list(itertools.chain.from_iterable(lists))
    if (numbers := exact.alike(flat)) is None:
        if not all(issubclass(kind, NUMBERS) for kind in set(map(type, flat))):
            return lists
        numbers = exact.stack(flat, path)
    return numbers.reshape(len(lists), -1)


def _are_uneven_tensors(values: list[Any]) -> bool:
    """torch refuses them with a ``RuntimeError``, which could also mean that memory ran out."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(values[0], torch.Tensor):
        return False
    return not all(isinstance(each, torch.Tensor) and each.shape == values[0].shape for each in values)
