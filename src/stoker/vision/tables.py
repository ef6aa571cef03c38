"""Conversion and normalisation as one look-up a byte. The steps themselves fill the table, so its bits are theirs."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from stoker.common import torch_internals
from stoker.vision import known, levels, slots
from stoker.vision.lazy import LazyImage

_RAMP = np.tile(np.arange(256, dtype=np.uint8)[:, None], (2, 1, 3))
_PLANAR, _INTERLEAVED = (512, 256, 1), (1, 768, 3)
_SETTINGS = ("mean", "std", "inplace", "dtype", "scale")
_NUMBERS = frozenset({float, int, np.float64, np.float32})
_KEPT = 64


class _Table(NamedTuple):
    values: NDArray[Any]
    """A row for each channel. The kernel only moves them, so they are integers of the right size."""
    dtype: torch.dtype
    kind: type[torch.Tensor]
    planar: bool


_tables: dict[Hashable, _Table | None] = {}


def to_tensor(image: Any, steps: Sequence[Any], *, is_unseen: bool) -> torch.Tensor | None:
    """What the steps make of an image or of its bytes. None if they must run.

    It has their type, and their strides too unless only the collate will see it.
    """
    if (table := _table_for(image, steps)) is None:
        return None
    height, width = size_of(image)
    if (out := slots.current.take((3, height, width), table.dtype) if table.planar or is_unseen else None) is None:
        layout = (height * width, width, 1) if table.planar else (1, 3 * width, 3)
        out = torch.empty_strided((3, height, width), layout, dtype=table.dtype, device="cpu")
    if isinstance(image, torch.Tensor):
        source, (channel, row, pixel) = _start_of(image, np.dtype(np.uint8)), image.stride()
    else:
        source = image.ready().read() if type(image) is LazyImage else image
        channel, row, pixel = 1, source.strides[0] // source.itemsize, source.strides[1] // source.itemsize
    levels.look_up(
        source, row, pixel, channel, table.values, _start_of(out, table.values.dtype), *out.stride(), height, width
    )
    return out if table.kind is torch.Tensor else out.as_subclass(table.kind)


def _table_for(image: Any, steps: Sequence[Any]) -> _Table | None:
    if (form := _form_of(image)) is None or (settings := _settings_of(steps)) is None:
        return None
    key = (form, settings, torch.get_default_dtype())
    if key not in _tables and len(_tables) < _KEPT:
        _tables[key] = _table(form, steps)
    return _tables.get(key)


def _start_of(tensor: torch.Tensor, dtype: np.dtype[Any]) -> NDArray[Any]:
    """``Tensor.numpy()`` would forbid ``resize_()`` from then on."""
    return np.frombuffer(memoryview(ctypes.c_int64.from_address(tensor.data_ptr())), dtype)


def size_of(image: Any) -> tuple[int, ...]:
    """Height and width."""
    if isinstance(image, Image.Image):
        return image.height, image.width
    return tuple(image.shape[:2] if type(image) is np.ndarray else image.shape[1:])


def takes(image: Any) -> bool:
    return _form_of(image) is not None


def _form_of(image: Any) -> tuple[type, bool] | None:
    """Its type, and whether it is planar. A side of 1 has no stride of its own, which the table could not follow."""
    kind = type(image)
    if kind is LazyImage:
        return (kind, False) if min(image.size) > 1 else None
    if kind is np.ndarray:
        fits = image.dtype == np.uint8 and image.shape[2:] == (3,) and image.flags.c_contiguous
        return (kind, False) if fits and min(image.shape) > 1 and image.flags.writeable else None
    if known.is_image_tensor(image) and image.dtype is torch.uint8 and image.ndim == 3:
        channels, height, width = image.shape
        if channels == 3 and min(height, width) > 1:
            return {(height * width, width, 1): (kind, True), (1, 3 * width, 3): (kind, False)}.get(image.stride())
    return None


def _settings_of(steps: Sequence[Any]) -> Hashable | None:
    """Read for each image, since a program may change them."""
    settings: list[Any] = []
    for step in steps:
        if torch_internals.holds_tensors(step):
            return None
        settings.append(type(step))
        for value in map(vars(step).get, _SETTINGS):
            if value is None or value is False:
                pass
            elif type(value) in (np.ndarray, torch.Tensor):
                if value.ndim > 1 or getattr(value, "requires_grad", False):
                    return None
                value = (value.dtype, value.shape, *value.reshape(-1).tolist())
            elif type(value) in (list, tuple):
                if not _NUMBERS.issuperset(map(type, value)):
                    return None
                value = tuple(value)
            elif type(value) is dict:
                value = tuple(value.items())
            elif not isinstance(value, (int, float, torch.dtype)):
                return None
            settings.append(value)
    return tuple(settings)


def _table(form: tuple[type, bool], steps: Sequence[Any]) -> _Table | None:
    kind, planar = form
    value: Any = Image.fromarray(_RAMP) if kind is LazyImage else _RAMP.copy()
    if issubclass(kind, torch.Tensor):
        value = torch.from_numpy(value).permute(2, 0, 1)
        value = (value.contiguous() if planar else value).as_subclass(kind)
    try:
        for step in steps:
            value = step(value)
    except Exception:  # The real image is to give the error.
        return None
    if not isinstance(value, torch.Tensor) or value.shape != (3, 2, 256) or not value.is_cpu:
        return None
    size = value.element_size()
    shares_memory = kind is not LazyImage and value.dtype is torch.uint8
    if value.stride() not in (_PLANAR, _INTERLEAVED) or size > 8 or shares_memory:
        return None
    rows = value.as_subclass(torch.Tensor)[:, 0].contiguous().view(torch.uint8).numpy().view(f"u{size}")
    return _Table(rows, value.dtype, type(value), value.stride() == _PLANAR)
