"""Padded batches under a token budget, each of rows of like length."""

from __future__ import annotations

import operator
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common import dtypes, exact, trees
from stoker.streams.batching import NUMBERS, are_records, columns_of

Take = Callable[[list[int]], Any]
"""Makes one field of a batch from the numbers of its rows."""

_IGNORED_LABEL = -100


def checked_length(length: Any, max_tokens: int) -> int:
    try:
        count = -1 if isinstance(length, bool) else operator.index(length)
    except TypeError:
        count = -1
    if count < 0:
        raise (ValueError if type(length) is int else TypeError)(
            f"length_of must return an integer of at least 0, not {length!r:.60}. "
            'For tokens, that is lambda row: len(row["input_ids"]).'
        )
    if count > max_tokens:
        raise ValueError(
            f"A row of length {count:,} does not fit into max_tokens={max_tokens:,}. "
            "Before bucket(), drop such rows with filter() or cut them with map(), or raise max_tokens."
        )
    return count


def bucket(rows: list[Any], lengths: list[int], max_tokens: int) -> list[Any]:
    """What each field is, and its type, are settled over all the rows, so that all their batches agree."""
    if not rows:
        return []
    if isinstance(rows[0], Mapping) and getattr(rows[0].get("input_ids"), "shape", ())[:-1] == (1,):
        raise ValueError("A row's input_ids are a batch of one. Before bucket(), tokenise without return_tensors.")
    take, groups = _field(rows, "", 0), _groups(lengths, max_tokens)
    batches = [take(group) for group in groups]
    for batch, group in zip(batches, groups, strict=True):
        if type(batch) is dict and "attention_mask" not in batch:  # A tokenizer's batch must suit model(**batch).
            batch.setdefault("lengths", np.array([lengths[at] for at in group], np.int64))
    return batches


def _groups(lengths: list[int], max_tokens: int) -> list[list[int]]:
    longest_first = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    groups, start = [], 0
    while start < len(lengths):
        count = max_tokens // max(1, lengths[longest_first[start]])
        groups.append(longest_first[start : start + count])
        start += count
    # In order of length, training would see a sawtooth. By their earliest rows, large batches would come first.
    return sorted(groups, key=lambda group: group[len(group) // 2])


def _field(values: list[Any], path: str, fill: int) -> Take:
    if are_records(values):
        parts = {
            key: _field(column, f"{path}[{key!r}]", _IGNORED_LABEL if key == "labels" else 0)
            for key, column in columns_of(values).items()
        }
        return lambda group: {key: take(group) for key, take in parts.items()}
    what = f"The field {path}" if path else "The row"
    if not path and all(isinstance(each, tuple) for each in values):
        if len(set(map(len, values))) > 1:
            raise ValueError("A tuple is a row of fields, and these differ in number. Give a sequence as a list.")
        takes = [_field(list(column), f"[{at}]", 0) for at, column in enumerate(zip(*values, strict=True))]
        return lambda group: trees.rebuild(values[0], [take(group) for take in takes])
    torch = sys.modules.get("torch")
    if torch is not None and all(isinstance(each, torch.Tensor) for each in values):
        take = _field(list(map(dtypes.to_array, values)), path, fill)
        return lambda group: dtypes.as_tensor(take(group))
    ranks = list(map(_rank, values))
    if set(ranks) == {0}:
        return exact.stack(values, what).__getitem__
    # An empty list may as well be one of strings.
    if None not in ranks or any(rank and len(each) for rank, each in zip(ranks, values, strict=True)):
        if not all(ranks):
            odd = next(each for rank, each in zip(ranks, values, strict=True) if not rank)
            raise ValueError(
                f"{what} is a sequence of numbers in some rows and {odd!r:.60} in another, so it cannot be padded. "
                "Before bucket(), give it a sequence in every row, or drop it, with map()."
            )
        return _padded([_array(each, what) for each in values], what, fill)
    return lambda group: [values[at] for at in group]


def _rank(value: Any) -> int | None:
    """How many axes of numbers it has. None if it holds something else."""
    if isinstance(value, (list, tuple, range)):
        inner = _rank(value[0]) if value else 0
        return None if inner is None else inner + 1
    if isinstance(value, (np.ndarray, np.generic)):
        return value.ndim if value.dtype.kind in "biufc" or dtypes.torch_only(value.dtype) else None
    if isinstance(value, NUMBERS):
        return 0
    return getattr(value, "ndim", None) if hasattr(value, "__array__") else None


def _array(value: Any, what: str) -> NDArray[Any]:
    array = dtypes.unmasked(exact.as_array(value, what))
    if _rank(array) is None:
        raise ValueError(f"{what} has other values among its numbers, so it cannot be padded. Replace them with map().")
    return array


def _padded(arrays: Sequence[NDArray[Any]], what: str, fill: int) -> Take:
    # An empty list has neither a type nor further axes.
    telling = [each for each in arrays if each.shape != (0,) or each.dtype != np.float64] or [np.empty(0, np.int64)]
    shape = telling[0].shape
    axis = _varying_axis(list(dict.fromkeys(each.shape for each in telling)), what)
    dtype = exact.common_type(telling, what)
    if fill and dtype.kind in "bu":
        if not all(exact.holds(np.dtype(np.int64), each) for each in telling):
            raise exact.mixed(what, [dtype, fill])
        dtype = np.dtype(np.int64)

    def take(group: list[int]) -> NDArray[Any]:
        chosen = [arrays[at] for at in group]
        sizes = [each.shape[axis] if each.ndim == len(shape) else 0 for each in chosen]
        batch = np.full((len(chosen), *shape[:axis], max(sizes), *shape[axis + 1 :]), fill, dtype)
        whole = (slice(None),) * axis
        for row, each, size in zip(batch, chosen, sizes, strict=True):
            if size:
                row[(*whole, slice(size))] = each
        return batch

    return take


def _varying_axis(shapes: list[tuple[int, ...]], what: str) -> int:
    """Time is the first axis of some audio libraries' arrays, and the last of others'."""
    axes = [axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1]
    if len(axes) > 1 or len(set(map(len, shapes))) > 1:
        raise ValueError(
            f"{what} can be padded along one axis, but its shapes differ in more: {reprlib.repr(shapes)}. "
            "Before bucket(), make the other axes agree with map()."
        )
    return axes[0] if axes else 0
