"""Make DGL's own objects of a sample: blocks, and for links the graphs of pairs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stoker.graph import dgl_internals, layers
from stoker.graph.dgl_features import Features, tensors_of
from stoker.graph.dropin import tensor_of
from stoker.graph.layers import Frame, Layer
from stoker.graph.links import LinkCut, LinkSeeds
from stoker.graph.recipe import Role
from stoker.graph.sampler import Sample, Sampler
from stoker.graph.seeds import NodeSeeds

_PAIRS = -1
"""In place of a block's number, for the frames of the graph of pairs. Its nodes are the last block's."""


class BlockBuilder:
    """``prepare`` runs on the thread that sends batches, if there is one, and ``build`` on the trainer's."""

    def __init__(
        self,
        graph: Any,
        sampler: Sampler,
        features: Features,
        *,
        room: Callable[[Sample], int],
        names_seeds: bool,
        has_negatives: bool,
    ) -> None:
        """``room`` is for the data that goes ahead unasked. With ``names_seeds``, seed nodes come in a dict by type."""
        self._recipe, self._seeds, self._features = sampler.recipe, sampler.seeds, features
        self._room, self._names_seeds, self._has_negatives = room, names_seeds, has_negatives
        self._tensors, self._schema = tensors_of(graph), sampler.recipe.schema
        self._blocks = dgl_internals.GraphMaker(list(self._schema.nodes), list(self._schema.edges), blocks=True)
        self._pairs = dgl_internals.GraphMaker(graph.ntypes, graph.canonical_etypes, blocks=False)
        self._edge_types = {name: number for number, name in enumerate(graph.canonical_etypes)}

    def prepare(self, sample: Sample) -> tuple[Any, Any]:
        on_host = layers.cut(self._recipe, sample), self._links(sample)
        snapshots, rows = self._features.gather_ahead(functools.partial(_ids, *on_host), self._room(sample))
        return (on_host, snapshots), rows

    def build(self, sample: Sample, kept: Any = None, rows: Any = None) -> Any:
        cuts, links, numbers = layers.cut(self._recipe, sample), self._links(sample), sample.arrays[-1]
        nodes = [list(map(tensor_of, each)) for each in (*[layer.src for layer in cuts], cuts[-1].dst)]
        on_host, snapshots = kept or ((cuts, links), {})
        ahead = {key: (snapshot, rows[key]) for key, snapshot in snapshots.items()}
        lazy = self._features.deliver(nodes[0][0].device, functools.partial(_ids, *on_host), ahead)
        gathered = layers.gathered(self._recipe, sample)
        gathered.update({(_PAIRS, "edges", kind): cut.data for kind, cut in links.items()})

        def frames(at: int, role: Role, lists: Iterable[Any]) -> list[Any]:
            made = []
            for kind, ids in enumerate(lists):
                own = gathered.get((at, role, kind), {})
                data = lazy((at, role, kind), ids, own)
                for name, each in own.items():
                    data[name] = tensor_of(each, self._tensors[role][kind][name].dtype)
                made.append(dgl_internals.frame(ids.shape[0], data, ids))
            return made

        output = self._output_nodes(sample, nodes[-1]) if isinstance(self._seeds, NodeSeeds) else None
        blocks = [
            self._blocks.block(
                _cscs(each, numbers),
                frames(at, "inputs", nodes[at]),
                frames(at, "seeds", nodes[at + 1]),
                frames(at, "edges", map(tensor_of, each.edge_ids)),
            )
            for at, each in enumerate(cuts)
        ]
        inputs = nodes[0][0] if len(nodes[0]) == 1 else self._schema.named(nodes[0])
        if output is not None:
            return inputs, output, blocks
        link_ids = [tensor_of(_ids(cuts, links, (_PAIRS, "edges", kind))) for kind in self._edge_types.values()]
        pair_frames = frames(_PAIRS, "seeds", nodes[-1]), frames(_PAIRS, "edges", link_ids)
        return inputs, *self._pair_graphs(links, nodes[-1], *pair_frames), blocks

    def _pair_graphs(
        self, links: Mapping[int, LinkCut], seeds: list[Any], nodes: list[Any], edges: list[Any]
    ) -> list[Any]:
        """That of the links, with these frames, and any of the negatives."""
        parts = [
            list(map(tensor_of, links[kind].parts(triplets=False))) if kind in links else [seeds[0][:0]] * 4
            for kind in self._edge_types.values()
        ]
        graphs = [self._pairs.graph([each[::2] for each in parts], nodes, edges)]
        if self._has_negatives:
            nodes = [dgl_internals.frame(own.shape[0], {}, own) for own in seeds]
            edges = [dgl_internals.frame(each[1].shape[0], {}, None) for each in parts]
            graphs.append(self._pairs.graph([each[1::2] for each in parts], nodes, edges))
        return graphs

    def _output_nodes(self, sample: Sample, last: list[Any]) -> Any:
        """They are arrays of their own, so that keeping them does not keep the batch. ``last`` gets them too."""
        assert isinstance(self._seeds, NodeSeeds)
        for kind, own in zip(self._seeds.types, sample.seeds, strict=True):
            last[kind] = tensor_of(own)
        if not self._names_seeds:
            return last[0]
        names = list(self._schema.nodes)
        present = [kind for kind in self._seeds.types if last[kind].shape[0]]
        return {names[kind]: last[kind] for kind in present or self._seeds.types}

    def _links(self, sample: Sample) -> dict[int, LinkCut]:
        if not isinstance(self._seeds, LinkSeeds):
            return {}
        cuts = zip(self._seeds.lists, self._seeds.cut(sample.seeds), strict=True)
        return {self._edge_types[own.name]: cut for own, cut in cuts}


def _ids(cuts: list[Layer], links: Mapping[int, LinkCut], frame: Frame) -> Any:
    """Those of a frame's rows, or None if the batch has no such block."""
    at, role, kind = frame
    if at == _PAIRS and role == "edges":
        return links[kind].ids if kind in links else cuts[-1].dst[0][:0]
    if at >= len(cuts):
        return None
    return (cuts[at].src if role == "inputs" else cuts[at].dst if role == "seeds" else cuts[at].edge_ids)[kind]


def _cscs(layer: Layer, numbers: Any) -> list[tuple[Any, Any, Any]]:
    return [
        (tensor_of(layer.indptr[kind]), tensor_of(indices), tensor_of(numbers[: len(indices)]))
        for kind, indices in enumerate(layer.indices)
    ]
