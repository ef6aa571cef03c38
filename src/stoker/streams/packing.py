"""Pack documents into rows of one length, by best fit, and lose no token.

Saved states count rows, so a change in what comes out here changes what a resumed run reads.
"""

from __future__ import annotations

import bisect
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.tokens.packing import DocumentPool, Segment
from stoker.sources.tokens.source import mark_documents

_DTYPE = np.dtype(np.int32)
_MOST = 2**31 - 1
_KEYS = ("input_ids", "tokens")


def ids_of(row: Any) -> NDArray[np.int32]:
    if type(row) is not list and type(row) is not np.ndarray:
        row = _sequence_in(row)
    if isinstance(row, (list, tuple, range)):
        try:
            ids = np.frombuffer(struct.pack(f"{len(row)}i", *row), _DTYPE)
        except (struct.error, TypeError):
            raise _refusal(row) from None
    else:
        ids = np.asarray(row)
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() > _MOST)):
        raise _refusal(ids.tolist())
    return ids.astype(_DTYPE)


def _sequence_in(row: Any) -> Any:
    if isinstance(row, Mapping):
        row = next((row[key] for key in _KEYS if key in row), row)
    row = getattr(row, "ids", row)
    if isinstance(row, (list, tuple, range)) or hasattr(row, "__array__"):
        return row
    raise TypeError("pack() needs token ids.")


def _refusal(values: Any) -> Exception:
    return ValueError("pack() needs token ids.")


def pack(documents: list[Any], length: int) -> list[dict[str, NDArray[np.int32]]]:
    pieces = [each[at : at + length] for each in documents for at in range(0, len(each), length)]
    if not pieces:
        return []
    pool = DocumentPool(list(enumerate(map(len, pieces))))
    rows = []
    while pool.lengths:
        row: list[Segment] = []
        room = length
        while at := bisect.bisect_right(pool.lengths, room):
            row.append(pool.take(at - 1))
            room -= row[-1][1]
        rows.append(sorted(row))
    rows.sort()
    out = {name: np.zeros((len(rows), length), _DTYPE) for name in ("tokens", "segment_ids", "positions")}
    is_start, is_padding = np.zeros((2, len(rows), length), bool)
    for number, row in enumerate(rows):
        at = 0
        for piece, size in row:
            out["tokens"][number, at : at + size], is_start[number, at] = pieces[piece], True
            at += size
        is_padding[number, at:] = True
    mark_documents(is_start, out)
    out["segment_ids"][is_padding] = out["positions"][is_padding] = 0
    return [{name: each[at] for name, each in out.items()} for at in range(len(rows))]
