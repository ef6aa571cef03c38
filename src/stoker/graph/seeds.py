"""What a loader walks over, and how some of it becomes the nodes that a batch is sampled from."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stoker.graph import arrays, exclusion
from stoker.graph.arrays import Array
from stoker.graph.exclusion import Excluded
from stoker.graph.recipe import Recipe
from stoker.graph.schema import Schema, starts_of


class SampleTask(NamedTuple):
    """One rank's task."""

    rows: Array
    """Places in the list of seeds."""
    key: int
    position: int = 0
    """Of the first row in the epoch's order."""
    too_large: tuple[tuple[int, int], ...] = ()
    """The row and the position of each seed, on any rank, that does not fit even alone."""
    may_be_empty: bool = False
    """True if other ranks have a batch, so that this one needs one too."""
    given: Any = None
    """What the user's code has said of these rows, on the trainer's thread."""

    def tolist(self) -> Any:
        """How the engine names it in messages."""
        return self.rows.tolist()


@dataclass(slots=True)
class Start:
    nodes: Array
    """Numbered on through all node types."""
    arrays: list[Array]
    """They go into the batch."""
    nbytes: int
    """What these seeds add to the recipe's count."""
    excluded: Excluded = exclusion.NOTHING
    trees: Array | None = None
    """For a disjoint batch: the number that each node's tree gets, if that is not the node's place."""


class Seeds:
    """Several lists end to end, each of one type. ``source`` has an entry for each seed."""

    noun = "Seed"

    def __init__(self, source: Array, lengths: Sequence[int]) -> None:
        self.source = source
        self._starts = starts_of(lengths)

    def start(self, task: SampleTask, *, gathers: bool = True) -> Start:
        raise NotImplementedError

    def most(self, count: int) -> tuple[list[int], int]:
        """The most nodes of each type that so many seeds start from, and the most bytes that they add."""
        raise NotImplementedError

    def name(self, row: int) -> Any:
        """As the user knows it."""
        raise NotImplementedError

    def checksum(self) -> int:
        return zlib.crc32(self.source.data)

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree on, beside the checksum."""
        return {}

    def by_list(self, rows: Array) -> Sequence[Any]:
        """For each list, the subscript that selects its own of these rows."""
        if len(self._starts) == 2:
            return [slice(None)]
        return [(start <= rows) & (rows < stop) for start, stop in itertools.pairwise(self._starts)]

    def _list_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, "right")) - 1


class NodeSeeds(Seeds):
    """A batch gets an array for each type: the seeds' ids, or their places in the list if ``tags_rows``."""

    def __init__(self, recipe: Recipe, given: Mapping[int, Any], what: str, *, tags_rows: bool = False) -> None:
        schema, self.types = recipe.schema, list(given)
        lists = [arrays.seed_ids(given[kind], schema.node_counts[kind], what, schema.unit(kind)) for kind in given]
        self._firsts = [schema.node_starts[kind] for kind in given]
        super().__init__(arrays.joined(lists, np.dtype(np.int64), self._firsts), list(map(len, lists)))
        self._schema: Schema = schema
        self._dtype, self._tags_rows = recipe.dtype, tags_rows
        self._cost = recipe.dtype.itemsize * recipe.merged  # A block has counted its destinations.

    def start(self, task: SampleTask, *, gathers: bool = True) -> Start:
        nodes = self.source[task.rows]
        if self._tags_rows:
            tags = [task.rows.astype(self._dtype)]
        elif self._firsts == [0]:
            tags = [nodes.astype(self._dtype)]
        else:
            lists = zip(self.by_list(task.rows), self._firsts, strict=True)
            tags = [(nodes[own] - first).astype(self._dtype) for own, first in lists]
        return Start(nodes, tags, len(nodes) * self._cost)

    def most(self, count: int) -> tuple[list[int], int]:
        return [count * (kind in self.types) for kind in range(len(self._schema.nodes))], count * self._cost

    def name(self, row: int) -> Any:
        at, names = self._list_of(row), list(self._schema.nodes)
        node = int(self.source[row]) - self._firsts[at]
        return node if len(names) == 1 else (names[self.types[at]], node)
