"""Predict citations: train GraphSAGE to score a link above random ones, and test it on links that it has never seen.

python examples/graphsage/links.py --scale 0.1   # a generated graph, a tenth of ogbn-arxiv's size
"""

import argparse
import warnings

import numpy as np
import torch
from citations import generate
from train import Sage

from stoker.graph import Block, Graph, LinkLoader, Links


def margins(model: Sage, links: Links, blocks: list[Block]) -> torch.Tensor:
    """By how much each link scores above each of its negatives."""
    h = model(blocks, blocks[0].srcdata["feat"])
    return (h[links.src] * h[links.dst]).sum(-1, keepdim=True) - (h[links.negative_src] * h[links.negative_dst]).sum(-1)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=0.1, help="the graph's size, as a share of ogbn-arxiv's")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--fanouts", type=int, nargs="+", default=[10, 10], help="-1 takes every neighbour")
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    args = parse()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    torch.manual_seed(0)
    made = generate(args.scale)
    held_out, known = np.split(np.stack([made["src"], made["dst"]]), [len(made["src"]) // 10], axis=1)
    features = made["node_data"]["feat"]
    graph = Graph.from_edges(*np.concatenate([known, known[::-1]], axis=1), node_data={"feat": features})
    model = Sage([features.shape[1], *[args.hidden] * len(args.fanouts)]).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    options = {"device": args.device, "negatives": 2, "negative_mode": "triplet"}
    # Without `exclude`, the model could learn to find each link among the edges that it is given.
    train = LinkLoader(graph, known, args.fanouts, args.batch_size, shuffle=True, exclude="reverse", **options)
    train.plan()
    for epoch in range(args.epochs):
        total = 0.0
        for _, links, blocks in train:
            loss = -torch.nn.functional.logsigmoid(margins(model, links, blocks)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(train):.3f}")

    test = LinkLoader(graph, held_out, args.fanouts, args.batch_size, **options)
    with torch.no_grad():
        found = torch.cat([margins(model, links, blocks) for _, links, blocks in test])
    print(f"test accuracy {(found > 0).float().mean():.3f}: the share of negatives that score below their link")


if __name__ == "__main__":
    main()
