"""Copy an RGB image into any layout, replacing each level by its value in a table of 256 for each channel."""

from __future__ import annotations

import numpy as np

from stoker.system import simd
from stoker.system.simd import Memory, Value


@simd.kernel
def look_up(
    source: Memory,
    row: Value,
    pixel: Value,
    channel: Value,
    table: Memory,
    out: Memory,
    out_channel: Value,
    out_row: Value,
    out_pixel: Value,
    height: Value,
    width: Value,
) -> None:
    """``source`` holds bytes or packed pixels. It and ``out`` are followed by their strides, in elements."""
    for y in simd.loop(height):
        for x in simd.loop(width):
            at = y * row + x * pixel
            word = source[at].to(np.int64)
            for number in range(3):
                is_packed = source.dtype == np.uint32
                level = word >> 8 * number & 255 if is_packed else source[at + channel * number].to(np.int64)
                out[y * out_row + x * out_pixel + out_channel * number] = table[level + 256 * number]
