import math

import numpy as np
import pytest
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from stoker.vision import colours
from stoker.vision.pixels import image_of
from tests.vision.views import assert_same, varied

FUSED = not colours.pillow_rounds_products()
UNLESS_FUSED = pytest.mark.skipif(FUSED, reason="This build of Pillow fuses products with sums")


def factor(random):
    return [[0, 1, 0.5, 0.99, 1.1, 1000.0, *random.uniform(0, 2, 10)][random.integers(16)]]


STEPS = [
    *(
        pytest.param(name, f"adjust_{name}", factor, marks=UNLESS_FUSED)
        for name in ("brightness", "contrast", "saturation", "sharpness")
    ),
    pytest.param(
        "hue", "adjust_hue", lambda random: [random.uniform(-0.6, 0.6, 1).clip(-0.5, 0.5)[0]], marks=UNLESS_FUSED
    ),
    ("equalize", "equalize", lambda random: []),
    ("autocontrast", "autocontrast", lambda random: []),
    ("posterize", "posterize", lambda random: [int(random.integers(1, 9))]),
    ("solarize", "solarize", lambda random: [random.integers(511) / 2]),
]


@pytest.mark.parametrize("peer", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize(("ours", "theirs", "draw"), STEPS)
def test_each_change_gives_torchvisions_bytes(peer, ours, theirs, draw):
    for random, pixels, image in varied(150):
        arguments = draw(random)
        result = getattr(colours, ours)(pixels, *arguments)
        if result is not None or min(pixels.shape) > 4:
            assert_same(result, getattr(peer, theirs)(image, *arguments))
        assert_same(pixels, image)


def test_grey_gives_torchvisions_bytes():
    for _, pixels, image in varied(50, smallest=3):
        assert_same(colours.grey(pixels), v1.to_grayscale(image, 3))


@UNLESS_FUSED
def test_every_colour_gets_pillows_hue():
    for turn, pixels in zip(
        np.linspace(-0.5, 0.5, 16), np.arange(1 << 24, dtype=np.uint32).reshape(16, 1024, -1), strict=True
    ):
        assert image_of(colours.hue(pixels, turn)).tobytes() == v1.adjust_hue(image_of(pixels), turn).tobytes()


@UNLESS_FUSED
def test_every_level_is_blended_as_pillow_does_with_every_mean():
    ramp = np.arange(256, dtype=np.uint32)[None] * 0x010101
    for mean in range(256):
        pixels = np.vstack([ramp, np.full((300, 256), mean * 0x010101, np.uint32)])
        assert_same(colours.contrast(pixels, 1.1), v1.adjust_contrast(image_of(pixels), 1.1))


@pytest.mark.parametrize(
    ("name", "argument"),
    [("brightness", math.nan), ("contrast", 1e30), ("hue", 0.6), ("posterize", 0), ("solarize", math.nan)],
)
def test_odd_arguments_are_left_to_the_original(name, argument):
    assert getattr(colours, name)(np.zeros((9, 9), np.uint32), argument) is None
