"""What a stream reads: a set of shards, or the indices of an indexable source."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.engine.random import seeds
from stoker.sources.identity import Files
from stoker.streams import listing
from stoker.streams.formats import FORMATS, format_of
from stoker.streams.formats.base import Format
from stoker.streams.formats.partitions import partitioned
from stoker.streams.reader import Reader
from stoker.streams.server import Access, Listing, Survey, Surveyed
from stoker.streams.shards import Shard

_CHECKED_SHARDS = 1000
"""Of more local shards than this, only so many have samples of their bytes in the digest."""


@dataclass(frozen=True)
class Indices:
    length: int
    files: str | None = None
    """The digest of what a built-in source has opened."""

    @property
    def digest(self) -> int:
        return seeds.digest(self.length, self.files)


@dataclass(frozen=True, eq=False)
class ShardSet:
    shards: Sequence[Shard]
    format: Format
    access: Access = field(repr=False)
    digest: int
    """The same for a copy of local shards in another folder."""
    _surveys: dict[bool, Surveyed] = field(default_factory=dict, repr=False)

    def surveyed(self, reader: Reader, *, counts: bool) -> Surveyed:
        if counts not in self._surveys:
            self._surveys[counts] = reader.call(Survey(self.access, self.format, self.shards, counts))
        return self._surveys[counts]

    def rows(self) -> int:
        """In the shards that are not damaged."""
        if True not in self._surveys:
            with Reader() as reader:
                self.surveyed(reader, counts=True)
        return sum(each.rows for shard in self._surveys[True].extents or () if type(shard) is list for each in shard)


def find_shards(paths: Any, format: str | None, columns: tuple[str, ...] | None, access: Access) -> ShardSet:
    patterns = listing.patterns_of(paths)
    if not patterns:
        raise ValueError("paths is empty. Pass a file, a folder, a pattern, or a list of those.")
    wanted, remote = _Wanted(format), [each for each in patterns if listing.is_remote(each)]
    found: Mapping[str, list[Shard]] = {}
    if remote:
        with Reader() as reader:
            found = dict(zip(remote, reader.call(Listing(access, remote, wanted)), strict=True))
    shards = [
        shard for each in patterns for shard in (found[each] if each in found else listing.list_local(each, wanted))
    ]
    format = format or _format_by_names(shards)
    if format == "parquet":
        shards = partitioned(shards, [listing.full_name(each) for each in patterns])
    partitions = [repr(shard.partition) for shard in shards if shard.partition]
    return ShardSet(shards, FORMATS[format](columns), access, seeds.digest(_digest(shards), columns, *partitions))


@dataclass(frozen=True)
class _Wanted:
    """Which of a folder's files are shards."""

    format: str | None

    def __call__(self, name: str) -> bool:
        if self.format is None:
            return format_of(name) is not None
        return format_of(name) == self.format or (self.format == "jsonl" and name.lower().endswith(".json"))


def _format_by_names(shards: Sequence[Shard]) -> str:
    examples = {format_of(shard.name): shard.name for shard in reversed(shards)}
    if None in examples:
        raise ValueError(
            f"The name of {examples[None]} does not tell its format. If it is a shard, pass format= as one of "
            f"{', '.join(map(repr, FORMATS))}; if not, choose the shards with a narrower pattern."
        )
    if len(examples) > 1:
        raise ValueError(
            f"The shards have several formats: {' and '.join(examples.values())}. Choose one with format= or a "
            "pattern. stoker.mix joins streams of different formats."
        )
    return str(next(iter(examples)))


def _digest(shards: Sequence[Shard]) -> int:
    files, local = Files("Call stoker.stream() again."), [each.name for each in shards if not each.address]
    files.note(*local[:: len(local) // _CHECKED_SHARDS + 1])
    named = (f"{os.path.basename(each.name)} {each.size} {each.address and each.version}" for each in shards)
    return seeds.digest(files.digest(), os.fsencode("\n".join(named)))
