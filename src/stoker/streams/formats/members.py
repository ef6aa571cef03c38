"""The files of a tar archive, from its headers. ``tarfile`` is many times slower, and accepts a cut archive."""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.common.units import format_bytes
from stoker.errors import ShardError
from stoker.streams.formats import limits
from stoker.streams.formats.access import Range

_BLOCK = 512
_LEAST_READ, _MOST_READ = 4 << 10, 256 << 10
"""Reads grow while the members are small, and skip the large ones."""
_MOST_PADDING = 4 << 20
_END = bytes(_BLOCK)
_ADLER_MODULUS = 65521

_FILES = frozenset(b"0\x0071")
_HARD_LINK = ord("1")
_WITHOUT_DATA = frozenset(b"23456")
_LONG_NAME = ord("L")
_EXTENDED = frozenset(b"xXL")
_UNUSED = frozenset(b"Kg")
"""A link's long target, and pax's values for the whole archive."""
_NOTHING: Mapping[str, Any] = {}
_PARTIAL = frozenset(b"SM")


class Members(NamedTuple):
    paths: list[bytes]
    starts: list[int]
    sizes: list[int]
    """-1 for a hard link."""


def members(archive: Range) -> Members:
    """One long loop, since a call for each header would cost as much as the rest."""
    paths, starts, sizes = found = Members([], [], [])
    at = base = end = reach = 0
    buffer, extended = b"", _NOTHING
    try:
        while True:
            start = at + _BLOCK
            if start > end:
                reach = min(2 * reach, _MOST_READ) if reach and at - end < _LEAST_READ else _LEAST_READ
                buffer = archive.read(at, at + reach)
                base, end = at, at + len(buffer)
                if start > end:
                    raise _cut(archive)
            header = buffer[at - base : start - base]
            # The lower half of Adler-32 is a sum of bytes, and much quicker than Python's.
            if zlib.adler32(header, 0) & 0xFFFF != _expected_sum(header[148:156]):
                if header == _END:
                    _check_end(archive, at)
                    return found
                _check_signed_sum(header)
            kind, digits = header[156], header[124:136].rstrip(b"\0 ")
            size = int(digits, 8) if digits.isdigit() else _number(header[124:136])
            if kind in _FILES:
                path = header[:100].partition(b"\0")[0]
                if header[345] and header[257:263] == b"ustar\0":
                    path = header[345:500].partition(b"\0")[0] + b"/" + path
                if extended:
                    path, size, extended = extended.get("path", path), extended.get("size", size), _NOTHING
                if size > limits.MEMBER:
                    raise _too_large(archive, f"The member {path[:200].decode(errors='replace')!r}", limits.MEMBER)
                paths.append(path)
                starts.append(start)
                sizes.append(size)
                if kind == _HARD_LINK:
                    size, sizes[-1] = 0, -1
            elif kind in _EXTENDED:
                if size > limits.LONG_HEADER:
                    raise _too_large(archive, f"The extended header at byte {at}", limits.LONG_HEADER)
                stop = start + size
                if stop > archive.stop:
                    raise _cut(archive)
                text = buffer[start - base : stop - base] if stop <= end else archive.read(start, stop)
                if kind == _LONG_NAME:
                    extended = {**extended, "path": text.partition(b"\0")[0]}
                elif not text.startswith(b"%d mtime=" % size):  # Most hold only a time.
                    extended = {**extended, **_pax_values(text)}
            elif kind in _PARTIAL:
                raise ValueError("a sparse or continued file, which cannot be read")
            elif kind not in _UNUSED:
                size, extended = 0 if kind in _WITHOUT_DATA else extended.get("size", size), _NOTHING
            at = start + size + -size % _BLOCK
    except ShardError:
        raise
    except ValueError as error:
        what = "is damaged" if at else "is damaged, or no tar archive"
        raise ShardError(
            f"{archive.shard.name} {what}: the header at byte {at} has {error}. Write it again, or leave it out."
        ) from None


def _number(digits: bytes) -> int:
    if digits[0] == 0x80:
        return int.from_bytes(digits[1:], "big")
    return _size(digits.partition(b"\0")[0].strip() or b"0", 8)


def _size(digits: bytes, base: int) -> int:
    try:
        if digits.isdigit():
            return int(digits, base)
    except ValueError:
        pass
    raise ValueError(f"{digits[:20]!r} in place of a number")


@functools.lru_cache(4096)
def _expected_sum(checksum: bytes) -> int:
    """Of the whole header. The checksum counts its own place as spaces."""
    return (_number(checksum) + sum(checksum) - len(checksum) * ord(" ")) % _ADLER_MODULUS


def _check_signed_sum(header: bytes) -> None:
    """Some old programs add signed bytes."""
    checksum = header[148:156]
    if sum(struct.unpack("148b8x356b", header)) + len(checksum) * ord(" ") != _number(checksum):
        raise ValueError("a wrong checksum")


def _pax_values(text: bytes) -> dict[str, Any]:
    values: dict[str, Any] = {}
    at = 0
    while at < len(text) and text[at]:
        space = text.find(b" ", at)
        stop = at + _size(text[at:space], 10)
        key, equals, value = text[space + 1 : stop - 1].partition(b"=")
        if space < 0 or stop <= space or not equals or text[stop - 1 : stop] != b"\n":
            raise ValueError("a broken pax record")
        if key.startswith(b"GNU.sparse."):
            raise ValueError("a sparse file, which cannot be read")
        if key == b"path" and value:
            values["path"] = value.partition(b"\0")[0]
        elif key == b"size":
            values["size"] = _size(value, 10)
        at = stop
    return values


def _check_end(archive: Range, at: int) -> None:
    """Other readers stop at the first block of zeros, and so lose whatever follows a hole."""
    if archive.stop - at > _MOST_PADDING or archive.read(at, archive.stop) != bytes(archive.stop - at):
        raise ShardError(
            f"{archive.shard.name} goes on after the zeros at byte {at} that end a tar archive. It is damaged, half "
            "downloaded, or joined with cat. Restore it, or join the parts with tar --concatenate."
        )


def _cut(archive: Range) -> ShardError:
    return ShardError(
        f"{archive.shard.name} is cut short: it stops after {archive.stop} bytes, without the zeros that end a tar "
        "archive. Restore it, or leave it out."
    )


def _too_large(archive: Range, what: str, limit: int) -> ShardError:
    return ShardError(
        f"{what} of {archive.shard.name} is larger than the limit of {format_bytes(limit)}. "
        "Write the shard again without it."
    )
