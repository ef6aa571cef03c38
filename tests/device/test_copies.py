"""``device=``."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch

from stoker import Loader
from stoker.torch import DataLoader
from tests.support import run_script


def sample(at):
    return {"image": np.full((64, 128), at, ">f4"), "more": (at, torch.tensor(at)), "name": f"sample {at}"}


@pytest.mark.parametrize(
    ("device", "workers"),
    [("cpu", 0), (torch.device("cpu"), 2), ("meta", 0), pytest.param("cuda", 2, marks=pytest.mark.gpu)],
)
def test_arrays_become_tensors_on_a_torch_device_and_strings_stay(device, workers):
    batches = list(Loader(range(12), 2, transform=sample, device=device, workers=workers))
    assert [batch["name"][0] for batch in batches] == [f"sample {at}" for at in range(0, 12, 2)]
    for at, batch in enumerate(batches):
        leaves = (batch["image"], *batch["more"])
        assert {leaf.device.type for leaf in leaves} == {torch.device(device).type}
        if device != "meta":
            assert [leaf.unique().tolist() for leaf in leaves] == [[2 * at, 2 * at + 1]] * 3


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    (packed,) = Loader([torch.ones(2), torch.ones(1)], 2, collate=torch.nn.utils.rnn.pack_sequence, device="meta")
    assert (packed.data.is_meta, packed.batch_sizes.tolist()) == (True, [2, 1])


def test_the_drop_ins_device_is_an_attribute_that_copies_keep():
    loader = DataLoader(range(4), 2, device="meta")
    for each in (loader, copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert [batch.is_meta for batch in each] == [True, True]
    loader.device = None
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_the_device_travels_with_the_worker_count_which_is_all_that_accelerate_copies():
    loader = DataLoader(range(2), 2, device="meta")
    loader.seeding = "worker"
    assert [batch.is_meta for batch in torch.utils.data.DataLoader(range(2), 2, num_workers=loader.num_workers)] == [
        True
    ]
    assert [batch.is_meta for batch in DataLoader(range(2), 2, num_workers=loader.num_workers)] == [True]


def test_containers_that_know_how_to_move_arrive_whole():
    tensordict = pytest.importorskip("tensordict")

    @tensordict.tensorclass
    class Rows:
        x: torch.Tensor

    @dataclasses.dataclass
    class Derived:
        x: torch.Tensor

        def __post_init__(self):
            self.twice = 2 * self.x

        def to(self, device):
            return Derived(self.x.to(device))

    x = torch.ones(2, 3)
    sample = (Rows(x, batch_size=[2]), tensordict.lazy_stack([tensordict.TensorDict(x=x)] * 2), Derived(x))
    ((rows, lazy, derived),) = DataLoader([sample], None, collate_fn=tuple, device="meta")
    assert [each.is_meta for each in (rows[0].x, lazy[1]["x"], derived.twice)] == [True] * 3


def test_a_subclasss_own_device_attribute_moves_nothing():
    class Own(DataLoader):
        def __init__(self, dataset, device):
            self.device = device
            super().__init__(dataset)

    loader = Own(range(2), "meta")
    assert (loader.device, [batch.tolist() for batch in loader]) == ("meta", [[0], [1]])


def test_batches_that_were_copied_ahead_are_not_counted_in_a_state():
    with Loader(range(12), 2, device="cpu", workers=1) as loader:
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        assert torch.cat(list(loader)).tolist() == list(range(2, 12))


def test_batches_go_to_a_jax_device_or_sharding(tmp_path):
    source = """
        import jax, numpy as np, pytest, stoker
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        def sample(at):
            return {"x": np.full((128, 128), at, ">f4"), "half": np.array([at], jax.numpy.bfloat16), "name": "a"}

        second = jax.devices()[1]
        batches = list(stoker.Loader(range(24), 2, transform=sample, device=second, workers=1))
        assert [np.unique(batch["x"]).tolist() for batch in batches] == [[at, at + 1] for at in range(0, 24, 2)]
        assert batches[0]["x"].devices() == batches[0]["half"].devices() == {second}
        assert (batches[0]["half"].dtype, batches[0]["name"]) == (jax.numpy.bfloat16, ["a", "a"])

        sharding = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
        batches = iter(stoker.Loader(np.arange(7), 4, device=sharding))
        assert [part.data.tolist() for part in next(batches).addressable_shards] == [[0, 1], [2, 3]]
        with pytest.raises(ValueError, match="drop_last=True"):
            next(batches)
        print("checked")
    """
    done = run_script(tmp_path, source, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert done.stdout == "checked\n"
