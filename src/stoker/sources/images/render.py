"""Draw part of a picture into a sample's memory, decoding no more of it than that needs.

A JPEG is decoded at 1/2, 1/4 or 1/8 scale where the crop allows. A random crop takes the smallest scale that covers its
size (``rough``), and other crops keep ``_HEADROOM``. Decoding stops at the crop's last row, unless the file is
progressive or has restart markers.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.images import crops
from stoker.sources.images.decode import Image, Picture, Pixels, padded
from stoker.sources.images.resample import resample
from stoker.vision.levels import look_up

Statistics = tuple[tuple[float, ...], tuple[float, ...]]
"""Each channel's mean and standard deviation."""
Decoded = tuple[Pixels, int]
"""The result of ``Picture.decode``."""

_MARGIN = 3
"""In output pixels: the filter's reach, and the row from which libjpeg interpolates colour."""
_HEADROOM = 1.75
"""libjpeg reduces with a box filter. Leaving this much to ours keeps the mean difference from Pillow under 1.5."""


class Painter:
    """Writes samples of one type and layout."""

    def __init__(self, dtype: np.dtype[Any], statistics: Statistics | None, *, planar: bool) -> None:
        self.dtype, self._planar = dtype, planar
        levels = np.tile(np.arange(256.0), (3, 1))
        self._mean, self._deviation = np.array(statistics or ((0, 0, 0), (1, 1, 1)))[..., None]
        if dtype.kind == "f":
            levels = (levels / 255 - self._mean) / self._deviation
        # The kernel only moves these values, so it serves any type of their size.
        self._table = levels.astype(dtype).view(f"u{dtype.itemsize}")
        pixel, out = np.zeros((1, 4), np.uint8), np.empty(self.shape(1, 1), dtype)
        self._resample(pixel, (0, 0, 1, 1), 1, out)  # Compiles it for these types.

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (3, height, width) if self._planar else (height, width, 3)

    def paint(
        self,
        picture: Picture,
        box: crops.Box,
        orientation: int,
        out: NDArray[Any],
        rough: bool = False,
        *,
        cubic: bool = False,
        decoded: Decoded | None = None,
    ) -> None:
        """``box`` is in the upright picture. If ``rough``, libjpeg does all the reducing that it can."""
        _, height, width = (target := self._planes(out)).shape
        transposed = orientation in crops.TRANSPOSED
        stored = crops.unmirrored(box, *upright_size(picture, orientation), orientation)
        if picture.is_deep and self.dtype.kind == "f":
            values, white = picture.levels(narrows=self.dtype.itemsize < 4)
            planes = values.transpose((2, 1, 0) if transposed else (2, 0, 1))
            resized = np.array([_resized(plane, stored, height, width, cubic) for plane in planes], np.float64)
            target[...] = (resized / white - self._mean[..., None]) / self._deviation[..., None]
            return
        pixels, factor = decoded or picture.decode(*needs(picture, box, orientation, (height, width), rough))
        if transposed:
            pixels = np.ascontiguousarray(pixels.view(np.uint32).T).view(np.uint8)
        left, top, right, bottom = (each / factor for each in stored)
        if cubic:  # The compiled kernel has no room for negative weights.
            image = Image.frombuffer("RGBX", (pixels.shape[1] // 4, len(pixels)), pixels, "raw", "RGBX", 0, 1)
            inside = _inside((left, top, right, bottom), image.height, image.width)
            pixels, factor = padded(image.resize((width, height), Image.Resampling.BICUBIC, inside)), 1
            left, right = (0.0, float(width)) if left < right else (float(width), 0.0)
            top, bottom = (0.0, float(height)) if top < bottom else (float(height), 0.0)
        self._resample(pixels, (left, top, right, bottom), factor, out)

    def copy(self, rgb: NDArray[np.uint8], out: NDArray[Any]) -> None:
        target = self._planes(out).view(self._table.dtype)
        strides = (each // target.itemsize for each in target.strides)
        look_up(rgb, *rgb.strides, self._table, target, *strides, *rgb.shape[:2])

    def copy_floats(self, rgb: NDArray[Any], out: NDArray[Any], *, normalize: bool) -> None:
        planes, target = rgb.transpose(2, 0, 1), self._planes(out)
        if normalize:
            mean, deviation = (
                each[..., None].astype(np.result_type(out, "f4")) for each in (self._mean, self._deviation)
            )
            np.divide(planes - mean, deviation, out=target)
        else:
            target[...] = planes

    def _planes(self, out: NDArray[Any]) -> NDArray[Any]:
        return out if self._planar else out.transpose(2, 0, 1)

    def _resample(self, pixels: Pixels, box: crops.Box, factor: int, out: NDArray[Any]) -> None:
        resample(pixels, box, factor, self._table, self._planes(out).view(self._table.dtype))


def needs(
    picture: Picture, box: crops.Box, orientation: int, size: tuple[int, int], rough: bool
) -> tuple[float, float]:
    """The arguments of ``Picture.decode`` for painting ``box`` at this height and width."""
    left, top, right, bottom = crops.unmirrored(box, *upright_size(picture, orientation), orientation)
    across, down = abs(right - left) / size[1], abs(bottom - top) / size[0]
    last, step = (max(left, right), across) if orientation in crops.TRANSPOSED else (max(top, bottom), down)
    return min(across, down) / (1 if rough else _HEADROOM), last + _MARGIN * max(step, 2)


def _inside(box: crops.Box, height: int, width: int) -> crops.Box:
    """As Pillow takes it: not mirrored, and nowhere outside the picture."""
    (left, right), (top, bottom) = sorted(box[::2]), sorted(box[1::2])
    return max(left, 0), max(top, 0), min(right, width), min(bottom, height)


def _resized(plane: NDArray[Any], box: crops.Box, height: int, width: int, cubic: bool) -> NDArray[Any]:
    """One channel of a deep picture. The compiled kernel has room for only 8 bits."""
    left, top, right, bottom = _inside(box, *plane.shape)
    if (bottom - top, right - left) == (height, width) and left % 1 == top % 1 == 0:
        part = plane[int(top) : int(bottom), int(left) : int(right)]  # Pillow's floats have only 24 bits.
    else:
        image = Image.fromarray(np.ascontiguousarray(plane, np.float32))
        kind = Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR
        part = np.asarray(image.resize((width, height), kind, (left, top, right, bottom)))
    return part[:: 1 if box[1] <= box[3] else -1, :: 1 if box[0] <= box[2] else -1]


@functools.lru_cache(64)
def painter(dtype: str = "uint8", statistics: Statistics | None = None, planar: bool = False) -> Painter:
    """The first call for a type compiles the kernel."""
    return Painter(np.dtype(dtype), statistics, planar=planar)


def upright_size(picture: Picture, orientation: int) -> tuple[int, int]:
    """Width and height."""
    return (picture.height, picture.width) if orientation in crops.TRANSPOSED else (picture.width, picture.height)
