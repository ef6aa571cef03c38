"""Full-neighbour inference one layer at a time, so that a batch is one hop and no node is computed twice."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from stoker.graph import arrays
from stoker.graph.arrays import Array
from stoker.graph.block import Block
from stoker.graph.graph import Graph
from stoker.graph.loader import NeighborLoader, checked_graph

Layer = Callable[[Block, Any], Any]


def layerwise(
    graph: Graph,
    layers: Iterable[Layer],
    features: Any,
    batch_size: int = 1024,
    device: Any = None,
    max_batch_bytes: int | str | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Array:
    """Run a model on every node with all of its neighbours, and return the last layer's output as a host array.

    Each layer runs over the whole graph before the next begins, so a batch is only one hop. torch records no gradients
    meanwhile.

    Args:
        graph: A homogeneous :class:`Graph`.
        layers: Functions that are called as ``layer(block, x)``, with a row of ``x`` for each source node of the block.
            Each returns a row for each destination.
        features: The first layer's input: a name in ``graph.node_data``, or an array.
        batch_size: Destinations in each block.
        device: Where blocks and ``x`` are copied, as in :class:`NeighborLoader`.
        max_batch_bytes: As in :class:`NeighborLoader`.
        folder: If given, each layer's output is memory-mapped there, in a file that vanishes with the array.
        **options: Further keywords for :class:`NeighborLoader`, such as ``edge_features`` or ``workers``.
            ``on_error="skip"`` is refused.
    """
    nodes, torch = range(checked_graph(graph).num_nodes), sys.modules.get("torch")
    if not nodes or not (layers := list(layers)):
        raise ValueError("layerwise needs at least one layer, and a graph with at least one node.")
    if graph.node_types:
        raise NotImplementedError("layerwise needs a homogeneous graph. Use a NeighborLoader with fanouts [-1] here.")
    if options.get("on_error") == "skip":
        raise ValueError('layerwise cannot use on_error="skip": the next layer needs a row for every node.')
    fixed = {"shard": None, "drop_last": False, "device": device, "max_batch_bytes": max_batch_bytes}
    name = features if isinstance(features, str) else "x"
    wanted: Any = features if isinstance(features, str) else {name: features}
    for number, layer in enumerate(layers):
        loader = NeighborLoader(graph, nodes, [-1], batch_size, features=wanted, **fixed, **{"labels": (), **options})
        with loader, contextlib.nullcontext() if torch is None else torch.no_grad():
            wanted = {name: _apply(layer, number, loader, name, folder)}
    result: Array = wanted[name]
    return result


def _apply(layer: Layer, number: int, loader: NeighborLoader, name: str, folder: Any) -> Array:
    out = None
    for _, nodes, (block,) in loader:
        rows = arrays.to_host(layer(block, block.srcdata[name]))
        if out is None:
            out = _allocate((loader.graph.num_nodes, *rows.shape[1:]), rows.dtype, folder)
        if rows.shape != (len(nodes), *out.shape[1:]):
            raise ValueError(
                f"Layer {number} returned shape {rows.shape} for a block with {len(nodes)} destinations. "
                "It must return one row for each, as in out[: len(block.dst_nodes)]."
            )
        out[arrays.to_host(nodes)] = rows
    assert out is not None
    return out


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any], folder: Any) -> Array:
    if folder is None:
        return np.empty(shape, dtype)
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=shape)
