import io

import pytest

from tests.workers.probes import Calls, in_worker, in_workers, mapping_of

torch = pytest.importorskip("torch")


def saved_size(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.tell()


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("side", [4, 200])
def test_tensors_of_every_kind_arrive_equal(side):
    base = torch.arange(side * side * 1.0).reshape(side, side)
    tensors = [
        *(base, base.T, base[1:, ::2], base[:0], base[0, 0], base[0].expand(side, side), base.to_sparse()),
        *(base.to(kind) for kind in (torch.bfloat16, torch.bool, torch.complex64, torch.uint16)),
        *((base * 1j).conj(), (base * 1j).conj().imag, base.clone().requires_grad_(), torch.nn.Parameter(base)),
        *(base.as_subclass(Tagged), base.to(torch.uint16).as_subclass(Tagged), base[:0].clone().as_subclass(Tagged)),
    ]
    for theirs, ours in zip(in_worker(lambda: tensors), tensors, strict=True):
        torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
        assert (type(theirs), theirs.requires_grad) == (type(ours), ours.requires_grad)


def test_channels_last_stays_channels_last():
    batch = torch.rand(4, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    assert in_worker(lambda: batch).stride() == batch.stride()


def test_saving_a_leaf_writes_that_leaf_alone():
    table = torch.rand(100, 10_000)
    (batch,) = in_workers(lambda index: (table[index], torch.tensor(index)), 4, batch_size=4)
    rows = in_worker(lambda: (table[3], table[3, :5]))
    for leaf in (*batch, *rows):
        assert leaf.untyped_storage().nbytes() == leaf.nbytes
        assert saved_size(leaf) < leaf.nbytes + 4096


@pytest.mark.parametrize("as_array", [False, True])
def test_torchs_default_collate_costs_no_copy(copied, as_array):
    from stoker.torch import DataLoader

    def sample(index):
        image = torch.full((10_000,), index)
        return {"image": image.numpy() if as_array else image}

    with DataLoader(Calls(sample, 12), batch_size=4, num_workers=1, start="fork") as loader:
        images = [batch["image"] for batch in loader]
    assert torch.cat(images)[:, -1].tolist() == list(range(12))
    assert "stoker-arena" in mapping_of(images[0].numpy())[1]
    assert copied() == 0


def test_a_tensordict_costs_one_copy(copied):
    tensordict = pytest.importorskip("tensordict")
    table = tensordict.TensorDict({"a": torch.rand(50, 1000), "inner": {"b": torch.rand(50, 1000)}}, [50])
    batch = in_worker(lambda: table[list(range(20))])
    assert (batch == table[:20]).all()
    assert copied() == 2 * batch["a"].nbytes
    assert "stoker-arena" in mapping_of(batch["inner", "b"].numpy())[1]


def test_a_pyg_graph_costs_one_copy(copied):
    data = pytest.importorskip("torch_geometric.data")
    graph = data.Data(x=torch.rand(500, 64), edge_index=torch.randint(500, (2, 5000)))
    batch = in_worker(lambda: data.Batch.from_data_list([graph, graph]))
    assert torch.equal(batch[1].x, graph.x) and torch.equal(batch[1].edge_index, graph.edge_index)
    assert copied() == batch.x.nbytes + batch.edge_index.nbytes
