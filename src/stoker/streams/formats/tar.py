"""WebDataset's tar shards: the reader process finds the samples, and whoever takes one reads its bytes."""

from __future__ import annotations

import itertools
import marshal
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ShardError
from stoker.streams.formats import compression, samples
from stoker.streams.formats.access import HeldFile, NoRows, Range, Region
from stoker.streams.formats.base import Contents, Format, Sizes
from stoker.streams.formats.members import members
from stoker.streams.shards import Extent, Store
from stoker.streams.spools import Spools

_WINDOW = 384 << 20
_COMPRESSED_WINDOW = 64 << 20
_MOST_READ_AHEAD = 1 << 30

_walking = threading.Lock()
"""Threads that hand each other the GIL at every header take over twice as long."""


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
                if not shard.address and shard.size <= _MOST_READ_AHEAD:
                    archive.read_ahead()
        with _walking:
            found = samples.group(shard.name, members(archive), self.columns)
        if not found.keys:
            return NoRows(shard.name)
        index = Region.append(shard, spool, _index(found, archive.shift))
        file = HeldFile.of(shard, archive.fd, stored=not codec)
        needed = self.columns if self.columns and not {*self.columns} & {*samples.ADDED} else ()
        return _Samples(len(found.keys), int(found.fields[:, 1].sum()), len(found.fields), index, file, needed)


def _index(found: samples.Samples, shift: int) -> list[Any]:
    """A row for each sample and one for each field, then the keys, and last the names of the fields."""
    keys = "\0".join([*found.keys, ""]).encode("utf-8", "surrogateescape")
    stops = np.flatnonzero(np.frombuffer(keys, np.uint8) == 0)
    starts = np.concatenate(([0], stops[:-1] + 1))
    table = np.stack([np.cumsum(found.counts), found.counts, starts, stops], axis=1)
    return [table, (found.fields + np.array([shift, 0, 0])).ravel(), keys, marshal.dumps(found.names)]


@dataclass
class _Samples:
    rows: int
    nbytes: int
    fields: int
    index: Region
    file: HeldFile
    needed: tuple[str, ...]
    """A sample must have one of these fields, if there are any."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Samples, (self.rows, self.nbytes, self.fields, self.index, self.file, self.needed)

    def take(self, positions: NDArray[np.int64]) -> list[Any]:
        table, fields, keys, names = self._mapped
        ends, counts, starts, stops = table[positions].T
        chosen = (ends - counts.cumsum()).repeat(counts)
        offsets, sizes, codes = fields[chosen + np.arange(len(chosen))].T.tolist()
        values = zip(map(names.__getitem__, codes), self.file.read(offsets, sizes), strict=True)
        rows, url = [], self.file.name
        for count, start, stop in zip(counts.tolist(), starts.tolist(), stops.tolist(), strict=True):
            row: dict[str, Any] = {"__key__": str(keys[start:stop], "utf-8", "surrogateescape"), "__url__": url}
            row.update(itertools.islice(values, count))
            rows.append(row if count or not self.needed else self._lacking(row["__key__"], names))
        return rows

    def _lacking(self, key: str, names: list[str]) -> ShardError:
        return ShardError(
            f"The sample {key[:200]!r} of {self.file.name} has none of the columns {list(self.needed)}. "
            f'Choose columns= from {str(names[:50])[:500]}, or add "__key__" to keep such samples.'
        )

    def describe(self, position: int) -> str:
        return f"sample {position} of {self.file.name}"

    @cached_property
    def _mapped(self) -> tuple[NDArray[np.int64], NDArray[np.int64], memoryview, list[str]]:
        first, second, text = np.split(self.index.map(), np.cumsum([4 * 8 * self.rows, 3 * 8 * self.fields]))
        table, fields = first.view(np.int64).reshape(-1, 4), second.view(np.int64).reshape(-1, 3)
        return table, fields, text.data, marshal.loads(text.data[table[-1, -1] + 1 :])
