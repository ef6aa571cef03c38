"""Links as seeds: a batch is sampled from the nodes at both ends of its links and of their negatives."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.graph import arrays, exclusion
from stoker.graph.arrays import Array
from stoker.graph.exclusion import Excluded, Picked
from stoker.graph.negatives import Negatives
from stoker.graph.recipe import Column, Recipe
from stoker.graph.sampler import gather
from stoker.graph.schema import Schema
from stoker.graph.seeds import SampleTask, Seeds, Start

_INT64 = np.dtype(np.int64)
_NO_PAIRS = (np.empty(0, np.int64),) * 2


class LinkList(NamedTuple):
    """The links of one type: those at ``ids`` in ``src`` and ``dst``, or all of them."""

    name: Any
    ends: tuple[int, int]
    """The numbers of the node types."""
    src: Array
    dst: Array
    ids: Array | None = None
    negatives: Negatives | None = None
    columns: tuple[Column, ...] = ()
    """Those of the role ``"edges"`` have a row for each id, and those of ``"links"`` one for each link in the list."""
    negative_width: int = 0
    """The bytes of label that a drop-in adds for each negative."""

    @property
    def length(self) -> int:
        return len(self.src if self.ids is None else self.ids)

    @property
    def has_triplets(self) -> bool:
        return self.negatives is not None and self.negatives.mode == "triplet"

    def nbytes(self, links: int, negatives: int, word: int) -> int:
        each_link = 3 * word + sum([column.width for column in self.columns])
        return links * each_link + negatives * ((2 - self.has_triplets) * word + self.negative_width)


class UserResults(NamedTuple):
    """What a negative sampler or an exclusion function of the user's has returned for a task."""

    negatives: Mapping[int, tuple[Array, Array]]
    """By the number of their list."""
    excluded: Excluded | None = None


class LinkCut(NamedTuple):
    """A batch's links of one type. ``places`` are among its seed nodes: the links' sources, any negatives'
    sources, the links' destinations, and the negatives'."""

    ids: Any
    places: Any
    data: dict[str, Any]

    def parts(self, *, triplets: bool) -> tuple[Any, Any, Any, Any]:
        count, places = len(self.ids), self.places
        middle = count if triplets else len(places) // 2
        return places[:count], places[count:middle], places[middle : middle + count], places[middle + count :]


class LinkSeeds(Seeds):
    noun = "Link"

    def __init__(
        self,
        recipe: Recipe,
        lists: Sequence[LinkList],
        exclude: Callable[[Sequence[Picked]], Excluded] | None = None,
        described: Any = None,
    ) -> None:
        """``described`` names what is excluded, for saved states."""
        self.lists, self._exclude, self._described = lists, exclude, described
        self._schema: Schema = recipe.schema
        self._dtype, self._disjoint = recipe.dtype, recipe.disjoint
        lengths = [own.length for own in lists]
        super().__init__(np.broadcast_to(np.int64(0), sum(lengths)), lengths)

    def checksum(self) -> int:
        found = 0
        for own in self.lists:
            for array in (own.src, own.dst) if own.ids is None else (own.ids,):
                found = zlib.crc32(array.data, found)
        return found

    def identity(self) -> dict[str, Any]:
        kinds = [own for own in self.lists if own.length]
        return {
            "links": [f"{own.length} of {own.name}" if self._schema.is_typed else own.length for own in kinds],
            "negatives": [own.negatives and f"{own.negatives.amount:g} {own.negatives.mode}" for own in kinds],
            "exclude": self._described,
        }

    def picked(self, rows: Array) -> list[Picked]:
        """The links at these rows, for each list."""
        found = []
        for links, own, first in zip(self.lists, self.by_list(rows), self._starts, strict=False):
            ids = rows[own].astype(np.int64) - first if links.ids is None else links.ids[rows[own] - first]
            found.append(Picked(ids, links.src[ids].astype(np.int64), links.dst[ids].astype(np.int64)))
        return found

    def start(self, task: SampleTask, *, gathers: bool = True) -> Start:
        picked, given, firsts = self.picked(task.rows), task.given or UserResults({}), self._schema.node_starts
        positions, subscripts = np.arange(len(task.rows)) + task.position, self.by_list(task.rows)
        sides, nbytes = [], 0
        for at, (own, links) in enumerate(zip(self.lists, picked, strict=True)):
            drawn = own.negatives and own.negatives.draw(positions[subscripts[at]], task.key, links.src)
            src, dst = given.negatives.get(at, drawn or _NO_PAIRS)
            sides.append(np.concatenate([links.src, src]) + firsts[own.ends[0]])
            sides.append(np.concatenate([links.dst, dst]) + firsts[own.ends[1]])
            nbytes += own.nbytes(len(links.ids), len(dst), self._dtype.itemsize)
        nodes, places = self._places(sides)
        made = []
        for at, (own, links) in enumerate(zip(self.lists, picked, strict=True)):
            made += [links.ids.astype(self._dtype), places[at]]
            for _, role, _, array, _ in own.columns if gathers else ():
                if array is not None:
                    rows = links.ids if role == "edges" else task.rows[subscripts[at]] - self._starts[at]
                    made.append(gather(array, rows))
        excluded = given.excluded or (self._exclude and self._exclude(picked))
        trees = self._trees(len(task.rows), len(nodes)) if self._disjoint else None
        return Start(nodes, made, nbytes, excluded or exclusion.NOTHING, trees)

    def _places(self, sides: list[Array]) -> tuple[Array, list[Array]]:
        """The seed nodes, and for each list the places of its ends among the seeds of their type."""
        nodes = arrays.joined(sides, _INT64)
        if self._disjoint:
            src, dst = self.lists[0].ends
            inverse, firsts = np.arange(len(nodes)), {dst: len(sides[0]), src: 0}
        else:
            nodes, inverse = np.unique(nodes, return_inverse=True)
            firsts = dict(enumerate(np.searchsorted(nodes, self._schema.node_starts).tolist()))
        places, at = [], 0
        for own, sources, targets in zip(self.lists, sides[::2], sides[1::2], strict=True):
            places.append(inverse[at : at + len(sources) + len(targets)].astype(self._dtype))
            places[-1][: len(sources)] -= firsts[own.ends[0]]
            places[-1][len(sources) :] -= firsts[own.ends[1]]
            at += len(places[-1])
        return nodes, places

    def _trees(self, links: int, nodes: int) -> Array:
        """As in PyG, a tree has its link's number, and those of binary negatives go on counting round."""
        numbers = np.arange(nodes) % max(1, links)
        if self.lists[0].has_triplets and links:
            numbers[2 * links :] = np.repeat(np.arange(links), nodes // links - 2)
        return numbers

    def cut(self, made: Sequence[Any]) -> list[LinkCut]:
        """From a batch's copy of ``Start.arrays``."""
        rest = iter(made)
        return [
            LinkCut(next(rest), next(rest), {each.name: next(rest) for each in own.columns if each.array is not None})
            for own in self.lists
        ]

    def most(self, count: int) -> tuple[list[int], int]:
        nodes, nbytes = [0] * len(self._schema.nodes), 0
        for own in self.lists:
            negatives = own.negatives.count(count) if own.negatives else 0
            nodes[own.ends[0]] += count + negatives * (not own.has_triplets)
            nodes[own.ends[1]] += count + negatives
            nbytes += own.nbytes(count, negatives, self._dtype.itemsize)
        return nodes, nbytes

    def name(self, row: int) -> Any:
        at = self._list_of(row)
        link = int(self.picked(np.array([row]))[at].ids[0])
        return link if len(self._schema.edges) == 1 else (self.lists[at].name, link)


def pair_list(schema: Schema, name: Any, pairs: Any, what: str) -> LinkList:
    """From sources and destinations. Of the type, only its node types need be the graph's."""
    shape = tuple(getattr(pairs, "shape", None) or (len(pairs), None))
    if len(shape) != 2 or shape[0] != 2:
        raise ValueError(f"{what} must have shape (2, links): a row of sources and a row of destinations; got {shape}.")
    ends = (schema.node_type(name[0], what), schema.node_type(name[2], what)) if schema.is_typed else (0, 0)
    src, dst = (
        arrays.in_range(np.array(arrays.integers(ids, what)), schema.node_counts[kind], what, _INT64, schema.unit(kind))
        for ids, kind in zip(pairs, ends, strict=True)
    )
    if len(src) != len(dst):
        raise ValueError(f"{what} has {len(src)} sources and {len(dst)} destinations, but a link needs one of each.")
    return LinkList(name, ends, src, dst)


def id_list(schema: Schema, edge_type: int, edges: tuple[Array, Array], ids: Any, what: str) -> LinkList:
    """From ids of the graph's edges, or a mask over them."""
    found = arrays.seed_ids(ids, schema.edge_counts[edge_type], what, schema.unit(edge_type, edges=True))
    return LinkList(list(schema.edges)[edge_type], schema.ends[edge_type], *edges, found)
