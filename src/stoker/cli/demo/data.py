"""Build the demo's ImageNet-shaped LMDB from photographs that ship inside installed wheels."""

from __future__ import annotations

import importlib.resources
import io
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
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
SIDE = 224
DATABASE = "train.lmdb"
LABELS = "labels.txt"


def build(folder: Path, images: int, advance: Callable[[], None]) -> None:
    """Write ``images`` JPEG crops and a file of ``key label`` lines. A label names the photograph."""
    photographs = [_open(package, path) for package, path in PHOTOGRAPHS]
    labels = [index % len(photographs) for index in range(images)]
    lines = []
    with (
        lmdb.open(str(folder / DATABASE), map_size=(images + 16) << 20) as environment,
        environment.begin(write=True) as transaction,
        ThreadPoolExecutor() as pool,
    ):
        jpegs = pool.map(_crop, (photographs[label] for label in labels), range(images))
        for index, (label, jpeg) in enumerate(zip(labels, jpegs, strict=True)):
            key = f"{index:08d}.JPEG"
            transaction.put(key.encode(), jpeg)
            lines.append(f"{key} {label}\n")
            advance()
    (folder / LABELS).write_text("".join(lines))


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
