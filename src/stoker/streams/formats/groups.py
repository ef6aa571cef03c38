"""Fetching and decoding the chosen columns of Parquet row groups."""

from __future__ import annotations

import io
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from stoker.streams.formats import limits
from stoker.streams.formats.access import Range
from stoker.streams.formats.footers import Footer, RowGroup, chunk_start
from stoker.streams.formats.schemas import Columns, plain
from stoker.streams.shards import Shard, Store

_GAP = 64 << 10
"""Unwanted bytes that cost less than another request."""
_LEAST_ROWS, _MOST_ROWS = 256, 16_384


class Chunk(NamedTuple):
    start: int
    stop: int
    uncompressed: int


class Selection:
    """Some columns of some row groups."""

    def __init__(self, shard: Shard, footer: Footer, groups: list[RowGroup], columns: Columns) -> None:
        self._shard, self._footer, self._columns = shard, footer, columns
        self._leaves = [leaf for leaf, owner in enumerate(footer.owners) if owner in columns.types]
        self._chunks = {group: self._locate(group) for group in groups}
        self.nbytes = sum(chunk.uncompressed for chunks in self._chunks.values() for chunk in chunks)

    def batches(self, store: Store) -> Generator[Any, None, None]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        names = list(self._columns.types)
        schema = pa.schema({name: plain(type) for name, type in self._columns.types.items()})
        source = _Fetched(self._shard.size)
        file = pq.ParquetFile(source, metadata=self._footer.metadata, pre_buffer=False, page_checksum_verification=True)
        with closing(_Requests(self._shard, list(self._chunks.values()), store)) as requests:
            for group, chunks in self._chunks.items():
                source.chunks = {chunk.start: requests.read(chunk) for chunk in chunks}
                # The footer does not tell how far repeated values expand. None is larger than its chunk.
                step = limits.DECOMPRESSED // max([1, *(chunk.uncompressed for chunk in chunks)])
                step = min(max(step, _LEAST_ROWS), _MOST_ROWS)
                rows = size = 0
                # ParquetFile's own method takes a dot in a column's name for a path.
                for batch in file.reader.iter_batches(step, [group.number], self._leaves, use_threads=False):
                    batch = batch.select(names)
                    if not batch.schema.equals(schema):
                        arrays = [array.cast(type) for array, type in zip(batch.columns, schema.types, strict=True)]
                        batch = pa.RecordBatch.from_arrays(arrays, schema=schema)
                    batch.validate()
                    rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
                    self._check_size(group, chunks, size)
                    yield batch
                if rows != group.rows:
                    raise ValueError(f"row group {group.number} has {rows} rows, but the footer gives {group.rows}")

    def _locate(self, group: RowGroup) -> list[Chunk]:
        chunks, metadata = [], self._footer.metadata.row_group(group.number)
        for column in map(metadata.column, self._leaves):
            start = chunk_start(column)
            chunk = Chunk(start, start + column.total_compressed_size, column.total_uncompressed_size)
            if column.file_path or not 0 < chunk.start < chunk.stop <= self._shard.size or chunk.uncompressed < 0:
                raise ValueError(f"{column.path_in_schema!r} of row group {group.number} lies outside the file")
            chunks.append(chunk)
        self._check_size(group, chunks, sum(chunk.uncompressed for chunk in chunks))
        return chunks

    def _check_size(self, group: RowGroup, chunks: list[Chunk], size: int) -> None:
        if size > limits.DECOMPRESSED:
            stored = sum(chunk.stop - chunk.start for chunk in chunks)
            limits.check_decompressed(f"Row group {group.number} of {self._shard.name}", stored, size)


class _Requests:
    """Reads chunks through as few ranges of the store as will do, of which one is open at a time."""

    def __init__(self, shard: Shard, groups: list[list[Chunk]], store: Store) -> None:
        self._shard, self._store = shard, store
        self._held = ExitStack()
        self._open: Range | None = None
        self._spans: dict[Chunk, list[int]] = {}
        span: list[int] = []
        for chunk in sorted(chunk for chunks in groups for chunk in chunks):
            if not span or chunk.start > span[1] + _GAP:
                span = [chunk.start, chunk.stop]
            span[1] = max(span[1], chunk.stop)
            self._spans[chunk] = span

    def read(self, chunk: Chunk) -> bytes:
        start, stop = self._spans[chunk]
        if self._open is None or self._open.start != start:
            self.close()
            self._open = Range.open(self._shard, start, stop, self._store, self._held)
        return self._open.read(chunk.start, chunk.stop)

    def close(self) -> None:
        self._open = None
        self._held.close()


class _Fetched(io.RawIOBase):
    """A file of which only some chunks are there. pyarrow reads each in one call."""

    def __init__(self, size: int) -> None:
        self.chunks: dict[int, bytes] = {}
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._size if whence == io.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        return self.chunks.get(self._position, b"")[:size]
