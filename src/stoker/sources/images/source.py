"""``Images``: batches of cropped, normalised images and their labels."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common.checks import check_count, check_flag
from stoker.errors import add_note, require
from stoker.sources import batch_transforms
from stoker.sources.base import Reading, Rows
from stoker.sources.images import arguments, crops, depth
from stoker.sources.images.decode import MAX_PIXELS, Picture
from stoker.sources.images.fields import Fields, suffixes
from stoker.sources.images.opening import open_collection
from stoker.sources.images.transforms import Chain
from stoker.sources.images.views import CUT_FIELDS, Cut, View, cut_fields, several, view
from stoker.sources.shared_list import SharedList

Path = str | os.PathLike[str]


class Images(batch_transforms.TransformsBatches):
    """``(images, labels)`` from a folder for each class, an LMDB, or tar and zip files.

    ``labels`` is the path of a file with ``key label`` on each line. ``transform`` gets each cropped image: as the type
    that it expects if it is torchvision's, and otherwise as a ``(height, width, 3)`` uint8 array. ``batch_transform``
    gets each batch's ``(images, labels)`` as tensors. With ``views``, ``images`` is a tuple. With ``fields`` or
    ``return_crop``, a dict follows the labels. ``value_range`` is the stored values of black and white in images of
    more than 8 bits a channel.
    """

    # Defaults stay out of an instance's attributes: older pickles lack them, and those name the folders of a map.
    _value_range: depth.Range | None = None
    _interpolation = "bilinear"
    _views: tuple[View, ...] | None = None
    _fields: Fields | None = None
    _return_crop = False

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
        transform: Callable[[Any], Any] | None = None,
        batch_transform: Callable[..., Any] | None = None,
        views: int | Sequence[Mapping[str, Any]] | None = None,
        fields: Mapping[str, Any] | None = None,
        return_crop: bool = False,
        interpolation: Any = "bilinear",
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        center_fraction: float = 1.0,
        exif_rotate: bool = False,
        max_pixels: int = MAX_PIXELS,
        value_range: tuple[float, float] | None = None,
    ) -> None:
        check_count("max_pixels", max_pixels, 1)
        check_flag("channels_last", channels_last)
        check_flag("exif_rotate", exif_rotate)
        check_flag("return_crop", return_crop)
        if importlib.util.find_spec("numba") is None:
            require("numba", "images")
        name = arguments.dtype_name(dtype)
        self._output = (name, arguments.statistics(normalize, name), not channels_last)
        settings: dict[str, Any] = {"size": size, "crop": crop, "flip": flip, "scale": scale, "ratio": ratio}
        settings |= {"center_fraction": center_fraction, "interpolation": interpolation, "transform": transform}
        self._cropping, _, interpolation = view(settings)
        self._exif_rotate = bool(exif_rotate)
        self._max_pixels = max_pixels
        if value_range is not None:
            self._value_range = arguments.value_range(value_range)
        self._transform = transform
        if interpolation != self._interpolation:
            self._interpolation = interpolation
        if views is not None:
            self._views = several(views, settings)
        if return_crop:
            self._return_crop = True
        if batch_transform is not None:
            if channels_last:
                raise ValueError(
                    "batch_transform gets (batch, 3, height, width), as CutMix expects, so it cannot go with "
                    "channels_last=True. Leave that out, and permute the images at the end of batch_transform."
                )
            if normalize is not None and Chain(batch_transform).normalizes:
                raise ValueError("batch_transform holds Normalize, and Images normalises too. Pass normalize=None.")
            if normalize is not None and Chain(batch_transform).adjusts_colours:
                raise ValueError(
                    "batch_transform adjusts colours, which would clip the normalised images to 0 and 1. Pass "
                    "normalize=None, and end batch_transform with Normalize."
                )
            self._batch_transform = batch_transforms.checked(batch_transform)
        self.runs_user_code = batch_transform is not None or any(v.transform is not None for v in self._all_views())
        beside = [] if fields is None else suffixes(fields, CUT_FIELDS if return_crop else ())
        self._collection = open_collection(path, labels, beside)
        if fields is not None:
            self._fields = Fields(fields, self._collection)
        depth.warned_flags(self)  # Before any loader forks.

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
        depth.warned_flags(self)
        self.prepare()  # In a clean template, this is once for all its workers.

    def prepare(self) -> None:
        """Load the compiled code now, so that processes forked from this one inherit it."""
        self._new_stacks(0)
        self._collection.prepare()

    def batch(self, rows: Rows, reading: Reading) -> Any:
        views, stacks, collection = self._all_views(), self._new_stacks(len(rows)), self._collection
        shape = (len(rows), len(views), crops.DRAWS)
        draws = reading.rng.random(shape) if any(each.cropping.is_random for each in views) else np.zeros(shape)
        kept, cuts, beside = list[int](), list[Cut](), list[dict[str, Any]]()
        with collection.reader() as read:
            for position in reading.positions():
                row = int(rows[position])
                try:
                    data, others = read(row), self._fields.read(collection, row) if self._fields else {}
                    cut, caveats = self._render_row(row, data, draws[position].tolist(), stacks, len(kept))
                except _stacks().SizesDiffer as error:
                    raise ValueError(
                        f"{collection.describe(row)} has the shape {error}, unlike "
                        f"{collection.describe(kept[0])}. A batch needs one size: pass size=."
                    ) from None
                except Exception as error:
                    reading.fail(position, error)
                    continue
                kept.append(row)
                cuts.append(cut)
                beside.append(others)
                if caveats:
                    depth.warn_once(self, caveats, collection.describe(row))
        batch = self._by_view([stack.first(len(kept)) for stack in stacks]), collection.index.values[kept]
        if not (self._fields or self._return_crop):
            return self._transformed(batch, reading)
        fields = self._fields.batch(kept, beside) if self._fields else {}
        if self._return_crop:
            fields |= cut_fields(cuts, len(views), self._by_view)
        return self._transformed((*batch, fields), reading)

    def _all_views(self) -> tuple[View, ...]:
        return self._views or (View(self._cropping, self._transform, self._interpolation),)

    def _by_view(self, arrays: list[NDArray[Any]]) -> Any:
        return tuple(arrays) if self._views else arrays[0]

    def _new_stacks(self, count: int) -> list[Any]:
        return [_stacks().Stack(each, self._output, count) for each in self._all_views()]

    def _render_row(
        self, row: int, data: bytes, draws: list[list[float]], stacks: list[Any], at: int
    ) -> tuple[Cut, set[depth.Caveat]]:
        try:
            picture = Picture(data, self._max_pixels, self._value_range)
            orientation = picture.orientation() if self._exif_rotate else 1
            cut = _stacks().paint_all(stacks, at, picture, draws, orientation)
        except ValueError as error:
            raise ValueError(
                f"The image {self._collection.describe(row)} cannot be used: {error}. "
                'Replace it, or pass on_error="skip" to the loader.'
            ) from None
        try:
            for stack in stacks:  # Only now, since a transform that decodes would overwrite the picture's pixels.
                stack.transform(at)
        except Exception as error:
            add_note(error, f"It was transforming {self._collection.describe(row)}.")
            raise
        return cut, picture.caveats


@functools.cache
def _stacks() -> Any:
    """numba takes a while to import, which listing or packing images should not pay for."""
    return importlib.import_module("stoker.sources.images.stacks")
