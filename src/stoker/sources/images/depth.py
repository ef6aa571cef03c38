"""Read images of more than 8 bits a channel, and tell the user once of what is lost or assumed."""

from __future__ import annotations

import enum
import mmap
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import warn

Range = tuple[float, float]

_BITS, _PHOTOMETRIC, _PLANES, _SAMPLE_FORMAT = 258, 262, 284, 339
_OTHER_BYTE = {
    "LA;16B": "RGBA",
    **{
        f"{bands};16{order}": f"{bands};16{other}"
        for bands in ("RGB", "RGBA", "RGBX")
        for order, other in ("BL", "LB", "NB" if sys.byteorder == "little" else "NL")
    },
}
"""Pillow keeps the high byte of 16-bit colour. Told that the bytes are in the other order, it keeps the low one."""


class Caveat(enum.Enum):
    NARROWED = (
        "has more than 8 bits a channel, which uint8, float16 and the array that a transform gets cannot hold. "
        'Pass value_range=(low, high) to say which values are black and white, or use dtype="float32" and no transform'
    )
    GUESSED = (
        "has floats above 1, so 255 is taken as its white, while 1 is that of images without any. "
        "Pass value_range=(low, high) to scale them all alike"
    )
    NOT_FINITE = "has pixels that are NaN or infinite, which become black or white. Fill them in to choose otherwise"
    CUT = "has 16-bit colour in a layout of which Pillow reads only 8 bits. Save it as an RGB PNG to keep them all"


class Unreadable(ValueError):
    """The file is sound, but its pixels would come out wrong."""


class Levels(NamedTuple):
    values: NDArray[Any]
    """Rows, columns, and one or three channels. Black is 0."""
    white: float


def is_deep(image: Any) -> bool:
    """Ask before the image is loaded, which clears its tiles."""
    if image.mode[0] in "IF":
        return True
    if image.format == "TIFF":
        return bool(np.max(image.tag_v2.get(_BITS, 1)) > 8)
    if image.format == "PPM":
        return any(type(args) is tuple and args[-1] > 255 for *_, args in image.tile)
    return image.format == "PNG" and any(";16" in _raw_mode(args) for *_, args in image.tile)


def levels(open_image: Callable[[], Any], value_range: Range | None, caveats: set[Caveat]) -> Levels:
    image = open_image()
    values = _grey(image) if image.mode[0] in "IF" else _colour(image, open_image(), caveats)
    low, high = value_range or (0, 65535)
    if values.dtype.kind == "f":
        finite = np.isfinite(values)
        if value_range is None and (high := 255 if values.max(where=finite, initial=0) > 1 else 1) > 1:
            caveats.add(Caveat.GUESSED)
        if not finite.all():
            caveats.add(Caveat.NOT_FINITE)
            values = np.nan_to_num(values, nan=low, neginf=low, posinf=high)
    values = values.astype(np.result_type(values.dtype, np.float32))
    values = values if value_range is None else values.clip(low, high) - low
    least_is_white = image.format == "TIFF" and image.tag_v2.get(_PHOTOMETRIC) == 0  # Pillow inverts only up to 8 bits.
    return Levels(high - low - values if least_is_white else values, high - low)


def _grey(image: Any) -> NDArray[Any]:
    values = np.asarray(image)[..., None]
    is_unsigned = image.format == "TIFF" and image.mode == "I" and np.max(image.tag_v2.get(_SAMPLE_FORMAT, 1)) == 1
    return values.view(np.uint32) if is_unsigned else values


def _colour(image: Any, again: Any, caveats: set[Caveat]) -> NDArray[Any]:
    mode = _raw_mode(image.tile[0][3])
    in_planes = image.format == "TIFF" and image.tag_v2.get(_PLANES) == 2
    if in_planes and image.tile[0][0] == "raw":
        raise Unreadable("Pillow misreads uncompressed 16-bit colour in separate planes; save it interleaved")
    high = np.asarray(image.convert("RGB"), np.uint16)
    if in_planes or mode not in _OTHER_BYTE:
        caveats.add(Caveat.CUT)
        return high * 257
    again.tile = [_with_raw_mode(tile, _OTHER_BYTE[mode]) for tile in again.tile]
    low = np.asarray(again)
    whole: NDArray[Any] = high << 8 | (low[..., 1:2] if mode == "LA;16B" else low[..., :3])
    return whole


def _raw_mode(args: Any) -> str:
    return str(args if isinstance(args, str) else args[0])


def _with_raw_mode(tile: Any, mode: str) -> Any:
    args = mode if isinstance(tile[3], str) else (mode, *tile[3][1:])
    return tile._replace(args=args) if hasattr(tile, "_replace") else (*tile[:3], args)


_warned: dict[int, mmap.mmap] = {}
"""Kept outside the sources, whose attributes are pickled and hashed."""


def warned_flags(source: object) -> mmap.mmap:
    """A flag for each caveat, shared with the processes that are forked after the first call."""
    if id(source) not in _warned:
        _warned.setdefault(id(source), mmap.mmap(-1, len(Caveat)))
        weakref.finalize(source, _warned.pop, id(source), None)
    return _warned[id(source)]


def warn_once(source: object, caveats: set[Caveat], name: str) -> None:
    warned = warned_flags(source)
    for at, caveat in enumerate(Caveat):
        if caveat in caveats and not warned[at]:
            warned[at] = 1
            warn(f"The image {name} {caveat.value}. Others like it are not named.")
