"""A generated stand-in for ogbn-arxiv: its size and skew, with classes planted in the edges and the features."""

import numpy as np

NODES, EDGES, TRAIN_NODES, FEATURES, CLASSES = 169_343, 1_166_243, 90_941, 128, 40


def generate(scale: float = 1.0, *, bidirected: bool = False, homophily: float = 0.65, seed: int = 0) -> dict:
    """The arguments of ``Graph.from_edges``. ``homophily`` is the share of edges that are kept within a class."""
    rng, nodes = np.random.default_rng(seed), round(NODES * scale)
    labels = rng.integers(CLASSES, size=nodes)
    src, dst = edges(rng, labels, round(EDGES * scale), homophily)
    if bidirected:
        src, dst = np.concatenate([src, dst]), np.concatenate([dst, src])
    # A node's own features say little of its class, so a model does well only by using its neighbours'.
    features = rng.standard_normal((nodes, FEATURES), np.float32)
    features += 0.15 * rng.standard_normal((CLASSES, FEATURES), np.float32)[labels]
    train = rng.permutation(nodes) < round(TRAIN_NODES * scale)
    node_data = {"feat": features, "label": labels, "train_mask": train, "test_mask": ~train}
    return {"src": src, "dst": dst, "num_nodes": nodes, "node_data": node_data}


def edges(rng: np.random.Generator, labels: np.ndarray, count: int, homophily: float) -> tuple[np.ndarray, np.ndarray]:
    """Distinct, with no loops. Papers are cited by a noisy Zipf-like weight, and cite by a log-normal one."""
    nodes, drawn = len(labels), count + count // 4
    ranks = rng.permutation(nodes)
    cited = (ranks + 1.0) ** -0.73 * np.where(ranks < 20, 1.0, rng.gamma(0.65, 1 / 0.65, nodes))
    dst = rng.permutation(np.repeat(np.arange(nodes), rng.multinomial(drawn, cited / cited.sum())))
    by_class = np.argsort(labels, kind="stable")
    cumulative = np.concatenate([[0.0], np.cumsum(rng.lognormal(0.0, 0.8, nodes))])
    bounds = cumulative[np.searchsorted(labels[by_class], np.arange(CLASSES + 1))]
    within = rng.random(drawn) < homophily
    low, high = np.where(within, bounds[labels[dst]], 0.0), np.where(within, bounds[labels[dst] + 1], bounds[-1])
    src = by_class[np.searchsorted(cumulative, rng.uniform(low, high), "right").clip(1, nodes) - 1]
    pairs = np.sort((src * nodes + dst)[src != dst])
    pairs = rng.permutation(pairs[np.diff(pairs, prepend=-1) > 0])[:count]
    return pairs // nodes, pairs % nodes
