"""Formats by their own names, and by those of shards."""

from __future__ import annotations

from stoker.streams.formats.base import Format
from stoker.streams.formats.compression import SUFFIXES
from stoker.streams.formats.jsonl import Jsonl
from stoker.streams.formats.parquet import Parquet
from stoker.streams.formats.tar import Tar

FORMATS: dict[str, type[Format]] = {"parquet": Parquet, "tar": Tar, "jsonl": Jsonl}


def _compressed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + compression for suffix in suffixes for compression in SUFFIXES)


_SUFFIXES = {
    "parquet": (".parquet", ".pq"),
    "tar": (".tar", ".tgz", *_compressed(".tar")),
    # A plain .json is usually a sidecar.
    "jsonl": (".jsonl", ".ndjson", *_compressed(".jsonl", ".ndjson", ".json")),
}


def format_of(name: str) -> str | None:
    name = name.lower()
    return next((format for format, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)
