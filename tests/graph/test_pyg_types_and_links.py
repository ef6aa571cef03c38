"""``HeteroData`` and ``LinkNeighborLoader``."""

import copy
import itertools
import json
import os
import pickle
import subprocess

import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv
from torch_geometric.sampler import NegativeSampling
from torch_geometric.sampler.base import NumNeighbors

from stoker import pyg
from stoker.graph import Graph, sampler
from stoker.graph import NeighborLoader as BlockLoader
from stoker.pyg import LinkNeighborLoader, NeighborLoader
from tests.graph import pyg_cases
from tests.graph.graphs import BOUGHT, BUYS, COUNTS, FOLLOWS, NODES, contents, fits, is_uniform, typed_data, typed_edges
from tests.graph.test_pyg import pyg_data

PEER = os.environ.get("STOKER_PYG_PYTHON")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def as_lists():
    """Another Python may have another NumPy."""
    node_data, edge_data = (
        {kind: {key: each.tolist() for key, each in own.items()} for kind, own in data.items()} for data in typed_data()
    )
    return COUNTS, {name: own.tolist() for name, own in typed_edges().items()}, node_data, edge_data


def pyg_typed():
    return pyg_cases.hetero_data(*as_lists())


@pytest.mark.skipif(not PEER, reason="needs STOKER_PYG_PYTHON, a Python with pyg-lib and torch-sparse")
@pytest.mark.filterwarnings("ignore:Cannot convert to bidirectional")
def test_full_batches_equal_pygs_in_every_field(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "_FIRST_ROOM", 1)
    (tmp_path / "graph").write_bytes(pickle.dumps(as_lists()))
    subprocess.run([PEER, pyg_cases.__file__, tmp_path / "graph", tmp_path / "theirs"], check=True)
    ours, theirs = json.loads(pyg_cases.all_described(pyg, as_lists())), json.loads((tmp_path / "theirs").read_text())
    assert list(ours) == list(theirs)
    for name in theirs:
        assert ours[name] == theirs[name], name


@pytest.mark.parametrize("form", ["edge_index", "adj_t", "native"])
def test_a_typed_model_gives_its_full_graph_output(form):
    torch.manual_seed(0)
    data = pyg_typed().node_type_subgraph(["user", "item"])
    model = HeteroConv({name: SAGEConv((-1, -1), 3) for name in data.edge_types})
    if form == "adj_t":
        data = T.ToSparseTensor(None, layout=torch.sparse_csr)(data)

    def run(batch):
        return model(batch.x_dict, batch.collect("adj_t" if form == "adj_t" else "edge_index"))["user"]

    batches = NeighborLoader(data, [-1], "user", batch_size=15, shuffle=True)
    if form == "native":
        batches = (block.to_pyg() for *_, (block,) in BlockLoader(Graph.from_pyg(data), {"user": range(40)}, [-1], 15))
    expected = run(data)
    for batch in batches:
        count = batch["user"].batch_size
        torch.testing.assert_close(run(batch)[:count], expected[batch["user"].n_id[:count]])


def test_fanouts_by_type_come_in_each_of_pygs_forms():
    data = pyg_typed()
    whole = {name: [3, 0] if name == BUYS else [1, 1] for name in data.edge_types}
    forms = (whole, {"__".join(name): own for name, own in whole.items()}, NumNeighbors({BUYS: [3, 0]}, [1, 1]))
    first, *others = (list(NeighborLoader(data, each, "item", batch_size=30, seed=0)) for each in forms)
    assert contents(others) == [contents(first)] * 2
    assert first[0][BUYS].num_sampled_edges == [data[BUYS].edge_index[1].bincount().clamp(max=3).sum(), 0]


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}, {"replace": True}])
def test_no_excluded_edge_appears_in_any_kind_of_subgraph(options):
    def pairs(batch, name, field):
        ends = zip(name[::2], batch[name][field], strict=True)
        return set(zip(*(batch[kind].n_id[ids].tolist() for kind, ids in ends), strict=True))

    arguments = {"batch_size": 20, "seed": 0, **options}
    plain, without = (
        LinkNeighborLoader(pyg_typed(), [9], BUYS, exclude=each, **arguments) for each in (None, "reverse")
    )
    for whole, batch in zip(plain, without, strict=True):
        links = pairs(batch, BUYS, "edge_label_index")
        for name, gone in ((BUYS, links), (BOUGHT, {pair[::-1] for pair in links}), (FOLLOWS, set())):
            assert pairs(batch, name, "edge_index") == pairs(whole, name, "edge_index") - gone
            assert not gone or gone & pairs(whole, name, "edge_index")


def test_negatives_are_uniform_or_follow_their_weights():
    def drawn(**options):
        given = (("tag", "suits", "alone"), torch.zeros(2, 1, dtype=torch.long))  # One link, drawn many times.
        (batch,) = LinkNeighborLoader(pyg_typed(), [0], given, sampler=[0] * 2000, batch_size=2000, seed=0, **options)
        src, dst = batch[given[0]].edge_label_index[:, batch[given[0]].edge_label == 0]
        return list(zip(batch["tag"].n_id[src].tolist(), batch["alone"].n_id[dst].tolist(), strict=True))

    assert is_uniform(drawn(neg_sampling_ratio=2.0), itertools.product(range(5), range(3)))
    weighted = drawn(neg_sampling=NegativeSampling("binary", 2, dst_weight=torch.tensor([3.0, 0, 1])))
    assert fits([dst for _, dst in weighted], {0: 0.75, 2: 0.25})


def test_the_result_of_a_random_link_split_goes_in_as_it_is():
    split = T.RandomLinkSplit(edge_types=BUYS, rev_edge_types=BOUGHT, disjoint_train_ratio=0.3)
    own = (data := split(pyg_typed())[0])[BUYS]
    for batch in LinkNeighborLoader(
        data, [2, 2], (BUYS, own.edge_label_index), own.edge_label, batch_size=9, shuffle=True
    ):
        ids, (src, dst) = batch[BUYS].input_id, batch[BUYS].edge_label_index
        assert torch.equal(
            torch.stack([batch["user"].n_id[src], batch["item"].n_id[dst]]), own.edge_label_index[:, ids]
        )
        assert torch.equal(batch[BUYS].edge_label, own.edge_label[ids])


def test_a_hook_gets_pygs_sampler_output_and_may_change_it():
    def hook(out):
        input_id, edge_label_index, edge_label, time = out.metadata
        out.metadata = (input_id, edge_label_index, 1 - edge_label, time)
        del out.row[FOLLOWS], out.col[FOLLOWS], out.edge[FOLLOWS]
        return out

    batch = next(iter(LinkNeighborLoader(pyg_typed(), [3], BUYS, neg_sampling="binary", transform_sampler_output=hook)))
    assert batch[BUYS].edge_label.tolist() == [0, 1] and batch[FOLLOWS].num_edges == len(batch[FOLLOWS].w) == 0


def test_the_attributes_that_pygs_examples_use_exist():
    data, mask = pyg_data(), torch.arange(NODES) % 3 == 0
    loader = NeighborLoader(copy.copy(data), [-1], batch_size=100, num_workers=2, persistent_workers=True)
    del loader.data.x, loader.data.y
    loader.data.num_nodes, loader.data.n_id = NODES, torch.arange(NODES)
    with loader.enable_cpu_affinity():
        assert [batch.n_id[: batch.batch_size].tolist() for batch in loader if "x" not in batch][2][-1] == NODES - 1
    assert (loader.dataset, loader.batch_size, loader.num_workers, loader.prefetch_factor) == (
        range(NODES),
        100,
        2,
        None,
    )
    assert len(loader.node_sampler.num_neighbors) == 1
    loader.input_nodes = mask
    assert len(loader.dataset) == len(loader.input_data.node) == 100 and loader([2, 1]).n_id[:2].tolist() == [6, 3]
    links = LinkNeighborLoader(data, [2], neg_sampling_ratio=0.5)
    assert links.neg_sampling.is_binary() and len(links.dataset) == len(links.input_data.row) == data.num_edges


def test_types_that_were_only_looked_up_do_no_harm_and_short_names_will_do():
    data = pyg_typed()
    assert not data["genre"]
    loaders = [
        LinkNeighborLoader(data, [2], name, seed=0, batch_size=142) for name in (BUYS, ("user", "item"), ("buys", None))
    ]
    assert not data["studio"] and not data["user", "likes", "tag"]
    first, *others = map(contents, loaders)
    assert others == [first] * 2
    data["studio"].num_nodes = 2
    with pytest.raises(ValueError, match="types have changed"):
        iter(loaders[0])


def without_counts():
    return HeteroData({BUYS: {"edge_index": torch.zeros(2, 1, dtype=torch.long)}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_label_time": torch.zeros(142), "time_attr": "y"}, "temporal sampling"),
        ({"edge_label_index": None}, "must be an edge type"),
        ({"edge_label_index": ("user", "sells", "item")}, "edge type .*sells"),
        ({"edge_label_index": (BUYS, torch.tensor([[0], [30]]))}, "30, which is no 'item' node"),
        ({"edge_label": torch.zeros(3)}, "there are 142 links"),
        ({"edge_label": torch.zeros(142), "neg_sampling": "triplet"}, "cannot be combined with triplets"),
        ({"neg_sampling": {"mode": "binary", "dst_weight": torch.ones(40)}}, "each of the 30 'item' nodes"),
        ({"neg_sampling": {"mode": "binary", "src_weight": torch.zeros(40)}}, "0 everywhere"),
        ({"num_neighbors": {BUYS: [2]}}, "no fanout for"),
        ({"exclude": "self", "subgraph_type": "bidirectional"}, 'exclude="reverse"'),
        ({"data": pyg_data()}, "a Data has no edge types"),
        ({"data": without_counts()}, "how many 'user' nodes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        LinkNeighborLoader(**{"data": pyg_typed(), "num_neighbors": [2], "edge_label_index": BUYS, **change})
