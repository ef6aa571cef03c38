"""``Schema``: a graph's node types and edge types, and where each starts when their arrays are laid end to end."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

EdgeType = tuple[str, str, str]
"""The sources' node type, a name, and the destinations' node type."""


@dataclass(frozen=True, eq=False)
class Schema:
    """Types are numbered in the order of these counts. A graph without types has one of each, whose names are None."""

    nodes: dict[Any, int]
    edges: dict[Any, int]

    @classmethod
    def untyped(cls, nodes: int, edges: int) -> Schema:
        return cls({None: nodes}, {(None, None, None): edges})

    @cached_property
    def is_typed(self) -> bool:
        return None not in self.nodes

    @property
    def is_homogeneous(self) -> bool:
        return len(self.nodes) == len(self.edges) == 1

    @cached_property
    def node_counts(self) -> list[int]:
        return list(self.nodes.values())

    @cached_property
    def edge_counts(self) -> list[int]:
        return list(self.edges.values())

    @cached_property
    def ends(self) -> list[tuple[int, int]]:
        """For each edge type, the numbers of its source type and its destination type."""
        numbers = {name: number for number, name in enumerate(self.nodes)}
        return [(numbers[src], numbers[dst]) for src, _, dst in self.edges]

    @cached_property
    def node_starts(self) -> list[int]:
        return starts_of(self.node_counts)

    @cached_property
    def edge_starts(self) -> list[int]:
        return starts_of(self.edge_counts)

    @cached_property
    def row_starts(self) -> list[int]:
        """Each edge type has a row for each node of its destination type."""
        return starts_of(self.node_counts[dst] for _, dst in self.ends)

    def turned(self) -> Schema:
        return Schema(self.nodes, {name[::-1]: count for name, count in self.edges.items()})

    def node_type(self, name: Any, what: str) -> int:
        if not isinstance(name, str) or name not in self.nodes:
            raise ValueError(f"{what} names the node type {name!r}, but the graph has only {list(self.nodes)}.")
        return list(self.nodes).index(name)

    def edge_type(self, name: Any, what: str) -> int:
        """The name in the middle will do if no other type has it."""
        found = [number for number, each in enumerate(self.edges) if name in (each, each[1])]
        if len(found) > 1:
            raise ValueError(f"{what} names {name!r}, as several edge types are called. Give (source, name, target).")
        if not found:
            raise ValueError(f"{what} names the edge type {name!r}, but the graph has only {list(self.edges)}.")
        return found[0]

    def numbered(self, given: Any, what: str, *, edges: bool = False) -> dict[int, Any]:
        """A dict by type, with numbers for its keys. Where there is only one type, its value may stand alone."""
        names, find = (self.edges, self.edge_type) if edges else (self.nodes, self.node_type)
        if self.is_typed and isinstance(given, Mapping):
            found = {find(name, what): value for name, value in given.items()}
            if len(found) < len(given):
                raise ValueError(f"{what} names one edge type twice, in {list(given)}.")
            return found
        if len(names) != 1:
            unit = "edge" if edges else "node"
            raise TypeError(f"{what} must be a dict by {unit} type, since the graph has {list(names)}.")
        return {0: given}

    def named(self, values: Sequence[Any], *, edges: bool = False) -> Any:
        """One value for each type, as users get them: in a dict, or alone if the graph has no types."""
        return dict(zip(self.edges if edges else self.nodes, values, strict=True)) if self.is_typed else values[0]

    def unit(self, number: int, *, edges: bool = False) -> str:
        """What messages call one node or edge of a type."""
        names, noun = (self.edges, "edge") if edges else (self.nodes, "node")
        return noun if len(names) == 1 else f"{list(names)[number]!r} {noun}"


def starts_of(counts: Iterable[int]) -> list[int]:
    """Where each part starts, and where the last ends."""
    return list(itertools.accumulate(counts, initial=0))
