"""Check the arguments of ``Images``, so that a wrong one fails at construction."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from stoker.common.checks import check_choice
from stoker.sources.images.crops import Cropping

MAX_SIZE = 16_384
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_DTYPES = ("float32", "float16", "float64", "uint8")


def cropping(crop: Any, size: Any, flip: Any, scale: Any, ratio: Any, center_fraction: Any) -> Cropping:
    check_choice("crop", crop, ("random", "center", None))
    if size is None and crop is not None:
        raise ValueError("size=None keeps each image as it is, so it needs crop=None.")
    if not (isinstance(center_fraction, Real) and 0 < float(center_fraction) <= 1):
        raise ValueError(f"center_fraction must be above 0 and at most 1, not {center_fraction!r}.")
    areas, ratios = _span("scale", scale, 1), _span("ratio", ratio, math.inf)
    return Cropping(crop, _size(size), flag("flip", flip), areas, ratios, float(center_fraction))


def flag(name: str, value: Any) -> bool:
    """Unlike ``check_flag``, it takes 0.0 and 1.0 and raises ``ValueError``, as ``Images`` was released."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def is_count(value: Any, most: float = math.inf) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 < int(value) <= most


def _size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
    if len(sides) != 2 or not all(is_count(side, MAX_SIZE) for side in sides):
        raise ValueError(f"size must be a side or (height, width), in whole pixels from 1 to {MAX_SIZE}, not {size!r}.")
    return int(sides[0]), int(sides[1])


def _pair(value: Any) -> tuple[float, float]:
    """Two NaNs, which fail every comparison, unless it is two numbers."""
    try:
        low, high = map(float, () if isinstance(value, (str, bytes)) else value)
    except (TypeError, ValueError):
        return math.nan, math.nan
    return low, high


def _span(name: str, value: Any, most: float) -> tuple[float, float]:
    low, high = _pair(value)
    if not (0 < low <= high <= most and math.isfinite(high)):
        bound = "" if most == math.inf else f" <= {most}"
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{bound}, not {value!r}.")
    return low, high


def value_range(value: Any) -> tuple[float, float]:
    low, high = _pair(value)
    if not 0 < high - low < math.inf:
        raise ValueError(f"value_range must be (low, high), two finite numbers with low < high, not {value!r}.")
    return low, high


def dtype_name(dtype: Any) -> str:
    try:
        name = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype).name
    except TypeError:
        name = ""
    if name not in _DTYPES or dtype is None:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return name


def statistics(normalize: Any, dtype: str) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    if normalize is None:
        return None
    if dtype == "uint8":
        raise ValueError(
            'dtype="uint8" cannot hold normalised values. Pass normalize=None, and normalise on the device.'
        )
    if isinstance(normalize, str) and normalize == "imagenet":
        return IMAGENET
    try:
        mean, deviation = (np.broadcast_to(np.asarray(part, float).ravel(), 3) for part in normalize)
        valid = bool(np.isfinite([mean, deviation]).all() and (deviation > 0).all())
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            f'normalize must be "imagenet", None or (mean, std), each one number or three, for pixels from 0 to 1 '
            f"and with std above 0; not {normalize!r}."
        )
    return tuple(mean.tolist()), tuple(deviation.tolist())
