"""Each shard's index of rows: built once in bounded memory, kept in a cache folder, and mapped from there.

An index file is little-endian int64 throughout. Under ``"bos"`` it holds each row's start. Under ``"best_fit"``
it holds each segment's start and length, then each row's first segment and the number of segments.
Under ``"documents"`` it holds each document's start. It ends in a ``_Trailer``.
"""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.common.files import create_synced, replacing
from stoker.engine.random import seeds
from stoker.errors import warn
from stoker.sources.tokens import packing
from stoker.sources.tokens.files import PathLike, TokenFile
from stoker.sources.tokens.packing import Positions
from stoker.system import limits, mapped, shm

VERSION = 1
_MAGIC = int.from_bytes(b"stokeri", "little")
_TRAILER = struct.Struct("<7q")
_SCANNED_AT_ONCE = 1 << 19
_COMPARED_AT_ONCE = 1 << 20
_MOST_THREADS = 8


class RowFormat(NamedTuple):
    """An index's name is made from these fields, in this order."""

    packing: str
    width: int
    bos_id: int


DOCUMENTS = RowFormat("documents", 0, 0)
"""An index with a row for each document."""
Documents = Callable[[int], Iterator[Positions]]
"""Given a shard's number, where its documents start, a stretch at a time."""


class _Trailer(NamedTuple):
    magic: int
    version: int
    shard: int
    """A digest of what changes when the shard does."""
    size: int
    rows: int
    segments: int
    kept: int


class Index(NamedTuple):
    """All shards' indexes as one array. The other fields have an entry for each shard."""

    words: Positions
    offsets: Positions
    rows: Positions
    segments: Positions
    kept: Positions


def load(shards: Sequence[TokenFile], documents: Documents, row_format: RowFormat, folder: PathLike) -> Index:
    try:
        return _load(shards, documents, row_format, os.fspath(folder))
    except OSError as error:
        warn(
            f"The token indexes cannot be kept in {folder} ({error}), so they are built anew each time. "
            "Pass cache_dir= a folder that can be written."
        )
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        return _load(shards, documents, row_format, scratch)  # A mapping outlives its file's name.


def _load(shards: Sequence[TokenFile], documents: Documents, row_format: RowFormat, folder: str) -> Index:
    paths = [os.path.join(folder, _name(shard, row_format)) for shard in shards]
    trailers = [_cached(path, shard) for path, shard in zip(paths, shards, strict=True)]
    missing = [number for number, trailer in enumerate(trailers) if trailer is None]
    random.Random().shuffle(missing)  # Ranks that start together then share the work instead of repeating it.

    def build(at: int) -> None:
        trailers[at] = _cached(paths[at], shards[at]) or _build(paths[at], shards[at], documents(at), row_format)

    with ThreadPoolExecutor(max(1, min(_MOST_THREADS, int(limits.usable_cores()))), "StokerIndex") as pool:
        list(pool.map(build, missing))
    found = [trailer for trailer in trailers if trailer is not None]
    shelf = mapped.Shelf([trailer.size for trailer in found])
    for number, path in enumerate(paths):
        with open(path, "rb", buffering=0) as file:
            if (now := _trailer_of(file)) is None or now._replace(shard=found[number].shard) != found[number]:
                raise ValueError(f"{shards[number].path} changed while it was being opened. Open it again.")
            shelf.place(number, file.fileno())
    rows, segments, kept = np.array([(each.rows, each.segments, each.kept) for each in found], np.int64).T
    return Index(shelf.bytes.view("<i8"), shelf.offsets // 8, rows, segments, kept)


def _name(shard: TokenFile, row_format: RowFormat) -> str:
    """Machines that share the cache may have different shards under one path, or copies that differ only in times."""
    key = seeds.digest(os.fsencode(shard.path), shard.dtype.str, shard.tokens, shard.sample, *row_format)
    return f"{key:016x}.v{VERSION}.index"


def _digest(shard: TokenFile) -> int:
    return seeds.digest(shard.sample, *shard.stamp)


def _trailer_of(file: BinaryIO) -> _Trailer | None:
    size = os.fstat(file.fileno()).st_size
    if size < _TRAILER.size:
        return None
    trailer = _Trailer(*_TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, size - _TRAILER.size)))
    return trailer if (trailer.magic, trailer.version, trailer.size) == (_MAGIC, VERSION, size) else None


def _cached(path: str, shard: TokenFile) -> _Trailer | None:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        if (trailer := _trailer_of(file)) and trailer.shard == _digest(shard):
            return trailer
    return None


def _build(path: str, shard: TokenFile, documents: Iterator[Positions], row_format: RowFormat) -> _Trailer:
    write = {"bos": _write_bos, "best_fit": _write_best_fit, DOCUMENTS.packing: _write_starts}[row_format.packing]
    with replacing(path, publish=_publish) as draft, create_synced(draft) as file:
        counts = write(file, documents, shard.tokens, row_format.width)
        trailer = _Trailer(_MAGIC, VERSION, _digest(shard), file.tell() + _TRAILER.size, *counts)
        file.write(_TRAILER.pack(*trailer))
    return trailer


def _publish(draft: Path, path: Path) -> None:
    """An equal index is kept, and gets the new trailer: on NFS, replacing it would crash processes that map it."""
    with contextlib.suppress(OSError):
        os.link(draft, path)
        return
    with contextlib.suppress(OSError), open(draft, "rb") as new, open(path, "r+b") as old:
        size = os.fstat(new.fileno()).st_size
        body = size - _TRAILER.size
        parts = (min(_COMPARED_AT_ONCE, body - start) for start in range(0, body, _COMPARED_AT_ONCE))
        if os.fstat(old.fileno()).st_size == size and all(new.read(part) == old.read(part) for part in parts):
            os.pwrite(old.fileno(), new.read(), body)
            return
    os.replace(draft, path)


def find_bos(shard: TokenFile, tokens: NDArray[Any], bos_id: int) -> Iterator[Positions]:
    found = 0
    for start in range(0, len(tokens) if bos_id <= np.iinfo(tokens.dtype).max else 0, _SCANNED_AT_ONCE):
        stretch = tokens[start : start + _SCANNED_AT_ONCE]
        starts = np.flatnonzero(stretch == bos_id) + start
        mapped.done_with(shm.address_of(stretch), stretch.nbytes)
        found += len(starts)
        yield starts
    if not found:
        raise ValueError(
            f"{shard.path} has no BOS token {bos_id} among its {shard.tokens:,} {shard.dtype} tokens. "
            'Pass the bos_id= of its tokenizer, or packing="stream", or for Megatron\'s files the .idx.'
        )


def _write_starts(file: BinaryIO, documents: Iterator[Positions], tokens: int, width: int) -> tuple[int, int, int]:
    return sum(file.write(starts.astype("<i8").tobytes()) for starts in documents) // 8, 0, tokens


def _write_bos(file: BinaryIO, documents: Iterator[Positions], tokens: int, width: int) -> tuple[int, int, int]:
    rows, _, _ = _write_starts(file, packing.bos_rows(documents, tokens, width), tokens, width)
    return rows, 0, rows * width


def _write_best_fit(file: BinaryIO, documents: Iterator[Positions], tokens: int, width: int) -> tuple[int, int, int]:
    rows = segments = kept = 0
    with tempfile.SpooledTemporaryFile(1 << 22) as firsts:
        firsts.write(bytes(8))
        for packed in packing.best_fit_rows(documents, tokens, width):
            flat = [segment for row in packed.rows for segment in row]
            file.write(np.array(flat, "<i8").tobytes())
            firsts.write((segments + np.cumsum([len(row) for row in packed.rows], dtype="<i8")).tobytes())
            rows, segments, kept = rows + len(packed.rows), segments + len(flat), kept + packed.kept
        firsts.seek(0)
        shutil.copyfileobj(firsts, file)
    return rows, segments, kept
