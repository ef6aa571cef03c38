"""Fanouts as users give them, and as a table with a number for each hop and edge type."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from stoker.graph.arrays import INT32_LIMIT
from stoker.graph.schema import Schema

Fanouts = tuple[tuple[int, ...], ...]


def checked(given: Any, schema: Schema, name: str, *, may_be_empty: bool = False) -> Fanouts:
    """From a list with an integer or a dict by edge type for each layer, or from a dict of lists by edge type."""
    expected = f"{name} must be a list with one integer for each layer, such as [15, 10, 5], in which -1 means all"

    def listed(values: Any) -> Any:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, (list, tuple)):
            raise TypeError(f"{expected}; got {given!r}.")
        return values

    def number(value: Any) -> int:
        value = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{expected}; got {given!r}.")
        if not -1 <= int(value) < INT32_LIMIT:
            raise ValueError(f"{expected}; got {given!r}.")
        return int(value)

    def layer(value: Any) -> tuple[int, ...]:
        if not (schema.is_typed and isinstance(value, Mapping)):
            return (number(value),) * len(schema.edges)
        found = schema.numbered(value, name, edges=True)
        if missing := [each for at, each in enumerate(schema.edges) if at not in found]:
            raise ValueError(f"{name} has no fanout for {missing}. Give one for each edge type: 0 takes none.")
        return tuple(number(found[at]) for at in range(len(found)))

    if schema.is_typed and isinstance(given, Mapping):
        lists = list(map(listed, given.values()))
        if len(set(map(len, lists))) > 1:
            raise ValueError(f"{name} must have as many layers for each edge type; got {given!r}.")
        layers = [dict(zip(given, each, strict=True)) for each in zip(*lists, strict=True)]
    else:
        layers = listed(given)
    if not (layers or may_be_empty):
        raise ValueError(f"{expected}; got {given!r}.")
    return tuple(map(layer, layers))


def shown(fanouts: Fanouts, schema: Schema, *, merged: bool) -> Any:
    """As users give them: by PyG's order and form if ``merged``, else by DGL's."""
    layers = fanouts if merged else fanouts[::-1]
    if all(len(set(each)) <= 1 for each in layers):
        return [max(each, default=0) for each in layers]
    if merged:
        return schema.named(list(map(list, zip(*layers, strict=True))), edges=True)
    return [schema.named(each, edges=True) for each in layers]
