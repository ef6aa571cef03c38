"""A quick checksum of a sample or a batch, which is the same in every process. It reads a bounded part.

It reads numbers, text, about 1,000 elements of each array or CPU tensor, decoded Pillow images, and pandas and Arrow
data, also inside containers and objects. A change to anything else goes unseen.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import types
import zlib
from typing import Any

import numpy as np

from stoker.common.objects import fields_of

_ELEMENTS = 1021
_CHILDREN = 64
_DEPTH = 6
_TEXT = 512


def digest_of(value: Any, running: int = 0, depth: int = _DEPTH) -> int:
    """``running`` is the digest of what came before. None of the user's code is run."""
    kind = type(value)
    if kind is dict and depth:
        return _of_fields(value, running, depth)
    if kind is tuple and len(value) < _CHILDREN and depth:  # The commonest, ahead of the slower tests.
        for part in value:
            running = digest_of(part, running, depth - 1)
        return running
    if kind in (int, float, bool) or isinstance(value, np.generic):
        data = repr(value.item() if isinstance(value, np.generic) else value).encode()
    elif isinstance(value, (str, bytes)):
        part = value[:: len(value) // _TEXT + 1]
        data = part.encode(errors="replace") if isinstance(part, str) else part
    elif (array := host_array(value)) is not None:
        flat = array.ravel() if array.flags.c_contiguous else array.flat
        data, running = flat[:: array.size // _ELEMENTS | 1].tobytes(), running ^ array.size & 0xFFFFFFFF
    elif depth and (excerpt := _excerpt(value)) is not None:
        return digest_of(excerpt, running, depth - 1)
    elif depth and isinstance(value, (list, tuple)):
        base: Any = list if isinstance(value, list) else tuple
        for part in base.__getitem__(value, slice(None, None, base.__len__(value) // _CHILDREN + 1)):
            running = digest_of(part, running, depth - 1)
        return running
    elif depth and (fields := value if isinstance(value, dict) else _attributes(value)):
        return _of_fields(fields, running, depth)
    else:
        data = b"?"
    return zlib.crc32(data, running)


def _of_fields(fields: dict[Any, Any], running: int, depth: int) -> int:
    """A dict that was made from a set has another order in another process."""
    keys = sorted([key for key in itertools.islice(dict.keys(fields), 16 * _CHILDREN) if type(key) is str])
    parts = [dict.get(fields, key) for key in keys] or list(itertools.islice(dict.values(fields), _CHILDREN))
    for part in parts[:: len(parts) // _CHILDREN + 1]:
        running = digest_of(part, running, depth - 1)
    return running


def _excerpt(value: Any) -> Any:
    """A part of an object whose contents are in no attribute, as plain values."""
    kind = type(value)
    if kind is np.ndarray:
        return value.flat[:: value.size // _CHILDREN + 1].tolist()
    if kind in (bytearray, memoryview):
        return bytes(value)
    package = str(kind.__module__).partition(".")[0]
    with contextlib.suppress(Exception):  # Most of their classes hold no data.
        if package == "PIL" and (vars(value).get("_im") or vars(value).get("im")) is not None:  # It is decoded.
            return value.size, value.resize((16, 16), 0).tobytes()
        if package == "pandas":
            return value.iloc[:: len(value) // 4 + 1].to_numpy()
        if package == "pyarrow":
            return value.slice(0, 2).to_pylist()
    return None


def _attributes(value: Any) -> dict[str, Any]:
    is_code = issubclass(type(value), (type, types.FunctionType, types.MethodType, types.ModuleType))
    return {} if is_code else fields_of(value)


def host_array(value: Any) -> Any:
    """A NumPy view of an array or a tensor of plain values, or None."""
    if isinstance(value, np.ndarray):
        return np.asarray(value) if value.dtype.kind in "biufcSU" else None
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(type(value), torch.Tensor):
        return None
    try:
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            return None
        is_plain = type(value) is torch.Tensor and not value.requires_grad
        plain = value if is_plain else value.detach().as_subclass(torch.Tensor)
        # Tensor.numpy() would make the user's storage one that cannot be resized.
        return np.from_dlpack(plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain)
    except (RuntimeError, TypeError, BufferError):
        return None
