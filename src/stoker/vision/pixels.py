"""How the kernels hold an RGB image."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pixels = NDArray[np.uint32]
"""Height by width. Each pixel's bytes are red, green, blue and one that means nothing. It may be a strided view."""

Box = tuple[int, int, int, int]
"""Left, top, right and bottom."""


def pixels_of(image: Image.Image) -> Pixels:
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(image.height, image.width)


def image_of(pixels: Pixels) -> Image.Image:
    height, width = pixels.shape
    return Image.frombytes("RGB", (width, height), np.ascontiguousarray(pixels).data, "raw", "RGBX")
