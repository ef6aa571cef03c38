"""The graphs and batch shapes. The graph is the example's, with no classes in its edges."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import cached
from examples.graphsage import citations

SHAPES = {"fanout": ((15, 10, 5), 1024), "full": ((-1, -1, -1), 32)}


@dataclass(frozen=True)
class Workload:
    bidirected: bool
    shape: str
    features: bool = False
    scale: float = 1.0

    @property
    def name(self) -> str:
        return f"{'bi' * self.bidirected}directed-{self.shape}{'-features' * self.features}"

    @property
    def fanouts(self) -> list[int]:
        """In DGL's order."""
        return list(SHAPES[self.shape][0])

    @property
    def batch_size(self) -> int:
        return SHAPES[self.shape][1]

    @property
    def num_nodes(self) -> int:
        return round(citations.NODES * self.scale)

    def folder(self) -> Path:
        return cached(f"graph-2-{self.scale:g}", self._build)

    def _build(self, folder: Path) -> None:
        rng = np.random.default_rng(0)
        labels = rng.integers(citations.CLASSES, size=self.num_nodes)
        np.save(folder / "edges", citations.edges(rng, labels, round(citations.EDGES * self.scale), homophily=0.0))
        np.save(folder / "seeds", rng.permutation(self.num_nodes)[: round(citations.TRAIN_NODES * self.scale)])
        np.save(folder / "y", labels)
        if self.scale <= 1:
            np.save(folder / "x", rng.standard_normal((self.num_nodes, citations.FEATURES), np.float32))

    def edges(self) -> np.ndarray:
        edges = np.load(self.folder() / "edges.npy")
        return np.concatenate([edges, edges[::-1]], axis=1) if self.bidirected else edges

    def seeds(self) -> np.ndarray:
        return np.load(self.folder() / "seeds.npy")

    def node_data(self) -> dict[str, np.ndarray]:
        return {name: np.load(self.folder() / f"{name}.npy") for name in ("x", "y") if self.features}
