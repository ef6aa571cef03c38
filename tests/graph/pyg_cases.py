"""Full-neighbour loaders, and all that their batches say by global id. It imports no stoker.

Run under a Python that has pyg-lib and torch-sparse, it describes the batches of PyG's own loaders:
``python pyg_cases.py GRAPHS RESULT``.
"""

import json
import pickle
import sys
from pathlib import Path

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import coalesce

BUYS, FOLLOWS = ("user", "buys", "item"), ("user", "follows", "user")
FULL = [-1, -1]


def hetero_data(counts, edges, node_data, edge_data):
    data = HeteroData()
    for name, count in counts.items():
        data[name].update({key: torch.tensor(each) for key, each in node_data.get(name, {}).items()}, num_nodes=count)
    for name, pairs in edges.items():
        data[name].update({key: torch.tensor(each) for key, each in edge_data.get(name, {}).items()})
        data[name].edge_index = torch.tensor(pairs, dtype=torch.long).view(2, -1)
    return data


def cases(loaders, *graph):
    typed = hetero_data(*graph)
    plain = Data(x=typed["user"].x, edge_index=typed[FOLLOWS].edge_index, w=typed[FOLLOWS].w)
    # Of several edges between two nodes, a bidirectional subgraph keeps any one.
    one_way = Data(x=plain.x, edge_index=coalesce(plain.edge_index[:, plain.edge_index[0] < plain.edge_index[1]]))
    nodes, links, items = loaders.NeighborLoader, loaders.LinkNeighborLoader, ("item", torch.arange(29, 3, -1))
    some = {name: [-1, 0] if name == BUYS else [0, -1] for name in typed.edge_types}
    pairs, labels = torch.tensor([[39, 2, 2, 7, 0], [29, 1, 1, 4, 4]]), torch.tensor([0, 2, 1, 1, 0])
    exact = {
        "typed nodes": (nodes, typed, [-1] * 3, items, {}),
        "a whole type": (nodes, typed, FULL, "user", {}),
        "a mask": (nodes, typed, FULL, ("user", torch.arange(40) % 3 == 1), {}),
        "a type without edges": (nodes, typed, FULL, ("alone", None), {}),
        "fanouts by type": (nodes, typed, some, items, {}),
        "typed disjoint": (nodes, typed, FULL, items, {"disjoint": True}),
        "typed induced": (nodes, typed, [-1], items, {"subgraph_type": "induced"}),
        "typed bidirectional": (nodes, typed, [-1], items, {"subgraph_type": "bidirectional"}),
        "links": (links, plain, FULL, None, {}),
        "labelled links": (links, plain, FULL, pairs, {"edge_label": labels, "input_id": labels + 7}),
        "disjoint links": (links, plain, FULL, pairs, {"disjoint": True}),
        "induced links": (links, plain, [-1], pairs, {"subgraph_type": "induced"}),
        "bidirectional links": (links, one_way, [-1], pairs, {"subgraph_type": "bidirectional"}),
        "bipartite links": (links, typed, FULL, BUYS, {}),
        "bipartite disjoint links": (
            links,
            typed,
            FULL,
            (("item", "rev_buys", "user"), pairs.flip(0)),
            {"disjoint": True},
        ),
        "links within a type": (links, typed, FULL, (FOLLOWS, None), {}),
        "links of a new type": (links, typed, FULL, (("user", "wants", "item"), pairs), {"edge_label": labels}),
    }
    # All weight on one node makes the negatives the same as PyG's.
    for name, data, given, count in (("plain", plain, pairs, 40), ("bipartite", typed, (BUYS, pairs), 30)):
        weights = {"src_weight": torch.eye(40)[3], "dst_weight": torch.eye(count)[9]}
        for mode, amount, options in (
            ("binary", 1.5, {}),
            ("binary", 1, {"edge_label": labels, "disjoint": True}),
            ("triplet", 1, {}),
            ("triplet", 3, {}),
            ("triplet", 2, {"disjoint": True}),
        ):
            sampling = {"neg_sampling": {"mode": mode, "amount": amount, **weights}, **options}
            exact[f"{name} {mode} {amount}"] = (links, data, FULL, given, sampling)
    return {
        name: kind(data, fanouts, seeds, batch_size=3 if name[-1].isdigit() else 12, **options)
        for name, (kind, data, fanouts, seeds, options) in exact.items()
    }


def described(batch):
    typed, found = isinstance(batch, HeteroData), {}

    def names(kind):
        store = batch[kind] if typed else batch
        return list(zip(store.n_id.tolist(), store.get("batch", store.n_id).tolist(), strict=True))

    for store in batch.stores:
        key, own = store._key, {}
        src, dst = (key[0], key[2]) if isinstance(key, tuple) else (key, key)
        for name, value in store.items():
            if not torch.is_tensor(value):
                own[name] = value
                continue
            rows = value.tolist()
            if name in ("edge_index", "edge_label_index"):
                rows = [(names(src)[a], names(dst)[b]) for a, b in value.T.tolist()]
                rows = (
                    rows
                    if name == "edge_label_index"
                    else sorted(zip(rows, store.get("e_id", value[0] * 0).tolist(), strict=True))
                )
            elif name.endswith("_index"):
                rows = [names(key)[at] for at in value.flatten().tolist()]
            elif name in ("n_id", "x", "y", "batch"):
                rows = sorted(zip(names(key), rows, strict=True))
            elif name in ("e_id", "w"):
                rows = sorted(zip(store.e_id.tolist(), rows, strict=True))
            own[name] = [str(value.dtype), list(value.shape), rows]
        if "batch_size" in store:
            own["seeds"] = store.n_id[: store.batch_size].tolist()
        found[str(key)] = own
    return found


def all_described(loaders, graph):
    made = cases(loaders, *graph).items()
    return json.dumps({name: [len(each), len(each.dataset), *map(described, each)] for name, each in made})


if __name__ == "__main__":
    import torch_geometric.loader

    Path(sys.argv[2]).write_text(all_described(torch_geometric.loader, pickle.loads(Path(sys.argv[1]).read_bytes())))
