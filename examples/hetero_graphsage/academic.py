"""A generated stand-in for ogbn-mag: its types, sizes and skew, with classes planted in the edges and the features."""

import numpy as np

NODES = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field_of_study": 59_965}
EDGES = {
    ("author", "affiliated_with", "institution"): (1_043_998, 0.0, 0.8),
    ("author", "writes", "paper"): (7_145_660, 0.45, 0.3),
    ("paper", "cites", "paper"): (5_416_271, 0.2, 0.6),
    ("paper", "has_topic", "field_of_study"): (7_505_078, 0.0, 0.9),
}
"""How many there are, and the exponents of the Zipf-like weights of their sources and their destinations."""
TRAIN_SHARE, FEATURES, CLASSES = 0.855, 128, 349


def generate(scale: float = 1.0, *, classes: int = CLASSES, homophily: float = 0.7, seed: int = 0) -> tuple[dict, dict]:
    """Each edge type's ``(2, edges)`` array, and each node type's data. Only papers have labels."""
    rng = np.random.default_rng(seed)
    counts = {name: max(classes, round(count * scale)) for name, count in NODES.items()}
    edges = {}
    for name, (count, *exponents) in EDGES.items():
        src, dst = (
            _skewed(rng, counts[end], round(count * scale), power)
            for end, power in zip(name[::2], exponents, strict=True)
        )
        # A node's class is its id modulo the classes, so this moves a source to a node of its destination's class.
        alike = (src - src % classes + dst % classes) % (counts[name[0]] // classes * classes)
        edges[name] = np.stack([np.where(rng.random(len(src)) < homophily, alike, src), dst])
    # A node's own features say little of its class, so a model does well only by using its neighbours'.
    centres, node_data = 0.1 * rng.standard_normal((classes, FEATURES), np.float32), {}
    for name, count in counts.items():
        node_data[name] = {
            "x": rng.standard_normal((count, FEATURES), np.float32) + centres[np.arange(count) % classes]
        }
    node_data["paper"].update(
        y=np.arange(counts["paper"]) % classes, train_mask=rng.random(counts["paper"]) < TRAIN_SHARE
    )
    return edges, node_data


def _skewed(rng: np.random.Generator, nodes: int, count: int, exponent: float) -> np.ndarray:
    weights = (rng.permutation(nodes) + 1.0) ** -exponent
    return rng.permutation(np.repeat(np.arange(nodes), rng.multinomial(count, weights / weights.sum())))
