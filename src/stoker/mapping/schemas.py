"""Choose the types of a finished map from those of its pieces.

``datasets`` fixes the types at its first write. Where all the values fit those, they stand; else they widen.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from stoker.mapping import pieces, unify
from stoker.mapping.columns import AS_JSON, NOTHING, ROW, Typing
from stoker.mapping.job import name_rows
from stoker.mapping.journal import Piece


class Choice(NamedTuple):
    schema: pa.Schema
    restored: list[str]
    """Columns that go back to the type that they had in the input."""
    fitting: set[str]
    """The pieces that can stay as they are."""


class _Kind(NamedTuple):
    """Pieces of one schema."""

    schema: pa.Schema
    pieces: list[Piece]


def choose(folder: Path, stored: list[Piece], head: list[Piece], typing: Typing) -> Choice:
    """``stored`` is in order, and ``head`` holds the rows of the first write."""
    found: dict[bytes, _Kind] = {}
    for piece in stored:
        with pa.OSFile(str(folder / piece.name)) as file:
            schema = pa.ipc.open_stream(file).schema
        found.setdefault(schema.serialize().to_pybytes(), _Kind(schema, [])).pieces.append(piece)
    kinds = list(found.values())
    if not kinds:
        return Choice(typing.empty_schema(), [], set())
    names = dict.fromkeys(name for kind in kinds for name in kind.schema.names if not _is_ours(name))
    if not names and typing.keeps_empty_rows:
        names = {NOTHING: None}
    loose = {name for piece in stored for name in piece.loose}
    heads = [kind for kind in kinds if kind.pieces[0] in head]
    types, restored = {}, []
    for name in names:
        column, old = _Column(folder, name, kinds, typing), typing.old_type(name)
        if name in loose and old is not None and column.fits(old, old=True):
            types[name] = old
            restored.append(name)
        else:
            types[name] = column.unified(heads)
    features: dict[str, Any] = {}
    for kind in reversed(kinds):
        own = typing.features_of(kind.schema).items()
        features.update({name: each for name, each in own if kind.schema.field(name).type == types.get(name)})
    schema = typing.describe(pa.schema(types), features)
    fitting = (kind for kind in kinds if kind.schema.equals(schema, check_metadata=True))
    return Choice(schema, restored, {piece.name for kind in fitting for piece in kind.pieces})


def _is_ours(name: str) -> bool:
    return name in (ROW, NOTHING) or name.startswith(AS_JSON)


def source_of(name: str, schema: pa.Schema, *, json: bool) -> str | None:
    """The stored column that holds the values of ``name``, given whether they are wanted as JSON."""
    return next((each for each in ([AS_JSON + name] if json else []) + [name] if each in schema.names), None)


class _Column:
    def __init__(self, folder: Path, name: str, kinds: list[_Kind], typing: Typing) -> None:
        self._folder = folder
        self._name = name
        self._kinds = kinds
        self._typing = typing

    def _types(self, kinds: list[_Kind], *, json: bool) -> Iterator[tuple[_Kind, str, pa.DataType]]:
        for kind in kinds:
            if (source := source_of(self._name, kind.schema, json=json)) is not None:
                yield kind, source, kind.schema.field(source).type

    def unified(self, heads: list[_Kind]) -> pa.DataType:
        mixing = self._typing.uses_json
        first = self._common(heads, pa.null(), json=False, mixing=mixing, add_fields=not mixing)
        json = unify.has_json(first)
        whole = self._common(self._kinds, first, json=json, mixing=json, add_fields=True)
        narrow = unify.narrowed(whole, first, float_to_int=True)
        return narrow if narrow != whole and self.fits(narrow) else whole

    def _common(self, kinds: list[_Kind], start: pa.DataType, *, json: bool, mixing: bool, add_fields: bool) -> Any:
        found = start
        seen: list[tuple[_Kind, pa.DataType]] = []
        for kind, _, own in self._types(kinds, json=json):
            try:
                if unify.has_json(own) and self._typing.uses_json and not mixing:
                    raise unify.NoCommonType
                found = unify.common(found, own, json=mixing, add_fields=add_fields)
            except unify.NoCommonType:
                raise self._refusal([*seen, (kind, own)]) from None
            seen.append((kind, own))
        return found

    def _refusal(self, seen: list[tuple[_Kind, pa.DataType]]) -> TypeError:
        last = seen[-1][1]
        rivals = [(kind, own) for kind, own in seen[:-1] if not _agree(own, last)]
        said = [
            f"{'values of mixed types' if unify.has_json(own) else own} in {_rows(kind.pieces[0])}"
            for kind, own in [*rivals[:1], seen[-1]]
        ]
        return TypeError(
            f"Column {self._name!r} has {' and '.join(said)}, and no one type holds them all. "
            "Have the function return one type, or name the type with features=."
        )

    def fits(self, wanted: pa.DataType, *, old: bool = False) -> bool:
        try:
            for kind, source, own in self._types(self._kinds, json=unify.has_json(wanted)):
                for piece in kind.pieces if own != wanted else ():
                    for chunk in pieces.read(self._folder / piece.name)[source].chunks:
                        self._typing.cast(self._name, chunk, wanted, old=old)
        except unify.CAST_ERRORS:
            return False
        return True


def _agree(one: pa.DataType, other: pa.DataType) -> bool:
    try:
        unify.common(one, other)
    except unify.NoCommonType:
        return False
    return True


def _rows(piece: Piece) -> str:
    return name_rows(range(piece.start, piece.stop))
