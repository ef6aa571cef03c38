"""Cut a sample's arrays into views, for each block and type."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from stoker.graph.recipe import Recipe, Role
from stoker.graph.sampler import Sample

Frame = tuple[int, Role, int]
"""A block's number; its sources, its destinations or its edges; and a type of those."""


class Layer(NamedTuple):
    """One block's arrays, in lists by node type and by edge type."""

    src: list[Any]
    dst: list[Any]
    indptr: list[Any]
    indices: list[Any]
    edge_ids: list[Any]


def cut(recipe: Recipe, sample: Sample) -> list[Layer]:
    """The first layer's comes first."""
    words, sizes, places, kinds = sample.arrays[0], sample.sizes, sample.places, recipe.kinds
    firsts = places[:kinds]
    nodes = [[words[first : first + count] for first, count in zip(firsts, level, strict=False)] for level in sizes]
    layers = [Layer(src, dst, [], [], []) for dst, src in itertools.pairwise(nodes)]
    for column, (_, dst) in enumerate(recipe.schema.ends, kinds):
        row, edges = places[column], sizes[-1][column]
        ids = places[column + 1] - edges
        sources = ids - edges * recipe.edge_ids
        for hop, layer in enumerate(layers):
            first, last, end = sizes[hop][column], sizes[hop + 1][column], row + sizes[hop][dst] + 1
            layer.indptr.append(words[row:end])
            layer.indices.append(words[sources + first : sources + last])
            layer.edge_ids.append(words[ids + first : ids + last] if recipe.edge_ids else None)
            row = end
    return layers[::-1]


def gathered(recipe: Recipe, sample: Sample) -> dict[Frame, dict[str, Any]]:
    """The data that the sample has brought along."""
    found: dict[Frame, dict[str, Any]] = {}
    sizes, last = sample.sizes, len(recipe.fanouts) - 1
    for (name, role, _, _, kind), rows in zip(recipe.gathered, sample.columns, strict=False):
        if role != "edges":
            found.setdefault((0 if role == "inputs" else last, role, kind), {})[name] = rows
            continue
        for hop in range(last + 1):
            own = rows[sizes[hop][recipe.kinds + kind] : sizes[hop + 1][recipe.kinds + kind]]
            found.setdefault((last - hop, role, kind), {})[name] = own
    return found
