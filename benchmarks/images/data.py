"""The data, made from the photographs in scikit-image and scikit-learn."""

import io
import random
from collections.abc import Callable
from pathlib import Path

import lmdb
from PIL import Image

from benchmarks.harness import cached
from stoker.cli.demo import data as demo_data

LARGE = (2000, 1500)
LABEL_LINES = 1_281_167
DATABASE = "train.lmdb"
LABELS = "labels.txt"


def _view(photograph: Image.Image, size: tuple[int, int], rng: random.Random) -> Image.Image:
    scale = rng.uniform(0.4, 0.99) * min(photograph.width / size[0], photograph.height / size[1])
    width, height = scale * size[0], scale * size[1]
    left, top = rng.uniform(0, photograph.width - width), rng.uniform(0, photograph.height - height)
    return photograph.resize(size, box=(left, top, left + width, top + height))


def _mosaic(photographs: list[Image.Image], rng: random.Random) -> Image.Image:
    """As much detail for each pixel as a small image has, which an enlargement lacks."""
    image, (width, height) = Image.new("RGB", LARGE), demo_data.SIZE
    for left in range(0, LARGE[0], width):
        for top in range(0, LARGE[1], height):
            image.paste(_view(rng.choice(photographs), demo_data.SIZE, rng), (left, top))
    return image


KINDS: dict[str, tuple[int, int, Callable[[list[Image.Image], random.Random], Image.Image]]] = {
    "small": (1024, 95, lambda photographs, rng: _view(rng.choice(photographs), demo_data.SIZE, rng)),
    "enlarged": (128, 90, lambda photographs, rng: _view(rng.choice(photographs), LARGE, rng)),
    "mosaic": (64, 90, _mosaic),
}


def jpegs(kind: str) -> Path:
    """A folder for each class, in the page cache."""
    count, quality, make = KINDS[kind]

    def build(folder: Path) -> None:
        photographs, rng = [demo_data._open(*each) for each in demo_data.PHOTOGRAPHS], random.Random(0)
        for number in range(count):
            path = folder / str(number % 10) / f"{number:04}.JPEG"
            path.parent.mkdir(exist_ok=True)
            make(photographs, rng).save(path, "JPEG", quality=quality)

    return cached(f"jpegs-{kind}-{count}", build)


def write_lmdb(folder: Path, images: int) -> None:
    """The demo's JPEGs, with a file of ``key label`` lines."""
    with (
        lmdb.open(str(folder / DATABASE), map_size=(images + 16) << 20) as environment,
        environment.begin(write=True) as writing,
        (folder / LABELS).open("w") as lines,
    ):
        for name, label, jpeg in demo_data.crops(images):
            writing.put(name.encode(), jpeg)
            lines.write(f"{name} {label}\n")


def mean_kilobytes(folder: Path) -> float:
    sizes = [len(path.read_bytes()) for path in folder.rglob("*.JPEG")]
    return sum(sizes) / len(sizes) / 1000


def key(number: int) -> str:
    return f"n{1440764 + number % 1000:08}/n{1440764 + number % 1000:08}_{number}.JPEG"


def label_file() -> Path:
    """Opening looks up only the first keys, so the LMDB holds no more."""

    def build(folder: Path) -> None:
        jpeg = io.BytesIO()
        Image.new("RGB", (8, 8)).save(jpeg, "JPEG")
        with lmdb.open(str(folder / DATABASE)) as environment, environment.begin(write=True) as writing:
            for number in range(1000):
                writing.put(key(number).encode(), jpeg.getvalue())
        with (folder / LABELS).open("w") as file:
            file.writelines(f"{key(number)} {number % 1000}\n" for number in range(LABEL_LINES))

    return cached(f"labels-{LABEL_LINES}", build)
