"""The views that ``Images`` makes of each picture, and the record of where each was cut."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.common.checks import check_choice, check_function
from stoker.sources.images import arguments
from stoker.sources.images.crops import Box, Cropping

_CROPPING = ("crop", "size", "flip", "scale", "ratio", "center_fraction")
CUT_FIELDS = ("crop", "flipped", "original_size", "orientation")


class View(NamedTuple):
    cropping: Cropping
    transform: Callable[[Any], Any] | None
    interpolation: str


class Cut(NamedTuple):
    """Where one sample's views are in the upright picture."""

    boxes: list[Box]
    height: int
    width: int
    orientation: int


def view(settings: Mapping[str, Any]) -> View:
    transform, interpolation = settings["transform"], settings["interpolation"]
    check_function("transform", transform, of="one image")
    name = getattr(interpolation, "value", interpolation)  # torchvision's InterpolationMode.
    check_choice("interpolation", name, ("bilinear", "bicubic"))
    return View(arguments.cropping(*(settings[each] for each in _CROPPING)), transform, name)


def several(views: Any, settings: Mapping[str, Any]) -> tuple[View, ...]:
    """Each view has the source's own ``settings``, but for those that its dict gives."""
    changes = [{}] * views if arguments.is_count(views) else views
    if not (isinstance(changes, (list, tuple)) and changes and all(isinstance(each, Mapping) for each in changes)):
        raise ValueError(
            f'views must be a count, or a dict for each view, as in [{{}}, {{"size": 96}}], not {views!r}.'
        )
    if unknown := [name for each in changes for name in each if name not in settings]:
        raise ValueError(f"views cannot set {unknown[0]!r}. A view may have its own {', '.join(settings)}.")
    return tuple(view({**settings, **each}) for each in changes)


def cut_fields(cuts: Sequence[Cut], count: int, pack: Callable[[list[NDArray[Any]]], Any]) -> dict[str, Any]:
    """``pack`` makes one field from an array for each of the ``count`` views."""
    boxes = np.array([cut.boxes for cut in cuts], np.float64).reshape(-1, count, 4).swapaxes(0, 1)
    columns = (
        pack([np.sort(each.reshape(-1, 2, 2), axis=1).reshape(-1, 4) for each in boxes]),
        pack([each[:, 0] > each[:, 2] for each in boxes]),
        np.array([(cut.height, cut.width) for cut in cuts], np.int64).reshape(-1, 2),
        np.array([cut.orientation for cut in cuts], np.int64),
    )
    return dict(zip(CUT_FIELDS, columns, strict=True))
