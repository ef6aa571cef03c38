"""Turn a file's bytes into pixels: no more of them than a crop needs, where the format allows."""

from __future__ import annotations

import io
import math
import struct
import threading
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stoker.errors import require
from stoker.sources.images import depth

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
_START = b"\xff\xd8"
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_SCAN, _RESTARTS, _EXIF = 0xDA, 0xDD, 0xE1
_KEPT_SCRATCH = 32 << 20
_local = threading.local()


class _Jpeg(NamedTuple):
    width: int
    height: int
    height_at: int
    """Where the height is stored, if a smaller one may be put there; otherwise 0."""
    exif: bytes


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
        self._jpeg = _plain_jpeg(data)
        self._image = None if self._jpeg else _open(data)
        size: tuple[int, int] = self._jpeg[:2] if self._jpeg else cast(Any, self._image).size
        self.width, self.height = size
        if self.width * self.height > max_pixels:
            raise ValueError(f"it has {self.width:,} x {self.height:,} pixels, and max_pixels is {max_pixels:,}")
        if self._image is not None and self._image.format == "PNG":
            _check_crcs(data)
        self.is_deep = self._image is not None and depth.is_deep(self._image)
        self._value_range = value_range
        self.doubts: set[depth.Doubt] = set()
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
            pixels = _decode_jpeg(self._data, self._jpeg, factor, bottom)
            if pixels is not None:
                return pixels, factor
        if self.is_deep:
            values, white = self.levels(narrows=True)
            bytes_ = np.clip(values * (255 / white) + 0.5, 0, 255).astype(np.uint8)
            return padded(_in_rgb(Image.fromarray(bytes_[..., 0] if bytes_.shape[2] == 1 else bytes_))), 1
        image = self._image or _open(self._data)
        if not self._jpeg and self._data.startswith(_START):
            _check_whole(self._data, "CMYK" if image.mode == "CMYK" else "GRAY")
        try:
            return padded(_in_rgb(image)), 1
        except Exception as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None

    def levels(self, *, narrows: bool) -> depth.Levels:
        """All of a deep picture. ``narrows`` says that they are for a type with fewer bits."""
        try:
            levels = depth.levels(lambda: _open(self._data), self._value_range, self.doubts)
        except depth.Unreadable:
            raise
        except Exception as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None
        if narrows and self._value_range is None:
            self.doubts.add(depth.Doubt.NARROWED)
        return levels


def padded(image: Any) -> Pixels:
    """The pixels of a Pillow image in RGB."""
    return np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8).reshape(image.height, -1)


def _plain_jpeg(data: bytes) -> _Jpeg | None:
    """The header of an 8-bit grey or colour JPEG. Pillow gets all others."""
    if not data.startswith(_START):
        return None
    at, width, height, height_at, exif, restarts = 2, 0, 0, 0, b"", False
    try:
        while True:
            prefix, marker, length = _SEGMENT.unpack_from(data, at)
            if prefix != 0xFF or marker == 0xFF or length < 2:
                return None
            if marker == _SCAN:
                return _Jpeg(width, height, 0 if restarts else height_at, exif) if width and height else None
            if marker in _HUFFMAN_FRAMES:
                bits, rows, columns, channels = _FRAME.unpack_from(data, at + 4)
                if bits != 8 or channels not in (1, 3) or width:
                    return None
                width, height = columns, rows
                height_at = 0 if marker == 0xC2 else at + 5
            elif marker == _RESTARTS:
                restarts = data[at + 4 : at + 6] != b"\0\0"
            elif marker == _EXIF and not exif and data.startswith(b"Exif\0\0", at + 4):
                exif = data[at + 4 : at + 2 + length]
            at += 2 + length
    except struct.error:
        return None


def _decode_jpeg(data: bytes, jpeg: _Jpeg, factor: int, bottom: float) -> Pixels | None:
    """None if libjpeg gives any warning. Pillow then decides whether the file can be used."""
    source: bytes | bytearray = data
    height = jpeg.height
    if jpeg.height_at and bottom + 16 < height:
        # Told that the picture ends here, libjpeg passes over the rest without decoding it.
        height = -(-math.ceil(bottom) // 8) * 8
        source = bytearray(data)
        source[jpeg.height_at : jpeg.height_at + 2] = height.to_bytes(2, "big")
    rows, columns = -(-height // factor), -(-jpeg.width // factor)
    memory = _scratch(rows * columns * 4)
    # A minimum of 0 means full size. Were it given, a tiny image could meet it at a smaller scale too.
    least = (rows, columns) if factor > 1 else (0, 0)
    try:
        simplejpeg.decode_jpeg(source, "RGBX", False, False, *least, buffer=memory, strict=True)
    except ValueError as error:
        _raise_if_truncated(error)
        if source is data or not str(error).endswith("extraneous bytes before marker 0xd9"):
            return None
    return memory.reshape(rows, -1)


def _check_whole(data: bytes, colours: str) -> None:
    """Pillow hides libjpeg's warnings, and so fills in a JPEG that was cut and then given an end or padding."""
    try:
        simplejpeg.decode_jpeg(data, colours, min_height=1, min_width=1, strict=True)
    except ValueError as error:
        _raise_if_truncated(error)


def _check_crcs(png: bytes) -> None:
    """Pillow's decoder does not. Damage to anything but the pixels is left for that to judge."""
    try:
        _open(png).verify()
    except Exception as error:
        if "checksum in b'IDAT'" in str(error) and "incomplete" not in str(error):
            raise ValueError("it is damaged: its pixels do not match their CRC") from None


def _raise_if_truncated(error: ValueError) -> None:
    if "premature end" in str(error).lower():
        raise ValueError(f"it is truncated ({error})") from None


def _scratch(size: int) -> Pixels:
    """Fresh memory of this size would be faulted in for each image."""
    kept: Pixels | None = getattr(_local, "scratch", None)
    if kept is None or kept.size < size:
        kept = np.empty(size, np.uint8)
        if size <= _KEPT_SCRATCH:
            _local.scratch = kept
    return kept[:size]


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
