"""Build the demo's ImageNet-shaped folder from photographs that ship inside installed wheels."""

from __future__ import annotations

import importlib.resources
import io
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

# Read as files, since scikit-image's accessors download whatever its wheel lacks.
PHOTOGRAPHS = (
    ("skimage", "data/astronaut.png"),
    ("skimage", "data/chelsea.png"),
    ("skimage", "data/coffee.png"),
    ("skimage", "data/hubble_deep_field.jpg"),
    ("skimage", "data/ihc.png"),
    ("skimage", "data/motorcycle_left.png"),
    ("skimage", "data/retina.jpg"),
    ("skimage", "data/rocket.jpg"),
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
)
SIZE = (500, 375)


def build(folder: Path, images: int, advance: Callable[[], None]) -> None:
    """Write ``images`` JPEGs, in a folder for each class."""
    for name, label, jpeg in crops(images):
        (folder / str(label)).mkdir(exist_ok=True)
        (folder / str(label) / name).write_bytes(jpeg)
        advance()


def crops(images: int) -> Iterator[tuple[str, int, bytes]]:
    """A name, a label and a JPEG for each. The label tells which photograph it is cut from."""
    photographs = [_open(package, path) for package, path in PHOTOGRAPHS]
    labels = [index % len(photographs) for index in range(images)]
    with ThreadPoolExecutor() as pool:
        for index, jpeg in enumerate(pool.map(_crop, (photographs[label] for label in labels), range(images))):
            yield f"{index:08d}.JPEG", labels[index], jpeg


def _open(package: str, path: str) -> Image.Image:
    with (importlib.resources.files(package) / path).open("rb") as file:
        return Image.open(file).convert("RGB")


def _crop(photograph: Image.Image, seed: int) -> bytes:
    rng = random.Random(seed)
    scale = rng.uniform(0.4, 0.99) * min(photograph.width / SIZE[0], photograph.height / SIZE[1])
    width, height = scale * SIZE[0], scale * SIZE[1]
    left, top = rng.uniform(0, photograph.width - width), rng.uniform(0, photograph.height - height)
    jpeg = io.BytesIO()
    photograph.resize(SIZE, box=(left, top, left + width, top + height)).save(jpeg, "JPEG", quality=95)
    return jpeg.getvalue()
