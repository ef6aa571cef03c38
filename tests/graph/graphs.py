"""A small graph with everything awkward in it, and plain-Python answers to compare with."""

import functools

import numpy as np

from stoker.graph import Graph

NODES, HUB, ISOLATED = 300, 7, 299


@functools.cache
def edge_list():
    """A hub, self loops, parallel edges, nodes with no in-edges, and one with no edges at all."""
    rng = np.random.default_rng(0)
    src = np.concatenate([rng.integers(NODES - 1, size=1100), [3, 3, HUB, 5, 5, 5]])
    dst = np.concatenate([rng.integers(250, size=950), np.full(150, HUB), [3, 3, HUB, 6, 6, 6]])
    order = rng.permutation(len(src))
    return src[order], dst[order]


def make_graph(width=16):
    src, dst = edge_list()
    rng = np.random.default_rng(1)
    node_data = {"x": rng.standard_normal((NODES, width), np.float32), "y": rng.integers(9, size=NODES)}
    return Graph.from_edges(src, dst, NODES, node_data, {"w": rng.random(len(src))})


def edges_into(node):
    return np.flatnonzero(edge_list()[1] == node).tolist()


def rows_of(block):
    """Each destination's edge ids."""
    return [
        block.edge_ids[start:stop].tolist() for start, stop in zip(block.indptr[:-1], block.indptr[1:], strict=True)
    ]


def check_rules(batch, src=None, dst=None):
    """DGL's rules, and that each edge is the one that its id names."""
    inputs, seeds, blocks = batch
    if src is None:
        src, dst = edge_list()
    assert np.array_equal(inputs, blocks[0].src_nodes)
    assert np.array_equal(seeds, blocks[-1].dst_nodes)
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        count = len(block.dst_nodes)
        assert np.array_equal(block.src_nodes[:count], block.dst_nodes)
        assert following is None or np.array_equal(block.dst_nodes, following.src_nodes)
        assert np.array_equal(block.src_nodes[block.indices], src[block.edge_ids])
        assert np.array_equal(np.repeat(block.dst_nodes, np.diff(block.indptr)), dst[block.edge_ids])
        assert sorted(block.src_nodes[count:]) == sorted(set(src[block.edge_ids]) - set(block.dst_nodes))


def nbytes(batch):
    return sum(block.nbytes for block in batch[2])


def summary(batches):
    return [(seeds.tolist(), [rows_of(block) for block in blocks]) for _, seeds, blocks in batches]
