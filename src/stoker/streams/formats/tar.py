"""WebDataset's tar shards, in which neighbouring files with one key are a sample."""

from __future__ import annotations

import marshal
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ShardError
from stoker.streams.formats import compression
from stoker.streams.formats.access import HeldFile, NoRows, Range, Region
from stoker.streams.formats.base import Contents, Format, Sizes
from stoker.streams.formats.members import members
from stoker.streams.shards import Extent, Store
from stoker.streams.spools import Spools

_WINDOW = 384 << 20
_COMPRESSED_WINDOW = 64 << 20
_METADATA = re.compile(r"__[^/]*__($|/)")

_Sample = tuple[str, list[str], list[int], list[int]]
"""A key, and each field's name, place in the file and size. It is a plain tuple for ``marshal``."""


@dataclass(frozen=True)
class Tar(Format):
    def sizes(self, name: str) -> Sizes:
        return Sizes(None, _COMPRESSED_WINDOW if compression.named_compressed(name) else _WINDOW)

    def open(self, extent: Extent, store: Store, spools: Spools, held: ExitStack) -> Contents:
        shard = extent.shard
        if not shard.size:
            raise ShardError(f"{shard.name} is empty, which no tar archive is. Restore it, or leave it out.")
        with ExitStack() as opened:
            archive = Range.open(shard, 0, shard.size, store, opened)
            spool = spools.create(held)
            if codec := compression.codec_of(archive.read(0, compression.MAGIC_BYTES)):
                for chunk in compression.decompress(archive, codec):
                    spool.write(chunk)
                archive = Range(shard, 0, spool.size, spool.fd, 0)
            else:
                held.push(opened.pop_all())
        records, nbytes = [], 0
        for sample in self._samples(archive):
            records.append(marshal.dumps(sample))
            nbytes += sum(sample[3])
        if not records:
            return NoRows(shard.name)
        bounds = np.cumsum([8 * (len(records) + 1), *map(len, records)], dtype=np.int64)
        index = Region.append(shard, spool, [bounds, b"".join(records)])
        return _Samples(len(records), nbytes, index, HeldFile.of(shard, archive.fd, stored=not codec))

    def _samples(self, archive: Range) -> Iterator[_Sample]:
        columns, shift = self.columns, archive.shift
        sample: _Sample = ("", [], [], [])
        key, fields, offsets, sizes = sample
        seen: set[str] = set()
        for path, start, size in members(archive):
            base = path.rfind("/") + 1
            dot = path.find(".", base)
            if dot <= base or (path[0] == "_" and _METADATA.match(path)):
                continue
            if path[:dot] != key:
                if key:
                    yield sample
                key, fields, offsets, sizes = sample = (path[:dot], [], [], [])
                seen = {"__key__", "__url__"}
            field = path[dot + 1 :].lower()
            if field in seen:
                raise ShardError(
                    f"The sample {key[:200]!r} of {archive.shard.name} has the field {field[:200]!r} twice. "
                    "Write the shard again, with another key for each sample."
                )
            seen.add(field)
            if columns is None or field in columns:
                fields.append(field)
                offsets.append(start + shift)
                sizes.append(size)
        if key:
            yield sample


@dataclass
class _Samples:
    rows: int
    nbytes: int
    index: Region
    """Where each sample's record begins, and then the records."""
    file: HeldFile

    def take(self, positions: NDArray[np.int64]) -> list[Any]:
        index = self.index.map()
        bounds, records = index[: 8 * (self.rows + 1)].view(np.int64), index.data
        spans = zip(bounds[positions].tolist(), bounds[positions + 1].tolist(), strict=True)
        samples: list[_Sample] = [marshal.loads(records[start:stop]) for start, stop in spans]
        offsets = [offset for sample in samples for offset in sample[2]]
        values = iter(self.file.read(offsets, [size for sample in samples for size in sample[3]]))
        rows = []
        for key, fields, _, _ in samples:
            row: dict[str, Any] = {"__key__": key, "__url__": self.file.name}
            row.update(zip(fields, values, strict=False))
            rows.append(row)
        return rows

    def describe(self, position: int) -> str:
        return f"sample {position} of {self.file.name}"
