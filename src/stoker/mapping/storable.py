"""Replace the results that pyarrow would change without a word by equal ones that it stores as they are."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.common import exact

_NONE = type(None)
_PLAIN = {_NONE, bool, int, float, str, bytes}
_MISREAD = {np.float16, np.uint64}
"""Beside other numbers, pyarrow makes an integer of the first, and reads the second as signed."""


def storable(values: Any) -> Any:
    """A column's values, with None for those that are masked. The same object if none has to change."""
    if exact.is_masked(values):
        return _listed(values) if exact.hides_values(values) else values.data
    if not isinstance(values, (list, tuple)) or _hold_python_numbers([values]):
        return values
    if (kinds := set(map(type, values))) <= _PLAIN:
        return values
    kinds.discard(_NONE)
    if kinds <= {list, tuple}:
        return _of_lists(values)
    if kinds == {dict}:
        return _of_dicts(values)
    pandas = sys.modules.get("pandas")
    missing = getattr(pandas, "NA", None)
    if type(missing) in kinds:
        return storable([None if each is missing else each for each in values])
    if any(issubclass(kind, np.ndarray) for kind in kinds):
        return _of_arrays(values, kinds)
    if (
        kinds & _MISREAD
        and len(kinds) > 1
        and all(each in (int, float) or issubclass(each, np.number) for each in kinds)
    ):
        numbers = iter(exact.stack([each for each in values if each is not None], "It"))
        return [None if each is None else next(numbers) for each in values]
    if pandas and kinds & {pandas.Timestamp, pandas.Timedelta}:
        return _of_times(values)
    return values


def _of_lists(rows: Any) -> Any:
    if _hold_python_numbers(rows):
        return rows
    flat = list(itertools.chain.from_iterable(filter(None, rows)))
    if (changed := storable(flat)) is flat:
        return rows
    items = iter(changed)
    return [row and list(itertools.islice(items, len(row))) for row in rows]


def _hold_python_numbers(rows: Any) -> bool:
    """Any other number changes the type of a sum, which takes far less time than asking each for its type."""
    if type(next(filter(None, rows), [None])[0]) not in (int, float):
        return False
    try:
        with np.errstate(all="ignore"):
            return type(sum(map(sum, filter(None, rows)))) in (int, float)
    except (TypeError, ValueError, OverflowError):
        return False


def _of_dicts(rows: Any) -> Any:
    columns: dict[Any, list[Any]] = {}
    for row in filter(None, rows):
        for key, value in row.items():
            columns.setdefault(key, []).append(value)
    changed = {key: iter(new) for key, old in columns.items() if (new := storable(old)) is not old}
    if not changed:
        return rows
    return [row and {key: next(changed[key]) if key in changed else row[key] for key in row} for row in rows]


def _of_arrays(rows: Any, kinds: set[type]) -> Any:
    types = {row.dtype.type if isinstance(row, np.ndarray) else type(row) for row in rows if row is not None}
    has_masks = kinds != {np.ndarray} and any(map(exact.hides_values, rows))
    if not (has_masks or (types & _MISREAD and len(types) > 1)):
        return rows
    return storable([_listed(row) if isinstance(row, np.ndarray) else row for row in rows])


def _listed(array: Any) -> Any:
    """Unlike ``tolist``, it keeps the type of the numbers."""
    if array.ndim > 1:
        return [_listed(row) for row in array]
    pairs = zip(np.ma.getdata(array).flat, np.ma.getmaskarray(array).flat, strict=True)
    items = [None if hidden else item for item, hidden in pairs]
    return items if array.ndim else items[0]


def _of_times(values: Any) -> Any:
    """pyarrow takes the times of pandas for Python's, which end at microseconds."""
    if not any(getattr(each, "nanosecond", 0) or getattr(each, "nanoseconds", 0) for each in values):
        return values
    kind = pa.array(values).type
    return list(pa.array(values, pa.timestamp("ns", kind.tz) if pa.types.is_timestamp(kind) else pa.duration("ns")))
