"""Crop, resize, flip, normalise and lay out a decoded picture in one compiled pass, without the GIL.

The filter is Pillow's bilinear: a triangle that widens with the reduction. Weights have 8 bits, so sums fit in 16, and
a pixel's four sums move as one 64-bit word.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.sources.images.crops import Box
from stoker.sources.images.decode import Pixels
from stoker.system import simd
from stoker.system.simd import Memory, Value, Variable

_ONE = 256
_WIDE = 16
"""Rows are blended this many pixels at a time."""
_GROUP = 4
"""Columns are blended for this many output pixels at a time, and by this many taps, which covers a reduction of 2."""


def resample(pixels: Pixels, box: Box, reduced: int, table: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill ``out``, which is channels by height by width, with ``box`` of ``pixels``.

    The decoder has ``reduced`` them by that factor. ``table`` has each channel's 256 values.
    """
    (left, top, right, bottom), (_, height, width) = box, out.shape
    down = _axis(top, bottom, height, len(pixels), reduced)
    across = _axis(left, right, width, pixels.shape[1] // 4, reduced)
    # The first holds a blended row of the picture, and the second a row of the result.
    line, row = (np.empty(4 * size, np.uint16) for size in (across.length + across.padded, width + _GROUP))
    strides = (each // out.itemsize for each in out.strides)
    _kernel(pixels, line, row, table, out, *strides, *down, *across)


class _Axis(NamedTuple):
    """In the kernel, each field is its stand-in."""

    start: Any
    step: Any
    mirrored: Any
    reach: Any
    taps: Any
    padded: Any
    """``taps``, rounded up to whole groups."""
    length: Any
    """Of the input."""
    size: Any
    """Of the output."""
    firsts: Any
    """For each output pixel, the first input pixel that it reads."""
    weights: Any
    """By output pixel, tap and channel. Past the input's end they are 0."""


def _axis(start: float, stop: float, size: int, length: int, reduced: int) -> _Axis:
    step = float(abs(stop - start)) / size
    # The decoder's reduction has blurred already, by a variance that this filter leaves out.
    reach = math.sqrt(max(1.0, step * step - 0.5 + 0.5 / (reduced * reduced)))
    taps = math.ceil(2 * reach)
    padded = taps + -taps % _GROUP
    firsts, weights = np.empty(size + _GROUP, np.int64), np.empty((size + _GROUP, padded, 4), np.uint16)
    return _Axis(float(min(start, stop)), step, int(start >= stop), reach, taps, padded, length, size, firsts, weights)


@simd.kernel
def _kernel(
    pixels: Memory,
    line: Memory,
    row: Memory,
    table: Memory,
    out: Memory,
    out_channel: Value,
    out_row: Value,
    out_pixel: Value,
    *axes: Value | Memory,
) -> None:
    down, across = _Axis(*axes[: len(axes) // 2]), _Axis(*axes[len(axes) // 2 :])
    _weigh(down)
    _weigh(across)
    ends = across.firsts[0], across.firsts[across.size - 1]
    left, right = simd.minimum(*ends), simd.minimum(simd.maximum(*ends) + across.taps, across.length)
    for y in simd.loop(down.size):
        _blend_rows(pixels, across.length, down, y, left, right, line)
        _blend_columns(line, across, row)
        starts = [y * out_row + channel * out_channel for channel in range(3)]
        for x in simd.loop(across.size):
            word = row.load(4 * x, 4).view(np.int64)
            for channel, start in enumerate(starts):
                out[start + x * out_pixel] = table[(word >> 16 * channel & 255) + 256 * channel]


def _weigh(axis: _Axis) -> None:
    axis.firsts[axis.size] = simd.constant(0, lanes=_GROUP)  # The last group may reach past the end.
    for position in simd.loop(axis.size):
        at = simd.where(axis.mirrored > 0, axis.size - 1 - position, position)
        centre = axis.start + (position.to(float) + 0.5) * axis.step - 0.5
        centre = simd.minimum(centre, (axis.length - 1).to(float))
        axis.firsts[at] = first = simd.maximum(simd.floor(centre - axis.reach).to(np.int64) + 1, 0)
        taps = simd.minimum(axis.taps, axis.length - first)
        total, running, given = (Variable(simd.constant(0, dtype)) for dtype in (float, float, np.int64))
        for tap in simd.loop(taps):
            total.value += _triangle(axis.reach, (first + tap).to(float) - centre)
        for tap in simd.loop(axis.padded):  # Rounding the running sum keeps the total exact.
            running.value += simd.where(tap < taps, _triangle(axis.reach, (first + tap).to(float) - centre), 0)
            due = (running.value / total.value * _ONE + 0.5).to(np.int64)
            axis.weights[4 * (at * axis.padded + tap)] = (due - given.value).to(np.uint16).repeated(4)
            given.value = due


def _triangle(reach: Value, distance: Value) -> Value:
    return simd.maximum(reach - simd.absolute(distance), 0)


def _blend_rows(pixels: Memory, width: Value, down: _Axis, y: Value, left: Value, right: Value, line: Memory) -> None:
    first = down.firsts[y]
    taps = simd.minimum(down.taps, down.length - first)
    for count, fits in ((_WIDE, right - left >= _WIDE), (1, right - left < _WIDE)):
        with simd.when(fits):
            for x in simd.chunks(right - left, count):
                total = Variable(simd.constant(_ONE // 2, np.uint16, 4 * count))
                for tap in simd.loop(taps):
                    levels = pixels.load(4 * ((first + tap) * width + left + x), 4 * count).to(np.uint16)
                    total.value += levels * down.weights[4 * (y * down.padded + tap)]
                line[4 * (left + x)] = total.value >> 8


def _blend_columns(line: Memory, across: _Axis, row: Memory) -> None:
    for x in simd.loop(across.size, _GROUP):
        places = [(across.firsts[x + each], (x + each) * across.padded) for each in range(_GROUP)]
        sums = [Variable(simd.constant(_ONE // 2 // _GROUP, np.uint16, 4 * _GROUP)) for _ in places]
        for tap in simd.loop(across.padded, _GROUP):
            for (first, at), total in zip(places, sums, strict=True):
                weights = across.weights.load(4 * (at + tap), 4 * _GROUP)
                total.value += line.load(4 * (first + tap), 4 * _GROUP) * weights
        # Each of the four vectors is folded into one pixel. No channel's sum carries into the next.
        a, b, c, d = (total.value.view(np.uint64) for total in sums)
        ab, cd = (one.take([0, 4, 2, 6], other) + one.take([1, 5, 3, 7], other) for one, other in ((a, b), (c, d)))
        row[4 * x] = (ab.take([0, 1, 4, 5], cd) + ab.take([2, 3, 6, 7], cd)).view(np.uint16) >> 8
