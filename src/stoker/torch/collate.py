"""torch's default collate, stacking straight into the arena."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.common import torch_internals as internals
from stoker.loader.collate import stack_alike, stack_tensors
from stoker.transport import arena, tensors
from stoker.vision import slots

Entries = dict[Any, Callable[..., Any]]

ARRAY_DTYPES = frozenset(map(np.dtype, ("?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16")))
_strides = operator.attrgetter("strides")
_GATHERED_DTYPES = frozenset({torch.bfloat16, *(getattr(torch, dtype.name) for dtype in ARRAY_DTYPES)})


def faster_entries(entries: Entries, *, as_worker: bool) -> Entries:
    """Replacements for those entries of a collate map that are still torch's own."""
    faster: Entries = {}
    if entries.get(torch.Tensor) in (internals.stock_tensor_collate, _tensors_as_worker):
        if as_worker:
            faster[torch.Tensor] = _tensors_as_worker
        if entries.get(np.ndarray) is internals.stock_array_collate:
            faster[np.ndarray] = _arrays
    if entries.get(int) is internals.stock_int_collate:
        faster[int] = _ints
    return faster


def default_with(entries: Entries) -> Callable[[Any], Any]:
    """``default_collate`` with this map. It opens plain tuples and dicts without first asking what else they may be."""
    general = functools.partial(internals.collate_with_map, collate_fn_map=entries)
    if not is_stock(entries):
        return general
    on_tensors = entries[torch.Tensor]

    tensor, stack = torch.Tensor, torch.stack
    plain_layout = torch.strided if on_tensors is internals.stock_tensor_collate else None

    def collate(samples: Any) -> Any:
        kind = type(first := samples[0])
        if kind is tensor:
            if first.layout is plain_layout and not first.is_nested:
                return stack(samples)
            return on_tensors(samples, collate_fn_map=entries)
        if (kind is tuple or kind is list) and (len(samples) == 1 or len(set(map(len, samples))) == 1):
            return list(map(collate, zip(*samples)))  # noqa: B905
        if kind is dict and len(first) > 1:
            columns = map(list, zip(*map(operator.itemgetter(*first), samples)))  # noqa: B905
            return dict(zip(first, map(collate, columns)))  # noqa: B905
        return general(samples)

    return collate


def _tensors_as_worker(batch: Sequence[Any], *, collate_fn_map: Entries | None = None) -> Any:
    """Like torch in a worker, this gives the first sample's dtype, and refuses tensors that need gradients."""
    first = batch[0]
    if not first.is_cpu or first.is_nested or first.is_quantized or first.layout is not torch.strided:
        return internals.stock_tensor_collate(batch, collate_fn_map=collate_fn_map)
    if (placed := slots.current.stacked(batch)) is not None:
        return placed if type(first) is torch.Tensor else _like(first, placed)
    if type(first) is torch.Tensor and (first.nbytes * len(batch) < arena.SMALL or not arena.reuses_memory()):
        # Making the output first would cost half as much again.
        stacked = torch.stack(batch)  # type: ignore[arg-type]
        if type(stacked) is torch.Tensor and stacked.dtype is first.dtype and not stacked.requires_grad:
            return stacked.contiguous()  # It may have come out channels-last.
    out = tensors.empty((len(batch), *first.shape), first.dtype)
    if type(first) is torch.Tensor:
        return stack_tensors(batch, out)
    return torch.stack(batch, out=_like(first, out))  # type: ignore[arg-type]


def _like(first: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """A subclass decides for itself what type its batches have."""
    return first.new(out.untyped_storage()).resize_(out.shape)


def _arrays(batch: Sequence[Any], *, collate_fn_map: Entries | None = None) -> Any:
    first = batch[0]
    # torch hands arrays on to the map's entry for tensors, and a caller may bring a map with its own.
    stock = (collate_fn_map or {}).get(torch.Tensor) in (internals.stock_tensor_collate, _tensors_as_worker)
    plain = first.ndim or set(map(type, batch)) == {np.ndarray}  # NumPy would read a masked number as NaN.
    if stock and plain and first.dtype in ARRAY_DTYPES and first.size and _all_step_forwards(batch):
        stacked = stack_alike(batch)
        if stacked is not None:
            return torch.from_numpy(stacked)
    return internals.stock_array_collate(batch, collate_fn_map=collate_fn_map)


def _all_step_forwards(batch: Sequence[Any]) -> bool:
    """torch refuses negative strides. What has none at all is no array."""
    try:
        return min(map(min, filter(None, set(map(_strides, batch)))), default=0) >= 0
    except AttributeError:
        return False


def _ints(batch: Sequence[Any], *, collate_fn_map: Entries | None = None) -> Any:
    if set(map(type, batch)) == {int}:
        try:
            return torch.from_numpy(np.array(batch, np.int64))
        except OverflowError:
            pass
    return internals.stock_int_collate(batch, collate_fn_map=collate_fn_map)


def can_gather(columns: Sequence[Any]) -> bool:
    return bool(columns) and all(
        type(column) is torch.Tensor
        and column.is_cpu
        and column.layout is torch.strided
        and column.dtype in _GATHERED_DTYPES
        and not (column.requires_grad or column.is_nested)
        for column in columns
    )


def is_stock(entries: Entries) -> bool:
    """Whether plain data would be collated by no function of the user's."""
    return _is_stock(tuple(entries.items()))


@functools.lru_cache(8)
def _is_stock(entries: tuple[tuple[Any, Callable[..., Any]], ...]) -> bool:
    plain = (torch.Tensor, np.ndarray, int, float, bool, str, bytes, list, tuple, dict)
    return all(
        str(getattr(function, "__module__", "")).startswith(("torch.", __name__))
        for kinds, function in entries
        if any(issubclass(each, kinds) for each in plain)
    )
