"""Turn a row's bytes into values, by each field's extension. Nothing is unpickled or run."""

from __future__ import annotations

import functools
import gzip
import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import MissingExtra, ShardError, require

MOST_BYTES = 256 << 20
"""What one compressed field may grow to."""

_IMAGES = frozenset(
    "jpg jpeg jpe jfif png apng webp gif bmp tif tiff ppm pgm pbm pnm jp2 j2k avif ico tga pcx dds qoi".split()  # noqa: SIM905
)
_IMAGE_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftypavif", re.S)
_FILE = {"bytes", "path"}
"""The keys of Hugging Face's images, sounds and videos."""


def decode(row: Any) -> Any:
    if type(row) is not dict and not isinstance(row, Mapping):
        raise TypeError(
            f"decode() needs rows that are dicts, not {type(row).__name__}. Put it before the map() that makes these."
        )
    decoded = dict(row)
    for field, value in decoded.items():
        try:
            if isinstance(value, (bytes, bytearray, memoryview)):
                if (decoder := _decoder_of(field)) is not None:
                    decoded[field] = decoder(bytes(value))
            elif type(value) in (dict, list):
                decoded[field] = _files(value, field)
        except (MissingExtra, MemoryError):
            raise
        except Exception as error:
            raise ShardError(
                f"The field {field!r} cannot be decoded: {str(error).rstrip('.')}. "
                'Drop or rename it with map() before decode(), or pass on_error="skip" to go on without such rows.'
            ) from error
    return decoded


@functools.lru_cache(1024)
def _decoder_of(field: Any) -> Callable[[bytes], Any] | None:
    if not isinstance(field, str) or field.startswith("__"):
        return None
    stem, _, extension = field.lower().rpartition(".")
    if extension == "gz":
        inner = _decoder_of(stem) or bytes
        return lambda data: inner(_gunzip(data))
    return functools.partial(_image, field=field) if extension in _IMAGES else _DECODERS.get(extension)


def _files(value: Any, field: Any) -> Any:
    if type(value) is list:
        holds_files = type(next((each for each in value[:8] if each is not None), None)) is dict
        return [_files(each, field) for each in value] if holds_files else value
    if type(value) is not dict:
        return value
    if value.keys() != _FILE:
        return {key: _files(each, field) for key, each in value.items()}
    data, path = value["bytes"], value["path"]
    is_named_image = isinstance(path, str) and path.rpartition(".")[2].lower() in _IMAGES
    if data is None and is_named_image:
        raise ValueError(
            f"it has no bytes, only the path {path!r}, and paths in shards are not followed. "
            'Read the file into its "bytes" with map()'
        )
    if not isinstance(data, bytes) or not (is_named_image or _IMAGE_MAGIC.match(data)):
        return value
    return _images().upright(_image(data, field))  # As Hugging Face does, and WebDataset does not.


def _image(data: bytes, field: Any) -> Any:
    return _images().open_rgb(data, f"the field {field!r}")


@functools.cache
def _images() -> Any:
    require("PIL", "images")
    from stoker.vision import encoded

    return encoded


def _text(data: bytes) -> str:
    return data.decode().removeprefix("\ufeff")


def _gunzip(data: bytes) -> bytes:
    parts, size = [], 0
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        while part := file.read(1 << 16):
            parts.append(part)
            _check_size(size := size + len(part))
    return b"".join(parts)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(f"decompressed, it is over the limit of {MOST_BYTES >> 20} MiB")


def _npy(data: bytes) -> NDArray[Any]:
    """NumPy allocates what the header claims before it reads."""
    file, npy = io.BytesIO(data), np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which are never unpickled")
    if (claimed := math.prod(shape) * dtype.itemsize) > (held := len(data) - file.tell()) or min(shape, default=0) < 0:
        raise ValueError(f"its header claims {claimed:,} bytes, and it has {held:,}")
    file.seek(0)
    array: NDArray[Any] = npy.read_array(file, allow_pickle=False)
    return array


def _npz(data: bytes) -> dict[str, NDArray[Any]]:
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        _check_size(sum(each.file_size for each in archive.infolist()) - len(data))
        for member in archive.infolist():
            # zipfile puts no bound on what the other methods give for one read.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{member.filename!r} is compressed in a way that NumPy does not write")
            with archive.open(member) as file:
                arrays[member.filename.removesuffix(".npy")] = _npy(file.read(member.file_size))
    return arrays


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), _text),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), lambda data: int(_text(data))),
    **dict.fromkeys(("json", "jsn"), json.loads),
    "npy": _npy,
    "npz": _npz,
}
