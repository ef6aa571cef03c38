"""Images for tests, made from the photographs in installed packages."""

import functools
import io

import lmdb
import numpy as np
from PIL import Image, ImageOps

from stoker.cli.demo import data as demo_data

PLAIN = {"flip": False, "normalize": None, "dtype": "uint8", "channels_last": True}
CENTRE = {"crop": "center", **PLAIN}
WHOLE = {"crop": None, "size": None, **PLAIN}


@functools.cache
def photograph(number=1, size=None):
    image = demo_data._open(*demo_data.PHOTOGRAPHS[number])
    return image if size is None else image.resize(size)


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **{"quality": 92, **options})
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def fitted(image, size=(224, 224)):
    return ImageOps.fit(image.convert("RGB"), size, Image.Resampling.BILINEAR)


def error(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def write_lmdb(path, files, **options):
    with lmdb.open(str(path), map_size=1 << 26, **options) as environment, environment.begin(write=True) as writing:
        for name, data in files.items():
            writing.put(name.encode(), data)
    return path


def shades(names):
    """Each file is one grey, ten times its place in ``names``, so that a sample tells which file it came from."""
    return {name: encoded(Image.new("L", (12, 9), 10 * at), "PNG") for at, name in enumerate(names)}


def places(images):
    """The place in ``shades`` and the label of each row of a source that was opened with ``WHOLE``."""
    pixels, labels = images[:]
    return list(zip((pixels[:, 0, 0, 0] // 10).tolist(), labels.tolist(), strict=True))
