"""What a batch is made of, and what that costs in bytes. Pure arithmetic."""

from __future__ import annotations

import bisect
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import INT32_LIMIT, Array

Role = Literal["inputs", "seeds", "edges"]
Sizes = Sequence[Sequence[int]]
"""The nodes and edges that a batch has reached: at its seeds, and after each hop."""


class Column(NamedTuple):
    """Data with a row for each of a batch's input nodes, seeds or edges."""

    name: str
    role: Role
    width: int
    array: Array | None = None
    """None if the drop-in gathers it later. Its bytes still count as part of the batch."""


@dataclass(frozen=True, eq=False)
class Recipe:
    edges: Adjacency
    fanouts: tuple[int, ...]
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
    tags_rows: bool = False
    """True if a batch gives its seeds' places in the list of seeds in place of their ids."""

    def width(self, role: Role) -> int:
        return sum(column.width for column in self.columns if column.role == role)

    @cached_property
    def edge_cost(self) -> int:
        words = 1 + self.merged + self.edge_ids + self.numbers_edges
        return (words * self.dtype.itemsize + self.width("edges")) * self.edge_copies

    @cached_property
    def fixed_cost(self) -> int:
        return 0 if self.merged else len(self.fanouts) * self.dtype.itemsize

    @cached_property
    def node_costs(self) -> list[int]:
        """The bytes that a node adds to a batch, by the level at which it is first reached."""
        hops, word = len(self.fanouts), self.dtype.itemsize
        if self.merged:
            words = [1 + self.disjoint + (level == 0) for level in range(hops + 1)]
        else:  # One as a block's source; two as a destination, which has an offset too.
            words = [hops - max(level - 1, 0) + 2 * (hops - level) for level in range(hops + 1)]
        costs = [each * word + self.width("inputs") for each in words]
        return [costs[0] + self.width("seeds"), *costs[1:]]

    def nbytes(self, sizes: Sizes) -> int:
        total, before = self.fixed_cost + sizes[-1][1] * self.edge_cost, 0
        for (nodes, _), cost in zip(sizes, self.node_costs, strict=True):
            total, before = total + (nodes - before) * cost, nodes
        return total

    def hop_bytes(self, sizes: Sizes, hop: int) -> int:
        """Ids and edge data, without the nodes' data."""
        (nodes_before, edges_before), (nodes, edges) = sizes[hop], sizes[hop + 1]
        words = (nodes - nodes_before) * (1 + self.disjoint) if self.merged else nodes + 2 * nodes_before + 1
        return words * self.dtype.itemsize + (edges - edges_before) * self.edge_cost

    def ceiling(self, seeds: int, fanouts: Sequence[int]) -> int:
        """Bytes that no batch of this many seeds exceeds."""
        graph, sizes, frontier = self.edges, [(seeds, 0)], seeds
        for fanout in fanouts:
            nodes, edges = sizes[-1]
            if self.replace and fanout >= 0:
                found = frontier * fanout
            else:
                most = graph.max_degree if fanout < 0 else min(fanout, graph.max_degree)
                found = frontier * most if self.disjoint else min(frontier * most, len(graph.indices) + seeds * most)
            reached = nodes + found if self.disjoint else min(nodes + found, graph.num_nodes + seeds)
            sizes.append((reached, edges + found))
            frontier = min(found, reached) if self.merged else reached
        if self.induced_by is not None:
            nodes, most = sizes[-1][0], self.induced_by.max_degree
            sizes[-1] = nodes, min(nodes * most, len(self.induced_by.indices) + seeds * most)
        return self.nbytes(sizes)

    def fanouts_within(self, limit: int) -> list[int] | None:
        """These fanouts, capped just enough that any seed fits whatever is drawn. None if a cap of 1 is too much."""

        def capped(cap: int) -> list[int]:
            return [cap if fanout < 0 else min(fanout, cap) for fanout in self.fanouts]

        caps = range(1, max(self.edges.max_degree, *self.fanouts, 1) + 1)
        cap = bisect.bisect_right(caps, limit, key=lambda cap: self.ceiling(1, capped(cap)))
        return capped(cap) if cap else None


def checked_fanouts(fanouts: Any, name: str, *, may_be_empty: bool = False) -> tuple[int, ...]:
    values = fanouts.tolist() if hasattr(fanouts, "tolist") else fanouts
    expected = f"{name} must be a list with one integer for each layer, such as [15, 10, 5], in which -1 means all"
    if not isinstance(values, (list, tuple)):
        raise TypeError(f"{expected}; got {fanouts!r}.")
    values = [each.item() if getattr(each, "shape", None) in ((), (1,)) else each for each in values]
    if any(isinstance(each, bool) or not isinstance(each, numbers.Integral) for each in values):
        raise TypeError(f"{expected}; got {fanouts!r}.")
    if not (values or may_be_empty) or any(not -1 <= each < INT32_LIMIT for each in values):
        raise ValueError(f"{expected}; got {fanouts!r}.")
    return tuple(map(int, values))
