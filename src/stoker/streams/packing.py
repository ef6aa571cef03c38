"""Pack documents into rows of one length, by best fit, and lose no token. Only one that exceeds a row is split.

Saved states count rows, so a change in what comes out here changes what a resumed run reads.
"""

from __future__ import annotations

import array
import bisect
import reprlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.tokens.packing import DocumentPool, Segment
from stoker.sources.tokens.source import mark_documents

Ids = NDArray[np.int32]

_MOST = 2**31 - 1
_KEYS = ("input_ids", "tokens")
_CURE = 'Before pack(), use map() to give each document as a list or array of ids, or as a dict with "input_ids".'


def ids_of(row: Any) -> Ids:
    """A copy of its ids, without those that a tokenizer's ``attention_mask`` marks as padding."""
    if type(row) is list or not isinstance(row, Mapping):
        ids, mask = _checked(getattr(row, "ids", row)), getattr(row, "attention_mask", None)
    else:
        ids, mask = _ids_in(row), row.get("attention_mask")
    if mask is None or (type(mask) is list and 0 not in mask):
        return ids
    is_token = np.asarray(mask, bool).ravel()
    if len(is_token) != len(ids):
        raise ValueError(f"A row has {len(ids):,} ids, and an attention_mask of {len(is_token):,}. {_CURE}")
    return ids.compress(is_token)


def _ids_in(row: Mapping[Any, Any]) -> Ids:
    key = next((key for key in _KEYS if key in row), None)
    if key is None:
        raise TypeError(f"pack() needs token ids, but a row has only the fields {reprlib.repr(list(row))}. {_CURE}")
    ids, labels = _checked(row[key]), row.get("labels")
    if labels is not None and np.size(labels) == len(ids) > 1 and not np.array_equal(np.ravel(labels), ids):
        raise ValueError(
            'A row\'s "labels" differ from its ids, and pack() keeps only the ids. '
            "Use bucket(), which keeps every field, or drop the labels with map()."
        )
    return ids


def _checked(values: Any) -> Ids:
    if isinstance(values, (list, tuple, range, array.array)):
        try:  # Several times as fast as NumPy, and it refuses floats and strings.
            ids = np.frombuffer(struct.pack(f"{len(values)}I", *values), np.uint32)
        except (struct.error, TypeError):
            raise _refusal(values) from None
    elif hasattr(values, "__array__"):
        ids = np.asarray(values)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids  # A tokenizer's return_tensors adds an axis.
        if ids.ndim != 1:
            raise ValueError(f"pack() takes one document a row, not an array of shape {ids.shape}. {_CURE}")
    else:
        raise TypeError(f"pack() needs token ids, not the {type(values).__name__} {reprlib.repr(values)}. {_CURE}")
    if len(ids) and (ids.dtype.kind not in "iu" or ids.max() > _MOST or (ids.dtype.kind == "i" and ids.min() < 0)):
        raise _refusal(ids.tolist())
    return ids.astype(np.int32)


def _refusal(values: Sequence[Any]) -> ValueError:
    odd = (each for each in values if not isinstance(each, (int, np.integer)) or not 0 <= each <= _MOST)
    return ValueError(
        f"A token id is an integer from 0 to {_MOST:,}, but a row has {reprlib.repr(next(odd, values))}. {_CURE}"
    )


def pack(sequences: Sequence[Ids], length: int) -> list[dict[str, Ids]]:
    """Each piece of a split document is a segment of its own. Padding is 0 in all three fields."""
    pieces = [each[at : at + length] for each in sequences for at in range(0, len(each), length)]
    rows = sorted(_best_fit(list(enumerate(map(len, pieces))), length))
    if not rows:
        return []
    tokens, segment_ids, positions = np.zeros((3, len(rows), length), np.int32)
    is_start = np.zeros(tokens.shape, bool)
    ends = []
    for row, row_tokens, row_starts in zip(rows, tokens, is_start, strict=True):
        end = 0
        for piece, size in row:
            row_tokens[end : end + size], row_starts[end] = pieces[piece], True
            end += size
        ends.append(end)
    mark_documents(is_start, {"segment_ids": segment_ids, "positions": positions})
    for at, end in enumerate(ends):
        segment_ids[at, end:] = positions[at, end:] = 0
    return [
        {"tokens": tokens[at], "segment_ids": segment_ids[at], "positions": positions[at]} for at in range(len(rows))
    ]


def _best_fit(pieces: list[Segment], length: int) -> Iterator[list[Segment]]:
    """Each row takes the longest piece that fits, until none does."""
    pool = DocumentPool(pieces)
    while pool.lengths:
        row, room = [], length
        while fitting := bisect.bisect_right(pool.lengths, room):
            row.append(pool.take(fitting - 1))
            room -= row[-1][1]
        yield sorted(row)
