"""``batch_transform``: the user's function of a whole batch, such as mixup, however the source is read."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.common import dtypes, trees
from stoker.common.checks import check_function
from stoker.errors import add_note, require, warn
from stoker.sources.base import Reading, Rows, Source, has_fields, makes_batches, row_of

BatchTransform = Callable[..., Any]


class TransformsBatches(Source):
    """A source of ``(images, labels)`` or ``(images, labels, fields)`` whose ``batch`` ends in ``_transformed``."""

    _batch_transform: BatchTransform | None = None

    def _transformed(self, batch: Any, reading: Reading) -> Any:
        if self._batch_transform is None or batch is None or not len(batch[1]):
            return batch
        if reading.is_part or (reading.refills and len(batch[1]) < len(reading.rows)):
            return batch
        return _apply(self._batch_transform, batch)

    def sample(self, row: int) -> Any:
        if self._batch_transform is None:
            return super().sample(row)
        warn(
            "A sample was read alone, so batch_transform has no other to mix it with. To train, give a loader the "
            "source itself, a Subset of it, or a Mix of built-in sources."
        )
        return self._samples([row])[0]

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]]:
        """For loaders that collate. Without a transform it is absent, and they read row by row."""
        if self._batch_transform is None or not makes_batches(self):
            raise AttributeError("__getitems__")
        return self._samples

    def _samples(self, indices: Sequence[int] | Rows) -> list[Any]:
        assert self._batch_transform is not None
        rows = self.checked(indices)
        reading = Reading(rows)
        reading.is_part = len(rows) == 1
        batch = self.batch(rows, reading)
        if reading.is_part:  # timm's Mixup takes only pairs, and a loader that skips tries each row alone.
            batch = _apply(self._batch_transform, trees.map_leaves(_twice, batch, has_fields))
        try:
            return [row_of(batch, at) for at in range(len(rows))]
        except (IndexError, TypeError) as error:
            raise TypeError(
                f"The result of batch_transform cannot be cut into {len(rows)} samples ({error}). Return one entry "
                "for each row in every part, or use stoker's loaders without a collate function."
            ) from None


def checked(transform: Any) -> BatchTransform:
    check_function("batch_transform", transform, of="(images, labels)")
    require("torch", "torch")  # Now, so that workers inherit it and seed it.
    function: BatchTransform = transform
    return function


def shared_by(sources: Sequence[Any]) -> BatchTransform | None:
    """The transform that is the same object in all of them."""
    first, *others = (each._batch_transform if isinstance(each, TransformsBatches) else None for each in sources)
    return first if all(each is first for each in others) else None


def _apply(transform: BatchTransform, batch: tuple[Any, ...]) -> Any:
    require("torch", "torch")
    images, *rest = trees.map_leaves(dtypes.column_to_torch, batch, has_fields)
    if isinstance(images, tuple) and (tv_tensors := sys.modules.get("torchvision.tv_tensors")):
        images = tuple(map(tv_tensors.Image, images))  # Of plain tensors, v2 would transform only the first.
    aside = batch[2:] if len(batch) > 2 and not _takes_fields(transform) else ()
    try:
        result = transform(images, *rest[: len(rest) - len(aside)])
    except Exception as error:
        add_note(error, f"It was in batch_transform, with a batch of {len(batch[1])}.")
        raise
    if not (isinstance(result, (tuple, list)) or (trees.is_container(result) and not aside)):
        raise TypeError(f"batch_transform must return a batch, such as (images, labels), not {type(result).__name__}.")
    result = trees.map_leaves(_to_array, result)
    if not (type(result) in (tuple, list) or aside):
        return result
    # In a source's batch, a list holds rows.
    views = isinstance(images, tuple) and type(result[0]) is list
    return (tuple(result[0]) if views else result[0], *result[1:], *aside)


def _takes_fields(transform: BatchTransform) -> bool:
    try:
        parameters = inspect.signature(getattr(transform, "forward", transform)).parameters.values()
    except (TypeError, ValueError):
        return False
    required = [each for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]
    return len(required) > 2


def _to_array(leaf: Any) -> Any:
    return dtypes.to_array(leaf) if isinstance(leaf, sys.modules["torch"].Tensor) else leaf


def _twice(column: Any) -> Any:
    return column * 2 if isinstance(column, list) else np.repeat(column, 2, axis=0)
