"""Kernels in place of the functions that torchvision's steps call on a ``LazyImage``.

Every private name of torchvision's that the replacement uses is here.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torchvision import transforms
from torchvision.transforms import _functional_pil, _functional_tensor

from stoker.vision import blur, colours
from stoker.vision.lazy import LazyImage
from stoker.vision.pixels import Pixels

Around = Callable[..., Any]
_V2 = "torchvision.transforms.v2.functional"


def _with(kernel: Callable[..., Pixels | None], *, keeps_info: bool) -> Around:
    """For a function of an image and at most one number."""

    def around(original: Callable[..., Any], image: Any, *args: Any, **named: Any) -> Any:
        numbers = [*args, *named.values()]
        if type(image) is LazyImage and all(type(each) in (int, float) for each in numbers):
            pixels = kernel(image.ready().read(), *numbers)
            if pixels is not None:
                return image.holding(pixels, kernel.__name__, keeps_info=keeps_info)
        return original(image, *args, **named)

    return around


def _grey(pixels: Pixels, channels: int) -> Pixels | None:
    return colours.grey(pixels) if channels == 3 else None


def _blur(weights_of: Callable[..., torch.Tensor]) -> Around:
    def around(original: Callable[..., Any], img: Any, kernel_size: Any, sigma: Any = None) -> Any:
        if type(img) is LazyImage and _is_pair(kernel_size, int) and _is_pair(sigma, float):
            fits = all(size % 2 and size // 2 < side for size, side in zip(kernel_size, img.size, strict=True))
            weights = weights_of(kernel_size, sigma, torch.float32, torch.device("cpu")).numpy()
            if fits and (pixels := blur.blur(img.ready().read(), weights)) is not None:
                return img.holding(pixels, ("blur", *kernel_size), keeps_info=False)
        return original(img, kernel_size, sigma)

    return around


def _is_pair(values: Any, kind: type) -> bool:
    return type(values) in (list, tuple) and list(map(type, values)) == [kind, kind] and min(values) > 0


_ADJUSTMENTS = {
    "adjust_brightness": _with(colours.brightness, keeps_info=False),
    "adjust_contrast": _with(colours.contrast, keeps_info=False),
    "adjust_saturation": _with(colours.saturation, keeps_info=True),
    "adjust_sharpness": _with(colours.sharpness, keeps_info=True),
    "adjust_hue": _with(colours.hue, keeps_info=False),
    "posterize": _with(colours.posterize, keeps_info=True),
    "solarize": _with(colours.solarize, keeps_info=True),
    "equalize": _with(colours.equalize, keeps_info=True),
    "autocontrast": _with(colours.autocontrast, keeps_info=True),
}
_GREY, _BLUR = _with(_grey, keeps_info=False), _blur(_functional_tensor._get_gaussian_kernel2d)
_POLICIES = (transforms.RandAugment, transforms.TrivialAugmentWide, transforms.AutoAugment)


def _magnitudes(original: Callable[..., Any], self: Any, *args: Any, **named: Any) -> Any:
    """v1 builds the same dozen tensors for each image."""
    if type(self) in _POLICIES and not named and all(type(each) in (int, tuple) for each in args):
        return _kept(original, torch.get_default_dtype(), *args)
    return original(self, *args, **named)


@functools.lru_cache(16)
def _kept(original: Callable[..., Any], dtype: torch.dtype, *args: Any) -> Any:
    return original(None, *args)


def hooks() -> Iterator[tuple[Any, str, Around]]:
    if _V2 in sys.modules:
        _register_with_v2()
    for name, around in _ADJUSTMENTS.items():
        yield _functional_pil, name, around
    yield _functional_pil, "to_grayscale", _GREY
    yield transforms.functional, "gaussian_blur", _BLUR
    for policy in _POLICIES:
        yield policy, "_augmentation_space", _magnitudes


@functools.cache
def _register_with_v2() -> None:
    """v2 chooses a function by the image's type, so these concern no other image and may stay."""
    from PIL import Image
    from torchvision.transforms.v2 import functional
    from torchvision.transforms.v2.functional import _misc, _utils

    for name, around in {**_ADJUSTMENTS, "gaussian_blur": _blur(_misc._get_gaussian_kernel2d)}.items():
        kernels = _utils._KERNEL_REGISTRY[getattr(functional, name)]
        kernels[LazyImage] = functools.partial(around, kernels[Image.Image])
