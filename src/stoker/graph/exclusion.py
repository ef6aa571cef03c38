"""The edges that a batch of links must not have, in the form that the kernels look them up in."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stoker.common.checks import check_choice
from stoker.graph.arrays import Array, joined
from stoker.graph.schema import Schema

_FLAGS = 1 << 16
_INT64 = np.dtype(np.int64)

Excluded = tuple[Array, Array, int]
"""Sorted keys, flags and a stride. A key is ``row * stride + source``, or an edge's id if the stride is 0.

The flags are set for the low bits of the rows that have such an edge, so that most rows need no search.
"""

NOTHING: Excluded = (np.empty(0, np.int64), np.zeros(1, np.uint8), 0)


def _excluded(rows: Sequence[Array], keys: Sequence[Array], stride: int) -> Excluded:
    flags = np.zeros(_FLAGS, np.uint8)
    flags[joined(rows, _INT64) & _FLAGS - 1] = 1
    return np.sort(joined(keys, _INT64)), flags, stride


class Rule(NamedTuple):
    """For each link, an edge of this type is left out."""

    edge_type: int
    reverse: bool = False
    """For pairs: it runs from the link's destination to its source."""
    ids: Array | None = None
    """For ids: the edge's, by the link's. None if they are the same, and negative where there is no such edge."""

    def ids_for(self, links: Array) -> Array:
        found = links if self.ids is None else self.ids[links].astype(np.int64)
        return np.asarray(found[found >= 0])


class Picked(NamedTuple):
    """A batch's links of one type."""

    ids: Array
    src: Array
    dst: Array


@dataclass(frozen=True)
class ByPair:
    """Leaves out every edge between a link's nodes. There is a list of rules for each type of link."""

    rules: Sequence[Sequence[Rule]]
    schema: Schema
    """Of the edges as they are sampled."""
    turned: bool = False

    @property
    def described(self) -> list[str]:
        """For saved states."""
        names = [name or "edges" for _, name, _ in self.schema.edges]
        return [names[rule.edge_type] + " back" * rule.reverse for rules in self.rules for rule in rules]

    def __call__(self, picked: Sequence[Picked]) -> Excluded:
        rows, keys, stride = [], [], self.schema.node_starts[-1]
        for rules, (_, src, dst) in zip(self.rules, picked, strict=True):
            for rule in rules:
                source, target = (src, dst) if rule.reverse == self.turned else (dst, src)
                rows.append(target + self.schema.row_starts[rule.edge_type])
                keys.append(rows[-1] * stride + source)
        return _excluded(rows, keys, stride)


@dataclass(frozen=True)
class ById:
    """Leaves out single edges, as DGL does: those parallel to them stay."""

    rules: Sequence[Sequence[Rule]]
    schema: Schema
    targets: Sequence[Array]
    """For each edge type, the node for which each edge is sampled."""

    def __call__(self, picked: Sequence[Picked]) -> Excluded:
        return self.these(
            (rule.edge_type, rule.ids_for(links.ids))
            for rules, links in zip(self.rules, picked, strict=True)
            for rule in rules
        )

    def these(self, edges: Iterable[tuple[int, Array]]) -> Excluded:
        """From edge types with int64 ids."""
        rows, keys = [], []
        for edge_type, ids in edges:
            rows.append(self.targets[edge_type][ids].astype(np.int64) + self.schema.row_starts[edge_type])
            keys.append(ids + self.schema.edge_starts[edge_type])
        return _excluded(rows, keys, 0)


def by_pair(
    schema: Schema, link_types: Sequence[Any], exclude: Any, reverse_types: Any, *, turned: bool = False
) -> ByPair | None:
    """For the ``exclude`` and ``reverse_types`` of a loader, whose links need not have a type that the graph has."""
    check_choice("exclude", exclude, (None, "self", "reverse"))
    if reverse_types is not None and (exclude != "reverse" or not schema.is_typed):
        raise ValueError('reverse_types is for exclude="reverse" on a heterogeneous graph. Leave it out.')
    if exclude is None:
        return None
    names, rules = list(schema.edges), list[list[Rule]]()
    given = _reverse_types(schema, link_types, {} if reverse_types is None else reverse_types)
    for name in link_types:
        rules.append([Rule(names.index(name))] if name in names else [])
        if exclude == "reverse" and (reverse := given[name] if name in given else _default_reverse(names, name)):
            rules[-1].append(Rule(names.index(reverse), reverse=True))
    if not any(rules) and link_types:
        raise ValueError(f"exclude has nothing to leave out: the graph has {names}, and the links {list(link_types)}.")
    return ByPair(rules, schema.turned() if turned else schema, turned)


def _reverse_types(schema: Schema, link_types: Sequence[Any], given: Any) -> dict[Any, Any]:
    """By whole names, and in both directions."""
    if not isinstance(given, Mapping):
        raise TypeError(f"reverse_types must be a dict from edge type to edge type, not {given!r}.")

    def whole(name: Any) -> Any:
        return (
            name if name is None or name in link_types else list(schema.edges)[schema.edge_type(name, "reverse_types")]
        )

    found = {whole(name): whole(reverse) for name, reverse in given.items()}
    for name, reverse in found.items():
        if reverse is not None and (name[0], name[2]) != (reverse[2], reverse[0]):
            raise ValueError(f"{reverse} cannot be the reverse of {name}: it must go from {name[2]} to {name[0]}.")
    found = {reverse: name for name, reverse in found.items()} | found
    return {name: reverse if reverse in schema.edges else None for name, reverse in found.items()}


def _default_reverse(names: list[Any], link_type: Any) -> Any:
    src, name, dst = link_type
    possible = [each for each in names if (each[0], each[2]) == (dst, src)]
    # Both peers' transforms give a reverse type this prefix.
    if by_name := [each for each in possible if f"rev_{name}" == each[1] or name == f"rev_{each[1]}"]:
        return by_name[0]
    if possible not in ([], [link_type]):
        raise ValueError(
            f"Which of {possible} is the reverse of {link_type}? Pass reverse_types={{{link_type}: that type}}, "
            "with None if there is none."
        )
    return link_type if possible else None
