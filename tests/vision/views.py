"""Seeded pixels, laid out in each way that a kernel can meet."""

import numpy as np

from stoker.vision.pixels import image_of


def varied(count, smallest=1, largest=48):
    """A generator for the case's own parameters, the pixels, and the same as a Pillow image."""
    for seed in range(count):
        random = np.random.default_rng(seed)
        height, width = random.integers(smallest, largest, 2)
        low, high = sorted(random.integers(0, 256, 2)) if seed % 3 else (0, 255)
        levels = random.integers(low, high, (2 * height, 2 * width, 4), np.uint8, endpoint=True)
        levels[..., 3] = random.integers(0, 256, levels.shape[:2])
        if seed % 7 == 0:
            levels[..., 1] = low
        whole = levels.view(np.uint32)[..., 0]
        corner = whole[:height, :width]
        pixels = (corner.copy(), corner, corner[:, ::-1], corner[::-1], whole[::2, ::2])[seed % 5]
        pixels.flags.writeable = False
        yield random, pixels, image_of(pixels)


def assert_same(pixels, image):
    assert pixels is not None
    np.testing.assert_array_equal(np.asarray(image_of(pixels)), np.asarray(image))
