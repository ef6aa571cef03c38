"""Samples that are made in their places in the batch, so that collating has nothing to copy.

Only a worker process does this, and only for a default collate. If user code keeps such a sample, the arena sends a
copy of the batch.
"""

from __future__ import annotations

import math
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from stoker.engine.worker.step import Step
from stoker.transport import arena, tensors
from stoker.vision import known

if TYPE_CHECKING:
    import torch


class Slots:
    def __init__(self) -> None:
        self._last: Callable[[], Any] = lambda: None
        self._is_kept = False
        os.register_at_fork(after_in_child=lambda: self._clear(0))  # A child would write into the same memory.
        self._clear(0)

    def _clear(self, count: int) -> None:
        self._count, self._position, self._is_collating = count, -1, False
        self._memory: Any = None
        self._form: tuple[Any, ...] = ()
        self.are_unseen = False
        """True if nothing looks at a folder's samples before they are collated."""
        self._given: dict[int, weakref.ref[Any]] = {}

    def load(self, dataset: Any, collate: Callable[[Any], Any], indices: list[Any], step: Step) -> Any:
        return self.fill(lambda index: dataset[index], collate, indices, step, are_unseen=_is_folder(dataset))

    def fill(
        self, read: Callable[[Any], Any], collate: Callable[[Any], Any], indices: Any, step: Step, *, are_unseen: bool
    ) -> Any:
        def read_next(index: Any) -> Any:
            self._position += 1
            return read(index)

        self._is_kept = self._is_kept or self._last() is not None  # One kept sample would pin a whole batch.
        self._clear(0 if self._is_kept else len(indices))
        self.are_unseen = bool(self._count) and are_unseen
        try:
            samples = step.read_each(read_next, indices)
            self._is_collating = True
            return step.collate(collate, samples)
        finally:
            self._clear(0)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """The place of the sample that is being read, for the first tensor that asks."""
        if not 0 <= self._position < self._count or self._position in self._given or self._is_collating:
            return None
        size = math.prod(shape) * dtype.itemsize
        if not self._form:
            self._form = (shape, dtype)
            if size >= arena.SMALL and (memory := arena.allocate(self._count * size)) is not None:
                self._memory, self._last = memory, weakref.ref(memory)
        if self._memory is None or self._form != (shape, dtype):
            return None
        part = self._memory[self._position * size : (self._position + 1) * size]
        self._given[self._position] = weakref.ref(part)
        return tensors.over(part, dtype, shape)

    def stacked(self, samples: Sequence[Any]) -> torch.Tensor | None:
        """None unless some are in their places, and the places of the others are free to copy them to."""
        if not self._is_collating or self._memory is None or len(samples) != self._count:
            return None
        if not all(known.is_image_tensor(each) and (each.shape, each.dtype) == self._form for each in samples):
            return None
        shape, dtype = self._form
        out = tensors.over(self._memory, dtype, (self._count, *shape))
        start, size = out.data_ptr(), out.nbytes // self._count
        strays = [
            at for at, each in enumerate(samples) if each.data_ptr() != start + at * size or not each.is_contiguous()
        ]
        if len(strays) == self._count or any(at in self._given and self._given[at]() is not None for at in strays):
            return None
        for at in strays:
            out[at].copy_(samples[at])
        self._memory = None
        return out


def _is_folder(dataset: Any) -> bool:
    from torch.utils.data import ConcatDataset, Subset

    if type(dataset) is ConcatDataset:
        return all(map(_is_folder, dataset.datasets))
    if type(dataset) is Subset:
        return _is_folder(dataset.dataset)
    folders = sys.modules.get("torchvision.datasets.folder")
    is_folder = folders is not None and type(dataset) in (folders.ImageFolder, folders.DatasetFolder)
    return is_folder and known.package_of(type(dataset).__getitem__) == "torchvision"


current = Slots()
