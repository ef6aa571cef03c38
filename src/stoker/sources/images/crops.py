"""Which part of a picture a sample shows. Pure geometry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

Box = tuple[float, float, float, float]
"""Left, top, right and bottom. An axis whose ends are swapped is mirrored."""

_TRIES = 10
DRAWS = 3 + 2 * _TRIES
"""Uniform numbers for each sample. The count is fixed, so that skipping one sample leaves the others as they were."""

# The EXIF orientations under which the stored picture is transposed, then mirrored across, then upside down.
TRANSPOSED, _MIRRORED, _UPSIDE_DOWN = (5, 6, 7, 8), (2, 3, 6, 7), (3, 4, 7, 8)


@dataclass(frozen=True)
class Cropping:
    kind: str | None
    size: tuple[int, int] | None
    """Height and width."""
    flip: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]
    center_fraction: float

    @property
    def is_random(self) -> bool:
        return self.flip or self.kind == "random"

    def box(self, width: int, height: int, draws: Sequence[float]) -> Box:
        if self.kind == "random":
            left, top, right, bottom = self._random(width, height, draws)
        elif self.kind == "center" and self.size is not None:
            left, top, right, bottom = _centred(width, height, self.size[1] / self.size[0], self.center_fraction)
        else:
            left, top, right, bottom = 0, 0, width, height
        if self.flip and draws[0] < 0.5:
            left, right = right, left
        return float(left), float(top), float(right), float(bottom)

    def _random(self, width: int, height: int, draws: Sequence[float]) -> Box:
        """Boxes have the distribution of torchvision's ``RandomResizedCrop``."""
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for at in range(3, DRAWS, 2):
            area = width * height * (least + (most - least) * draws[at])
            ratio = narrowest * (widest / narrowest) ** draws[at + 1]
            across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < across <= width and 0 < down <= height:
                left, top = int(draws[1] * (width - across + 1)), int(draws[2] * (height - down + 1))
                return left, top, left + across, top + down
        return _centred(width, height, min(max(width / height, narrowest), widest), 1)


def _centred(width: int, height: int, ratio: float, fraction: float) -> Box:
    across, down = min(width, height * ratio) * fraction, min(height, width / ratio) * fraction
    return (width - across) / 2, (height - down) / 2, (width + across) / 2, (height + down) / 2


def unmirrored(box: Box, width: int, height: int, orientation: int) -> Box:
    """A box of the upright picture, of this size, in the stored one after any transposition."""
    left, top, right, bottom = box
    if orientation in _MIRRORED:
        left, right = width - left, width - right
    if orientation in _UPSIDE_DOWN:
        top, bottom = height - top, height - bottom
    return left, top, right, bottom
