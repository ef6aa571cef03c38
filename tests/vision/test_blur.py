import numpy as np
import pytest
import torch
from torchvision.transforms import _functional_tensor
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from stoker.vision.blur import blur
from stoker.vision.pixels import image_of
from tests.vision.views import assert_same, varied

PEERS = pytest.mark.parametrize("peer", [v1, v2], ids=["v1", "v2"])
STRIPES = (np.arange(254, dtype=np.uint32).repeat(24)[:, None] + np.arange(24, dtype=np.uint32) % 2) * 0x010101
"""Columns of neighbouring levels, which blur to halves."""


def kernel_of(peer, size, sigma):
    module = _functional_tensor if peer is v1 else v2._misc
    return module._get_gaussian_kernel2d(size, sigma, torch.float32, torch.device("cpu")).numpy()


def check(peer, pixels, size, sigma):
    result = blur(pixels, kernel_of(peer, size, sigma))
    if result is None and torch.backends.cpu.get_cpu_capability() != "AVX2":
        pytest.skip("torch sums in another order on this processor")
    assert_same(result, peer.gaussian_blur(image_of(pixels), size, sigma))


@PEERS
def test_it_gives_torchvisions_bytes(peer):
    for random, pixels, image in varied(60, smallest=12):
        check(peer, pixels, (2 * random.integers(12, size=2) + 1).tolist(), random.uniform(0.1, 4, 2).tolist())
        assert_same(pixels, image)


@PEERS
@pytest.mark.parametrize("sigma", [0.75, 0.8, 1.5, 1.7, 2.0])
def test_levels_that_lie_on_a_half_round_as_in_torch(peer, sigma):
    """With the smaller sigmas, the kernel holds denormals."""
    check(peer, STRIPES, [23, 23], [max(sigma, 1.5), sigma])


def test_another_way_of_summing_never_gives_other_bytes(monkeypatch):
    kernel = kernel_of(v2, [23, 23], [2.0, 2.0])
    blur(STRIPES, kernel)
    with torch.autocast("cpu"):
        assert blur(STRIPES, kernel) is None
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    if (result := blur(STRIPES, kernel)) is not None:
        assert_same(result, v2.gaussian_blur(image_of(STRIPES), [23, 23], [2.0, 2.0]))


def test_it_leaves_the_random_generators_alone():
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    blur(np.zeros((51, 53), np.uint32), kernel_of(v1, [3, 3], [1.0, 1.0]))
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


@pytest.mark.parametrize("shape", [(1, 1), (11, 40), (40, 11)])
def test_an_image_too_small_to_reflect_is_left_to_the_original(shape):
    assert blur(np.zeros(shape, np.uint32), kernel_of(v1, [23, 23], [1.0, 1.0])) is None


@pytest.mark.parametrize("weight", [np.nan, 1.0, -1.0])
def test_a_kernel_that_is_no_average_is_left_to_the_original(weight):
    assert blur(np.zeros((16, 16), np.uint32), np.full((3, 3), weight, np.float32)) is None
