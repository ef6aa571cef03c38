"""The graphs and batch shapes. The graphs are the examples', with no classes in their edges."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import cached
from examples.graphsage import citations
from examples.hetero_graphsage import academic

SHAPES = {"fanout": ((15, 10, 5), 1024), "full": ((-1, -1, -1), 32)}
LINK_SHAPES = {"links": ((15, 10, 5), 512), "few-links": ((10, 20), 128)}
TYPED_SHAPES = {"typed-nodes": ((10, 10), 1024), "typed-links": ((10, 10), 512)}
WRITES, WRITTEN = ("author", "writes", "paper"), ("paper", "rev_writes", "author")
MAG_SHARE = 0.25
_ALL = SHAPES | LINK_SHAPES | TYPED_SHAPES


@dataclass(frozen=True)
class Workload:
    bidirected: bool
    shape: str
    features: bool = False
    scale: float = 1.0

    @property
    def name(self) -> str:
        if self.shape not in SHAPES:
            return self.shape
        return f"{'bi' * self.bidirected}directed-{self.shape}{'-features' * self.features}"

    @property
    def links(self) -> bool:
        return self.shape.endswith("links")

    @property
    def typed(self) -> bool:
        return self.shape in TYPED_SHAPES

    @property
    def fanouts(self) -> list[int]:
        """In DGL's order."""
        return list(_ALL[self.shape][0])

    @property
    def batch_size(self) -> int:
        return _ALL[self.shape][1]

    @property
    def num_nodes(self) -> int:
        return round(citations.NODES * self.scale)

    def folder(self) -> Path:
        if self.typed:
            return cached(f"typed-graph-{self.scale:g}", self._build_typed)
        return cached(f"graph-2-{self.scale:g}", self._build)

    def _build(self, folder: Path) -> None:
        rng = np.random.default_rng(0)
        labels = rng.integers(citations.CLASSES, size=self.num_nodes)
        np.save(folder / "edges", citations.edges(rng, labels, round(citations.EDGES * self.scale), homophily=0.0))
        np.save(folder / "seeds", rng.permutation(self.num_nodes)[: round(citations.TRAIN_NODES * self.scale)])
        np.save(folder / "y", labels)
        if self.scale <= 1:
            np.save(folder / "x", rng.standard_normal((self.num_nodes, citations.FEATURES), np.float32))

    def _build_typed(self, folder: Path) -> None:
        edges, node_data = academic.generate(MAG_SHARE * self.scale, homophily=0.0)
        np.save(folder / "seeds", np.flatnonzero(node_data["paper"].pop("train_mask")))
        np.savez(folder / "edges", **{" ".join(name): own for name, own in edges.items()})
        np.savez(folder / "data", **{f"{kind} {name}": own[name] for kind, own in node_data.items() for name in own})

    def typed_graph(self) -> tuple[dict, dict]:
        """The edges, with a reverse type for each, and the nodes' data."""
        edges, node_data = {}, {}
        for key, own in np.load(self.folder() / "edges.npz").items():
            src, name, dst = key.split()
            edges[src, name, dst], edges[dst, f"rev_{name}", src] = own, own[::-1].copy()
        for key, own in np.load(self.folder() / "data.npz").items():
            node_data.setdefault(key.split()[0], {})[key.split()[1]] = own
        return edges, node_data

    def edges(self) -> np.ndarray:
        edges = np.load(self.folder() / "edges.npy")
        return np.concatenate([edges, edges[::-1]], axis=1) if self.bidirected else edges

    def seeds(self) -> np.ndarray:
        """Nodes, or edges' ids."""
        if self.links:
            return np.arange(
                round((academic.EDGES[WRITES][0] * MAG_SHARE if self.typed else citations.EDGES) * self.scale)
            )
        return np.load(self.folder() / "seeds.npy")

    def node_data(self) -> dict[str, np.ndarray]:
        return {name: np.load(self.folder() / f"{name}.npy") for name in ("x", "y") if self.features}
