"""Turn a file's bytes into pixels: no more of them than a crop needs, where the format allows."""

from __future__ import annotations

import io
import math
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from stoker.errors import require
from stoker.sources.images import depth
from stoker.vision import jpeg

simplejpeg = require("simplejpeg", "images")
Image = require("PIL.Image", "images")
ImageFile = require("PIL.ImageFile", "images")
Image.init()

MAX_PIXELS = 178_956_970
"""Where Pillow, too, takes a file for a decompression bomb."""
ORIENTATION_TAG = 0x0112

Pixels = NDArray[np.uint8]
"""Rows of red, green, blue and a spare byte."""

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF", "JXL")
_READ_IN_BLOCKS = ("JPEG", "MPO", "PNG", "BMP", "GIF", "TIFF", "PPM")


class _File(io.BytesIO):
    """Many programs set Pillow's ``LOAD_TRUNCATED_IMAGES``, under which it takes the file's end for the picture's."""

    strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.strict and size and not data:
            raise ValueError("the file ends before its pixels do")
        return data


class Picture:
    """A file whose header has been read. Every fault of the file is a ``ValueError`` that says what it is."""

    def __init__(self, data: bytes, max_pixels: int, value_range: depth.Range | None = None) -> None:
        if not data:
            raise ValueError("it is empty")
        self._data = data
        self._jpeg = jpeg.plain_header(data)
        self._image = None if self._jpeg else _open(data)
        size: tuple[int, int] = self._jpeg[:2] if self._jpeg else cast(Any, self._image).size
        self.width, self.height = size
        if self.width * self.height > max_pixels:
            raise ValueError(f"it has {self.width:,} x {self.height:,} pixels, and max_pixels is {max_pixels:,}")
        if self._image is not None and self._image.format == "PNG":
            _check_crcs(data)
        self.is_deep = self._image is not None and depth.is_deep(self._image)
        self._value_range = value_range
        self.caveats: set[depth.Caveat] = set()
        """What decoding has lost or assumed."""

    def orientation(self) -> int:
        try:
            if self._image is not None:
                if self._image.format == "TIFF":  # Pillow turns these as it decodes them.
                    return 1
                tags = self._image.getexif()
            elif self._jpeg and self._jpeg.exif:
                tags = Image.Exif()
                tags.load(self._jpeg.exif)
            else:
                return 1
            value = tags.get(ORIENTATION_TAG)
        except Exception:  # Damaged tags do not make the picture unusable.
            # Looking for a PNG's tags decodes it, and Pillow reports damaged pixels only once.
            self._image = None
            return 1
        return int(value) if value in range(1, 9) else 1

    def decode(self, reduction: float = 1, bottom: float = math.inf) -> tuple[Pixels, int]:
        """The rows down to ``bottom`` or further, reduced by no more than ``reduction``, and by how much.

        The pixels last until this thread decodes again.
        """
        if self._jpeg:
            # Only these scales have SIMD code. The others are slower than no reduction.
            factor = 8 if reduction >= 8 else 4 if reduction >= 4 else 2 if reduction >= 2 else 1
            pixels = jpeg.decode(self._data, self._jpeg, factor, bottom)
            if pixels is not None:
                return pixels, factor
        if self.is_deep:
            values, white = self.levels(narrows=True)
            bytes_ = np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8)
            return padded(_in_rgb(Image.fromarray(bytes_[..., 0] if bytes_.shape[2] == 1 else bytes_))), 1
        image = self._image or _open(self._data)
        if not self._jpeg and self._data.startswith(jpeg.START):
            _check_whole(self._data, "CMYK" if image.mode == "CMYK" else "GRAY")
        try:
            return padded(_in_rgb(image)), 1
        except Exception as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None

    def levels(self, *, narrows: bool) -> depth.Levels:
        """All of a deep picture. ``narrows`` says that they are for a type with fewer bits."""
        try:
            levels = depth.levels(lambda: _open(self._data), self._value_range, self.caveats)
        except depth.Unreadable:
            raise
        except Exception as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None
        if narrows and self._value_range is None:
            self.caveats.add(depth.Caveat.NARROWED)
        return levels


def padded(image: Any) -> Pixels:
    """The pixels of a Pillow image in RGB."""
    return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, -1)


def _check_whole(data: bytes, colours: str) -> None:
    """Pillow hides libjpeg's warnings, and so fills in a JPEG that was cut and then given an end or padding."""
    try:
        simplejpeg.decode_jpeg(data, colours, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        jpeg.raise_if_truncated(error)


def _check_crcs(png: bytes) -> None:
    """Pillow's decoder does not. Damage to anything but the pixels is left for that to judge."""
    try:
        _open(png).verify()
    except Exception as error:
        if "checksum in b'IDAT'" in str(error) and "incomplete" not in str(error):
            raise ValueError("it is damaged: its pixels do not match their CRC") from None


def _open(data: bytes) -> Any:
    file = _File(data)
    try:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        file.strict = ImageFile.LOAD_TRUNCATED_IMAGES and image.format in _READ_IN_BLOCKS
        return image
    except Image.UnidentifiedImageError:
        raise ValueError(f"it is no image, or its header is damaged (it starts with {data[:12]!r})") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"it has more pixels than PIL.Image.MAX_IMAGE_PIXELS allows ({error})") from None
    except Exception as error:
        raise ValueError(f"it is truncated or damaged ({error})") from None


def _in_rgb(image: Any) -> Any:
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
