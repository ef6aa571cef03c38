"""Crop, resize, flip, normalise and lay out a decoded picture in one compiled pass, without the GIL.

The filter is Pillow's bilinear: a triangle that widens with the reduction. Weights have 8 bits, so a pixel's four
16-bit channels share one 64-bit word and one multiplication.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.errors import require

numba = require("numba", "images")

from stoker.system.numba_cache import cached  # noqa: E402

_ONE = 256
_GROUP = 4
"""Taps are applied this many at a time, which covers a reduction of up to 2."""
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _part(function: Callable[..., Any]) -> Any:
    """Compile a function that only ``resample`` calls, so that it needs no wrapper for Python."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


@_part
def _taps(start: float, stop: float, count: int, length: int, reduced: int) -> Any:
    """For each of ``count`` outputs, its first input and the weights. ``stop < start`` mirrors them."""
    step = abs(stop - start) / count
    # The decoder's reduction has blurred already, by a variance that this filter leaves out.
    reach = max(1.0, step * step - 0.5 + 0.5 / (reduced * reduced)) ** 0.5
    firsts = np.empty(count, np.uint64)
    weights = np.zeros((count, int(np.ceil(2 * reach / _GROUP)) * _GROUP), np.uint16)
    for position in range(count):
        at = position if start < stop else count - 1 - position
        centre = min(min(start, stop) + (position + 0.5) * step - 0.5, length - 1.0)
        first = max(0, int(np.floor(centre - reach)) + 1)
        taps = min(weights.shape[1], length - first)
        total = 0.0
        for tap in range(taps):
            total += max(0.0, reach - abs(first + tap - centre))
        firsts[at], running, given = first, 0.0, 0
        for tap in range(taps):  # Rounding the running sum keeps the total exact.
            running += max(0.0, reach - abs(first + tap - centre))
            due = int(running / total * _ONE + 0.5)
            weights[at, tap], given = due - given, due
    return firsts, weights


@_part
def _blend_rows(pixels: Any, first: int, weights: Any, left: int, line: Any) -> None:
    last, size, word = pixels.shape[0] - 1, line.size, np.uint16
    for tap in range(0, weights.size, _GROUP):
        a, b = pixels[min(first + tap, last), left:], pixels[min(first + tap + 1, last), left:]
        c, d = pixels[min(first + tap + 2, last), left:], pixels[min(first + tap + 3, last), left:]
        p, q, r, s = weights[tap], weights[tap + 1], weights[tap + 2], weights[tap + 3]
        keep, half = word(tap > 0), word(0 if tap else _ONE // 2)
        shift = word(8 if tap + _GROUP == weights.size else 0)
        for x in range(size):
            line[x] = word(line[x] * keep + half + a[x] * p + b[x] * q + c[x] * r + d[x] * s) >> shift


@_part
def _blend_columns(line: Any, firsts: Any, weights: Any, row: Any) -> None:
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)
    row[:] = 0x0080008000800080
    for tap in range(0, weights.shape[0], _GROUP):
        part, p, q, r, s = line[tap:], weights[tap], weights[tap + 1], weights[tap + 2], weights[tap + 3]
        for x in range(row.size):
            at = firsts[x]
            row[x] += part[at] * p[x] + part[at + one] * q[x] + part[at + two] * r[x] + part[at + three] * s[x]


@_part
def _emit(row: Any, table: Any, planar: bool, out: Any, y: int) -> None:
    width, plane, parts = row.size, out.size // 3, row.view(np.uint8)
    if planar:
        red, green, blue = out[y * width :], out[plane + y * width :], out[2 * plane + y * width :]
        for x in range(width):
            red[x] = table[0, parts[8 * x + 1]]
            green[x] = table[1, parts[8 * x + 3]]
            blue[x] = table[2, parts[8 * x + 5]]
    else:
        line = out[3 * y * width :]
        for x in range(width):
            line[3 * x] = table[0, parts[8 * x + 1]]
            line[3 * x + 1] = table[1, parts[8 * x + 3]]
            line[3 * x + 2] = table[2, parts[8 * x + 5]]


@functools.partial(cached, **_OPTIONS)
def resample(pixels: Any, box: Any, reduced: int, height: int, width: int, table: Any, planar: bool, out: Any) -> None:
    """Fill the flat ``out`` with ``box`` of ``pixels``, through a row of ``table`` for each channel."""
    left, top, right, bottom = box
    tops, row_weights = _taps(top, bottom, height, pixels.shape[0], reduced)
    lefts, weights = _taps(left, right, width, pixels.shape[1] // 4, reduced)
    column_weights = np.empty((weights.shape[1], width), np.uint64)
    low = min(lefts[0], lefts[-1])
    for x in range(width):
        lefts[x] -= low
        for tap in range(weights.shape[1]):
            column_weights[tap, x] = weights[x, tap]
    line = np.zeros(int(max(lefts[0], lefts[-1])) + weights.shape[1], np.uint64)
    channels = line.view(np.uint16)[: pixels.shape[1] - 4 * np.int64(low)]
    row = np.empty(width, np.uint64)
    for y in range(height):
        _blend_rows(pixels, np.int64(tops[y]), row_weights[y], 4 * np.int64(low), channels)
        _blend_columns(line, lefts, column_weights, row)
        _emit(row, table, planar, out, y)


@functools.partial(cached, **_OPTIONS)
def look_up(rgb: Any, from_planar: bool, table: Any, planar: bool, out: Any) -> None:
    """Fill the flat ``out`` with the flat ``rgb`` as it is, through a row of ``table`` for each channel."""
    count = rgb.size // 3
    for channel in range(3):
        levels = table[channel]
        source = rgb[channel * count : (channel + 1) * count : 1] if from_planar else rgb[channel::3]
        target = out[channel * count : (channel + 1) * count : 1] if planar else out[channel::3]
        for at in range(count):
            target[at] = levels[source[at]]
