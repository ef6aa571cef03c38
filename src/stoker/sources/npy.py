"""The header of a ``.npy`` file. ``np.load`` would keep a descriptor for each mapping, and not name a bad file."""

from __future__ import annotations

import io
import math
import os
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

MAGIC = b"\x93NUMPY"
_LONGEST_HEADER = 1 << 20


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    offset: int


def read_header(file: BinaryIO, path: str) -> Header:
    try:
        version = npy_format.read_magic(file)
        if version not in ((1, 0), (2, 0), (3, 0)):
            raise ValueError(f"it has version {version[0]}.{version[1]}, and stoker reads 1.0 to 3.0")
        read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
        header = Header(*read(_as_version_2(file) if version == (3, 0) else file), file.tell())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is no readable .npy file: {error}. Save it again.") from None
    if header.dtype.hasobject:
        raise ValueError(f"{path} holds pickled Python objects, which cannot be mapped. Save numbers or strings.")
    size, expected = os.fstat(file.fileno()).st_size, header.offset + math.prod(header.shape) * header.dtype.itemsize
    if size != expected:
        raise ValueError(
            f"{path} {'is truncated' if size < expected else 'has a wrong count in its header'}: {header.dtype} of "
            f"shape {header.shape} make a size of {expected:,} bytes, but the file has {size:,}. Save it again."
        )
    return header


def _as_version_2(file: BinaryIO) -> BinaryIO:
    """Version 3, for field names beyond Latin-1, differs only in being UTF-8. NumPy has no public reader of it."""
    size = int.from_bytes(file.read(4), "little")
    text = file.read(min(size, _LONGEST_HEADER)).decode().encode("ascii", "backslashreplace")
    return io.BytesIO(len(text).to_bytes(4, "little") + text)
