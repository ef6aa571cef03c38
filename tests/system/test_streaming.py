import platform

import numpy as np
import pytest
import torch

import stoker
from stoker.system import shm, streaming
from stoker.torch import DataLoader

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="Other machines copy as usual.")


@pytest.mark.parametrize("width", [128, 129, 191, 1000])
def test_rows_are_copied_whole_and_no_further_at_any_alignment(width):
    source = np.random.default_rng(0).integers(1, 256, 4 * width, dtype=np.uint8)
    starts = [width + 3, 0, 2 * width + 1]
    for offset in range(1, 66):
        target = np.zeros(3 * width + 130, np.uint8)
        streaming.stack(shm.address_of(target) + offset, [shm.address_of(source) + at for at in starts], width)
        expected = np.zeros_like(target)
        expected[offset : offset + 3 * width] = np.concatenate([source[at : at + width] for at in starts])
        assert np.array_equal(target, expected)


def square(seed):
    return np.random.default_rng(seed).random((1025, 1025), np.float32)


LAST = {
    "alike": lambda convert: convert(square(9)),
    "transposed": lambda convert: convert(square(9)).T,
    "negated": lambda convert: convert(square(9) * 1j).conj().imag,
}


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("last", LAST)
def test_large_batches_equal_those_of_a_plain_stack(convert, last):
    samples = [*(convert(square(seed)) for seed in range(3)), LAST[last](convert)]
    assert streaming.pays_for(len(samples), samples[0].nbytes)
    expected = torch.stack([torch.as_tensor(each) for each in samples])
    for loader in (DataLoader(samples, 4, num_workers=1), stoker.Loader(samples, 4, workers=1)):
        (batch,) = loader
        assert torch.equal(torch.as_tensor(batch), expected)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_large_sample_of_another_shape_is_refused(convert):
    samples = [*(convert(square(0)) for _ in range(4)), convert(square(0)[:, :9].copy())]
    with pytest.raises(RuntimeError, match="1025, 9"):
        list(DataLoader(samples, 5, num_workers=1))
