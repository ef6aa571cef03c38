"""``Images``: batches of cropped, normalised images and their labels."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import add_note
from stoker.sources import batch_transforms
from stoker.sources.base import Reading, Rows
from stoker.sources.images import arguments, crops, depth
from stoker.sources.images.decode import MAX_PIXELS, Picture
from stoker.sources.images.fields import Fields, suffixes
from stoker.sources.images.opening import open_collection
from stoker.sources.images.stacks import SizesDiffer, Stack, paint_all
from stoker.sources.images.transforms import Chain
from stoker.sources.images.views import CUT_FIELDS, Cut, View, cut_fields, several, view
from stoker.sources.shared_list import SharedList

Path = str | os.PathLike[str]


class Images(batch_transforms.TransformsBatches):
    """Reads, decodes, crops and normalises a whole batch of images in one call. It needs the ``images`` extra.

    A batch is ``(images, labels)``: by default float32 of shape ``(batch, 3, height, width)``, and int64. With
    ``fields`` or ``return_crop``, a dict follows the labels.

    In stoker's loaders the workers are threads, or processes if there is a ``transform`` or a ``batch_transform``.
    Crops and flips then follow from the batch's seed, at any number of workers. Where the source is read sample by
    sample, as by torch's and Grain's own loaders, they follow NumPy's global generator.

    Grey, CMYK and palette images become RGB, alpha is dropped, and colour profiles are ignored. An empty, truncated,
    oversized or damaged file raises a ``ValueError`` that names it, or is left out under the loader's
    ``on_error="skip"``. A file that changes after the source was made is refused.

    Args:
        path: Where the images are. Files count by their extension, in any letter case, and are decoded by their
            content. Hidden files and folders such as ``__MACOSX`` are ignored. Without ``labels``:

            - In a folder of folders, each folder is a class, even an empty one. The order is ``ImageFolder``'s, and
              links are followed. Images beside the class folders are left out, with a warning.
            - A folder of images is sorted, and every label is -1.
            - An uncompressed tar, or a stored or deflated zip, is read as the folder in it.
            - A list or a folder of such archives is read as one folder. If they hold no folders, each is a class.
            - In WebDataset shards, the label of ``x.jpg`` is the integer in ``x.cls``.
            - An LMDB from ``stoker pack`` is read as the folder that was packed. Any other LMDB needs ``labels``,
              and each of its values must be an image file's bytes.
        labels: The path of a file with ``key label`` on each line, which also sets the order of the rows. A key is an
            LMDB key, or a path within the folder or archive. Labels are integers, or class names, which are numbered in
            sorted order. A line that cannot be understood is refused by its number. The file may have:

            - spaces, tabs, commas, semicolons or ``|`` between the columns, in either order, and CSV's quotes;
            - keys with spaces, commas, backslashes or a leading ``./``;
            - titles, a header, ``#`` comments and blank lines;
            - more columns, if the header calls one ``label``, ``class``, ``target`` or ``category``;
            - UTF-8, UTF-16, UTF-32 with a BOM, or Windows-1252, gzipped or not.

            The layout is the one under which the keys of the first 64 rows exist. A later key that is missing is named
            when its row is read. Where keys are plain numbers, labels may come first only under a header.
        size: A side, or ``(height, width)``. With ``crop=None``, ``None`` keeps each image's own size, which must then
            be the same throughout a batch.
        crop: ``"random"`` for a random resized crop, ``"center"`` for the largest centred part that has the shape of
            ``size``, or ``None`` for the whole image, squeezed to ``size``.
        flip: Mirror half of the images. Pass ``False`` for evaluation.
        normalize: ``"imagenet"``, ``(mean, std)`` for pixels from 0 to 1, or ``None``, which leaves floats from 0 to 1.
        dtype: ``"float32"``, ``"float16"``, ``"float64"``, or ``"uint8"`` with ``normalize=None``.
        channels_last: Give ``(batch, height, width, 3)``.
        transform: Called on each image after the crop and the flip. Its first steps, v1 or v2, decide what it gets.
            The first of these that fits applies:

            - If it begins with ``ToPILImage``, ``ToTensor``, ``ToImage``, ``Lambda`` or a step that is not
              torchvision's, it gets a ``(height, width, 3)`` uint8 array. So put ``ToPILImage()`` in front of a
              function that needs a Pillow image, and of timm's transforms.
            - If a step needs floats before any conversion, as ``Normalize`` does, it gets a ``(3, height, width)``
              float32 tensor from 0 to 1.
            - If a step needs a tensor before any conversion, as ``ToDtype`` does, it gets such a tensor of uint8.
            - Any other gets an RGB Pillow image.

            It returns a Pillow image, an array or a tensor in those layouts, of any one size. Nothing is normalised
            twice: ``Images`` normalises bytes, and floats from 0 to 1 that only torchvision's own steps made. It keeps
            the floats of a chain that holds ``Normalize`` if ``normalize`` is ``"imagenet"``. Other floats need
            ``normalize=None``.
        batch_transform: A function of ``(images, labels)``, as normalised torch tensors, that returns the batch. It
            runs in the worker. ``v2.MixUp``, ``v2.CutMix`` and timm's ``Mixup`` work as they are; timm's needs even
            batches, so give the loader ``drop_last=True``, and ``fill_batches=True`` if it skips samples. A third
            required parameter gets the dict of fields. It cannot go with ``channels_last``.

            It gets whole batches in any loader, also under a ``Subset``. In a ``Mix`` it gets only its own source's
            rows, unless all sources have the same object. Under ``ConcatDataset`` or Grain, which read ``source[i]``,
            nothing is mixed, and a warning says so.
        views: A number of independent crops of each image, from one decode. ``images`` is then a tuple. A list of dicts
            gives each view its own ``size``, ``crop``, ``flip``, ``scale``, ``ratio``, ``center_fraction``,
            ``interpolation`` or ``transform``.
        fields: More values for each sample, by name. Numbers and the rows of an array come as an array, and all else as
            a list. Each field is one of these:

            - a list, an array, a tensor or a data frame's column, in the order of ``keys``;
            - a dict from each key to its value;
            - the suffix of a file beside each image. ``".txt"`` and ``".caption"`` give text without the last line
              break, ``".json"`` gives the parsed value, and any other gives bytes. If it is missing, the sample is bad.
        return_crop: Add these fields, with which you can move boxes and masks as the image was moved. They do not
            cover what ``transform`` does. With ``views``, the first two are tuples with an entry for each view.

            - ``crop``: left, top, right and bottom of the part that was resized, in the upright original's pixels.
            - ``flipped``: whether that part was then mirrored.
            - ``original_size``: the upright original's height and width.
            - ``orientation``: the EXIF orientation that ``exif_rotate`` undid, or 1.
        interpolation: ``"bilinear"``, or ``"bicubic"``, which is slower. torchvision's ``InterpolationMode`` works too.
        scale: The least and the greatest share of the image's area in a random crop.
        ratio: The least and the greatest ratio of a random crop's width to its height.
        center_fraction: The share of the side that a centre crop keeps. 0.875 is the usual "resize to 256, crop 224".
        exif_rotate: Turn each image upright by its EXIF tag, which ``ImageFolder`` does not do. Leave it off if your
            annotations were drawn on the stored pixels. A TIFF is always turned.
        max_pixels: Larger images are refused before they are decoded. The default is Pillow's limit, 178,956,970.
            Files over 1 GiB are always refused.
        value_range: ``(low, high)``, the stored values of black and white in images of more than 8 bits a channel.
            Values outside it are clipped. Without it, white is 65,535 for integers and 1 for floats, or 255 for an
            image with floats above 1. 16-bit PNG, TIFF and PGM, and 32-bit TIFF, keep their depth in float32 and
            float64 batches, up to 24 bits. Where depth is lost or a range is assumed, one warning says so.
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
        if not arguments.is_count(max_pixels):
            raise ValueError(f"max_pixels must be a whole number of at least 1, not {max_pixels!r}.")
        name = arguments.dtype_name(dtype)
        self._output = (name, arguments.statistics(normalize, name), not arguments.flag("channels_last", channels_last))
        settings: dict[str, Any] = {"size": size, "crop": crop, "flip": flip, "scale": scale, "ratio": ratio}
        settings |= {"center_fraction": center_fraction, "interpolation": interpolation, "transform": transform}
        self._cropping, _, interpolation = view(settings)
        self._exif_rotate = arguments.flag("exif_rotate", exif_rotate)
        self._max_pixels = max_pixels
        if value_range is not None:
            self._value_range = arguments.value_range(value_range)
        self._transform = transform
        if interpolation != self._interpolation:
            self._interpolation = interpolation
        if views is not None:
            self._views = several(views, settings)
        if arguments.flag("return_crop", return_crop):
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
        """Each row's path within the folder or archive, or its LMDB key."""
        return self._collection.index.keys

    @property
    def labels(self) -> NDArray[np.int64]:
        """Each row's label, as a read-only array."""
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
        self.prepare()  # With start="clean", this runs once, in the process that forks the workers.

    def prepare(self) -> None:
        """Compile the kernels now, which takes tens of milliseconds. stoker's loaders do this themselves.

        Call it before starting torch's own loader, so that its workers do not compile them in each epoch.
        """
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
                except SizesDiffer as error:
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

    def _new_stacks(self, count: int) -> list[Stack]:
        return [Stack(each, self._output, count) for each in self._all_views()]

    def _render_row(
        self, row: int, data: bytes, draws: list[list[float]], stacks: list[Stack], at: int
    ) -> tuple[Cut, set[depth.Caveat]]:
        try:
            picture = Picture(data, self._max_pixels, self._value_range)
            orientation = picture.orientation() if self._exif_rotate else 1
            cut = paint_all(stacks, at, picture, draws, orientation)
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
