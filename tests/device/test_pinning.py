import pytest
import torch

from stoker.torch import DataLoader

no_accelerator = pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")


class Custom:
    def __init__(self, samples):
        self.tensor = torch.tensor(samples)

    def pin_memory(self):
        return {"own": self.tensor.pin_memory()}


@no_accelerator
@pytest.mark.parametrize("workers", [0, 1])
def test_without_an_accelerator_pinning_is_off_with_torchs_warning(workers):
    with pytest.warns(UserWarning, match="'pin_memory' argument is set as true but no accelerator is found"):
        (batch,) = DataLoader(range(2), 2, num_workers=workers, pin_memory=True)
    assert batch.tolist() == [0, 1]
    assert not batch.is_pinned()


def test_pin_memory_device_is_ignored_with_a_warning():
    with pytest.warns(UserWarning) as caught:
        assert len(list(DataLoader(range(2), num_workers=0, pin_memory=True, pin_memory_device="cuda"))) == 2
    assert any("pin_memory_device" in str(each.message) for each in caught)


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_every_tensor_of_a_batch_is_pinned(workers):
    samples = [{"large": torch.full((9000,), at), "rest": (at, "name")} for at in range(8)]
    batches = list(DataLoader(samples, 2, num_workers=workers, pin_memory=True))
    assert all(batch["large"].is_pinned() and batch["rest"][0].is_pinned() for batch in batches)
    assert torch.cat([batch["large"].cuda(non_blocking=True) for batch in batches])[:, 0].tolist() == list(range(8))


@pytest.mark.gpu
def test_a_batch_with_its_own_pin_memory_method_is_asked():
    (batch,) = DataLoader(range(2), 2, num_workers=1, pin_memory=True, collate_fn=Custom)
    assert batch["own"].is_pinned()
