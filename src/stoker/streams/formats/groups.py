"""Fetching and decoding the chosen columns of Parquet row groups."""

from __future__ import annotations

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from stoker.streams.formats import limits
from stoker.streams.formats.access import fetch
from stoker.streams.formats.footers import Footer, RowGroup, chunk_start
from stoker.streams.formats.schemas import Columns, plain
from stoker.streams.shards import Shard, Store

_MOST_ROWS = 16_384
_MOST_REQUESTS = 16
_MOST_BETWEEN = 64 << 10
"""Some writers follow each chunk with a copy of its metadata, or with a Bloom filter."""
_WORST_GROWTH = 1000


class Chunk(NamedTuple):
    start: int
    stop: int
    uncompressed: int
    values: int


class Selection:
    """Some columns of some row groups."""

    def __init__(self, shard: Shard, footer: Footer, groups: list[RowGroup], columns: Columns) -> None:
        self._shard, self._footer, self._columns = shard, footer, columns
        self._leaves = [leaf for leaf, owner in enumerate(footer.owners) if owner in columns.types]
        self._groups = {group: self._locate(group) for group in groups}
        self._chunks = sorted(chunk for chunks in self._groups.values() for chunk in chunks)
        self._stored = self._chunks[-1].stop - self._chunks[0].start if self._chunks else 0
        self.nbytes = sum(chunk.uncompressed for chunk in self._chunks)
        self._check_size(sum(max(chunk.uncompressed, chunk.values) for chunk in self._chunks))

    def batches(self, store: Store) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        names, size = list(self._columns.types), 0
        schema = pa.schema({name: plain(type) for name, type in self._columns.types.items()})
        source = _Fetched(self._shard.size, self._fetch(store))
        file = pq.ParquetFile(source, metadata=self._footer.metadata, pre_buffer=False, page_checksum_verification=True)
        for group, chunks in self._groups.items():
            rows = 0
            self._check_size(size + sum(self._sizes_of_lists(source, group)))
            # ParquetFile's own method takes a dot in a column's name for a path.
            for batch in file.reader.iter_batches(_safe_rows(chunks), [group.number], self._leaves, use_threads=False):
                batch = batch.select(names)
                if not batch.schema.equals(schema):
                    arrays = [array.cast(type) for array, type in zip(batch.columns, schema.types, strict=True)]
                    batch = pa.RecordBatch.from_arrays(arrays, schema=schema)
                batch.validate()
                rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
                self._check_size(size)
                yield batch
            if rows != group.rows:
                raise ValueError(f"row group {group.number} has {rows} rows, but the footer gives {group.rows}")

    def _sizes_of_lists(self, source: _Fetched, group: RowGroup) -> Iterator[int]:
        """A row is decoded whole, and one list may repeat a long string any number of times."""
        import pyarrow.parquet as pq

        metadata = self._footer.metadata
        for leaf, chunk in zip(self._leaves, self._groups[group], strict=True):
            if chunk.values * chunk.uncompressed > _room([chunk]) and _lists_dictionary_strings(metadata, group, leaf):
                reader = pq.ParquetFile(source, metadata=metadata, pre_buffer=False, read_dictionary=[leaf]).reader
                table = reader.read_row_group(group.number, [leaf], use_threads=False)
                yield from map(_size_of_strings, table.column(0).chunks)

    def _locate(self, group: RowGroup) -> list[Chunk]:
        chunks, metadata = [], self._footer.metadata.row_group(group.number)
        for column in map(metadata.column, self._leaves):
            start = chunk_start(column)
            chunk = Chunk(
                start, start + column.total_compressed_size, column.total_uncompressed_size, column.num_values
            )
            if column.file_path or not 0 < chunk.start < chunk.stop <= self._shard.size or chunk.uncompressed < 0:
                raise ValueError(f"{column.path_in_schema!r} of row group {group.number} lies outside the file")
            chunks.append(chunk)
        return chunks

    def _check_size(self, size: int) -> None:
        what = f"The part of {self._shard.name} from row group {next(iter(self._groups)).number}"
        limits.check_decompressed(what, self._stored, size)

    def _spans(self) -> list[list[Chunk]]:
        """Runs of chosen chunks with no other chunk between them. Each takes one request."""
        metadata, last = self._footer.metadata, -1
        places = {
            chunk: group.number * metadata.num_columns + leaf
            for group, chunks in self._groups.items()
            for chunk, leaf in zip(chunks, self._leaves, strict=True)
        }
        spans: list[list[Chunk]] = []
        for chunk in self._chunks:
            if not spans or places[chunk] != last + 1 or not 0 <= chunk.start - spans[-1][-1].stop <= _MOST_BETWEEN:
                spans.append([])
            spans[-1].append(chunk)
            last = places[chunk]
        return spans

    def _fetch(self, store: Store) -> dict[int, memoryview]:
        """Each chunk's bytes, by its start."""

        def read(span: list[Chunk]) -> dict[int, memoryview]:
            start = span[0].start
            data = memoryview(fetch(self._shard, start, span[-1].stop, store))
            return {chunk.start: data[chunk.start - start : chunk.stop - start] for chunk in span}

        with ThreadPoolExecutor(_MOST_REQUESTS) as threads:
            each = threads.map if self._shard.address else map
            return {start: data for chunks in each(read, self._spans()) for start, data in chunks.items()}


def _room(chunks: list[Chunk]) -> int:
    """The most that one call of pyarrow may decode."""
    return max(limits.DECOMPRESSED, _WORST_GROWTH * sum(chunk.stop - chunk.start for chunk in chunks))


def _safe_rows(chunks: list[Chunk]) -> int:
    """To decode at once. The footer does not tell how far repeated values expand, but none is larger than its chunk."""
    return max(1, min(_MOST_ROWS, _room(chunks) // max(1, sum(chunk.uncompressed for chunk in chunks))))


def _lists_dictionary_strings(metadata: Any, group: RowGroup, leaf: int) -> bool:
    """pyarrow cannot read the delta encodings as a dictionary."""
    column, encodings = metadata.schema.column(leaf), " ".join(metadata.row_group(group.number).column(leaf).encodings)
    is_list = column.max_repetition_level > 0 and column.physical_type == "BYTE_ARRAY"
    return is_list and "DICTIONARY" in encodings and "DELTA" not in encodings


def _size_of_strings(array: Any) -> int:
    """In a nested array with one leaf, once its dictionary is undone."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if isinstance(array, pa.ExtensionArray):
        return _size_of_strings(array.storage)
    if isinstance(array, pa.StructArray):
        return _size_of_strings(array.field(0))
    return _size_of_strings(array.values) if pa.types.is_nested(array.type) else 0


class _Fetched(io.RawIOBase):
    """A file of which only some chunks are there. pyarrow reads each in one call."""

    def __init__(self, size: int, chunks: dict[int, memoryview]) -> None:
        self._size, self._chunks, self._position = size, chunks, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._size if whence == io.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> Any:
        return self._chunks.get(self._position, b"")[:size]
