"""Hive's partitions: the columns that ``key=value`` folders give, with the values that pyarrow gives them."""

from __future__ import annotations

import dataclasses
import glob
import re
from collections.abc import Sequence
from urllib.parse import unquote

from stoker.streams.shards import Shard

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitioned(shards: list[Shard], patterns: Sequence[str]) -> list[Shard]:
    """Only the folders below the one that all ``patterns`` name count. Every shard gets every key."""
    depth = _fixed_depth(patterns, shards[0].name)
    found = [_pairs(shard.name.split("/")[depth:-1]) for shard in shards]
    keys = dict.fromkeys(key for pairs in found for key in pairs)
    if not keys:
        return shards
    columns = [[(key, value) for value in _typed([pairs.get(key, _NULL) for pairs in found])] for key in keys]
    return [dataclasses.replace(shard, partition=tuple(pairs)) for shard, *pairs in zip(shards, *columns, strict=True)]


def _fixed_depth(patterns: Sequence[str], example: str) -> int:
    depth = 0
    for name, part, *others in zip(example.split("/"), *(each.split("/") for each in patterns), strict=False):
        if any(other != part for other in others) or (part != name and glob.has_magic(part)):
            break
        depth += 1
    return depth


def _pairs(folders: list[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for key, equals, value in (folder.partition("=") for folder in folders):
        if equals:
            pairs.setdefault(unquote(key), unquote(value))
    return pairs


def _typed(texts: list[str]) -> list[int | str | None]:
    """Integers if all fit 32 bits, and else text."""
    numbers = {text: _int32(text) for text in {*texts} - {_NULL}}
    is_text = None in numbers.values()
    return [None if text == _NULL else text if is_text else numbers[text] for text in texts]


def _int32(text: str) -> int | None:
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,8}", text):
        return (int(text, 16) + 2**31) % 2**32 - 2**31
    return int(text) if re.fullmatch(r"-?[0-9]+", text) and -(2**31) <= int(text) < 2**31 else None
