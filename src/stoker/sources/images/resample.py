"""Crop, resize, flip, normalise and lay out a decoded picture in one compiled pass, without the GIL.

The filter is Pillow's bilinear: a triangle that widens with the reduction. Weights have 8 bits, so sums fit in 16, and
a pixel's four sums move as one 64-bit word.
"""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.sources.images.crops import Box
from stoker.sources.images.decode import Pixels
from stoker.system import simd
from stoker.system.simd import Memory, Value, Variable

Count = TypeVar("Count", int, Value)

_ONE = 256
_WIDE = 16
"""Rows are blended this many pixels at a time."""
_GROUP = 4
"""Columns are blended for this many output pixels at a time, and by this many taps, which covers a reduction of 2."""


def resample(pixels: Pixels, box: Box, reduced: int, table: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill ``out``, which is channels by height by width, with ``box`` of ``pixels``.

    The decoder has ``reduced`` them by that factor. ``table`` has each channel's 256 values.
    """
    (left, top, right, bottom), (_, height, width), (rows, columns) = map(float, box), out.shape, pixels.shape
    down, across = _reach(bottom - top, height, reduced), _reach(right - left, width, reduced)
    tall, wide, columns = _padded(math.ceil(2 * down)), _padded(math.ceil(2 * across)), columns // 4
    words = _words(height, tall) + _words(width, wide) + width + _GROUP + columns + wide
    axes = (top, bottom, height, rows, down, left, right, width, columns, across)
    _kernel(pixels, np.empty(words, np.int64), table, out, *out.strides, *axes)


def _reach(span: float, size: int, reduced: int) -> float:
    """The filter's, in input pixels. The decoder's reduction has blurred already, by a variance that it leaves out."""
    step = span / size
    return math.sqrt(max(1.0, step * step - 0.5 + 0.5 / (reduced * reduced)))


def _padded(taps: Count) -> Count:
    return (taps + (_GROUP - 1)) & -_GROUP


def _words(size: Count, padded: Count) -> Count:
    """What an axis takes of the scratch memory. Its last group may reach past ``size``."""
    return (size + _GROUP) * (padded + 1)


class _Axis:
    """``size`` output pixels, from ``length`` input pixels. ``stop < start`` mirrors them."""

    def __init__(self, scratch: Memory, start: Value, stop: Value, size: Value, length: Value, reach: Value) -> None:
        self.start, self.stop, self.size, self.length, self.reach = start, stop, size, length, reach
        self.taps = simd.ceil(2 * reach).to(np.int64)
        self.padded = _padded(self.taps)
        self.firsts = scratch
        """For each output pixel, the first input pixel that it reads."""
        self.weights = scratch.after(size + _GROUP)
        """``padded`` words for each output pixel. Past the input's end they are 0."""
        self.rest = scratch.after(_words(size, self.padded))


@simd.kernel
def _kernel(pixels: Memory, scratch: Memory, table: Memory, out: Memory, *numbers: Value) -> None:
    out_channel, out_row, out_pixel = (stride / out.dtype.itemsize for stride in numbers[:3])
    down = _Axis(scratch, *numbers[3:8])
    across = _Axis(down.rest, *numbers[8:])
    row, line = across.rest, across.rest.after(across.size + _GROUP)  # Of the result, and of the picture.
    _weigh(down)
    _weigh(across)
    ends = across.firsts[0], across.firsts[across.size - 1]
    left, right = simd.minimum(*ends), simd.minimum(simd.maximum(*ends) + across.taps, across.length)
    for y in simd.loop(down.size):
        _blend_rows(pixels, across.length, down, y, left, right, line)
        _blend_columns(line, across, row)
        starts = [y * out_row + channel * out_channel for channel in range(3)]
        for x in simd.loop(across.size):
            word = row[x]
            for channel, start in enumerate(starts):
                out[start + x * out_pixel] = table[(word >> 16 * channel + 8 & 255) + 256 * channel]


def _weigh(axis: _Axis) -> None:
    axis.firsts[axis.size] = simd.constant(0, lanes=_GROUP)
    step = simd.absolute(axis.stop - axis.start) / axis.size.to(float)
    for position in simd.loop(axis.size):
        at = simd.where(axis.start < axis.stop, position, axis.size - 1 - position)
        centre = simd.minimum(axis.start, axis.stop) + (position.to(float) + 0.5) * step - 0.5
        centre = simd.minimum(centre, (axis.length - 1).to(float))
        axis.firsts[at] = first = simd.maximum(simd.floor(centre - axis.reach).to(np.int64) + 1, 0)
        taps = simd.minimum(axis.taps, axis.length - first)
        total, running, given = (Variable(simd.constant(0, dtype)) for dtype in (float, float, np.int64))
        for tap in simd.loop(taps):
            total.value += _triangle(axis.reach, (first + tap).to(float) - centre)
        for tap in simd.loop(axis.padded):  # Rounding the running sum keeps the total exact.
            running.value += simd.where(tap < taps, _triangle(axis.reach, (first + tap).to(float) - centre), 0)
            due = (running.value / total.value * _ONE + 0.5).to(np.int64)
            axis.weights[at * axis.padded + tap] = (due - given.value).to(np.uint16).repeated(4).view(np.int64)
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
                    total.value += levels * down.weights[y * down.padded + tap].to(np.uint16)
                line[left + x] = (total.value >> 8).view(np.int64)


def _blend_columns(line: Memory, across: _Axis, row: Memory) -> None:
    for x in simd.loop(across.size, _GROUP):
        places = [(across.firsts[x + each], (x + each) * across.padded) for each in range(_GROUP)]
        sums = [Variable(simd.constant(_ONE // 2 // _GROUP, np.uint16, 4 * _GROUP)) for _ in places]
        for tap in simd.loop(across.padded, _GROUP):
            for (first, at), total in zip(places, sums, strict=True):
                weights = across.weights.load(at + tap, _GROUP).view(np.uint16)
                total.value += line.load(first + tap, _GROUP).view(np.uint16) * weights
        # Each of the four vectors is folded into one pixel. No channel's sum carries into the next.
        a, b, c, d = (total.value.view(np.int64) for total in sums)
        ab, cd = (one.take([0, 4, 2, 6], other) + one.take([1, 5, 3, 7], other) for one, other in ((a, b), (c, d)))
        row[x] = ab.take([0, 1, 4, 5], cd) + ab.take([2, 3, 6, 7], cd)
