"""torchvision's changes to the colours of a Pillow image, bit for bit. None means that the original must run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.system import simd
from stoker.system.simd import Memory, Value, Variable
from stoker.vision.pixels import Pixels

_LANES = 8
_LEVELS = np.arange(256)
_EACH_CHANNEL = 0x010101
_LARGEST_FACTOR = 1e6
"""255 times this still fits 32 bits."""


def brightness(pixels: Pixels, factor: float) -> Pixels | None:
    return _enhanced(_from_level, pixels, factor, 0)


def contrast(pixels: Pixels, factor: float) -> Pixels | None:
    if pixels.size < _LANES:
        return None
    pixels, sums = np.ascontiguousarray(pixels), np.empty(_LANES, np.int64)
    _sum_lumas(pixels, pixels.size, sums)
    return _enhanced(_from_level, pixels, factor, int(sum(sums.tolist()) / pixels.size + 0.5))


def saturation(pixels: Pixels, factor: float) -> Pixels | None:
    return _enhanced(_from_grey, pixels, factor)


def sharpness(pixels: Pixels, factor: float) -> Pixels | None:
    height, width = pixels.shape
    out = _enhanced(_from_smooth, pixels, factor, width) if (height - 2) * width - 2 >= _LANES else None
    if out is not None:
        for edge in (0, -1):
            out[edge], out[:, edge] = pixels[edge], pixels[:, edge]
    return out


def hue(pixels: Pixels, factor: float) -> Pixels | None:
    hsv = _run(_to_hsv, pixels) if abs(factor) <= 0.5 and pillow_rounds_products() else None
    return None if hsv is None else _run(_from_hsv, hsv, int(factor * 255))


def grey(pixels: Pixels) -> Pixels | None:
    return _run(_grey, pixels)


def posterize(pixels: Pixels, bits: int) -> Pixels | None:
    if not isinstance(bits, int) or not 1 <= bits <= 8:
        return None
    return pixels & np.uint32((256 - (256 >> bits)) * _EACH_CHANNEL)


def solarize(pixels: Pixels, threshold: float) -> Pixels | None:
    return _run(_invert_from, pixels, math.ceil(threshold)) if 0 <= threshold <= 255 else None


def equalize(pixels: Pixels) -> Pixels | None:
    pixels, counts = np.ascontiguousarray(pixels), np.zeros((3, 256), np.int64)
    _count_levels(pixels.view(np.uint8), pixels.size, counts)
    steps = (pixels.size - counts[range(3), 255 - (counts[:, ::-1] > 0).argmax(1)])[:, None] // 255
    spread = (steps // 2 + counts.cumsum(1) - counts) // np.maximum(steps, 1)
    return _looked_up(pixels, np.where(steps, spread, _LEVELS))


def autocontrast(pixels: Pixels) -> Pixels | None:
    if pixels.size < _LANES:
        return None
    pixels, ends = np.ascontiguousarray(pixels), np.empty((2, _LANES, 4), np.uint8)
    _find_extremes(pixels, pixels.size, ends)
    tables = []
    for low, high in zip(ends[0].min(0).tolist()[:3], ends[1].max(0).tolist(), strict=False):
        scale = 255.0 / max(high - low, 1)
        tables.append(_LEVELS * scale - low * scale if low < high else _LEVELS)
    return _looked_up(pixels, np.array(tables))


@functools.cache
def pillow_rounds_products() -> bool:
    """False if Pillow's compiler fused products with sums, as is usual on ARM. Too few bytes would show it."""
    return Image.blend(Image.new("L", (1, 1), 100), Image.new("L", (1, 1), 0), 0.99).getpixel((0, 0)) == 1


def _run(kernel: Callable[..., None], pixels: Pixels, *arguments: Any) -> Pixels | None:
    if pixels.size < _LANES:
        return None
    out = np.empty(pixels.shape, np.uint32)
    kernel(np.ascontiguousarray(pixels), pixels.size, out, *arguments)
    return out


def _enhanced(kernel: Callable[..., None], pixels: Pixels, factor: float, *arguments: int) -> Pixels | None:
    known = abs(factor) <= _LARGEST_FACTOR and pillow_rounds_products()
    return _run(kernel, pixels, float(factor), *arguments) if known else None


def _looked_up(pixels: Pixels, tables: NDArray[Any]) -> Pixels | None:
    levels = np.minimum(np.maximum(tables, 0), 255).astype(np.uint32)
    return _run(_look_up, pixels, levels << np.array([[0], [8], [16]], np.uint32))


def _channels(pixels: Value) -> list[Value]:
    return [(pixels.view(np.int32) >> shift) & 255 for shift in (0, 8, 16)]


def _joined(channels: list[Value]) -> Value:
    red, green, blue = channels
    return (red | green << 8 | blue << 16).view(np.uint32)


def _luma(pixels: Value) -> Value:
    red, green, blue = _channels(pixels)
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16


def _blend(bases: list[Value], pixels: Value, factor: Value) -> Value:
    levels = []
    for base, level in zip(bases, _channels(pixels), strict=True):
        mixed = base.to(np.float32) + factor.to(np.float32) * (level - base).to(np.float32)
        levels.append(simd.minimum(simd.maximum(mixed.to(np.int32), 0), 255))
    return _joined(levels)


@simd.kernel
def _from_level(source: Memory, count: Value, out: Memory, factor: Value, level: Value) -> None:
    for at in simd.chunks(count, _LANES):
        out[at] = _blend([level.to(np.int32)] * 3, source.load(at, _LANES), factor)


@simd.kernel
def _from_grey(source: Memory, count: Value, out: Memory, factor: Value) -> None:
    for at in simd.chunks(count, _LANES):
        pixels = source.load(at, _LANES)
        out[at] = _blend([_luma(pixels)] * 3, pixels, factor)


@simd.kernel
def _from_smooth(source: Memory, count: Value, out: Memory, factor: Value, width: Value) -> None:
    """The image's edges come out wrong. Thirteenths are never near a half, so integers round as Pillow's floats do."""
    for corner in simd.chunks(count - 2 * width - 2, _LANES):
        near = [source.load(corner + y * width + x, _LANES) for y in range(3) for x in range(3)]
        # Two channels at a time, 16 bits each.
        pairs = [[((each >> shift) & 0xFF00FF).view(np.uint16) for each in near] for shift in (0, 8)]
        even, odd = ((sum(each, each[4] * 4 + 6) / 13).view(np.int32) for each in pairs)
        out[corner + width + 1] = _blend([even & 255, odd & 255, even >> 16], near[4], factor)


@simd.kernel
def _grey(source: Memory, count: Value, out: Memory) -> None:
    for at in simd.chunks(count, _LANES):
        out[at] = _joined([_luma(source.load(at, _LANES))] * 3)


@simd.kernel
def _sum_lumas(source: Memory, count: Value, sums: Memory) -> None:
    total, rest = Variable(simd.constant(0, np.int64, _LANES)), count & (_LANES - 1)
    for at in simd.loop(count - rest, _LANES):
        total.value += _luma(source.load(at, _LANES)).to(np.int64)
    sums[0] = total.value
    for at in simd.loop(rest):
        sums[0] += _luma(source[count - 1 - at]).to(np.int64)


@simd.kernel
def _invert_from(source: Memory, count: Value, out: Memory, threshold: Value) -> None:
    for at in simd.chunks(count, _LANES):
        levels = source.load(at, _LANES).view(np.uint8)
        out[at] = simd.where(levels < threshold.to(np.uint8), levels, 255 - levels).view(np.uint32)


@simd.kernel
def _count_levels(levels: Memory, count: Value, counts: Memory) -> None:
    for at in simd.loop(4 * count, 4):
        for channel in range(3):
            counts[levels[at + channel].to(np.int64) + 256 * channel] += 1


@simd.kernel
def _find_extremes(source: Memory, count: Value, ends: Memory) -> None:
    low, high = (Variable(simd.constant(start, np.uint8, 4 * _LANES)) for start in (255, 0))
    for at in simd.chunks(count, _LANES):
        levels = source.load(at, _LANES).view(np.uint8)
        low.value, high.value = simd.minimum(low.value, levels), simd.maximum(high.value, levels)
    ends[0], ends[4 * _LANES] = low.value, high.value


@simd.kernel
def _look_up(source: Memory, count: Value, out: Memory, tables: Memory) -> None:
    for at in simd.loop(count):
        red, green, blue = (level.to(np.int64) for level in _channels(source[at]))
        out[at] = tables[red] | tables[green + 256] | tables[blue + 512]


@simd.kernel
def _to_hsv(source: Memory, count: Value, out: Memory) -> None:
    """Many hues lie on a boundary, where the order of these steps decides. It gives Pillow's for every colour."""
    for at in simd.chunks(count, _LANES):
        red, green, blue = (level.to(np.float32) for level in _channels(source.load(at, _LANES)))
        top = simd.maximum(simd.maximum(red, green), blue)
        chroma = top - simd.minimum(simd.minimum(red, green), blue)
        choices = (blue, red, green), (green, blue, red), [simd.constant(each, np.float32) for each in (0, 2, 4)]
        before, after, start = (simd.where(red >= top, r, simd.where(green >= top, g, b)) for r, g, b in choices)
        ahead, behind = ((top - level) / simd.maximum(chroma, 1) for level in (before, after))
        turns = simd.where(ahead > behind, start + ahead - behind, start - behind + ahead) / 6
        angle, depth = (turns - simd.floor(turns)) * 255, chroma * 255 / simd.maximum(top, 1)
        out[at] = _joined([each.to(np.int32) for each in (angle, depth, top)])


@simd.kernel
def _from_hsv(source: Memory, count: Value, out: Memory, turn: Value) -> None:
    for at in simd.chunks(count, _LANES):
        angle, depth, top = _channels(source.load(at, _LANES))
        angle, depth, top = (each.to(np.float32) for each in ((angle + turn.to(np.int32)) & 255, depth, top))
        # A sixth of the circle is 255. Red is measured from its opposite, since it lies where the circle closes.
        cyan, green, blue = (simd.absolute(angle * 6 - 255 * sixths) for sixths in (3, 2, 4))
        falls = [simd.minimum(simd.maximum(each, 0), 255) for each in (510 - cyan, green - 255, blue - 255)]
        out[at] = _joined([(top - simd.rint(top * depth * fall * (1 / 255**2))).to(np.int32) for fall in falls])
