"""Decode a JPEG with libjpeg-turbo, down to a given row only."""

from __future__ import annotations

import math
import struct
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import require

simplejpeg = require("simplejpeg", "images")

START, END = b"\xff\xd8", b"\xff\xd9"
_SEGMENT = struct.Struct(">BBH")
_FRAME = struct.Struct(">BHHB")
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_HUFFMAN_TABLE, _SCAN, _RESTARTS, _EXIF = 0xC4, 0xDA, 0xDD, 0xE1
_KEPT_SCRATCH = 32 << 20
_local = threading.local()


class Header(NamedTuple):
    width: int
    height: int
    height_at: int
    """Where the height is stored, if a smaller one may be put there; otherwise 0."""
    exif: bytes
    kind: tuple[bytes, ...]
    """Its segments, but for the size and the Huffman tables. Files from one encoder share these."""


def plain_header(data: bytes) -> Header | None:
    """The header of an 8-bit grey or colour JPEG. Pillow gets all others."""
    if not data.startswith(START):
        return None
    at, width, height, height_at, exif, restarts = 2, 0, 0, 0, b"", False
    kind: list[bytes] = []
    try:
        while True:
            prefix, marker, length = _SEGMENT.unpack_from(data, at)
            if prefix != 0xFF or marker == 0xFF or length < 2:
                return None
            if marker != _HUFFMAN_TABLE:
                end = at + 2 + length
                kind.append(data[at : at + 5] + data[at + 9 : end] if marker in _HUFFMAN_FRAMES else data[at:end])
            if marker == _SCAN:
                header = Header(width, height, 0 if restarts else height_at, exif, tuple(kind))
                return header if width and height else None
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


def decode(data: bytes, header: Header, factor: int, bottom: float) -> NDArray[np.uint8] | None:
    """Rows of red, green, blue and a spare byte, which last until this thread decodes again.

    None if libjpeg gives any warning. Pillow then decides whether the file can be used.
    """
    source: bytes | bytearray = data
    height = header.height
    if header.height_at and bottom + 16 < height:
        # Told that the picture ends here, libjpeg passes over the rest without decoding it.
        height = -(-math.ceil(bottom) // 8) * 8
        source = bytearray(data)
        source[header.height_at : header.height_at + 2] = height.to_bytes(2, "big")
    rows, columns = -(-height // factor), -(-header.width // factor)
    memory = _scratch(rows * columns * 4)
    # A minimum of 0 means full size. Were it given, a tiny image could meet it at a smaller scale too.
    least = (rows, columns) if factor > 1 else (0, 0)
    try:
        simplejpeg.decode_jpeg(source, "RGBX", False, False, *least, buffer=memory, strict=True)
    except ValueError as error:
        raise_if_truncated(error)
        if source is data or not str(error).endswith("extraneous bytes before marker 0xd9"):
            return None
    return memory.reshape(rows, -1)


def raise_if_truncated(error: ValueError) -> None:
    if "premature end" in str(error).lower():
        raise ValueError(f"it is truncated ({error})") from None


def _scratch(size: int) -> NDArray[np.uint8]:
    """Fresh memory of this size would be faulted in for each image."""
    kept: NDArray[np.uint8] | None = getattr(_local, "scratch", None)
    if kept is None or kept.size < size:
        kept = np.empty(size, np.uint8)
        if size <= _KEPT_SCRATCH:
            _local.scratch = kept
    return kept[:size]
