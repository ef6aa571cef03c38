"""Classify papers with a heterogeneous GraphSAGE. It is an ordinary PyG script, but for the loader's import.

python examples/hetero_graphsage/train.py --scale 0.1   # a generated graph, a tenth of ogbn-mag's size
"""

import argparse

import torch
from academic import CLASSES, generate
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.transforms import ToUndirected

from stoker.pyg import NeighborLoader


class Sage(torch.nn.Module):
    def __init__(self, edge_types: list, hidden: int, layers: int, classes: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            HeteroConv({name: SAGEConv((-1, -1), hidden) for name in edge_types}) for _ in range(layers)
        )
        self.head = torch.nn.Linear(hidden, classes)

    def forward(self, batch: HeteroData) -> torch.Tensor:
        x = batch.x_dict
        for layer in self.layers:
            x = {name: each.relu() for name, each in layer(x, batch.edge_index_dict).items()}
        return self.head(x["paper"][: batch["paper"].batch_size])


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=0.1, help="the graph's size, as a share of ogbn-mag's")
    parser.add_argument("--classes", type=int, default=CLASSES)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--fanouts", type=int, nargs="+", default=[10, 10], help="for each edge type")
    parser.add_argument("--hidden", type=int, default=64)
    parser.add_argument("--max-batch-bytes", metavar="SIZE", help="such as 32MB")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def main() -> None:
    args = parse()
    torch.manual_seed(0)
    (edges, node_data), data = generate(args.scale, classes=args.classes), HeteroData()
    for name, arrays in node_data.items():
        data[name].update({key: torch.from_numpy(each) for key, each in arrays.items()})
    for name, pairs in edges.items():
        data[name].edge_index = torch.from_numpy(pairs)
    data = ToUndirected()(data)

    options = {"batch_size": args.batch_size, "device": args.device, "max_batch_bytes": args.max_batch_bytes}
    train = NeighborLoader(data, args.fanouts, ("paper", data["paper"].train_mask), shuffle=True, **options)
    test = NeighborLoader(data, args.fanouts, ("paper", ~data["paper"].train_mask), **options)
    train.plan()
    model = Sage(data.edge_types, args.hidden, len(args.fanouts), args.classes).to(args.device)
    model(train([0]))  # The layers take their widths from their first input.
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    for epoch in range(args.epochs):
        total = 0.0
        for batch in train:
            logits = model(batch)
            loss = torch.nn.functional.cross_entropy(logits, batch["paper"].y[: len(logits)], reduction="sum")
            optimizer.zero_grad()
            (loss / args.batch_size).backward()  # So a paper weighs the same in a batch that was split.
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(train.dataset):.3f}")

    with torch.no_grad():
        correct = sum(
            (model(each).argmax(1) == each["paper"].y[: each["paper"].batch_size]).sum().item() for each in test
        )
    print(f"test accuracy {correct / len(test.dataset):.3f}")


if __name__ == "__main__":
    main()
