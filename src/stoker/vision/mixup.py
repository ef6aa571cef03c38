"""``MixUp``'s sum, one image at a time: that stays in the cache, and needs no batch-sized temporaries."""

from __future__ import annotations

from typing import Any

import torch

from stoker.transport import arena, tensors
from stoker.vision import known


def takes(batch: Any, size: int) -> bool:
    if not known.is_image_tensor(batch):
        return False
    fits = batch.ndim == 4 and len(batch) == size and batch.is_floating_point() and batch.is_contiguous()
    return bool(fits and min(batch.shape) > 1 and batch.nbytes >= size * arena.SMALL)


def mix(batch: torch.Tensor, share: float) -> torch.Tensor:
    images = batch.as_subclass(torch.Tensor).unbind()
    out, part = tensors.empty(batch.shape, batch.dtype), torch.empty_like(images[0])
    for number, mixed in enumerate(out.unbind()):
        torch.mul(images[number - 1], 1.0 - share, out=mixed).add_(torch.mul(images[number], share, out=part))
    return out if type(batch) is torch.Tensor else out.as_subclass(type(batch))
