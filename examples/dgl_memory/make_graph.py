"""Write a synthetic citation graph, by default of ogbn-arxiv's size: python make_graph.py graph.bin"""

import argparse

import stoker.dgl  # noqa: F401  (lets DGL 1.1.3 import beside a recent setuptools)

# isort: split
import dgl
import numpy as np
import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("--nodes", type=int, default=169_343)
args = parser.parse_args()

random = np.random.default_rng(0)
nodes, edges = args.nodes, args.nodes * 7
fame = random.permutation(np.arange(1, nodes + 1) ** -0.7)  # A few papers get most of the citations.
citing, cited = random.integers(nodes, size=edges), random.choice(nodes, edges, p=fame / fame.sum())

graph = dgl.to_bidirected(dgl.graph((citing, cited), num_nodes=nodes))
graph.ndata["feat"] = torch.from_numpy(random.standard_normal((nodes, 128), np.float32))
graph.ndata["label"] = torch.from_numpy(random.integers(40, size=nodes))
dgl.save_graphs(args.path, [graph])
print(f"{args.path}: {graph.num_nodes():,} nodes, {graph.num_edges():,} edges")
