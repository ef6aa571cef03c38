"""Megatron's ``.idx`` file, which gives the type of the tokens in the ``.bin`` beside it, and their documents."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stoker.sources.identity import Files
from stoker.sources.tokens.packing import Positions

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")
_VERSION = 1
_DTYPES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"), 1))
_AT_ONCE = 1 << 18


class Header(NamedTuple):
    path: str
    dtype: np.dtype[Any]
    sequences: int
    boundaries: int
    """One more than there are documents."""
    data_bytes: int


def is_index(path: str) -> bool:
    return path.lower().endswith(".idx")


def partner(path: str) -> str:
    """The ``.bin`` of an ``.idx``, or the ``.idx`` of a ``.bin``."""
    suffix = "bin" if is_index(path) else "idx"
    return path[:-3] + (suffix.upper() if path[-3:].isupper() else suffix)


def read_header(file: BinaryIO, path: str) -> Header:
    head, size = os.pread(file.fileno(), _HEADER.size, 0), os.fstat(file.fileno()).st_size
    if not head.startswith(MAGIC[: len(head)]):
        raise ValueError(f"{path} is not Megatron's index: it lacks the magic number. Write it with the mmap format.")
    if len(head) < _HEADER.size:
        raise _damaged(path, f"it is truncated after {size} bytes")
    _, version, code, sequences, boundaries = _HEADER.unpack(head)
    if version != _VERSION:
        raise ValueError(f"{path} has version {version}, and stoker reads version {_VERSION}. Upgrade stoker.")
    if code not in _DTYPES or (dtype := np.dtype(_DTYPES[code])).kind == "f":
        raise ValueError(f"{path} has the dtype code {code}, which stands for no integers. Tokenize the text again.")
    expected = _HEADER.size + 12 * sequences + 8 * boundaries
    if size not in (expected, expected + sequences):  # Each sequence may have a mode.
        fault = "it is truncated" if size < expected else "its counts are wrong"
        raise _damaged(path, f"{fault}: they make a size of {expected:,} bytes, but the file has {size:,}")
    data_bytes = 0
    if sequences:
        (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, _HEADER.size + 4 * (sequences - 1)))
        (offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, _HEADER.size + 12 * sequences - 8))
        data_bytes = offset + length * dtype.itemsize
    return Header(path, dtype, sequences, boundaries, data_bytes)


def documents(files: Files, header: Header) -> Iterator[Positions]:
    """The first token of each document that has any, a stretch at a time."""
    path, dtype, sequences, count, data_bytes = header
    index = files.map(path)
    lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
    offsets = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
    boundaries = np.frombuffer(index, "<i8", count, _HEADER.size + 12 * sequences)
    end = 0
    for at in range(0, sequences, _AT_ONCE):
        sizes = lengths[at : at + _AT_ONCE].astype(np.int64) * dtype.itemsize
        ends = end + sizes.cumsum()
        if sizes.min() < 0 or (offsets[at : at + _AT_ONCE] != ends - sizes).any():
            raise _damaged(path, "its sequences do not follow each other")
        end = int(ends[-1])
    if not count or (boundaries[0], boundaries[-1]) != (0, sequences):
        raise _damaged(path, f"its documents do not cover its {sequences:,} sequences")
    for at in range(0, count - 1, _AT_ONCE):
        edges = boundaries[at : at + _AT_ONCE + 1].astype(np.int64)
        if (np.diff(edges) < 0).any() or edges[-1] > sequences:
            raise _damaged(path, "its documents are out of order")
        places = np.where(edges < sequences, offsets[np.minimum(edges, sequences - 1)], data_bytes) // dtype.itemsize
        yield places[:-1][np.diff(places) > 0]


def _damaged(path: str, fault: str) -> ValueError:
    return ValueError(f"{path} is damaged: {fault}. Write or download it again.")
