"""JSON Lines: the reader process finds the lines, and whoever takes one parses it."""

from __future__ import annotations

import codecs
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ShardError, require
from stoker.streams.formats import compression, lines
from stoker.streams.formats.access import HeldFile, NoRows, Range, Region, fetch
from stoker.streams.formats.base import Contents, Format, Sizes
from stoker.streams.shards import Extent, Store
from stoker.streams.spools import Spool, Spools

_EXTENT = 8 << 20
_WINDOW = 16 << 20


@dataclass(frozen=True)
class Jsonl(Format):
    def sizes(self, name: str) -> Sizes:
        return Sizes(None if compression.named_compressed(name) else _EXTENT, _WINDOW)

    def open(self, extent: Extent, store: Store, spools: Spools, held: ExitStack) -> Contents:
        shard, start, stop = extent
        if not shard.size and compression.named_compressed(shard.name):
            raise ShardError(f"{shard.name} is empty, which no compressed file is. Restore it, or leave it out.")
        if start >= min(stop, shard.size):
            return NoRows(shard.name)
        if start and _is_read_whole(fetch(shard, 0, min(shard.size, compression.MAGIC_BYTES), store)):
            return NoRows(shard.name)
        with ExitStack() as opened:
            near = lines.open_around(extent, store, opened)
            if not start and _is_read_whole(head := near.read(0, compression.MAGIC_BYTES)):
                whole = near if near.stop == shard.size else Range.open(shard, 0, shard.size, store, opened)
                codec = compression.codec_of(head)
                chunks = compression.decompress(whole, codec) if codec else whole.chunks(0, shard.size)
                return self._copy(extent, 0, _as_utf8(shard.name, chunks), spools.create(held))
            first, end = lines.owned(extent, near)
            if first == end:
                return NoRows(shard.name)
            if end is None:
                return self._copy(extent, first, lines.through_last_line(near, first, store), spools.create(held))
            held.push(opened.pop_all())
            file = HeldFile.of(shard, near.fd, stored=True)
            return self._index(extent, first, near.chunks(first, end), file, near.shift, spools.create(held))

    def _copy(self, extent: Extent, first: int, chunks: Iterable[bytes], spool: Spool) -> Contents:
        def written() -> Iterator[bytes]:
            for chunk in chunks:
                spool.write(chunk)
                yield chunk

        return self._index(extent, first, written(), None, -first, spool)

    def _index(
        self, extent: Extent, first: int, chunks: Iterable[bytes], file: HeldFile | None, shift: int, spool: Spool
    ) -> Contents:
        shard = extent.shard
        tables = lines.find(shard, first, chunks)
        if not tables:
            return NoRows(shard.name)
        rows = sum(map(len, tables))
        return _Lines(
            rows=rows,
            nbytes=sum(int(table[:, lines.LENGTH].sum()) for table in tables),
            name=shard.name,
            text=file or Region.whole(shard, spool),
            index=Region.append(shard, spool, tables),
            shift=shift,
            first=first,
            has_blanks=int(tables[-1][-1, lines.NUMBER]) != rows,
            columns=self.columns,
        )


def _is_read_whole(head: bytes) -> bool:
    return compression.codec_of(head) is not None or not json.detect_encoding(head).startswith("utf-8")


def _as_utf8(name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """From the encodings that ``json.loads`` takes. UTF-8 is checked line by line, so that a bad one can be skipped."""
    head = b""
    while len(head) < compression.MAGIC_BYTES and (chunk := next(chunks, None)) is not None:
        head += chunk
    chunks, encoding = itertools.chain([head], chunks), json.detect_encoding(head)
    try:
        yield from chunks if encoding.startswith("utf-8") else map(str.encode, codecs.iterdecode(chunks, encoding))
    except UnicodeDecodeError as error:
        raise ShardError(
            f"{name} begins like {encoding.upper()}, but is damaged or no text ({error.reason}). "
            "Restore it, or leave it out."
        ) from None


@dataclass
class _Lines:
    rows: int
    nbytes: int
    name: str
    text: HeldFile | Region
    index: Region
    shift: int
    first: int
    has_blanks: bool
    columns: tuple[str, ...] | None

    def take(self, positions: NDArray[np.int64]) -> list[Any]:
        table = self.index.map().view(np.int64).reshape(self.rows, -1)[positions]
        texts = self.text.read((table[:, lines.START] + self.shift).tolist(), table[:, lines.LENGTH].tolist())
        parse, columns = _quick_parser(), self.columns
        rows: list[Any] = []
        for text in texts:
            try:
                row = parse(text)
            except (ValueError, RecursionError):
                row = None
            if type(row) is not dict:
                row = _parse_or_explain(bytes(text), self._name_line(table[len(rows)]))
            if columns is not None and type(row) is dict:
                row = {key: row[key] for key in columns if key in row} or ShardError(
                    f"{self._name_line(table[len(rows)])} has none of the columns {list(columns)}. "
                    f"Choose columns= from {str(list(row))[:500]}."
                )
            rows.append(row)
        return rows

    def describe(self, position: int) -> str:
        line = f"{'non-blank line' if self.has_blanks else 'line'} {position + 1}"
        return f"{line} from byte {self.first} of {self.name}" if self.first else f"{line} of {self.name}"

    def _name_line(self, entry: NDArray[np.int64]) -> str:
        line = f"The line at byte {entry[lines.START]}" if self.first else f"Line {entry[lines.NUMBER]}"
        return f"{line} of {self.name}"


@functools.cache
def _quick_parser() -> Callable[[bytes | memoryview], Any]:
    """It gives what ``json`` gives, or raises, as it does for NaN. orjson would turn large integers into floats."""
    parse: Callable[[bytes | memoryview], Any] = require("msgspec", "streams").json.Decoder().decode
    return parse


def _parse_or_explain(text: bytes, line: str) -> dict[str, Any] | ShardError:
    try:
        # Files that were joined have a byte order mark in the middle.
        row = json.loads(text.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        return ShardError(f"{line} is not UTF-8, at its byte {error.start}. Save the file as UTF-8.")
    except json.JSONDecodeError as error:
        if b"}\r{" in text:
            return ShardError(f"{line} holds objects with only CR between them. End the lines with LF or CRLF.")
        fault = f"is not JSON ({error.msg}: column {error.pos + 1})"
    except (ValueError, RecursionError) as error:
        fault = f"cannot be parsed ({error})"
    else:
        if isinstance(row, dict):
            return row
        fault = "is not a JSON object"
    return ShardError(f"{line} {fault}: {text[:60].decode(errors='replace')!r}. Each line must hold one whole object.")
