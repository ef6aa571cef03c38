import math

import numpy as np
import pytest
from PIL import Image

from stoker.vision.colours import pillow_rounds_products
from stoker.vision.warps import affine
from tests.vision.views import assert_same, varied

NEAREST, BILINEAR = Image.Resampling.NEAREST, Image.Resampling.BILINEAR
IDENTITY = [1, 0, 0, 0, 1, 0]
MATRICES = {
    "any": lambda random: random.normal(0, [1, 1, 20, 1, 1, 20]),
    "near": lambda random: random.normal(IDENTITY, [0.2, 0.2, 4, 0.2, 0.2, 4]),
    "on boundaries": lambda random: random.normal(IDENTITY, [0.3, 0.3, 4, 0.3, 0.3, 4]).round(1),
    "scale": lambda random: random.normal(IDENTITY, [1, 0, 9, 0, 1, 9]).round(1),
    "shift": lambda random: random.normal(IDENTITY, [0, 0, 20, 0, 0, 20]).round(),
    "far": lambda random: random.uniform(-1, 1, 6) * [200, 200, 9000, 200, 200, 9000],
}


@pytest.mark.skipif(not pillow_rounds_products(), reason="This build of Pillow fuses products with sums")
@pytest.mark.parametrize("resample", [NEAREST, BILINEAR])
@pytest.mark.parametrize("kind", MATRICES)
def test_it_gives_pillows_bytes(kind, resample):
    for random, pixels, image in varied(150):
        matrix = MATRICES[kind](random).tolist()
        fill = tuple(random.integers(256, size=3).tolist()) if random.integers(2) else None
        result = affine(pixels, matrix, resample, fill)
        if result is not None or image.width >= 8:
            assert_same(result, image.transform(image.size, Image.Transform.AFFINE, matrix, resample, fillcolor=fill))


@pytest.mark.parametrize(
    ("matrix", "resample", "fill"),
    [
        (IDENTITY, Image.Resampling.BICUBIC, None),
        ([1, 0.1, 1e5, 0, 1, 0], NEAREST, None),
        ([1, 0, 0, 0, math.nan, 0], BILINEAR, None),
        *((IDENTITY, NEAREST, fill) for fill in ("red", 7, (256, 0, 0), (-1, 0, 0), (0.5, 0, 0))),
    ],
)
def test_the_rest_is_left_to_the_original(matrix, resample, fill):
    assert affine(np.zeros((9, 9), np.uint32), matrix, resample, fill) is None
