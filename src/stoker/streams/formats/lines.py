"""Which lines a range of bytes owns, and where each of them lies."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from stoker.common.units import format_bytes
from stoker.errors import ShardError
from stoker.streams.formats import limits
from stoker.streams.formats.access import Range, fetch
from stoker.streams.shards import Extent, Shard, Store

START, LENGTH, NUMBER = range(3)
"""The columns of a table of lines."""

_OVERLAP = 64 << 10
_MOST_FETCHED = 8 << 20


def open_around(extent: Extent, store: Store, held: ExitStack) -> Range:
    """With the byte that tells if a line begins at the start, and enough after the stop to end most lines."""
    shard, start, stop = extent
    return Range.open(shard, max(0, start - 1), min(shard.size, stop + _OVERLAP), store, held)


def owned(extent: Extent, near: Range) -> tuple[int, int | None]:
    """The bytes of the lines that begin in the extent. The end is None if it lies beyond ``near``."""
    shard, start, stop = extent
    first = _after_newline(near, start - 1, stop - 1) if start else 0
    if first is None:
        return start, start
    return first, _after_newline(near, stop - 1, near.stop) or (shard.size if near.stop == shard.size else None)


def _after_newline(near: Range, start: int, stop: int) -> int | None:
    for chunk in near.chunks(start, stop, _OVERLAP):
        if (at := chunk.find(b"\n")) >= 0:
            return start + at + 1
        start += len(chunk)
    return None


def through_last_line(near: Range, first: int, store: Store) -> Iterator[bytes]:
    yield from near.chunks(first, near.stop)
    shard, start, size = near.shard, near.stop, _OVERLAP
    while start < shard.size:
        size = min(8 * size, _MOST_FETCHED, shard.size - start)
        line, ended, _ = fetch(shard, start, start + size, store).partition(b"\n")
        yield line
        if ended:
            return
        start += size


def find(shard: Shard, first: int, chunks: Iterable[bytes]) -> list[NDArray[np.int64]]:
    """Tables of the lines that are not blank. ``chunks`` begin at byte ``first``, where line 1 is taken to be."""
    tables, number, held = [], 1, 0
    for offset, text in _whole_lines(shard, first, chunks):
        skipped = len(codecs.BOM_UTF8) if offset == 0 and text.startswith(codecs.BOM_UTF8) else 0
        data = np.frombuffer(text, np.uint8)[skipped:]
        ends = np.flatnonzero(data == ord("\n"))
        starts = np.concatenate(([0], ends[:-1] + 1))
        table = np.stack([starts + offset + skipped, ends - starts, np.arange(number, number + len(ends))], axis=1)
        number += len(ends)
        if data[starts].min() <= ord(" "):
            data = data[: ends[-1] + 1]
            filled = (data != ord(" ")) & (data != ord("\n")) & (data != ord("\r")) & (data != ord("\t"))
            table = table[np.logical_or.reduceat(filled, starts)]
        if len(table):
            tables.append(table)
            held += table.nbytes
            limits.check_decompressed(f"The list of lines of {shard.name}", shard.size, held)
    return tables


def _whole_lines(shard: Shard, offset: int, chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Texts that begin with a line and hold a newline. What follows the last newline comes again in the next."""
    begun: list[bytes] = []
    length = 0
    for chunk in chunks:
        end = chunk.find(b"\n")
        length += len(chunk) if end < 0 else end
        if length > limits.LINE:
            raise ShardError(
                f"The line at byte {offset} of {shard.name} is longer than the limit of {format_bytes(limits.LINE)}. "
                "Each line must hold one object, not the whole data set."
            )
        begun.append(chunk)
        if end >= 0:
            text, rest = b"".join(begun), chunk[chunk.rfind(b"\n") + 1 :]
            yield offset, text
            offset, begun, length = offset + len(text) - len(rest), [rest], len(rest)
    if length:
        yield offset, b"".join([*begun, b"\n"])
