"""Choose the types of a finished map from those of its pieces.

``datasets`` fixes the types at its first write. Those are kept if all the values fit them, and widened otherwise.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from stoker.mapping import pieces, unify
from stoker.mapping.columns import AS_JSON, NOTHING, ROW, ColumnTypes
from stoker.mapping.job import name_rows
from stoker.mapping.journal import Piece

_OURS = (ROW, NOTHING, AS_JSON)


class FinalSchema(NamedTuple):
    schema: pa.Schema
    restored: list[str]
    """Columns that go back to the type that they had in the input."""
    fitting: set[str]
    """The pieces that can stay as they are."""


class _SchemaGroup(NamedTuple):
    """Pieces of one schema."""

    schema: pa.Schema
    pieces: list[Piece]


def choose(folder: Path, stored: list[Piece], head: list[Piece], column_types: ColumnTypes) -> FinalSchema:
    """``stored`` is in order, and ``head`` holds the rows of the first write."""
    found: dict[bytes, _SchemaGroup] = {}
    for piece in stored:
        with pa.OSFile(str(folder / piece.name)) as file:
            schema = pa.ipc.open_stream(file).schema
        found.setdefault(schema.serialize().to_pybytes(), _SchemaGroup(schema, [])).pieces.append(piece)
    groups = list(found.values())
    if not groups:
        return FinalSchema(column_types.empty_schema(), [], set())
    names = dict.fromkeys(name for group in groups for name in group.schema.names if not name.startswith(_OURS))
    if not names and column_types.is_plain:
        names = {NOTHING: None}
    retyped = {name for piece in stored for name in piece.retyped}
    heads = [group for group in groups if group.pieces[0] in head]
    types, restored = {}, []
    for name in names:
        column, old = _ColumnUnifier(folder, name, groups, column_types), column_types.old_type(name)
        if name in retyped and old is not None and column.fits(old, old=True):
            types[name] = old
            restored.append(name)
        else:
            types[name] = column.unified(heads)
            if column_types.is_plain and old is not None and pa.types.is_null(types[name]):
                types[name] = old
    features: dict[str, Any] = {}
    for group in reversed(groups):
        own = column_types.features_of(group.schema).items()
        features.update({name: each for name, each in own if group.schema.field(name).type == types.get(name)})
    schema = column_types.describe(pa.schema(types), features)
    fitting = (group for group in groups if group.schema.equals(schema, check_metadata=True))
    return FinalSchema(schema, restored, {piece.name for group in fitting for piece in group.pieces})


def source_of(name: str, schema: pa.Schema, *, json: bool) -> str | None:
    """The stored column that holds the values of ``name``, given whether they are wanted as JSON."""
    return next((each for each in ([AS_JSON + name] if json else []) + [name] if each in schema.names), None)


@dataclasses.dataclass
class _ColumnUnifier:
    """Chooses the type of one column."""

    folder: Path
    name: str
    groups: list[_SchemaGroup]
    column_types: ColumnTypes

    def _types(self, groups: list[_SchemaGroup], *, json: bool) -> Iterator[tuple[_SchemaGroup, str, pa.DataType]]:
        for group in groups:
            if (source := source_of(self.name, group.schema, json=json)) is not None:
                yield group, source, group.schema.field(source).type

    def unified(self, heads: list[_SchemaGroup]) -> pa.DataType:
        mixing = self.column_types.uses_json
        first = self._common(heads, pa.null(), json=False, mixing=mixing, add_fields=not mixing)
        json = unify.has_json(first)
        whole = self._common(self.groups, first, json=json, mixing=json, add_fields=True)
        narrow = unify.narrowed(whole, first, float_to_int=True)
        return narrow if narrow != whole and self.fits(narrow) else whole

    def _common(
        self, groups: list[_SchemaGroup], start: pa.DataType, *, json: bool, mixing: bool, add_fields: bool
    ) -> Any:
        found = start
        seen: list[tuple[_SchemaGroup, pa.DataType]] = []
        for group, _, own in self._types(groups, json=json):
            try:
                if unify.has_json(own) and self.column_types.uses_json and not mixing:
                    raise unify.NoCommonType
                found = unify.common(found, own, json=mixing, add_fields=add_fields)
            except unify.NoCommonType:
                raise self._refusal([*seen, (group, own)]) from None
            seen.append((group, own))
        return found

    def _refusal(self, seen: list[tuple[_SchemaGroup, pa.DataType]]) -> TypeError:
        last = seen[-1][1]
        rivals = [(group, own) for group, own in seen[:-1] if not _agree(own, last)]
        said = [
            f"{'values of mixed types' if unify.has_json(own) else own} in "
            + name_rows(range(group.pieces[0].start, group.pieces[0].stop))
            for group, own in [*rivals[:1], seen[-1]]
        ]
        return TypeError(
            f"Column {self.name!r} has {' and '.join(said)}, and no one type holds them all. "
            f"Have the function return one type, or {self.column_types.cure}."
        )

    def fits(self, wanted: pa.DataType, *, old: bool = False) -> bool:
        try:
            for group, source, own in self._types(self.groups, json=unify.has_json(wanted)):
                for piece in group.pieces if own != wanted else ():
                    for chunk in pieces.read(self.folder / piece.name)[source].chunks:
                        self.column_types.cast(self.name, chunk, wanted, old=old)
        except unify.CAST_ERRORS:
            return False
        return True


def _agree(one: pa.DataType, other: pa.DataType) -> bool:
    try:
        unify.common(one, other)
    except unify.NoCommonType:
        return False
    return True
