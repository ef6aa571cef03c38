"""``Plan``: the memory that an epoch's batches will take, estimated by sampling some without writing them out."""

from __future__ import annotations

import dataclasses
import math
import mmap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker.common.units import format_bytes
from stoker.engine.scheduler import AHEAD
from stoker.graph import fanouts
from stoker.graph.arrays import Array
from stoker.graph.order import SeedWalk, Splitter, Stretch, shuffled
from stoker.graph.recipe import Column, Recipe, Sizes, dot
from stoker.graph.sampler import Measure, Sampler
from stoker.graph.seeds import NodeSeeds, SampleTask

_FIRST_LOOK = 64
_MOST_STEPS = 1 << 14
_MOST_EDGES = 1 << 29
"""The estimate stops after this many edges, which are a few seconds' work."""
_TOLERANCE = 0.05
_LARGE_SHARE = 0.5
_FEW_SEEDS = 0.1


class Spread(NamedTuple):
    median: int = 0
    worst: int = 0

    @classmethod
    def of(cls, values: list[int]) -> Spread:
        return cls(round(float(np.median(values))), max(values)) if values else cls()


class Hop(NamedTuple):
    nodes: Spread
    """All nodes that have been reached after this hop."""
    edges: Spread
    bytes: Spread


@dataclass(frozen=True, repr=False)
class Plan:
    """What a loader's ``plan()`` returns: the sizes of this rank's batches after any split, summed over all types.

    Each size is a pair with the fields ``median`` and ``worst``. ``str(plan)`` is the printed table.

    Attributes:
        batches: The number of batches in an epoch. It is an estimate if some are split.
        sampled: How many batches were measured.
        seeds: The seed nodes of a batch. With links, the nodes at the ends of the links and their negatives.
        hops: For each hop from the seeds outwards, the ``nodes`` reached so far, and its own ``edges`` and ``bytes``.
        features: The bytes of the input nodes' data.
        labels: The bytes of the seeds' data.
        bytes: The bytes of a whole batch, which is what ``max_batch_bytes`` counts.
        split_share: The share of batches that are split.
        reach: The largest share of the graph's nodes that one batch reaches, before any split.
        host: What stays on the host, in words.
        device: What goes to the device and when, in words.
        warnings: The texts of the warnings that ``plan()`` gave.
        max_batch_bytes: The loader's limit, or None.
        links: The links of a batch, or None for a loader of nodes.
        link_bytes: The bytes of the links, their negatives and their labels, or None.
    """

    batches: int
    sampled: int
    seeds: Spread
    hops: list[Hop]
    features: Spread
    labels: Spread
    bytes: Spread
    split_share: float
    reach: float
    host: str
    device: str
    warnings: list[str]
    max_batch_bytes: int | None = None
    links: Spread | None = None
    link_bytes: Spread | None = None

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain dicts, lists and numbers, ready for JSON."""
        names = [each.name for each in dataclasses.fields(self) if self.links or not each.name.startswith("link")]
        return {name: _plain(getattr(self, name)) for name in names}

    def __repr__(self) -> str:
        return f"Plan(batches={self.batches}, bytes={self.bytes})"

    def __str__(self) -> str:
        rows = [
            ("median / worst", "nodes", "edges", "bytes"),
            *([("links", "", _counts(self.links), _bytes(self.link_bytes))] if self.links and self.link_bytes else []),
            ("seeds", _counts(self.seeds), "", ""),
            *(
                (f"hop {number}", _counts(hop.nodes), _counts(hop.edges), _bytes(hop.bytes))
                for number, hop in enumerate(self.hops, 1)
            ),
            ("features", "", "", _bytes(self.features)),
            ("labels", "", "", _bytes(self.labels)),
            ("batch", "", "", _bytes(self.bytes)),
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            f"{'About ' * bool(self.split_share)}{self.batches:,} batches an epoch; {self.sampled:,} were sampled."
        ]
        lines += [
            "   ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip() for name, *rest in rows
        ]
        if self.max_batch_bytes is not None:
            lines.append(
                f"Limit: {format_bytes(self.max_batch_bytes)} a batch, which splits {self.split_share:.1%} of them."
            )
        lines += [f"Host: {self.host}", f"Device: {self.device}", *(f"Warning: {each}" for each in self.warnings)]
        return "\n".join(lines)


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {name: _plain(part) for name, part in value._asdict().items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


def _counts(spread: Spread) -> str:
    return f"{spread.median:,} / {spread.worst:,}"


def _bytes(spread: Spread) -> str:
    return f"{format_bytes(spread.median)} / {format_bytes(spread.worst)}"


@dataclass
class _Survey:
    """The sizes of the steps that were sampled, and of the batches that they are split into."""

    sampler: Sampler
    walk: SeedWalk
    limit: int | None
    steps: list[Measure] = field(default_factory=list)
    batches: list[Measure] = field(default_factory=list)
    split: int = 0
    edges: int = 0
    refusal: str | None = None

    def add(self, stretch: Stretch) -> None:
        whole = self._measure(stretch)
        parts = [stretch] if self.limit is None else list(Splitter(self.walk, self.sampler, self.limit).split(stretch))
        self.split += len(parts) > 1
        self.steps += whole
        for part in parts:
            if not part.too_large:
                self.batches += whole if len(parts) == 1 else self._measure(part)
            elif self.refusal is None and self.limit is not None:
                alone = SampleTask(self.walk.rows[part.too_large[0] :][:1], self.walk.key_of(part), part.too_large[0])
                self.refusal = too_large(self.sampler, alone, self.limit)

    def _measure(self, stretch: Stretch) -> list[Measure]:
        draw = self.walk.draw(stretch)
        if (found := draw and self.sampler.measure(draw.indices)) is None:
            return []
        passes = 1 if self.limit is None else 3 * self.walk.steps.shard.world
        self.edges += _totals(self.sampler.recipe, found.sizes)[-1][1] * passes
        return [found]

    def is_enough(self, steps: int) -> bool:
        """True once the epoch's median is near the sample's, by three standard errors of its rank."""
        if self.edges > _MOST_EDGES:
            return True
        if steps < _FIRST_LOOK or steps & (steps - 1) or not self.batches:
            return False
        error = 1.5 / math.sqrt(steps)
        sizes = [each.nbytes for each in self.batches]
        low, median, high = np.quantile(sizes, [0.5 - error, 0.5, 0.5 + error])
        return bool(max(median - low, high - median) <= _TOLERANCE * median)


def make(sampler: Sampler, walk: SeedWalk, limit: int | None, device: Any) -> Plan:
    survey, recipe = _Survey(sampler, walk, limit), sampler.recipe
    starts, seen = np.fromiter((each.start for each in walk.stretches(0)), np.int64), 0
    for seen, start in enumerate(starts[shuffled(len(starts), walk.key)[:_MOST_STEPS]].tolist(), 1):
        survey.add(next(walk.stretches(start)))
        if survey.is_enough(seen):
            break
    batches, inputs, labels = survey.batches, recipe.widths("inputs"), recipe.widths("seeds")
    total, has_links = Spread.of([each.nbytes for each in batches]), not isinstance(sampler.seeds, NodeSeeds)
    widest = max(survey.steps, key=lambda each: _totals(recipe, each.sizes)[-1][0], default=Measure([[0]], 0, 0, 0))
    return Plan(
        batches=round(len(batches) * len(starts) / seen) if survey.split else walk.steps.count(),
        sampled=len(batches),
        seeds=Spread.of([sum(each.sizes[0]) for each in batches]),
        hops=[_hop(recipe, [each.sizes for each in batches], hop) for hop in range(len(recipe.fanouts))],
        features=Spread.of([dot(each.sizes[-1], inputs) for each in batches]),
        labels=Spread.of([dot(each.sizes[0], labels) for each in batches]),
        bytes=total,
        split_share=survey.split / max(1, seen),
        reach=min(1.0, _totals(recipe, widest.sizes)[-1][0] / max(1, recipe.edges.num_nodes)),
        host=_on_the_host(recipe),
        device=_on_the_device(recipe, device, total.worst),
        warnings=[text for text in (_wide_reach(recipe, widest, limit), survey.refusal) if text],
        links=Spread.of([each.seeds for each in batches]) if has_links else None,
        link_bytes=Spread.of([each.seed_bytes for each in batches]) if has_links else None,
    )


def _totals(recipe: Recipe, sizes: Sizes) -> list[tuple[int, int]]:
    """The nodes and edges of all types, at each level."""
    return [(sum(level[: recipe.kinds]), sum(level[recipe.kinds :])) for level in sizes]


def _hop(recipe: Recipe, batches: list[Sizes], hop: int) -> Hop:
    totals = [_totals(recipe, each) for each in batches]
    return Hop(
        Spread.of([each[hop + 1][0] for each in totals]),
        Spread.of([each[hop + 1][1] - each[hop][1] for each in totals]),
        Spread.of([recipe.hop_bytes(each, hop) for each in batches]),
    )


def _title(recipe: Recipe, column: Column) -> str:
    names = list(recipe.schema.edges if column.role == "edges" else recipe.schema.nodes)
    return repr(column.name) + f" of {names[column.type]}" * (len(names) > 1)


def _gathered_late(recipe: Recipe) -> str:
    """The names of the data that a drop-in gathers itself."""
    return ", ".join(sorted({_title(recipe, column) for column in recipe.columns if column.array is None}))


def _on_the_host(recipe: Recipe) -> str:
    data = {(_title(recipe, column), column.role == "edges"): column.array for column in recipe.columns}
    held = [_held("the edges", recipe.edges.indices, recipe.edges.nbytes)]
    held += [_held(name, array, array.nbytes) for (name, _), array in data.items() if array is not None]
    left = f"Left where the graph has them: {late}. " if (late := _gathered_late(recipe)) else ""
    return (
        f"{', '.join(held)}, in one copy for all workers. {left}"
        f"Each worker adds up to {format_bytes(4 * recipe.edges.num_nodes)} of scratch, and its batches in flight."
    )


def _held(name: str, array: Array, size: int) -> str:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return f"{name} ({format_bytes(size)}{', memory-mapped' * isinstance(owner, mmap.mmap)})"


def _on_the_device(recipe: Recipe, device: Any, worst: int) -> str:
    if device is None or str(device) == "cpu":
        text = "nothing is copied: batches stay on the host."
    else:
        text = (
            f"each finished batch is copied to {device}, up to {AHEAD} ahead. With the one in use and the one before "
            f"it, that is {format_bytes((AHEAD + 2) * worst)} at worst. The graph is never copied."
        )
    late = _gathered_late(recipe)
    return f"{text} Counted, but gathered only as the batch is used: {late}." if late else text


def _wide_reach(recipe: Recipe, batch: Measure, limit: int | None) -> str | None:
    seeds, nodes, total = sum(batch.sizes[0]), _totals(recipe, batch.sizes)[-1][0], recipe.edges.num_nodes
    if not nodes or recipe.disjoint or nodes < _LARGE_SHARE * total or seeds > _FEW_SEEDS * nodes:
        return None
    cure = "Lower the fanouts" + (", or set max_batch_bytes" if limit is None else "")
    cure += "; for inference, use stoker.graph.layerwise" * recipe.schema.is_homogeneous
    return (
        f"{seeds:,} seed(s) reach {nodes:,} nodes, which is {min(1.0, nodes / total):.0%} of the graph, and take "
        f"{format_bytes(batch.nbytes)} before the model adds its own. A smaller batch_size will save little. "
        f"{cure}."
    )


def too_large(sampler: Sampler, alone: SampleTask, limit: int) -> str:
    recipe, seeds, needed = sampler.recipe, sampler.seeds, sampler.measure(alone)
    assert needed is not None
    (nodes, edges), (most, nbytes) = _totals(recipe, needed.sizes)[-1], seeds.most(1)
    cure = "Raise the limit, or gather less data: not even a fanout of 1 is sure to fit."
    if (capped := recipe.fanouts_within(most, limit - nbytes)) is not None:
        shown = fanouts.shown(capped, recipe.schema, merged=recipe.merged)
        cure = f"Raise the limit, or use fanouts {shown}, with which any {seeds.noun.lower()} fits."
    name = seeds.name(int(alone.rows[0]))
    return (
        f"{seeds.noun} {name} alone needs {needed.nbytes:,} bytes ({nodes:,} nodes, {edges:,} edges), "
        f"but max_batch_bytes is {limit:,}. {cure}"
    )
