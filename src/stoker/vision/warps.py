"""Pillow's affine transform at the same size, bit for bit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.system import simd
from stoker.system.simd import Memory, Value
from stoker.vision.colours import pillow_rounds_products
from stoker.vision.pixels import Pixels

_LANES = 8
_BITS = 16
_REACH = 32000
"""Pillow leaves fixed point a little beyond this many pixels."""
_Terms = tuple[NDArray[Any], NDArray[Any]]
"""What each column and each row of the output add to one coordinate in the input."""


def affine(pixels: Pixels, matrix: Sequence[float], resample: int, fill: Any) -> Pixels | None:
    """``fill`` is None or three levels, as torchvision passes it. None means that the original must run."""
    height, width = pixels.shape
    a, b, c, d, e, f = map(float, matrix[:6])
    reaches = abs(a) * width + abs(b) * height + abs(c), abs(d) * width + abs(e) * height + abs(f), width, height
    if width < _LANES or not all(each < _REACH for each in reaches) or not pillow_rounds_products():
        return None
    levels = (0, 0, 0) if fill is None else fill
    if type(levels) is not tuple or len(levels) != 3 or any(type(each) is not int or each >> 8 for each in levels):
        return None
    out = np.empty(pixels.shape, np.uint32)
    images = np.ascontiguousarray(pixels), out, width, height, int.from_bytes(levels, "little")
    if resample == Image.Resampling.BILINEAR:
        columns, rows = np.arange(width) + 0.5, np.arange(height) + 0.5
        _bilinear(*images, a * columns, b * rows, c, d * columns, e * rows, f)
    elif resample != Image.Resampling.NEAREST:
        return None
    elif b == d == 0:
        zeros = np.zeros(max(width, height), np.int32)
        _nearest(*images, _stepped(a, c, width), zeros, zeros, _stepped(e, f, height))
    else:
        _nearest(*images, *_fixed(a, b, c, width, height), *_fixed(d, e, f, width, height))
    return out


def _stepped(step: float, start: float, count: int) -> NDArray[np.int32]:
    """Without a turn or a shear, Pillow adds up doubles one by one."""
    steps = np.full(count, step)
    steps[0] = start + step * 0.5
    return np.asarray(np.floor(steps.cumsum()) * (1 << _BITS), np.int32)


def _fixed(across: float, down: float, start: float, width: int, height: int) -> _Terms:
    x, y, first = (math.floor(each * (1 << _BITS) + 0.5) for each in (across, down, start + across * 0.5 + down * 0.5))
    return np.arange(width, dtype=np.int32) * x, np.arange(height, dtype=np.int32) * y + first


@simd.kernel
def _nearest(
    source: Memory,
    out: Memory,
    width: Value,
    height: Value,
    fill: Value,
    x_by_column: Memory,
    x_by_row: Memory,
    y_by_column: Memory,
    y_by_row: Memory,
) -> None:
    wide, high = width.to(np.uint32), height.to(np.uint32)
    for row in simd.loop(height):
        for column in simd.chunks(width, _LANES):
            # Unsigned, a negative coordinate is too large.
            x = (x_by_column.load(column, _LANES) + x_by_row[row]).view(np.uint32) >> _BITS
            y = (y_by_column.load(column, _LANES) + y_by_row[row]).view(np.uint32) >> _BITS
            inside = (x < wide) & (y < high)
            pixels = source[simd.where(inside, y * wide + x, simd.constant(0, np.uint32))]
            out[row * width + column] = simd.where(inside, pixels, fill.to(np.uint32))


@simd.kernel
def _bilinear(
    source: Memory,
    out: Memory,
    width: Value,
    height: Value,
    fill: Value,
    x_by_column: Memory,
    x_by_row: Memory,
    x_start: Value,
    y_by_column: Memory,
    y_by_row: Memory,
    y_start: Value,
) -> None:
    lanes = _LANES // 2
    for row in simd.loop(height):
        for column in simd.chunks(width, lanes):
            in_x, xs, right = _neighbours(x_by_column.load(column, lanes) + x_by_row[row] + x_start, width)
            in_y, ys, down = _neighbours(y_by_column.load(column, lanes) + y_by_row[row] + y_start, height)
            corners = [source[y * width.to(np.int32) + x].view(np.int32) for y in ys for x in xs]
            pixels = simd.constant(0, np.int32)
            for shift in (0, 8, 16):
                a, b, c, d = (((each >> shift) & 255).to(np.float64) for each in corners)
                upper, lower = a + (b - a) * right, c + (d - c) * right
                pixels |= (upper + (lower - upper) * down).to(np.int32) << shift
            out[row * width + column] = simd.where(in_x & in_y, pixels.view(np.uint32), fill.to(np.uint32))


def _neighbours(place: Value, size: Value) -> tuple[Value, list[Value], Value]:
    """Whether it is inside, the pixels on either side of it, and the second one's share."""
    before, last = simd.floor(place - 0.5), size.to(np.int32) - 1
    sides = [simd.minimum(simd.maximum(before.to(np.int32) + step, 0), last) for step in (0, 1)]
    return (place >= 0) & (place < size.to(np.float64)), sides, place - 0.5 - before
