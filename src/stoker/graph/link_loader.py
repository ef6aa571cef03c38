"""``LinkLoader``: mini-batches of links and negatives, with the blocks that lead to their nodes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stoker.common.checks import check_choice
from stoker.engine.options import AllOptions, takes
from stoker.graph import arrays, exclusion, links, negatives
from stoker.graph.graph import Graph
from stoker.graph.links import LinkCut, LinkList, LinkSeeds
from stoker.graph.loader import Names, NeighborLoader, check_named
from stoker.graph.negatives import Candidates, Negatives
from stoker.graph.recipe import Column, Recipe
from stoker.graph.sampler import Sample, Sampler


@dataclass(eq=False, slots=True)
class Links:
    """A batch's links. Their ends are places in ``blocks[-1].dst_nodes``, and so rows of the model's output.

    Attributes:
        ids: Each link's edge id, or its place in the list of pairs.
        src: The links' sources.
        dst: The links' destinations.
        negative_src: The negatives' sources. Under ``"triplet"`` it is ``src[:, None]``.
        negative_dst: The negatives' destinations. Under ``"triplet"`` its shape is ``(links, negatives)``.
        labels: The links' rows of ``link_labels``, or None.
    """

    ids: Any
    src: Any
    dst: Any
    negative_src: Any
    negative_dst: Any
    labels: Any = None

    @property
    def nbytes(self) -> int:
        """The bytes of all its arrays."""
        own = (self.ids, self.src, self.dst, self.negative_dst, self.labels)
        shared = self.negative_src.ndim == 2
        return sum(int(each.nbytes) for each in (*own, None if shared else self.negative_src) if each is not None)


class LinkLoader(NeighborLoader):
    """Sample around links and their negatives, and yield ``(input_nodes, links, blocks)``.

    A batch is sampled from the nodes at both ends of its links and negatives, each once. ``links`` is a :class:`Links`,
    or for a heterogeneous graph a dict of them by edge type. The other arguments are those of :class:`NeighborLoader`.
    Batch sizes, ranks and splits count links, and ``max_batch_bytes`` also counts ``links.nbytes``.

    Args:
        links: Pairs, as ``(src, dst)`` or of shape ``(2, links)``, which need not be edges of the graph. Or edge ids,
            or a boolean mask over the edges. For a heterogeneous graph, a dict of those by edge type; pairs may have a
            type that the graph lacks.
        negatives: How many for each link. Their nodes are drawn uniformly, so one may happen to be an edge. If it is
            a whole number, the parts of a split batch keep their links' negatives.
        negative_mode: ``"binary"`` draws both ends, and rounds a batch's count up. ``"triplet"`` draws destinations
            for each link's source.
        link_labels: An array with a row for each link, or for edge ids a name in ``graph.edge_data``. Or a dict of
            those by edge type.
        exclude: ``"self"`` removes from a batch the edges of a link's type from its source to its destination.
            ``"reverse"`` also removes those that go back. As in DGL this happens after the draw, so a node can get
            fewer neighbours than its fanout. Each part of a split batch excludes only its own links.
        reverse_types: A dict from an edge type to the type that goes back, or to None. An entry holds in both
            directions. The default is the type whose name has ``rev_`` added or removed, or else the type itself if
            no other has the same ends. Otherwise an error asks for it.
        labels: As in :class:`NeighborLoader`, but none by default.
    """

    _seeds_have_edge_ids = True

    @takes(AllOptions)
    def __init__(
        self,
        graph: Graph,
        links: Any,
        fanouts: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        seed: int = 0,
        device: Any = None,
        max_batch_bytes: int | str | None = None,
        *,
        negatives: float = 0,
        negative_mode: Literal["binary", "triplet"] = "binary",
        link_labels: Any = None,
        exclude: Literal["self", "reverse"] | None = None,
        reverse_types: Any = None,
        labels: Names | None = (),
        **options: Any,
    ) -> None:
        self.negatives = negatives
        self.negative_mode = negative_mode
        self.link_labels = link_labels
        self.exclude = exclude
        self.reverse_types = reverse_types
        super().__init__(
            graph, links, fanouts, batch_size, shuffle, seed, device, max_batch_bytes, labels=labels, **options
        )

    @property
    def links(self) -> Any:
        return self.seeds

    @links.setter
    def links(self, links: Any) -> None:
        self.seeds = links

    def _read_seeds(self, recipe: Recipe) -> LinkSeeds:
        check_choice("negative_mode", self.negative_mode, ("binary", "triplet"))
        amount = negatives.checked_amount(self.negatives, self.negative_mode, "negatives", self.batch_size or 1)
        schema, lists = self.graph._types, []
        given, labels = self._by_type(self.links, "links"), self.link_labels
        is_for_all = labels is None or isinstance(labels, str) or (len(given) == 1 and not isinstance(labels, Mapping))
        labels = dict.fromkeys(given, labels) if is_for_all else self._by_type(labels, "link_labels")
        if stray := labels.keys() - given.keys():
            raise ValueError(f"link_labels names {stray.pop()}, but links has only {list(given)}.")
        for name, value in given.items():
            own = self._list(name, value)
            src, dst = (Candidates(schema.node_counts[end]) for end in own.ends)
            drawn = Negatives(self.negative_mode, amount, src, dst)
            lists.append(own._replace(negatives=drawn, columns=self._labels(own, labels.get(name))))
        excluded = exclusion.by_pair(
            schema, list(given), self.exclude, self.reverse_types, turned=self.edge_dir == "out"
        )
        return LinkSeeds(recipe, lists, excluded, excluded and excluded.described)

    def _by_type(self, given: Any, what: str) -> dict[Any, Any]:
        """By the whole name of an edge type, which the graph need not have."""
        schema, new = self.graph._types, {}
        if schema.is_typed and isinstance(given, Mapping):
            is_whole = {name: isinstance(name, tuple) and len(name) == 3 for name in given}
            new = {name: value for name, value in given.items() if is_whole[name] and name not in schema.edges}
            given = {name: value for name, value in given.items() if name not in new}
        return {list(schema.edges)[at]: value for at, value in schema.numbered(given, what, edges=True).items()} | new

    def _list(self, name: Any, value: Any) -> LinkList:
        edges = self.graph._adjacency("in")
        is_nested = isinstance(value, (list, tuple)) and len(value) and hasattr(value[0], "__len__")
        if getattr(value, "ndim", 1) > 1 or (is_nested and getattr(value[0], "ndim", 1)):
            return links.pair_list(edges.schema, name, value, "links")
        number = edges.schema.edge_type(name, "links")
        return links.id_list(edges.schema, number, self._edge_lists(edges)[number], value, "links")

    def _labels(self, own: LinkList, labels: Any) -> tuple[Column, ...]:
        if labels is None:
            return ()
        if not isinstance(labels, str):
            array = arrays.rows(labels, own.length, "link_labels", "links")
            return (Column("labels", "links", arrays.row_bytes(array), array),)
        if own.ids is None:
            raise ValueError(f"link_labels names {labels!r}, but pairs have no edge data. Pass an array, or edge ids.")
        table = self.graph._tables("edge_data")[self.graph._types.edge_type(own.name, "links")]
        check_named([table], labels, "link_labels")
        return (Column("labels", "edges", arrays.row_bytes(table[labels]), table[labels]),)

    def _seed_cutter(self, sampler: Sampler) -> Callable[[Sample], Any]:
        seeds, is_typed = sampler.seeds, sampler.recipe.schema.is_typed
        assert isinstance(seeds, LinkSeeds)

        def cut(sample: Sample) -> Any:
            found = {
                own.name: _links(own, each) for own, each in zip(seeds.lists, seeds.cut(sample.seeds), strict=True)
            }
            return found if is_typed else found[seeds.lists[0].name]

        return cut


def _links(own: LinkList, cut: LinkCut) -> Links:
    src, negative_src, dst, negative_dst = cut.parts(triplets=own.has_triplets)
    if own.negatives and own.has_triplets:
        negative_src, negative_dst = src[:, None], negative_dst.reshape(len(src), int(own.negatives.amount))
    return Links(cut.ids, src, dst, negative_src, negative_dst, cut.data.get("labels"))
