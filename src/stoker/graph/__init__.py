"""Graph mini-batches: neighbour sampling whose memory can be predicted and bounded."""

from stoker.errors import require

require("numba", "graph")

from stoker.graph.block import Block, HeteroBlock  # noqa: E402
from stoker.graph.graph import Graph  # noqa: E402
from stoker.graph.inference import layerwise  # noqa: E402
from stoker.graph.link_loader import LinkLoader, Links  # noqa: E402
from stoker.graph.loader import NeighborLoader  # noqa: E402
from stoker.graph.plan import Plan  # noqa: E402

__all__ = ["Block", "Graph", "HeteroBlock", "LinkLoader", "Links", "NeighborLoader", "Plan", "layerwise"]
