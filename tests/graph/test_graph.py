import gzip
import json
import mmap
import re

import numpy as np
import pytest
import scipy.sparse
import torch

import stoker
from stoker.graph import Graph, NeighborLoader, store
from tests.graph.graphs import NODES, edge_list, edges_into, make_graph


def edges_of(graph):
    """``(src, dst)`` for each edge id."""
    pairs = np.empty((graph.num_edges, 2), int)
    pairs[graph.edge_ids] = np.c_[graph.indices, np.repeat(np.arange(graph.num_nodes), np.diff(graph.indptr))]
    return pairs.tolist()


def test_edges_become_read_only_int32_csc_that_remembers_their_ids():
    graph = make_graph()
    assert edges_of(graph) == np.c_[edge_list()].tolist()
    assert graph.edge_ids[graph.indptr[6] : graph.indptr[7]].tolist() == edges_into(6)
    for array in (graph.indptr, graph.indices, graph.edge_ids):
        assert array.dtype == np.int32 and not array.flags.writeable


def test_the_node_count_comes_from_the_data_or_the_largest_id():
    features = torch.zeros(9, 2)
    graph = Graph.from_edges(torch.tensor([0]), [4], node_data={"x": features})
    assert np.shares_memory(graph.node_data["x"], features.numpy())
    assert (graph.num_nodes, Graph.from_edges([0], [4]).num_nodes, Graph.from_edges([], []).num_nodes) == (9, 5, 0)
    ((inputs, _, (block,)),) = NeighborLoader(Graph.from_edges([], [], 3), [2], [5], replace=True)
    assert (inputs.tolist(), block.indptr.tolist()) == ([2], [0, 0])


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (([0, -1], [1, 1]), "src holds -1"),
        (([0], [5], 5), "dst holds 5"),
        (([0], [2**32], 5), "dst holds 4294967296"),
        (([0.5], [1]), "src must be integers, but holds 0.5"),
        (([True], [1]), "holds True"),
        (([0, 1], [1]), "src has 2 ids and dst 1"),
        (([0], [1], -1), "num_nodes"),
        (([0], [10**15]), "number them from 0"),
        (([0], [1], 2, {"x": np.zeros(3)}), r"node_data\['x'\] has shape \(3,\)"),
        (([0], [1], 2, None, {"w": 1.0}), r"edge_data\['w'\] has shape \(\)"),
        (([0], [1], 2, {"x": [{}, {}]}), "Python objects"),
        (([0], [1], 2, np.zeros(2)), "must map names to arrays"),
    ],
)
def test_bad_edges_and_data_are_refused_by_name(arguments, named):
    with pytest.raises((TypeError, ValueError), match=named):
        Graph.from_edges(*arguments)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array])
def test_a_matrix_entry_is_an_edge_from_its_row_to_its_column(kind):
    graph = Graph.from_scipy(kind(np.array([[0, 2, 0], [0, 0, 0], [3, 0, 0]])))
    assert sorted(zip(edges_of(graph), graph.edge_data["weight"], strict=True)) == [([0, 1], 2), ([2, 0], 3)]
    with pytest.raises(ValueError, match="square"):
        Graph.from_scipy(kind((2, 3)))


def is_mapped(array):
    return isinstance(array, mmap.mmap) or (isinstance(array, np.ndarray) and is_mapped(array.base))


def test_a_saved_graph_loads_memory_mapped_and_can_be_saved_over_itself(tmp_path):
    graph = make_graph()
    graph.node_data["../odd name"] = torch.arange(NODES).bfloat16()
    graph.save(tmp_path / "new" / "graph")
    (notes := tmp_path / "new" / "graph" / "notes.npy").write_text("mine")
    loaded = Graph.load(notes.parent)
    loaded.save(notes.parent)
    assert len(list(notes.parent.iterdir())) == 9 and notes.read_text() == "mine"
    for each in (loaded, Graph.load(str(notes.parent))):
        assert edges_of(each) == edges_of(graph)
        assert np.array_equal(each.node_data["x"], graph.node_data["x"])
        assert np.array_equal(each.edge_data["w"], graph.edge_data["w"])
        assert all(map(is_mapped, (each.indptr, each.indices, each.edge_ids, *each.node_data.values())))
        ((_, _, (block,)),) = NeighborLoader(each, [5], [1], device="cpu")
        assert torch.equal(block.dstdata["../odd name"], torch.tensor([5.0], dtype=torch.bfloat16))
    Graph.from_edges([], []).save(tmp_path / "empty")
    assert Graph.load(tmp_path / "empty").num_edges == 0


def test_a_failed_save_leaves_the_old_graph(tmp_path, monkeypatch):
    make_graph().save(tmp_path)
    before, write = sorted(tmp_path.iterdir()), store._write
    monkeypatch.setattr(store, "_write", lambda path, content: write(path, content) or path.suffix == ".npy" or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Graph.from_edges([0], [1]).save(tmp_path)
    assert sorted(tmp_path.iterdir()) == before and Graph.load(tmp_path).num_nodes == NODES


def saved_file(folder, group, name):
    make_graph().save(folder)
    return folder / json.loads((folder / store.MANIFEST).read_text())[group][name]["file"]


def test_a_later_format_a_cut_file_and_a_wrong_folder_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"Graph\.save"):
        Graph.load(tmp_path)
    path = saved_file(tmp_path, "node_data", "x")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"damaged: {path.name}"):
        Graph.load(tmp_path)
    (tmp_path / store.MANIFEST).write_text('{"stoker_graph": 3}')
    for use in (Graph.load, make_graph().save):
        with pytest.raises(stoker.StokerError, match="format version 3"):
            use(tmp_path)
    (tmp_path / store.MANIFEST).write_text("[")
    with pytest.raises(ValueError, match="damaged"):
        Graph.load(tmp_path)


@pytest.mark.parametrize("change", [(b"16)", b"14)"), (b"<f4", b"<i4"), (b"}", b"("), (b"\x93NUM", b"PK\x03\x04")])
def test_a_damaged_header_is_refused(tmp_path, change):
    path = saved_file(tmp_path, "node_data", "x")
    path.write_bytes(path.read_bytes().replace(*change, 1))
    with pytest.raises(ValueError, match=f"damaged: {path.name}"):
        Graph.load(tmp_path)


def test_a_load_that_a_save_overtakes_finds_the_new_graph(tmp_path, monkeypatch):
    def overtaken(folder, entry):
        monkeypatch.undo()
        Graph.from_edges([0], [1]).save(tmp_path)
        return store._map(folder, entry)

    make_graph().save(tmp_path)
    monkeypatch.setattr(store, "_map", overtaken)
    assert Graph.load(tmp_path).num_nodes == 2


@pytest.mark.parametrize("value", [-1, 2**31 - 1])
@pytest.mark.parametrize("name", ["indptr", "indices", "edge_ids"])
def test_an_id_damaged_on_disk_is_an_error_and_no_crash(tmp_path, name, value):
    np.load(saved_file(tmp_path, "structure", name), mmap_mode="r+")[20] = value
    for options in ({}, {"edge_dir": "out"}, {"weights": "w"}, {"max_batch_bytes": 30_000}):
        with pytest.raises(ValueError, match="damaged"):
            list(NeighborLoader(Graph.load(tmp_path), range(NODES), [-1], 200, edge_features="w", **options))


TABLES = {
    "raw/edge": "0,1\n2,1\n",
    "raw/num-node-list": "4\n",
    "raw/num-edge-list": "2\n",
    "raw/node-feat": "0.5,1\n-1,2e-1\n2,3\n4,5\n",
    "raw/node-label": "1\n0\n1\n2\n",
    "raw/node_year": "2001\n2002\n2003\n2004\n",
    "raw/edge-feat": "0.25\n0.75\n",
    "split/time/train": "3\n0\n",
    "split/time/test": "1\n",
}


def write_ogb(folder, tables=TABLES, encode=lambda text: gzip.compress(text.encode()), suffix=".csv.gz"):
    for name, text in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}{suffix}").write_bytes(encode(text))
    return folder


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"encode": str.encode, "suffix": ".CSV"},
        {"encode": lambda text: gzip.compress(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))},
        {"encode": lambda text: f"a;b\n{text.replace(',', ';')};\n".encode("utf-16"), "suffix": ".csv"},
        {"encode": lambda text: f'Größe of 2024\n# Nodes: 4\n"from\n1","to 2"\n{text}'.encode("cp1252")},
        {"encode": lambda text: text.replace(",", "   ").encode("utf-16-be")},
        {"encode": lambda text: text.replace(",", "\t").strip().encode()},
        {"encode": lambda text: re.sub(r"[^,\n]+", lambda cell: f"{float(cell[0]):.18e}", text).encode()},
    ],
)
def test_an_ogb_folder_is_read_however_its_tables_were_saved(tmp_path, form):
    for folder in (write_ogb(tmp_path, **form), tmp_path / "raw"):
        graph = Graph.from_ogb(folder)
        assert (graph.num_nodes, edges_of(graph)) == (4, [[0, 1], [2, 1]])
        np.testing.assert_array_equal(
            graph.node_data.pop("feat"), np.float32([[0.5, 1], [-1, 0.2], [2, 3], [4, 5]]), strict=True
        )
        assert graph.node_data["label"].dtype == np.int64
        assert {name: each.tolist() for name, each in graph.node_data.items()} == {
            "label": [1, 0, 1, 2],
            "year": [2001, 2002, 2003, 2004],
            "train_mask": [True, False, False, True],
            "test_mask": [False, True, False, False],
        }


def test_ogbs_undirected_datasets_get_their_reverse_edges(tmp_path):
    graph = Graph.from_ogb(write_ogb(tmp_path / "ogbn_products"))
    assert edges_of(graph) == [[0, 1], [1, 0], [2, 1], [1, 2]]
    assert graph.edge_data["feat"].tolist() == [[0.25], [0.25], [0.75], [0.75]]
    assert Graph.from_ogb(tmp_path / "ogbn_products", undirected=False).num_edges == 2


def test_ogbs_whole_numbers_are_not_rounded(tmp_path):
    tables = {**TABLES, "raw/node_id": f"{2**53 + 1}\n" * 4, "raw/node-label": f"{2**24 + 1}\nnan\n1\n2\n"}
    data = Graph.from_ogb(write_ogb(tmp_path, tables)).node_data
    assert (data["id"][0].item(), data["label"][0].item()) == (2**53 + 1, 2**24 + 1)


def test_ogbs_binary_form_is_read(tmp_path):
    sizes = {"num_nodes_list": [3], "num_edges_list": [2]}
    np.savez(tmp_path / "data.npz", edge_index=[[0, 2], [1, 1]], node_feat=np.eye(3), **sizes)
    np.savez(tmp_path / "node-label.npz", node_label=[[1.0], [np.nan], [0.0]])
    graph = Graph.from_ogb(tmp_path)
    assert edges_of(graph) == [[0, 1], [2, 1]]
    assert {name: each.shape for name, each in graph.node_data.items()} == {"feat": (3, 3), "label": (3,)}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"raw/edge": "0,1\n"}, "should have 2 edges, but has 1"),
        ({"raw/edge": "0,1\n2,x\n"}, r"edge.csv.gz is not a table.*'x'"),
        ({"raw/edge": "a,b\n\n0,1\n# c\n2,1.5\n"}, "edge.csv.gz holds 1.5 on line 5"),
        ({"raw/edge": "a,b\n\n0,1\n2\n2,1\n"}, "line 4, the number of columns"),
        ({"raw/edge": "0,1\n" * 70_000 + "2,x\n" + "0,1\n" * 9}, "line 70001, .*'x'"),
        ({"raw/edge": "n/a,1\n0,1\n2,1\n"}, "line 1, 'n/a,1'"),
        ({"raw/edge": "a,b\nx,1\n0,1\n2,1\n"}, "line 2, 'x,1'"),
        ({"raw/edge": ",1\n0,1\n2,1\n"}, "line 1, ',1'"),
        ({"raw/edge": "x 1\n0   1\n2   1\n"}, "line 1, 'x 1'"),
        ({"raw/edge": "0,1\n#N/A,1\n2,1\n"}, "line 2, .*N/A"),
        ({"split/time/test": "NA\n1\n"}, "line 1, 'NA'"),
        ({"split/time/test": "-\n1\n"}, "line 1, '-'"),
        ({"split/time/test": "a\nb\n"}, "line 2, 'b'"),
        ({"split/time/test": ",id\n0,2\n"}, "index=False"),
        ({"raw/edge": "inf,1\n2,1\n"}, "edge.csv.gz holds inf"),
        ({"raw/edge": "0,1\n2,9\n"}, "dst holds 9"),
        ({"raw/num-node-list": "2\n2\n"}, "holds 2 graphs"),
        ({"raw/node-label": "1\n"}, "one row for each of the 4 nodes"),
        ({"split/time/test": "4\n"}, "test.csv.gz holds 4"),
        ({"raw/triplet-type-list": "a,b,c\n"}, "heterogeneous"),
    ],
)
def test_a_broken_ogb_folder_is_refused(tmp_path, change, named):
    with pytest.raises(FileNotFoundError, match=r"edge\.csv\.gz"):
        Graph.from_ogb(tmp_path)
    with pytest.raises((ValueError, NotImplementedError), match=named):
        Graph.from_ogb(write_ogb(tmp_path, {**TABLES, **change}))
