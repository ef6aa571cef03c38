"""Cut a sample's arrays into views, for each block and type."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stoker.graph.recipe import Recipe, Role
from stoker.graph.sampler import Sample

Frame = tuple[int, Role, int]
"""A block's number; its sources, its destinations or its edges; and a type of those."""


@dataclass(slots=True)
class Layer:
    """One block's arrays, in lists by node type and by edge type."""

    src: list[Any]
    dst: list[Any]
    indptr: list[Any]
    indices: list[Any]
    edge_ids: list[Any]


def cut(recipe: Recipe, sample: Sample) -> list[Layer]:
    """The first layer's comes first."""
    words, sizes, places, kinds = sample.arrays[0], sample.sizes, sample.places, recipe.kinds
    layers, has_ids, totals = [], recipe.edge_ids, sizes[-1]
    rows, before, dst = places[kinds:], sizes[0], None
    for after in sizes:  # Plain loops, since this runs on the trainer's thread and there is often one type.
        src, indptr, indices, edge_ids = [], [], [], []
        for kind in range(kinds):
            src.append(words[places[kind] : places[kind] + after[kind]])
        if dst is not None:
            column = kinds
            for _, target in recipe.schema.ends:
                ids, row = places[column + 1] - totals[column], rows[column - kinds]
                sources, rows[column - kinds] = ids - totals[column] * has_ids, row + before[target] + 1
                indptr.append(words[row : rows[column - kinds]])
                indices.append(words[sources + before[column] : sources + after[column]])
                edge_ids.append(words[ids + before[column] : ids + after[column]] if has_ids else None)
                column += 1
            layers.append(Layer(src, dst, indptr, indices, edge_ids))
        before, dst = after, src
    return layers[::-1]


def gathered(recipe: Recipe, sample: Sample) -> dict[Frame, dict[str, Any]]:
    """The data that the sample has brought along."""
    found: dict[Frame, dict[str, Any]] = {}
    sizes, last = sample.sizes, len(recipe.fanouts) - 1
    for at, (name, role, _, _, kind) in enumerate(recipe.gathered, sample.first_column):
        rows = sample.arrays[at]
        if role != "edges":
            found.setdefault((0 if role == "inputs" else last, role, kind), {})[name] = rows
            continue
        for hop in range(last + 1):
            own = rows[sizes[hop][recipe.kinds + kind] : sizes[hop + 1][recipe.kinds + kind]]
            found.setdefault((last - hop, role, kind), {})[name] = own
    return found
