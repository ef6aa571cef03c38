"""The kernel that gathers rows between two addresses, fetching ahead and writing past the cache."""

from __future__ import annotations

from typing import Any

from numba import uint64

from stoker.system.native import LINE, copy_bytes, fence, kernel, part, prefetch, stream_line

_ROWS_AHEAD = 8
_BYTES_AHEAD = 1024
"""Further into a row, the processor fetches ahead by itself."""
_STREAM_FROM = 2 << 20
"""A result of this size would not stay in the core's cache, and would push the source out of it."""


@part
def gather_part(ids: Any, target: int, source: int, stride: int, width: int, rows: int) -> bool:
    low = high = 0
    for at in range(len(ids)):
        low, high = min(low, ids[at]), max(high, ids[at])
    if len(ids) and (low < 0 or high >= rows):
        return False
    if width == 8 or width == 4:
        for at in range(len(ids)):
            if width == 8:
                copy_bytes(target + at * 8, source + ids[at] * stride, 8)
            else:
                copy_bytes(target + at * 4, source + ids[at] * stride, 4)
        return True
    streams = (target | width) & (LINE - 1) == 0 and len(ids) * width >= _STREAM_FROM
    for at in range(len(ids)):
        row, ahead = source + ids[at] * stride, source + ids[uint64(min(at + _ROWS_AHEAD, len(ids) - 1))] * stride
        for offset in range(0, min(width, _BYTES_AHEAD) + (ahead & (LINE - 1)), LINE):
            prefetch(ahead + offset)
        if streams:
            for offset in range(0, width, LINE):
                stream_line(target + at * width + offset, row + offset)
        else:
            copy_bytes(target + at * width, row, width)
    fence()
    return True


@kernel
def gather_rows(ids: Any, target: int, source: int, stride: int, width: int, rows: int) -> bool:
    """Copy rows between two addresses. False if an id is out of range."""
    return gather_part(ids, target, source, stride, width, rows)
