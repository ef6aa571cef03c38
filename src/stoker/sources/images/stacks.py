"""One view's images in a batch: their memory, and the way there through the view's transform."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.images import render
from stoker.sources.images.arguments import IMAGENET
from stoker.sources.images.crops import Box
from stoker.sources.images.decode import Picture
from stoker.sources.images.transforms import Chain, Input
from stoker.sources.images.views import Cut, View
from stoker.transport import arena

Output = tuple[str, render.Statistics | None, bool]
"""The type, the normalisation, and whether channels come first."""

_CANVASES: dict[Input, Output] = {
    Input.BYTE_TENSOR: ("uint8", None, True),
    Input.FLOAT_TENSOR: ("float32", None, True),
}


class SizesDiffer(Exception):
    pass


class Stack:
    """Making one compiles the kernels that it needs."""

    def __init__(self, view: View, output: Output, count: int) -> None:
        self.view, self._statistics, self._count = view, output[1], count
        self._painter = self._first_painter = render.painter(*output)
        self._chain = None if view.transform is None else Chain(view.transform)
        if self._chain is not None:
            self._first_painter = render.painter(*_CANVASES.get(self._chain.input, ()))
            self._painter.copy(np.zeros((1, 1, 3), np.uint8), np.empty(self._painter.shape(1, 1), self._painter.dtype))
        self._images = np.empty((0, *self._painter.shape(*view.cropping.size or (0, 0))), self._painter.dtype)
        self._canvas: NDArray[Any] = self._images

    def size(self, picture: Picture, orientation: int) -> tuple[int, int]:
        width, height = render.upright_size(picture, orientation)
        return self.view.cropping.size or (height, width)

    @property
    def is_rough(self) -> bool:
        return self.view.cropping.kind == "random" and self.view.interpolation == "bilinear"

    def paint(self, at: int, picture: Picture, box: Box, orientation: int, decoded: render.Decoded | None) -> None:
        painter = self._first_painter
        shape = painter.shape(*self.size(picture, orientation))
        self._canvas = self._slot(at, shape) if self._chain is None else np.empty(shape, painter.dtype)
        cubic = self.view.interpolation == "bicubic"
        painter.paint(picture, box, orientation, self._canvas, self.is_rough, cubic=cubic, decoded=decoded)

    def transform(self, at: int) -> None:
        """Finish what ``paint`` began."""
        if self._chain is None:
            return
        rgb = self._chain(self._canvas)
        out = self._slot(at, self._painter.shape(*rgb.shape[:2]))
        if rgb.dtype == np.uint8:
            self._painter.copy(rgb, out)
        else:
            self._painter.copy_floats(rgb, out, normalize=self._must_normalize(self._chain, rgb))

    def _must_normalize(self, chain: Chain, rgb: NDArray[Any]) -> bool:
        if self._painter.dtype.kind != "f":
            raise TypeError(f'transform returned {rgb.dtype}, which dtype="uint8" cannot hold. Pass a float dtype.')
        if self._statistics is None or (chain.normalizes and self._statistics == IMAGENET):
            return False
        if not chain.keeps_scale:
            raise TypeError(
                "For Images to normalise it, transform must return a uint8 tensor, a uint8 array or an RGB Pillow "
                f"image, not ndarray of {rgb.dtype} or a tensor of it, which may be normalised already. Pass "
                "normalize=None to keep its values as they are."
            )
        return True

    def _slot(self, at: int, shape: tuple[int, ...]) -> Any:
        """The batch takes the shape of its first image."""
        if not len(self._images) or self._images.shape[1:] != shape:
            if at:
                raise SizesDiffer(shape)
            self._images = arena.empty((self._count, *shape), self._painter.dtype)
        return self._images[at]

    def first(self, count: int) -> NDArray[Any]:
        return self._images if count == self._count else self._images[:count]


def paint_all(stacks: list[Stack], at: int, picture: Picture, draws: list[list[float]], orientation: int) -> Cut:
    """From one decode, which is as fine and goes as far down as any view needs."""
    width, height = render.upright_size(picture, orientation)
    boxes = [stack.view.cropping.box(width, height, each) for stack, each in zip(stacks, draws, strict=True)]
    decoded = None
    if len(stacks) > 1 and not picture.is_deep:
        needs = [
            render.needs(picture, box, orientation, stack.size(picture, orientation), stack.is_rough)
            for stack, box in zip(stacks, boxes, strict=True)
        ]
        decoded = picture.decode(min(reduction for reduction, _ in needs), max(bottom for _, bottom in needs))
    for stack, box in zip(stacks, boxes, strict=True):
        stack.paint(at, picture, box, orientation, decoded)
    return Cut(boxes, height, width, orientation)
