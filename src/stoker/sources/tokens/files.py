"""Token shards as files: finding them, checking their headers, and writing one."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import struct
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.common.files import create_synced, replacing
from stoker.sources import npy
from stoker.sources.identity import Files, Stamp
from stoker.sources.tokens import megatron

HEADER_BYTES = 1024
_FORMATS: dict[int, tuple[int, np.dtype[Any]]] = {20240520: (1, np.dtype("<u2")), 20240801: (7, np.dtype("<u4"))}
"""By magic number: the version, and the type of the tokens."""
_MOST_TOKENS = (1 << 31) - 1
_LARGEST_LIKELY_TOKEN = 1 << 24
_SUFFIXES = (".bin", ".npy")
_SAMPLE_BYTES = 4096
_WRITTEN_AT_ONCE = 1 << 22

PathLike = str | os.PathLike[str]


class TokenFile(NamedTuple):
    path: str
    dtype: np.dtype[Any]
    offset: int
    tokens: int
    headerless: bool
    sample: int
    """A checksum of the file's two ends."""
    stamp: tuple[int, ...]
    """Its size and times."""
    idx: megatron.Header | None = None
    """Where its documents are, if no BOS marks them."""


def find(paths: PathLike | Iterable[PathLike], bare_dtype: np.dtype[Any] | None, *, certain: bool) -> list[str]:
    """A pair of Megatron's files is listed as its ``.idx``."""
    if isinstance(paths, (str, os.PathLike)):
        paths = [paths]
    elif isinstance(paths, (set, frozenset)):
        paths = sorted(paths)  # Ranks must agree on the order.
    if not isinstance(paths, Iterable):
        raise TypeError(f"paths must be a file, a folder, a glob or a list of them, not {paths!r}.")
    found = [os.path.abspath(file) for each in paths for file in _expand(os.path.expanduser(os.fspath(each)))]
    if not found:
        raise ValueError("paths is empty. Pass at least one token shard.")
    indexes = set(filter(megatron.is_index, found))
    return [_index_or_itself(path, bare_dtype, certain) for path in found if megatron.partner(path) not in indexes]


def _index_or_itself(path: str, bare_dtype: np.dtype[Any] | None, certain: bool) -> str:
    """A ``.bin`` whose type the user gives is read as bare tokens, by which saved states may count their rows."""
    if not (path.lower().endswith(".bin") and os.path.isfile(index := megatron.partner(path))):
        return path
    with open(path, "rb") as data, open(index, "rb") as file:
        if _has_magic(data.read(4)):
            return path
        if bare_dtype is None:
            return index
        try:
            stored = megatron.read_header(file, index).dtype
        except ValueError:
            if certain or not megatron.MAGIC.startswith(file.read(len(megatron.MAGIC))):
                return path
            raise
    if certain and stored != bare_dtype:
        raise ValueError(f"{index} says that {path} holds {stored}, not {bare_dtype}. Leave out file_dtype=.")
    return path if stored == bare_dtype else index


def _expand(path: str) -> list[str]:
    if os.path.isdir(path):
        names = [name for name in os.listdir(path) if name.lower().endswith(_SUFFIXES) and not name.startswith(".")]
        if names:
            return [os.path.join(path, name) for name in sorted(names)]
    elif os.path.exists(path):
        return [path]
    if matches := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):
        return matches
    if prefixed := [path + suffix for suffix in (".idx", ".IDX") if os.path.isfile(path + suffix)]:
        return prefixed[:1]
    if os.path.isdir(path):
        raise FileNotFoundError(f"{path} holds no .bin or .npy file. If the shards are named otherwise, use a glob.")
    raise FileNotFoundError(f"No file matches {path}. Check the path of the token shards.")


def inspect(files: Files, path: str, headerless_dtype: np.dtype[Any] | None, *, certain: bool) -> TokenFile:
    """``certain`` is false if the user may have meant ``headerless_dtype`` for the output alone."""
    if megatron.is_index(path):
        return _inspect_pair(files, path)
    with files.open(path) as file:
        stamp, head, sample = _ends(file)
        size = stamp[0]
        if not size:
            raise ValueError(f"{path} is empty, so it was truncated. Write or download it again.")
        if head.startswith(npy.MAGIC) or path.lower().endswith(".npy"):
            return TokenFile(path, *_npy_layout(file, path), False, sample, stamp)
    if headerless_dtype is None or _has_magic(head) or (not certain and _is_header_shaped(head)):
        return TokenFile(path, *_header_layout(path, head, size), False, sample, stamp)
    return TokenFile(path, *_bare_layout(path, head, size, headerless_dtype, certain), True, sample, stamp)


def _ends(file: BinaryIO) -> tuple[tuple[int, ...], bytes, int]:
    """The stamp, the first bytes and the sample."""
    stamp, head = Stamp.of(file.fileno()), os.pread(file.fileno(), _SAMPLE_BYTES, 0)
    tail = os.pread(file.fileno(), _SAMPLE_BYTES, max(0, stamp.size - _SAMPLE_BYTES))
    return stamp[:3], head, zlib.crc32(tail, zlib.crc32(head))


def _inspect_pair(files: Files, index: str) -> TokenFile:
    with files.open(index) as file:
        header, (index_stamp, _, index_sample) = megatron.read_header(file, index), _ends(file)
    if not os.path.isfile(path := megatron.partner(index)):
        raise FileNotFoundError(f"{index} has no {os.path.basename(path)} beside it. Copy both files.")
    with files.open(path) as file:
        stamp, _, sample = _ends(file)
    if stamp[0] != header.data_bytes:
        raise ValueError(
            f"{path} {'is truncated' if stamp[0] < header.data_bytes else 'is too long'}: {index} lists "
            f"{header.data_bytes:,} bytes, but it has {stamp[0]:,}. Write or download both again."
        )
    tokens, both = stamp[0] // header.dtype.itemsize, zlib.crc32(b"%d" % sample, index_sample)
    return TokenFile(path, header.dtype, 0, tokens, False, both, (*stamp, *index_stamp), header)


def _has_magic(head: bytes) -> bool:
    return int.from_bytes(head[:4], "little") in _FORMATS or int.from_bytes(head[:4], "big") in _FORMATS


def _is_header_shaped(head: bytes) -> bool:
    return len(head) >= HEADER_BYTES and not any(head[12:HEADER_BYTES])


def _header_layout(path: str, head: bytes, size: int) -> tuple[np.dtype[Any], int, int]:
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if int.from_bytes(head[:4], "big") in _FORMATS:
        raise ValueError(f"{path} has the wrong byte order: it is big-endian. Write it again as little-endian.")
    if magic not in _FORMATS:
        raise ValueError(
            f"{path} has the magic number {magic}, where a token shard has {' or '.join(map(str, _FORMATS))}. "
            'If it is tokens without a header, pass their type, such as file_dtype="uint16".'
        )
    if size < HEADER_BYTES:
        raise ValueError(f"{path} is truncated: its header ends after {size} bytes. Write or download it again.")
    known, dtype = _FORMATS[magic]
    if version != known:
        raise ValueError(
            f"{path} has version {version}, and with magic number {magic} stoker reads version {known}. "
            "Write it again with write_tokens, or upgrade stoker."
        )
    if (expected := HEADER_BYTES + count * dtype.itemsize) != size:
        fault = "is truncated, or its token count is wrong" if size < expected else "has a wrong token count"
        raise ValueError(
            f"{path} {fault}: the header says {count:,} tokens, which make a size of {expected:,} bytes, "
            f"but the file has {size:,}. Write or download it again."
        )
    return dtype, HEADER_BYTES, count


def _npy_layout(file: BinaryIO, path: str) -> tuple[np.dtype[Any], int, int]:
    shape, _, dtype, offset = npy.read_header(file, path)
    if dtype.kind not in "iu" or len(shape) != 1:
        raise ValueError(f"{path} holds {dtype} of shape {shape}, but tokens are one flat array of integers.")
    if not dtype.isnative:
        raise ValueError(f"{path} has the wrong byte order: it is big-endian. Write it again as little-endian.")
    return dtype, offset, shape[0]


def _bare_layout(
    path: str, head: bytes, size: int, dtype: np.dtype[Any], certain: bool
) -> tuple[np.dtype[Any], int, int]:
    if size % dtype.itemsize:
        raise ValueError(f"{path} is truncated or does not hold {dtype}: {size:,} bytes are no whole number of them.")
    first = np.frombuffer(head, dtype)
    if not certain and (first.min() < 0 or int(first.max()) > _LARGEST_LIKELY_TOKEN):
        raise ValueError(
            f"{path} has no known magic number, and read as bare {dtype} it holds no likely token ids. "
            'If it is tokens without a header, pass their type, such as file_dtype="uint16".'
        )
    return dtype, 0, size // dtype.itemsize


def integer_dtype(name: str, value: Any) -> np.dtype[Any]:
    """It takes torch's and JAX's types too."""
    with contextlib.suppress(TypeError):
        dtype = np.dtype(str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value)
        if dtype.kind in "iu" and dtype.isnative:
            return dtype
    raise TypeError(f'{name} must be an integer type in this machine\'s byte order, such as "int32", not {value!r}.')


def stored_dtype(value: Any) -> np.dtype[Any]:
    stored = integer_dtype("dtype", value)
    if all(kind != stored for _, kind in _FORMATS.values()):
        raise ValueError(f'A shard holds "uint16" or "uint32", not {stored}.')
    return stored


def write_tokens(path: PathLike, tokens: Any, dtype: Any = None) -> None:
    """Write one shard in llm.c's format, of at most 2**31 - 1 tokens. It appears whole or not at all.

    Args:
        path: The file to write. Sources that have an older file of that name open go on reading the older one.
        tokens: Token ids, or an iterable of documents that each are token ids. No token is added between them.
        dtype: ``"uint16"`` or ``"uint32"``. By default the smaller one that holds every token.
    """
    flat = _flatten(tokens)
    if len(flat) > _MOST_TOKENS:
        raise ValueError(f"A shard holds at most {_MOST_TOKENS:,} tokens, not {len(flat):,}. Write several.")
    low, high = (int(flat.min()), int(flat.max())) if len(flat) else (0, 0)
    stored = stored_dtype(("uint16" if high < 1 << 16 else "uint32") if dtype is None else dtype)
    magic = next(magic for magic, (_, kind) in _FORMATS.items() if kind == stored)
    if low < 0 or high > np.iinfo(stored).max:
        raise ValueError(f"The token {low if low < 0 else high} does not fit {stored}, so {path} was not written.")
    with replacing(os.path.realpath(os.path.expanduser(path))) as draft, create_synced(draft) as file:
        file.write(struct.pack("<3i", magic, _FORMATS[magic][0], len(flat)).ljust(HEADER_BYTES, b"\0"))
        for start in range(0, len(flat), _WRITTEN_AT_ONCE):
            file.write(flat[start : start + _WRITTEN_AT_ONCE].astype(stored).data)


def _flatten(tokens: Any) -> NDArray[Any]:
    if hasattr(tokens, "__array__") and not (tokens := np.asarray(tokens)).dtype.hasobject:
        parts = [tokens.reshape(-1)]
    else:
        first = list(itertools.islice(rest := iter(tokens), 1))
        documents = itertools.chain(first, rest) if first and np.ndim(first[0]) else [[*first, *rest]]
        parts = [np.asarray(each).flatten() for each in documents]  # A copy: a generator may reuse its buffer.
    parts = [part for part in parts if part.size]
    if wrong := [part.dtype for part in parts if part.dtype.kind not in "iu"]:
        raise TypeError(f"tokens must be integers, not {wrong[0]}. Tokenize the text first.")
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.empty(0, np.uint16)])
