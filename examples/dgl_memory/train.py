"""Five steps on DGL, written for CUDA: stoker explain --pretend-gpu 16GB train.py graph.bin"""

import argparse

import stoker.dgl  # noqa: F401  (lets DGL 1.1.3 import beside a recent setuptools)

# isort: split
import dgl
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("graph", help="a file that make_graph.py wrote")
parser.add_argument("--batches", type=int, default=12)
parser.add_argument("--lazy", action="store_true", help="leave out step 3")
parser.add_argument("--leak", action="store_true", help="add up the losses as tensors")
args = parser.parse_args()
torch.manual_seed(0)

graph = dgl.load_graphs(args.graph)[0][0]  # 1
graph = graph.to("cuda")  # 2
if not args.lazy:
    features = graph.ndata["feat"]  # 3
seeds = torch.randperm(graph.num_nodes())[: 32 * args.batches].to("cuda")  # 4

layers = torch.nn.ModuleList(dgl.nn.SAGEConv(*sizes, "mean") for sizes in [(128, 64), (64, 64), (64, 40)]).cuda()
optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
sampler = dgl.dataloading.MultiLayerFullNeighborSampler(3)
total = 0
for _, _, blocks in dgl.dataloading.DataLoader(graph, seeds, sampler, batch_size=32):  # 5
    hidden = blocks[0].srcdata["feat"]
    hidden = layers[0](blocks[0], hidden).relu()
    hidden = layers[1](blocks[1], hidden).relu()
    loss = torch.nn.functional.cross_entropy(layers[2](blocks[2], hidden), blocks[2].dstdata["label"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss if args.leak else loss.item()
print(f"mean loss {total / args.batches:.3f}")
