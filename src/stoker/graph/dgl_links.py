"""Translate DGL's ``EdgePredictionSampler``: its seed edges, its negatives and the edges that it leaves out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.engine.random import seeds
from stoker.graph import arrays, links, negatives
from stoker.graph.adjacency import Adjacency
from stoker.graph.arrays import Array
from stoker.graph.dgl_internals import dgl
from stoker.graph.dropin import torch_seeded
from stoker.graph.exclusion import ById, Excluded, Rule
from stoker.graph.links import LinkList, LinkSeeds, UserResults
from stoker.graph.negatives import Candidates, Negatives
from stoker.graph.recipe import Column, Recipe
from stoker.graph.schema import Schema
from stoker.graph.seeds import SampleTask

_BUILT_IN = dgl.dataloading.negative_sampler
_MODES: dict[Any, negatives.Mode] = {_BUILT_IN.PerSourceUniform: "per source", _BUILT_IN.GlobalUniform: "absent"}


def _is_own(negative_sampler: Any) -> bool:
    return negative_sampler is not None and type(negative_sampler) not in _MODES


def runs_user_code(sampler: Any) -> bool:
    return _is_own(sampler.negative_sampler) or callable(sampler.exclude)


@dataclasses.dataclass
class Translator:
    sampler: Any
    edges: Adjacency
    """All of the graph's, in their own direction."""
    edge_lists: Sequence[tuple[Array, Array]]
    recipe: Recipe

    def seeds(self, indices: Any, columns: Sequence[Column], batch_size: int) -> LinkSeeds:
        schema, lists = self.edges.schema, []
        given = schema.numbered(indices, "indices", edges=True)
        if _is_own(self.sampler.negative_sampler):  # It may return pairs of any type.
            given = given | {at: [] for at in range(len(schema.edges)) if at not in given}
        for at, ids in given.items():
            own = links.id_list(schema, at, self.edge_lists[at], ids, "indices")
            labels = tuple(column for column in columns if column.type == at)
            lists.append(own._replace(negatives=self._negatives(own, at, batch_size), columns=labels))
        exclude = self.sampler.exclude
        described = exclude if exclude is None or isinstance(exclude, str) else "given edges"
        return LinkSeeds(self.recipe, lists, self._exclusion(dict(zip(given, lists, strict=True))), described)

    def _negatives(self, own: LinkList, edge_type: int, batch_size: int) -> Negatives | None:
        theirs = self.sampler.negative_sampler
        if (mode := _MODES.get(type(theirs))) is None:
            return None
        amount = negatives.checked_amount(theirs.k, mode, "The negative sampler's k", batch_size)
        src, dst = (Candidates(self.edges.schema.node_counts[end]) for end in own.ends)
        if mode == "per source":
            return Negatives(mode, amount, src, dst)
        loops = own.ends[0] != own.ends[1] or not theirs.exclude_self_loops
        return Negatives(mode, amount, src, dst, self.edges, edge_type, loops, bool(theirs.replace))

    def _by_id(self, rules: Sequence[Sequence[Rule]] = ()) -> ById:
        end = 0 if self.sampler.sampler.edge_dir == "out" else 1
        return ById(rules, self.recipe.schema, [pair[end] for pair in self.edge_lists])

    def _exclusion(self, lists: dict[int, LinkList]) -> Any:
        exclude, schema = self.sampler.exclude, self.edges.schema
        if exclude is None or callable(exclude):
            return None
        if not isinstance(exclude, str):
            return _Always(self._these(exclude, "exclude"))
        if exclude not in ("self", "reverse_id", "reverse_types"):
            raise ValueError(f'exclude must be "self", "reverse_id", "reverse_types" or edges, not {exclude!r}.')
        reverses = {} if exclude == "self" else self._reverses(exclude, schema, lists)
        return self._by_id([[Rule(at), reverses[at]] if at in reverses else [Rule(at)] for at in lists])

    def _reverses(self, exclude: str, schema: Schema, lists: dict[int, LinkList]) -> dict[int, Rule]:
        what = "reverse_eids" if exclude == "reverse_id" else "reverse_etypes"
        if (given := getattr(self.sampler, what)) is None:
            raise ValueError(f'exclude="{exclude}" needs {what}.')
        found, by_type = {}, schema.numbered(given, what, edges=True)
        for at, (name, _, _, _, ids, *_) in lists.items():
            assert ids is not None
            if exclude == "reverse_id":
                table = arrays.integers(by_type.get(at, []), what)
                found[at], size = Rule(at, ids=table), len(table)
            elif at in by_type:
                found[at] = Rule(schema.edge_type(by_type[at], what))
                size = schema.edge_counts[found[at].edge_type]
            else:
                continue
            if ids.max(initial=-1) >= size:
                raise ValueError(f"{what} gives a reverse for {size} edges of {name}, but indices holds {ids.max()}.")
            if exclude == "reverse_id":
                arrays.in_range(found[at].ids_for(ids), schema.edge_counts[at], what, np.int64, "edge")
        return found

    def _these(self, given: Any, what: str) -> Excluded:
        schema = self.edges.schema
        return self._by_id().these(
            (at, arrays.seed_ids(ids, schema.edge_counts[at], what, schema.unit(at, edges=True)))
            for at, ids in ({} if given is None else schema.numbered(given, what, edges=True)).items()
        )

    def user_code(self, graph: Any, found: LinkSeeds, *, by_type: bool) -> Callable[[SampleTask], UserResults]:
        """Calls a negative sampler or an ``exclude`` of the user's own, as DGL would."""
        schema, sampler = self.edges.schema, self.sampler
        numbers = {own.name: at for at, own in enumerate(found.lists)}

        def run(task: SampleTask) -> UserResults:
            picked = zip(found.lists, found.picked(task.rows), strict=True)
            ids = {own.name: torch.from_numpy(each.ids).to(graph.device, graph.idtype) for own, each in picked}
            edges = {name: own for name, own in ids.items() if len(own)} if by_type else next(iter(ids.values()))
            with torch_seeded(seeds.digest(task.key, task.position)):  # The position tells the ranks apart.
                pairs = sampler.negative_sampler(graph, edges) if _is_own(sampler.negative_sampler) else None
                excluded = (
                    self._these(sampler.exclude(edges), "exclude's result") if callable(sampler.exclude) else None
                )
            what, names, drawn = "The negative sampler's result", list(schema.edges), {}
            for at, pair in ({} if pairs is None else schema.numbered(pairs, what, edges=True)).items():
                own = links.pair_list(schema, names[at], pair, what)
                drawn[numbers[own.name]] = own.src, own.dst
            return UserResults(drawn, excluded)

        return run


@dataclasses.dataclass
class _Always:
    excluded: Excluded

    def __call__(self, picked: Any) -> Excluded:
        return self.excluded
