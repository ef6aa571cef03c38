"""A small graph with everything awkward in it, and plain-Python answers to compare with."""

import dataclasses
import functools
from collections import Counter

import numpy as np
from scipy import stats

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


COUNTS = {"user": 40, "item": 30, "tag": 5, "nobody": 0, "alone": 3}
BUYS, BOUGHT, FOLLOWS = ("user", "buys", "item"), ("item", "rev_buys", "user"), ("user", "follows", "user")
TAGS, UNUSED, FROM_NOBODY = ("tag", "tags", "item"), ("item", "unused", "tag"), ("nobody", "likes", "item")


@functools.cache
def typed_edges():
    """A bipartite type and its reverse, one whose edge ``e`` has the reverse ``e ^ 1``, and types with no edges."""
    rng = np.random.default_rng(2)
    buys = np.c_[rng.integers([[38], [28]], size=(2, 140)), [[1, 1], [2, 2]]]  # The last two are parallel.
    follows = rng.integers(36, size=(45, 2))
    tags, none = rng.integers([[5], [30]], size=(2, 25)), np.empty((2, 0), np.int64)
    follows = np.stack([follows.reshape(-1), follows[:, ::-1].reshape(-1)])
    return {BUYS: buys, BOUGHT: buys[::-1].copy(), FOLLOWS: follows, TAGS: tags, UNUSED: none, FROM_NOBODY: none}


def typed_data():
    rng = np.random.default_rng(3)
    node_data = {
        name: {"x": rng.random((COUNTS[name], width), np.float32)} for name, width in (("user", 4), ("item", 6))
    }
    node_data["item"]["y"] = rng.integers(9, size=COUNTS["item"])
    return node_data, {name: {"w": rng.random(typed_edges()[name].shape[1])} for name in (BUYS, FOLLOWS)}


def typed_graph():
    return Graph.from_edge_types(typed_edges(), COUNTS, *typed_data())


def contents(value):
    """A form of a batch that == compares."""
    if hasattr(value, "tolist"):
        return (type(value), tuple(value.shape), value.tolist())
    if hasattr(value, "canonical_etypes"):
        edges = [value.edges(etype=name) for name in value.canonical_etypes]
        return contents([edges, *(dict(each) for each in (*value._node_frames, *value._edge_frames))])
    if dataclasses.is_dataclass(value):
        return contents([getattr(value, each.name) for each in dataclasses.fields(value)])
    if hasattr(value, "to_dict") or isinstance(value, dict):
        items = (value if isinstance(value, dict) else value.to_dict()).items()
        return [(name, contents(each)) for name, each in sorted(items, key=lambda item: str(item[0]))]
    return list(map(contents, value)) if hasattr(value, "__iter__") and not isinstance(value, str) else value


def fits(outcomes, chances):
    seen = Counter(outcomes)
    assert set(seen) <= set(chances)
    expected = np.array(list(chances.values())) * len(outcomes)
    return stats.chisquare([seen[each] for each in chances], expected).pvalue > 0.001


def is_uniform(outcomes, possible):
    possible = list(possible)
    return fits(outcomes, dict.fromkeys(possible, 1 / len(possible)))


def check_typed_rules(blocks, edges=None):
    """As ``check_rules``, for each type."""
    edges = edges or typed_edges()
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        assert list(block.edges) == list(edges) and list(block.src_nodes) == list(COUNTS)
        assert following is None or contents(block.dst_nodes) == contents(following.src_nodes)
        reached = {name: set() for name in COUNTS}
        for name, own in block.edges.items():
            src, dst = edges[name][:, own.edge_ids]
            assert np.array_equal(block.src_nodes[name[0]][own.indices], src)
            assert np.array_equal(np.repeat(block.dst_nodes[name[2]], np.diff(own.indptr)), dst)
            reached[name[0]].update(src.tolist())
        for name, dst in block.dst_nodes.items():
            assert np.array_equal(block.src_nodes[name][: len(dst)], dst)
            assert sorted(block.src_nodes[name][len(dst) :]) == sorted(reached[name] - set(dst))
