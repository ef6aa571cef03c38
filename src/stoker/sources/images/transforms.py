"""What a user's ``transform`` expects of an image, and what its result means. It imports nothing of torchvision's."""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.common import dtypes
from stoker.errors import warn
from stoker.sources.images.decode import Image

_PACKAGE = "torchvision.transforms."
_CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
_CONVERTERS = ("ToPILImage", "ToTensor", "ToImage")
_NEUTRAL = ("Identity", "ToPureTensor")
_NEED_FLOATS = ("Normalize", "LinearTransformation", "GaussianNoise")
_TO_FLOATS = ("ToDtype", "ConvertImageDtype")
_NEED_TENSORS = ("RandomErasing", *_TO_FLOATS)
_V1_NEED_BYTES = ("RandAugment", "TrivialAugmentWide", "AutoAugment", "AugMix", "RandomPosterize", "RandomEqualize")
_COLOUR = (
    *_V1_NEED_BYTES,
    *("ColorJitter", "RandomPhotometricDistort", "RandomAutocontrast", "RandomAdjustSharpness", "RandomSolarize"),
    "RandomInvert",
)
"""They take floats to run from 0 to 1."""
_FOREIGN = ""


class Input(enum.Enum):
    ARRAY = enum.auto()
    PILLOW = enum.auto()
    BYTE_TENSOR = enum.auto()
    FLOAT_TENSOR = enum.auto()


class Chain:
    """A transform as its steps are now: a program may change them between epochs."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        self._steps = [(name, step) for name, step in _steps(transform) if name not in _NEUTRAL]
        self._names = {name for name, _ in self._steps}
        self.normalizes = "Normalize" in self._names
        self.adjusts_colours = not self._names.isdisjoint(_COLOUR)

    @functools.cached_property
    def input(self) -> Input:
        """Decided by the steps before the first that converts the image, or that comes from elsewhere."""
        found, makes_floats = Input.ARRAY, not self._names.isdisjoint(_TO_FLOATS)
        for at, (name, step) in enumerate(self._steps):
            if name in (_FOREIGN, *_CONVERTERS):
                return Input.BYTE_TENSOR if name == "ToPILImage" and at else found
            if name in _NEED_FLOATS or (name == "RandomErasing" and _erases_floats(step) and not makes_floats):
                _refuse_steps_for_bytes(self._steps[:at], name)
                return Input.FLOAT_TENSOR
            if name in _NEED_TENSORS or (_takes(step, sys.modules["torch"].Tensor) and not _takes(step, Image.Image)):
                found = Input.BYTE_TENSOR
            elif found is Input.ARRAY:
                found = Input.PILLOW
            if name in ("PILToTensor", *_TO_FLOATS):
                break
        return found

    @functools.cached_property
    def _skips_arrays(self) -> bool:
        """True if it holds a v2 step, which passes over an array in silence, and nothing that converts one."""
        inner = [
            each for _, step in self._steps for each in (step.modules() if hasattr(step, "named_modules") else [step])
        ]
        skips = any(
            _takes(each, Image.Image) and not _takes(each, np.ndarray) and not _holds_others(each) for each in inner
        )
        return skips and not any(type(each).__name__ in _CONVERTERS for each in inner)

    @property
    def keeps_scale(self) -> bool:
        """True if floats that it returns are known to run from 0 for black to 1 for white."""
        return all(
            type(step).__module__.startswith(_PACKAGE)
            and name not in (_FOREIGN, "Lambda", "Normalize", "LinearTransformation")
            and (name != "ToDtype" or step.scale)
            for name, step in self._steps
        )

    def __call__(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """``pixels`` has its channels first only for a tensor. The result has them last, and may be a view."""
        if self.input is Input.PILLOW:
            result = self._transform(Image.fromarray(pixels))
        else:
            result = self._transform(pixels if self.input is Input.ARRAY else dtypes.as_tensor(pixels))
        if self.input is Input.ARRAY and type(result) is np.ndarray and self._skips_arrays:
            warn(
                "transform got an array and returned one, so its torchvision v2 steps did nothing: they pass over "
                "arrays. Put v2.ToPILImage() before them."
            )
        is_tensor = isinstance(result, getattr(sys.modules.get("torch"), "Tensor", ()))
        rgb = dtypes.to_array(result) if is_tensor else np.asarray(result)
        # Where both ends are 3, only torchvision's steps say which holds the channels.
        if is_tensor and rgb.ndim == 3 and len(rgb) == 3 and (rgb.shape[2] != 3 or self._names != {_FOREIGN}):
            rgb = rgb.transpose(1, 2, 0)
        if not (rgb.dtype == np.uint8 or rgb.dtype.kind == "f") or rgb.shape[2:] != (3,) or not rgb.size:
            raise TypeError(
                "transform must return a (3, height, width) tensor, a (height, width, 3) uint8 array or an RGB Pillow "
                f"image, not {type(result).__name__} of {rgb.dtype} and shape {rgb.shape}. For several, pass views=."
            )
        return rgb


def _steps(step: Any) -> Iterator[tuple[str, Any]]:
    """Each step that is no container, with its name in torchvision."""
    name = _name(step)
    if name in ("Sequential", *_CONTAINERS):
        for inner in step if name == "Sequential" else step.transforms:
            yield from _steps(inner)
    else:
        yield name, step


def _name(step: Any) -> str:
    """A subclass counts as torchvision's own, unless it is called in its own way or asks for arrays."""
    for kind in type(step).__mro__:
        if (
            kind.__module__.startswith(_PACKAGE)
            or kind.__module__ == "torch.nn.modules.container"
            or _is_identity(kind)
        ):
            name = kind.__name__
            takes_arrays = _takes(step, np.ndarray) or (name == "Lambda" and not hasattr(step, "types"))
            return _FOREIGN if takes_arrays and name not in _CONVERTERS else name
        if "__call__" in vars(kind) or "forward" in vars(kind):
            break
    return _FOREIGN


def _holds_others(step: Any) -> bool:
    return type(step).__name__ in (*_CONTAINERS, *_NEUTRAL)


def _is_identity(kind: type) -> bool:
    return kind is getattr(sys.modules.get("torch.nn"), "Identity", None)


def _takes(step: Any, kind: type) -> bool:
    """Whether a v2 step declares that it transforms this type. It passes over others in silence."""
    declared = getattr(step, "types", None) if type(step).__name__ == "Lambda" else None
    classes = declared or getattr(step, "_transformed_types", ())
    return any(isinstance(each, type) and issubclass(kind, each) for each in classes)


def _levels(setting: Any) -> list[float]:
    return list(np.ravel(setting)) if isinstance(setting, (int, float, list, tuple)) else []


def _erases_floats(step: Any) -> bool:
    """Noise, or a level that is neither black nor a byte's."""
    levels = _levels(step.value)
    return not levels or (any(levels) and max(levels) <= 1)


def _refuse_steps_for_bytes(steps: list[tuple[str, Any]], needs_floats: str) -> None:
    for name, step in steps:
        levels = [each for setting in ("fill", "value", "threshold") for each in _levels(getattr(step, setting, None))]
        is_v1 = not hasattr(step, "_transformed_types")
        if name == "JPEG" or (is_v1 and name in _V1_NEED_BYTES) or max(levels, default=0) > 1:
            raise TypeError(
                f"In transform, {name} works on levels from 0 to 255, and {needs_floats} after it on floats. "
                "Put a conversion between them, such as ToTensor() or ToDtype(torch.float32, scale=True)."
            )
