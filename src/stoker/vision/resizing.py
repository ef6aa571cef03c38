"""Pillow's resize, bit for bit: a pass across and a pass down, each in fixed point and rounded to bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from stoker.system import simd
from stoker.system.simd import Memory, Value, Variable
from stoker.vision.pixels import Box, Pixels

_BITS = 22
_HALF = 1 << (_BITS - 1)
_ROWS = 4
_BYTES = 32
_PILLOW = int(PIL.__version__.split(".")[0])
_TALL = 100
"""Releases of Pillow differ on images that are this many times as high as wide."""
_Floats = NDArray[np.float64]


def _triangle(x: _Floats) -> _Floats:
    return np.maximum(1.0 - x, 0.0)


def _cubic(x: _Floats) -> _Floats:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0.0))


FILTERS: dict[int, tuple[float, Callable[[_Floats], _Floats]]] = {
    Image.Resampling.BILINEAR: (1.0, _triangle),
    Image.Resampling.BICUBIC: (2.0, _cubic),
}
"""How far each reaches, and its weight at a distance."""


class _Taps(NamedTuple):
    firsts: NDArray[np.int64]
    """For each output pixel, the first input pixel that it reads."""
    weights: NDArray[np.int32]
    """An even number for each output pixel. All lie inside the input, unless it has fewer pixels than that."""

    def part(self, start: int, stop: int) -> tuple[_Taps, int, int]:
        """For these output pixels, and the input pixels that they read."""
        firsts = self.firsts[start:stop]
        return _Taps(firsts, self.weights[start:stop]), int(firsts[0]), int(firsts[-1]) + self.weights.shape[1]


@functools.lru_cache(1024)
def _taps(old: int, new: int, resample: int) -> _Taps:
    """Each float operation is Pillow's, in its order."""
    reach, weigh = FILTERS[resample]
    scale = old / new
    stretch = max(scale, 1.0)
    centres = (np.arange(new) + 0.5) * scale
    starts = np.maximum((centres - reach * stretch + 0.5).astype(np.int64), 0)
    stops = np.minimum((centres + reach * stretch + 0.5).astype(np.int64), old)
    count = 2 * math.ceil((stops - starts).max() / 2)
    firsts = np.minimum(starts, old - count)
    places = firsts + np.arange(count)[:, None]
    weights = weigh(np.abs((places - centres + 0.5) * (1.0 / stretch))) * ((starts <= places) & (places < stops))
    weights /= functools.reduce(np.add, weights)
    return _Taps(firsts, (weights * (1 << _BITS) + np.copysign(0.5, weights)).T.astype(np.int32, order="C"))


def resize(
    read: Callable[[Box], Pixels], old: tuple[int, int], new: tuple[int, int], resample: int, box: Box
) -> Pixels | None:
    """``box`` of the resized image, reading no more than that needs. None if either is too small for the kernels."""
    across, left, right = _taps(old[0], new[0], resample).part(box[0], box[2])
    down, top, bottom = _taps(old[1], new[1], resample).part(box[1], box[3])
    if min(left, top) < 0 or 4 * min(box[2] - box[0], right - left) < _BYTES or old[1] > _TALL * old[0]:
        return None
    pixels = read((left, top, right, bottom))
    if pixels.strides[1] != 4:
        pixels = np.ascontiguousarray(pixels)
    if goes_down_first(old, new):
        return _new_width(_new_height(pixels, down, top), across, left)
    return _new_height(_new_width(pixels, across, left), down, top)


def goes_down_first(old: tuple[int, int], new: tuple[int, int]) -> bool:
    """The order of the passes changes the rounding."""
    return _PILLOW >= 13 and old[1] - new[1] > max(0, 2 * (old[0] - new[0]))


def _new_width(pixels: Pixels, taps: _Taps, left: int) -> Pixels:
    height, (width, count) = len(pixels), taps.weights.shape
    out = np.empty((height + _ROWS, width), np.uint32)
    _across(pixels, pixels.strides[0] // 4, height, *taps, count, left, out, width)
    return out[:height]


def _new_height(pixels: Pixels, taps: _Taps, top: int) -> Pixels:
    (height, count), width = taps.weights.shape, pixels.shape[1]
    out = np.empty((height, width), np.uint32)
    _down(pixels, pixels.strides[0] // 4, height, *taps, count, top, out, width)
    return out


@simd.kernel
def _across(
    source: Memory,
    stride: Value,
    height: Value,
    firsts: Memory,
    weights: Memory,
    count: Value,
    left: Value,
    out: Memory,
    width: Value,
) -> None:
    """A vector holds two neighbouring pixels, and four rows share each pair of weights."""
    for y in simd.loop(height, _ROWS):
        rows = [simd.minimum(y + row, height - 1) * stride - left for row in range(_ROWS)]
        for x in simd.loop(width):
            first, sums = firsts[x], [Variable(simd.constant(_HALF // 2, np.int32, 8)) for _ in rows]
            for tap in simd.loop(count, 2):
                pair = weights.load(x * count + tap, 2).take([0, 0, 0, 0, 1, 1, 1, 1])
                for row, total in zip(rows, sums, strict=True):
                    total.value += source.load(row + first + tap, 2).view(np.uint8).to(np.int32) * pair
            a, b, c, d = (total.value for total in sums)
            levels = _folded(a, b).take(range(16), _folded(c, d))
            pixels = simd.to_byte(levels >> _BITS).view(np.uint32)
            for number in range(_ROWS):
                out[(y + number) * width + x] = pixels.lane(number)


def _folded(first: Value, second: Value) -> Value:
    return first.take([0, 1, 2, 3, 8, 9, 10, 11], second) + first.take([4, 5, 6, 7, 12, 13, 14, 15], second)


@simd.kernel
def _down(
    source: Memory,
    stride: Value,
    height: Value,
    firsts: Memory,
    weights: Memory,
    count: Value,
    top: Value,
    out: Memory,
    width: Value,
) -> None:
    for y in simd.loop(height):
        first = firsts[y] - top
        for x in simd.chunks(width, _BYTES // 4):
            total = Variable(simd.constant(_HALF, np.int32, _BYTES))
            for tap in simd.loop(count):
                levels = source.load((first + tap) * stride + x, _BYTES // 4).view(np.uint8).to(np.int32)
                total.value += levels * weights[y * count + tap]
            out[y * width + x] = simd.to_byte(total.value >> _BITS).view(np.uint32)
