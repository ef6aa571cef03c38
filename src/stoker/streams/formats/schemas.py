"""Choosing the columns of a Parquet shard, and comparing them with those of another."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from stoker.errors import ShardError

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
"""pandas stores an unnamed index only if it is no plain range, so some shards of a set have it."""


class Columns(NamedTuple):
    shard: str
    types: dict[str, Any]


def choose(
    shard: str, schema: Any, wanted: tuple[str, ...] | None, expected: Columns | None, partition: Collection[str]
) -> Columns:
    """Of the file's own columns. ``partition`` names those that its folders add."""
    names = schema.names
    if wanted is None:
        wanted = tuple(name for name in names if not _PANDAS_INDEX.fullmatch(name))
    wanted = tuple(name for name in wanted if name not in partition)
    for name in wanted:
        if name not in names:
            other = f", which {expected.shard} has" if expected else ""
            raise ShardError(f"{shard} has no column {name!r}{other}. Choose columns= from {[*names, *partition]}.")
        if names.count(name) > 1:
            raise ShardError(f"{shard} has several columns called {name!r}. Leave them out with columns=.")
    types = {name: schema.field(name).type for name in wanted}
    if expected is None:
        return Columns(shard, types)
    for name in {**expected.types, **types}:
        ours, theirs = types.get(name), expected.types.get(name)
        if ours is None or theirs is None or not _alike(ours, theirs):
            raise ShardError(
                f"The column {name!r} is {'missing' if ours is None else ours} in {shard}, but "
                f"{'missing' if theirs is None else theirs} in {expected.shard}. "
                "Leave it out with columns=, or make a stream for each kind of shard."
            )
    return Columns(shard, {name: types[name] for name in expected.types})


def _alike(ours: Any, theirs: Any) -> bool:
    """True if they differ only in how the values are laid out. Writers say "null" where they saw no value."""
    if ours == theirs:
        return True
    (kind, parts), (other_kind, other_parts) = _shape(ours), _shape(theirs)
    if "null" in (kind, other_kind):
        return True
    same = kind == other_kind and parts.keys() == other_parts.keys()
    return same and all(_alike(part, other_parts[name]) for name, part in parts.items())


def _shape(type: Any) -> tuple[str, dict[str, Any]]:
    import pyarrow as pa

    if pa.types.is_dictionary(type):
        return _shape(type.value_type)
    if pa.types.is_struct(type):
        return "struct", {field.name: field.type for field in type}
    if pa.types.is_map(type):
        return "map", {"key": type.key_type, "item": type.item_type}
    if pa.types.is_nested(type) and hasattr(type, "value_type"):
        return "list", {"item": type.value_type}
    return str(type).removeprefix("large_").removesuffix("_view"), {}


def plain(type: Any) -> Any:
    """A type with the same values, whose batches Arrow can join and take rows from."""
    import pyarrow as pa

    def inner(field: Any) -> Any:
        return field.with_type(plain(field.type))

    if pa.types.is_dictionary(type):
        return plain(type.value_type)
    if pa.types.is_struct(type):
        return pa.struct(map(inner, type))
    if pa.types.is_map(type):
        key, item = inner(type.key_field), inner(type.item_field)
        return pa.map_(key, item, type.keys_sorted)
    if pa.types.is_list(type):
        return pa.list_(inner(type.value_field))
    if pa.types.is_large_list(type):
        return pa.large_list(inner(type.value_field))
    if pa.types.is_fixed_size_list(type):
        return pa.list_(inner(type.value_field), type.list_size)
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(type), type)
