"""``Images``: batches of cropped, normalised images and their labels."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import add_note, require
from stoker.sources.base import Reading, Rows, Source
from stoker.sources.images import arguments, crops, depth
from stoker.sources.images.decode import MAX_PIXELS, Picture
from stoker.sources.images.opening import open_collection
from stoker.sources.shared_list import SharedList
from stoker.transport import arena

Path = str | os.PathLike[str]


class Images(Source):
    """``(images, labels)`` from a folder for each class, an LMDB, or tar and zip files.

    ``labels`` is the path of a file with ``key label`` on each line. ``transform`` gets each cropped image as a
    ``(height, width, 3)`` uint8 array, before it is normalised, and returns another or a Pillow image.
    ``value_range`` is the stored values of black and white in images of more than 8 bits a channel.
    """

    _value_range: depth.Range | None = None

    def __init__(
        self,
        path: Path | Sequence[Path],
        labels: Path | None = None,
        size: int | tuple[int, int] | None = 224,
        crop: str | None = "random",
        flip: bool = True,
        normalize: Any = "imagenet",
        dtype: Any = "float32",
        channels_last: bool = False,
        *,
        transform: Callable[[NDArray[np.uint8]], Any] | None = None,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        center_fraction: float = 1.0,
        exif_rotate: bool = False,
        max_pixels: int = MAX_PIXELS,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of one image, not {type(transform).__name__}.")
        if not arguments.is_count(max_pixels):
            raise ValueError(f"max_pixels must be a whole number of at least 1, not {max_pixels!r}.")
        if importlib.util.find_spec("numba") is None:
            require("numba", "images")
        name = arguments.dtype_name(dtype)
        self._output = (name, arguments.statistics(normalize, name), not arguments.flag("channels_last", channels_last))
        self._cropping = arguments.cropping(crop, size, flip, scale, ratio, center_fraction)
        self._exif_rotate = arguments.flag("exif_rotate", exif_rotate)
        self._max_pixels = max_pixels
        if value_range is not None:
            self._value_range = arguments.value_range(value_range)
        self._transform = transform
        self.runs_user_code = transform is not None
        self._collection = open_collection(path, labels)
        depth.said_by(self)  # Before any loader forks.

    @property
    def classes(self) -> list[str]:
        """Each label's name. Empty where the labels came as numbers."""
        return list(self._collection.index.classes)

    @property
    def keys(self) -> SharedList[str]:
        """Each row's file or key."""
        return self._collection.index.keys

    @property
    def labels(self) -> NDArray[np.int64]:
        values = self._collection.index.values.view()
        values.flags.writeable = False
        return values

    def __len__(self) -> int:
        return len(self.keys)

    def __repr__(self) -> str:
        return f"Images({self._collection.path!r}, {len(self)} images)"

    def files_digest(self) -> str:
        return self._collection.files_digest()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        depth.said_by(self)
        self.prepare()  # In a clean template, this is once for all its workers.

    def prepare(self) -> None:
        """Load the compiled code now, so that processes forked from this one inherit it."""
        _render().painter(*self._output)
        if self._transform is not None:
            _render().painter()

    def batch(self, rows: Rows, reading: Reading) -> tuple[NDArray[Any], NDArray[np.int64]]:
        painter, count = _render().painter(*self._output), len(rows)
        draws = reading.rng.random((count, crops.DRAWS)).tolist() if self._cropping.is_random else [()] * count
        images = np.empty((0, *painter.shape(*self._cropping.size or (0, 0))), painter.dtype)
        kept: list[int] = []

        def slot(shape: tuple[int, ...]) -> Any:
            """The next image's memory. The batch takes the shape of its first image."""
            nonlocal images
            if not len(images) or images.shape[1:] != shape:
                if kept:
                    raise _SizesDiffer(shape)
                images = arena.empty((count, *shape), painter.dtype)
            return images[len(kept)]

        with self._collection.reader() as read:
            for position in reading.positions():
                row = int(rows[position])
                try:
                    doubts = self._render_row(row, read(row), draws[position], painter, slot)
                    kept.append(row)
                except _SizesDiffer as error:
                    raise ValueError(
                        f"{self._collection.describe(row)} has the shape {error}, unlike "
                        f"{self._collection.describe(kept[0])}. A batch needs one size: pass size=."
                    ) from None
                except Exception as error:
                    reading.fail(position, error)
                else:
                    if doubts:
                        depth.say_once(self, doubts, self._collection.describe(row))
        return images if len(kept) == count else images[: len(kept)], self._collection.index.values[kept]

    def _render_row(
        self, row: int, data: bytes, draws: Sequence[float], painter: Any, slot: Callable[..., Any]
    ) -> set[depth.Doubt]:
        try:
            picture = Picture(data, self._max_pixels, self._value_range)
            orientation = picture.orientation() if self._exif_rotate else 1
            width, height = _render().upright_size(picture, orientation)
            box, size = self._cropping.box(width, height, draws), self._cropping.size or (height, width)
            rough = self._cropping.kind == "random"
            if self._transform is None:
                painter.paint(picture, box, orientation, slot(painter.shape(*size)), rough)
                return picture.doubts
            rgb = np.empty((*size, 3), np.uint8)
            _render().painter().paint(picture, box, orientation, rgb, rough)
        except ValueError as error:
            raise ValueError(
                f"The image {self._collection.describe(row)} cannot be used: {error}. "
                'Replace it, or pass on_error="skip" to the loader.'
            ) from None
        try:
            rgb = _checked(self._transform(rgb))
        except Exception as error:
            add_note(error, f"It was transforming {self._collection.describe(row)}.")
            raise
        painter.copy(rgb, slot(painter.shape(*rgb.shape[:2])))
        return picture.doubts


@functools.cache
def _render() -> Any:
    """numba takes a while to import, which listing or packing images should not pay for."""
    return importlib.import_module("stoker.sources.images.render")


class _SizesDiffer(Exception):
    pass


def _checked(result: Any) -> NDArray[np.uint8]:
    rgb = np.asarray(result)
    if rgb.dtype != np.uint8 or rgb.shape[2:] != (3,) or not rgb.size:
        raise TypeError(
            f"transform must return a (height, width, 3) uint8 array or an RGB Pillow image, not "
            f"{type(result).__name__} of {rgb.dtype} and shape {rgb.shape}. Images normalises and lays it out."
        )
    return rgb
