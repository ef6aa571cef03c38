"""What a batch is made of, and what that costs in bytes. Pure arithmetic."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import Array
from stoker.graph.fanouts import Fanouts
from stoker.graph.schema import Schema

Role = Literal["inputs", "seeds", "edges", "links"]
Sizes = Sequence[Sequence[int]]
"""What a batch has reached at its seeds, and after each hop: the nodes of each type, and then the edges of each."""


class Column(NamedTuple):
    """Data with a row for each of a batch's input nodes, seed nodes, edges or links of one type."""

    name: str
    role: Role
    width: int
    array: Array | None = None
    """None if the drop-in gathers it later. Its bytes still count as part of the batch."""
    type: int = 0


@dataclass(frozen=True, eq=False)
class Recipe:
    edges: Adjacency
    fanouts: Fanouts
    """From the seeds outwards."""
    dtype: np.dtype[Any]
    replace: bool = False
    edge_ids: bool = False
    columns: tuple[Column, ...] = ()
    merged: bool = False
    """PyG's rules: one subgraph, in which each node is expanded once. Otherwise DGL's, with a block for each hop."""
    disjoint: bool = False
    induced_by: Adjacency | None = None
    """If given, the batch has all of these edges that join its nodes."""
    edge_copies: int = 1
    numbers_edges: bool = False
    """True to add an array of 0, 1, 2, ... as long as the largest block's edges, which a DGL block needs."""

    @cached_property
    def schema(self) -> Schema:
        return self.edges.schema

    @cached_property
    def kinds(self) -> int:
        """The number of node types."""
        return len(self.schema.nodes)

    @cached_property
    def gathered(self) -> list[Column]:
        return [column for column in self.columns if column.array is not None]

    def widths(self, role: Role) -> list[int]:
        found = [0] * len(self.schema.edges if role == "edges" else self.schema.nodes)
        for column in self.columns:
            if column.role == role:
                found[column.type] += column.width
        return found

    @cached_property
    def edge_costs(self) -> list[int]:
        words = 1 + self.merged + self.edge_ids + self.numbers_edges
        return [(words * self.dtype.itemsize + width) * self.edge_copies for width in self.widths("edges")]

    @cached_property
    def fixed_cost(self) -> int:
        return 0 if self.merged else len(self.fanouts) * len(self.schema.edges) * self.dtype.itemsize

    @cached_property
    def _destination_words(self) -> list[int]:
        """A block's destination has an id, and an offset for each edge type that leads to it."""
        return [1 + sum(dst == kind for _, dst in self.schema.ends) for kind in range(self.kinds)]

    @cached_property
    def node_costs(self) -> list[list[int]]:
        """The bytes that a node adds to a batch, by the level at which it is first reached and by its type."""
        hops, word = len(self.fanouts), self.dtype.itemsize

        def words(level: int, as_destination: int) -> int:
            return 1 + self.disjoint if self.merged else hops - max(level - 1, 0) + as_destination * (hops - level)

        kinds = list(zip(self._destination_words, self.widths("inputs"), self.widths("seeds"), strict=True))
        return [
            [words(level, own) * word + inputs + seeds * (level == 0) for own, inputs, seeds in kinds]
            for level in range(hops + 1)
        ]

    def nbytes(self, sizes: Sizes) -> int:
        """Without what the seeds or links themselves add."""
        total, before = self.fixed_cost + dot(sizes[-1][self.kinds :], self.edge_costs), sizes[0]
        for level, (reached, costs) in enumerate(zip(sizes, self.node_costs, strict=True)):
            total, before = total + dot(reached, costs) - dot(before, costs) * bool(level), reached
        return total

    def hop_bytes(self, sizes: Sizes, hop: int) -> int:
        """Ids and edge data, without the nodes' data."""
        before, after = sizes[hop], sizes[hop + 1]
        added = list(map(operator.sub, after, before))
        if self.merged:
            words = sum(added[: self.kinds]) * (1 + self.disjoint)
        else:
            words = sum(after[: self.kinds]) + dot(before, self._destination_words) + len(self.edge_costs)
        return words * self.dtype.itemsize + dot(added[self.kinds :], self.edge_costs)

    def places(self, sizes: Sizes) -> list[int]:
        """Where each node type and then each edge type starts in a batch's structure, and where the last ends."""
        found, at, each_edge = [0], 0, 1 + self.merged + self.edge_ids
        for column, count in enumerate(sizes[-1]):
            if column >= self.kinds:
                count, dst = count * each_edge, self.schema.ends[column - self.kinds][1]
                for level in () if self.merged else sizes[:-1]:
                    count += level[dst] + 1
            found.append(at := at + count)
        return found

    def ceiling(self, seeds: Sequence[int], fanouts: Fanouts) -> int:
        """Bytes that no batch exceeds which has at most this many seed nodes of each type."""
        schema, kinds, graph = self.schema, self.kinds, self.edges
        sizes, frontier = [[*seeds, *[0] * len(schema.edges)]], list(seeds)
        for layer in fanouts:
            before, found = sizes[-1], [0] * kinds
            after = list(before)
            for each, ((src, dst), fanout, span) in enumerate(zip(schema.ends, layer, graph.spans(), strict=True)):
                if self.replace and fanout >= 0:
                    edges = frontier[dst] * fanout
                else:
                    most = min(graph.max_degree if fanout < 0 else fanout, graph.max_degree, span.stop - span.start)
                    edges = frontier[dst] * most
                    edges = edges if self.disjoint else min(edges, span.stop - span.start + seeds[dst] * most)
                after[kinds + each] += edges
                found[src] += edges
            for kind, count in enumerate(schema.node_counts):
                after[kind] += found[kind]
                after[kind] = after[kind] if self.disjoint else min(after[kind], count + seeds[kind])
            sizes.append(after)
            frontier = list(map(min, found, after)) if self.merged else after
        if self.induced_by is not None:
            last, most = sizes[-1], self.induced_by.max_degree
            for each, ((_, dst), count) in enumerate(zip(schema.ends, schema.edge_counts, strict=True)):
                last[kinds + each] = min(last[dst] * most, count + seeds[dst] * most)
        return self.nbytes(sizes)

    def fanouts_within(self, seeds: Sequence[int], limit: int) -> Fanouts | None:
        """These fanouts, capped just enough that such seeds fit whatever is drawn. None if a cap of 1 is too much."""

        def capped(cap: int) -> Fanouts:
            return tuple(tuple(cap if fanout < 0 else min(fanout, cap) for fanout in layer) for layer in self.fanouts)

        caps = range(1, max(self.edges.max_degree, *(each for layer in self.fanouts for each in layer), 1) + 1)
        cap = bisect.bisect_right(caps, limit, key=lambda cap: self.ceiling(seeds, capped(cap)))
        return capped(cap) if cap else None


def dot(counts: Sequence[int], costs: Sequence[int]) -> int:
    """Over as many entries as the shorter has."""
    return sum(map(operator.mul, counts, costs))
