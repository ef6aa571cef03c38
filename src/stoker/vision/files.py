"""``Image.open(path).convert("RGB")`` for a plain JPEG, decoded only down to the last row that is asked for."""

from __future__ import annotations

import functools
import io
import os
import stat
from collections.abc import Hashable
from typing import Any

import numpy as np
from PIL import Image, JpegImagePlugin

from stoker.vision import jpeg
from stoker.vision.lazy import Declined, Info, LazyImage
from stoker.vision.pixels import Box, Pixels

_CHROMA_ROWS = 2
"""libjpeg interpolates a row's colour from those below it."""
_KEPT, _KEPT_BYTES = 256, 1024
_opened: dict[tuple[bytes, ...], tuple[Info, Hashable]] = {}


class Jpeg:
    """A file that libjpeg-turbo decodes as Pillow does."""

    def __init__(self, data: bytes, header: jpeg.Header, info: Info, encoding: Hashable) -> None:
        self.data, self.header, self.info, self._encoding = data, header, info, encoding
        self._is_opened = False
        self._pixels: Pixels | None = None

    def lazy(self, info: Info, used: set[Hashable]) -> LazyImage:
        """A program that asks again makes several views, so then the whole image is decoded and kept."""
        read = self._read_kept if self._is_opened else functools.partial(decode, self.data, self.header)
        self._is_opened = True
        used.add(self._encoding)
        return LazyImage(read, self.header[:2], dict(info), used)

    def _read_kept(self, box: Box) -> Pixels:
        if self._pixels is None:
            self._pixels = decode(self.data, self.header, (0, 0, *self.header[:2])).copy()
        return self._pixels[box[1] : box[3], box[0] : box[2]]


def open_rgb(path: Any, used: set[Hashable]) -> LazyImage | None:
    """None if the file is for Pillow to open, or to refuse."""
    try:
        data = _jpeg_at(path)
    except (OSError, TypeError, ValueError):
        return None
    file = plain_jpeg(data)
    return None if file is None else file.lazy(file.info, used)


def plain_jpeg(data: bytes) -> Jpeg | None:
    header = jpeg.plain_header(data) if data.endswith(jpeg.END) else None
    if header is None or header.width * header.height > (Image.MAX_IMAGE_PIXELS or np.inf):
        return None
    opened = _opened.get(header.kind) or _open_with_pillow(data, header)
    return None if opened is None else Jpeg(data, header, *opened)


def _jpeg_at(path: Any) -> bytes:
    status = os.stat(os.fspath(path))
    if not stat.S_ISREG(status.st_mode):  # A pipe can be read only once.
        return b""
    file = os.open(path, os.O_RDONLY)
    try:
        data = os.read(file, status.st_size + 1) if os.pread(file, 2, 0) == jpeg.START else b""
    finally:
        os.close(file)
    return data if len(data) == status.st_size else b""


def _open_with_pillow(data: bytes, header: jpeg.Header) -> tuple[Info, Hashable] | None:
    """Pillow reads each kind of header once, which takes as long as decoding a tenth of an image."""
    try:
        image: Any = Image.open(io.BytesIO(data))
    except Exception:
        return None
    if type(image) is not JpegImagePlugin.JpegImageFile or image.size != header[:2]:
        return None
    opened = image.info, ("decode", *image.layer, "progressive" in image.info)
    is_constant = not any(isinstance(each, (dict, list)) for each in image.info.values())
    if is_constant and len(_opened) < _KEPT and sum(map(len, header.kind)) <= _KEPT_BYTES:
        _opened[header.kind] = opened
    return opened


def decode(data: bytes, header: jpeg.Header, box: Box) -> Pixels:
    try:
        rows = jpeg.decode(data, header, 1, box[3] + _CHROMA_ROWS)
    except ValueError:
        rows = None
    if rows is None:
        raise Declined
    return rows.view(np.uint32)[box[1] : box[3], box[0] : box[2]]
