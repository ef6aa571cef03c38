"""Generated shards. Every row has a number, by which an epoch is checked."""

import io
import json
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.harness import cached

MEDIAN_WORDS = 250
ROW_GROUP = 1000
"""As in FineWeb."""
BLANK = bytes(64_000)


@dataclass(frozen=True)
class Shards:
    """``count`` files of ``rows`` rows. With ``distinct``, the files after so many are links to those."""

    suffix: str
    count: int
    rows: int
    distinct: int | None = None
    blank: bool = False
    """The JPEGs are holes in the file, so that shards of full size take little disk."""

    @property
    def name(self) -> str:
        links = f"-of-{self.distinct}" if self.distinct else ""
        return f"streams-{self.suffix}-{self.count}{links}x{self.rows}{'-blank' if self.blank else ''}"

    @property
    def total(self) -> int:
        return self.count * self.rows

    def linked(self, count: int) -> "Shards":
        return replace(self, count=count, distinct=self.original().count)

    def original(self) -> "Shards":
        return replace(self, count=self.distinct or self.count, distinct=None)

    def copies(self) -> np.ndarray:
        """How often an epoch has each number."""
        return np.bincount(np.arange(self.count) % self.original().count).repeat(self.rows)

    def folder(self) -> Path:
        return cached(self.name, self._build)

    def files(self) -> list[str]:
        return sorted(map(str, self.folder().iterdir()))

    def samples(self, shard: int) -> Iterator[dict[str, Any]]:
        numbers = range(shard * self.rows, (shard + 1) * self.rows)
        if self.suffix == "tar":
            jpegs = [BLANK] if self.blank else _jpegs()
            return ({"cls": number, "jpg": jpegs[number % len(jpegs)]} for number in numbers)
        return ({"id": number, "text": text} for number, text in zip(numbers, documents(shard), strict=False))

    def _build(self, folder: Path) -> None:
        paths = [folder / f"{shard:05}.{self.suffix}" for shard in range(self.count)]
        if self.distinct:
            for path, target in zip(paths, cycle(self.original().files())):
                path.hardlink_to(target)
        else:
            for shard, path in enumerate(paths):
                WRITERS[self.suffix](path, self.samples(shard))


def documents(seed: int) -> Iterator[str]:
    """Runs of words from Python's manual, with invented words between them, in lognormal lengths."""
    words, rng = _words(), np.random.default_rng(seed)
    while True:
        length = int(rng.lognormal(np.log(MEDIAN_WORDS), 1)) + 1
        begins = rng.random(length) < 0.45
        places = rng.integers(len(words), size=length)[np.cumsum(begins) - 1] + np.arange(length)
        chosen = words[places % len(words)]
        for place in np.flatnonzero(rng.random(length) < 0.05):
            chosen[place] = chosen[place][:4] + words[places[place] * 31 % len(words)][-4:]
        yield " ".join(chosen) + " \N{EM DASH}" * (rng.random() < 0.5)  # Much of the web is not pure ASCII.


@cache
def _words() -> np.ndarray:
    return np.array(re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values())), object)


@cache
def _jpegs() -> list[bytes]:
    from benchmarks.images.data import jpegs

    return [path.read_bytes() for path in sorted(jpegs("small").rglob("*.JPEG"))]


def _write_parquet(path: Path, samples: Iterator[dict[str, Any]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(list(samples)), path, row_group_size=ROW_GROUP)


def _write_jsonl(path: Path, samples: Iterator[dict[str, Any]]) -> None:
    import zstandard

    with zstandard.open(path, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples)


def _write_tar(path: Path, samples: Iterator[dict[str, Any]]) -> None:
    with path.open("wb") as file:
        for sample in samples:
            for field, content in (("cls", b"%d" % sample["cls"]), ("jpg", sample["jpg"])):
                member = tarfile.TarInfo(f"{sample['cls']:08}.{field}")
                member.size = len(content)
                file.write(member.tobuf())
                file.seek(len(content), io.SEEK_CUR) if content is BLANK else file.write(content)
                file.seek(-len(content) % tarfile.BLOCKSIZE, io.SEEK_CUR)
        file.write(bytes(2 * tarfile.BLOCKSIZE))


WRITERS = {"parquet": _write_parquet, "jsonl.zst": _write_jsonl, "tar": _write_tar}
