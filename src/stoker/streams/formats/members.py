"""The regular files of a tar archive, from its headers alone. ``tarfile`` takes ten times as long, and accepts a cut."""

from __future__ import annotations

import functools
import struct
import zlib
from collections.abc import Iterator

from stoker.common.units import format_bytes
from stoker.errors import ShardError
from stoker.streams.formats import limits
from stoker.streams.formats.access import Range

_BLOCK = 512
_READ_BYTES = 8 << 10
"""Enough for the headers of a sample's small members in one read."""
_MOST_PADDING = 4 << 20
_HEADER = struct.Struct("100s24x12s12x8sB100x6s82xB")
_END = bytes(_BLOCK)
_ADLER_MODULUS = 65521

_REGULAR = frozenset(b"0\x007")
_WITHOUT_DATA = frozenset(b"123456")
_PAX = frozenset(b"xX")
_LONG_NAME, _LONG_LINK, _GLOBAL_PAX = b"LKg"
_PARTIAL = frozenset(b"SM")


def members(archive: Range) -> Iterator[tuple[str, int, int]]:
    """Each file's path, and the position and size of its bytes."""
    at = buffer_start = buffer_stop = 0
    buffer, total = b"", archive.stop
    next_name: bytes | None = None
    next_size: int | None = None
    try:
        while True:
            if at + _BLOCK > buffer_stop:
                buffer = archive.read(at, at + _READ_BYTES)
                buffer_start, buffer_stop = at, at + len(buffer)
                if len(buffer) < _BLOCK:
                    raise _cut(archive)
            header = buffer[at - buffer_start : at - buffer_start + _BLOCK]
            if header == _END:
                return _check_end(archive, at)
            name, digits, checksum, kind, magic, has_prefix = _HEADER.unpack_from(header)
            # The lower half of Adler-32 is a sum of bytes, and much quicker than Python's.
            if zlib.adler32(header, 0) & 0xFFFF != _expected_sum(checksum):
                _check_signed_sum(header, checksum)
            size, start = _number(digits), at + _BLOCK
            if kind in _PAX or kind == _LONG_NAME:
                if size > limits.LONG_HEADER:
                    raise _too_large(archive, f"The extended header at byte {at}", limits.LONG_HEADER)
                if start + size > total:
                    raise _cut(archive)
                if start + size <= buffer_stop:
                    text = buffer[start - buffer_start : start - buffer_start + size]
                else:
                    text = archive.read(start, start + size)
                if kind == _LONG_NAME:
                    next_name = text.partition(b"\0")[0]
                # Most hold only a time.
                elif not (text.startswith(b"%d mtime=" % size)):
                    records = _pax_records(text)
                    next_name = records.get(b"path", next_name)
                    next_size = _size(records[b"size"], 10) if b"size" in records else next_size
            elif kind in _PARTIAL:
                raise ValueError("a sparse or continued file, which cannot be read")
            elif kind != _LONG_LINK and kind != _GLOBAL_PAX:
                if next_size is not None:
                    size = next_size
                if kind in _REGULAR:
                    name = next_name or name.partition(b"\0")[0]
                    if has_prefix and not next_name and magic == b"ustar\0":
                        name = header[345:500].partition(b"\0")[0] + b"/" + name
                    path = name.decode("utf-8", "surrogateescape")
                    if size > limits.MEMBER:
                        raise _too_large(archive, f"The member {path[:200]!r}", limits.MEMBER)
                    yield path, start, size
                elif kind in _WITHOUT_DATA:
                    size = 0
                next_name = next_size = None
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


def _check_signed_sum(header: bytes, checksum: bytes) -> None:
    """Some old programs add signed bytes."""
    if sum(struct.unpack("148b8x356b", header)) + len(checksum) * ord(" ") != _number(checksum):
        raise ValueError("a wrong checksum")


def _pax_records(text: bytes) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(text) and text[at]:
        space = text.find(b" ", at)
        stop = at + _size(text[at:space], 10)
        key, equals, value = text[space + 1 : stop - 1].partition(b"=")
        if space < 0 or stop <= space or not equals or text[stop - 1 : stop] != b"\n":
            raise ValueError("a broken pax record")
        if key.startswith(b"GNU.sparse."):
            raise ValueError("a sparse file, which cannot be read")
        records[key], at = value, stop
    return records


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
