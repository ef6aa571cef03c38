"""Train GraphSAGE on sampled neighbours, then score every node with all of its neighbours, a layer at a time.

python examples/graphsage/train.py                       # a generated graph of ogbn-arxiv's size
python examples/graphsage/train.py --ogb dataset/arxiv   # the real one, as downloaded
"""

import argparse
import functools
import itertools
import warnings

import numpy as np
import torch
from citations import generate
from torch import nn

from stoker.graph import Block, Graph, NeighborLoader, layerwise


class Sage(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * before, after) for before, after in itertools.pairwise(widths))

    def layer(self, number: int, block: Block, x: torch.Tensor) -> torch.Tensor:
        degrees = block.indptr.diff().clamp(min=1).unsqueeze(1)
        mean = block.to_torch_sparse() @ x / degrees
        x = self.layers[number](torch.cat([x[: len(block.dst_nodes)], mean], dim=1))
        return x if number == len(self.layers) - 1 else x.relu()

    def forward(self, blocks: list[Block], x: torch.Tensor) -> torch.Tensor:
        for number, block in enumerate(blocks):
            x = self.layer(number, block, x)
        return x


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ogb", metavar="FOLDER", help="a downloaded ogbn-arxiv (default: a generated graph)")
    parser.add_argument("--scale", type=float, default=1.0, help="the generated graph's size, as a share of arxiv's")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--fanouts", type=int, nargs="+", default=[15, 10, 5], help="-1 takes every neighbour")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--max-batch-bytes", metavar="SIZE", help="such as 32MB")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    args = parse()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.manual_seed(0)
    if args.ogb:
        graph = Graph.from_ogb(args.ogb, undirected=True)
    else:
        graph = Graph.from_edges(**generate(args.scale, bidirected=True))
    data, limits = graph.node_data, {"device": args.device, "max_batch_bytes": args.max_batch_bytes}
    widths = [data["feat"].shape[1], *[args.hidden] * (len(args.fanouts) - 1), int(data["label"].max()) + 1]
    model = Sage(widths).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    loader = NeighborLoader(
        graph,
        data["train_mask"],
        args.fanouts,
        args.batch_size,
        shuffle=True,
        features="feat",
        labels="label",
        **limits,
    )
    loader.plan()
    for epoch in range(args.epochs):
        total = 0.0
        for _, _, blocks in loader:
            logits = model(blocks, blocks[0].srcdata["feat"])
            loss = nn.functional.cross_entropy(logits, blocks[-1].dstdata["label"], reduction="sum")
            optimizer.zero_grad()
            (loss / args.batch_size).backward()  # So a seed weighs the same in a batch that was split.
            optimizer.step()
            total += loss.item()  # Adding the tensor itself would keep every batch alive.
        print(f"epoch {epoch}: loss {total / data['train_mask'].sum():.3f}")

    layers = [functools.partial(model.layer, number) for number in range(len(model.layers))]
    correct = layerwise(graph, layers, "feat", **limits).argmax(1) == data["label"]
    print(f"test accuracy {np.mean(correct[data['test_mask']]):.3f}")


if __name__ == "__main__":
    main()
