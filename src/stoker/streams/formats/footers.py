"""What a Parquet file says of itself at its end: its columns, and where its row groups lie."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.errors import ShardError, StokerError, require
from stoker.streams.formats import limits
from stoker.streams.formats.access import fetch
from stoker.streams.shards import Shard, Store

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_TAIL_BYTES = 64 << 10
"""Most footers fit, and so take one request."""
_KEPT = 16


class RowGroup(NamedTuple):
    number: int
    start: int
    first_row: int
    rows: int


class Footer(NamedTuple):
    metadata: Any
    schema: Any
    owners: list[str]
    """The column that each of a row group's chunks belongs to. A nested column has several."""
    groups: list[RowGroup]
    """Those that have rows."""


_kept: dict[Shard, Footer] = {}
_lock = threading.Lock()


def footer_of(shard: Shard, store: Store) -> Footer:
    footer = _kept.get(shard) or _parse(shard, _fetch(shard, store))
    with _lock:
        _kept.pop(shard, None)
        _kept[shard] = footer
        if len(_kept) > _KEPT:
            del _kept[next(iter(_kept))]
    return footer


def chunk_start(chunk: Any) -> int:
    """Writers give 0 for a page that is absent."""
    start: int = chunk.data_page_offset
    return min(start, chunk.dictionary_page_offset or start) if start else chunk.dictionary_page_offset or 0


@contextlib.contextmanager
def naming_damage(shard: Shard) -> Iterator[None]:
    pa = require("pyarrow", "streams")
    try:
        yield
    except (StokerError, MemoryError):
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip()[:300]
        raise ShardError(f"{shard.name} cannot be read as Parquet ({cause}). Restore it, or leave it out.") from None


def _fetch(shard: Shard, store: Store) -> bytes:
    start = max(0, shard.size - _TAIL_BYTES)
    tail = fetch(shard, start, shard.size, store) if shard.size else b""
    if tail.endswith(_ENCRYPTED):
        raise ShardError(f"{shard.name} is encrypted. Write it again without encryption.")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or length > min(shard.size - len(_MAGIC), limits.DECOMPRESSED):
        raise ShardError(
            f"{shard.name} does not end with a Parquet footer, so it is cut short or in another format. "
            "Restore it, or leave it out."
        )
    return tail[-length:] if length <= len(tail) else fetch(shard, shard.size - length, start, store) + tail


def _parse(shard: Shard, data: bytes) -> Footer:
    with naming_damage(shard):
        import pyarrow.parquet as pq

        file = pq.ParquetFile(io.BytesIO(_MAGIC + data))
        metadata, groups, rows = file.metadata, [], 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if group.num_rows:
                start = chunk_start(group.column(0)) if group.num_columns else 0
                if not 0 <= start < shard.size or group.num_rows < 0 or group.num_columns != metadata.num_columns:
                    raise ValueError(f"the footer's entry for row group {number} is impossible")
                groups.append(RowGroup(number, start, rows, group.num_rows))
                rows += group.num_rows
        if rows != metadata.num_rows:
            raise ValueError(f"the footer gives {metadata.num_rows} rows for the file, but {rows} for its row groups")
        return Footer(metadata, file.schema_arrow, [path[0] for path in file.reader.column_paths], groups)
