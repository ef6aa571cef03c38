"""Faster ``tensordict[rows]`` on memory-mapped fields, inside worker processes only.

TensorDict hands the list to each field in turn, and torch converts it again each time and then gathers element by
element. The same tensor comes from converting it once and copying whole rows.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch

from stoker.torch.collate import can_gather
from stoker.transport import tensors

FEWEST_ROWS = 64
"""Under this, the checks cost more than they save."""

_last: tuple[list[Any] | None, list[Any], torch.Tensor | None] = (None, [], None)


def _as_tensor(rows: list[Any]) -> torch.Tensor | None:
    global _last
    known, contents, tensor = _last
    if rows is not known or rows != contents:
        fits = set(map(type, rows)) == {int} and min(rows) >= 0 and max(rows) <= sys.maxsize
        tensor = torch.from_numpy(np.array(rows, np.int64)) if fits else None
        _last = (rows, rows.copy(), tensor)
    return tensor


def gather(field: torch.Tensor, item: Any, *, into_arena: bool) -> torch.Tensor | None:
    """None for everything but valid row numbers, so that torch's own rules and errors apply."""
    rows = item[0] if type(item) is tuple and len(item) == 1 else item
    if type(rows) is list and len(rows) >= FEWEST_ROWS:
        rows = _as_tensor(rows)
    if type(rows) is not torch.Tensor or rows.dtype is not torch.int64 or rows.dim() != 1 or len(rows) < FEWEST_ROWS:
        return None
    plain = field.as_subclass(torch.Tensor)
    if not (can_gather([plain, rows]) and plain.dim() and plain.numel() and plain.is_contiguous()):
        return None
    lowest, highest = map(int, torch.aminmax(rows))
    if lowest < 0 or highest >= len(plain):
        return None
    if not into_arena:
        return plain.index_select(0, rows)
    return torch.index_select(plain, 0, rows, out=tensors.empty((len(rows), *plain.shape[1:]), plain.dtype))


def speed_up_row_lists(*, into_arena: bool) -> None:
    """``into_arena`` is for datasets whose samples are batches already, and are sent as they are."""
    kind: Any = getattr(sys.modules.get("tensordict"), "MemoryMappedTensor", None)
    if kind is None:
        return
    original = kind.__getitem__

    def __getitem__(field: torch.Tensor, item: Any) -> Any:
        rows = gather(field, item, into_arena=into_arena)
        return original(field, item) if rows is None else rows

    kind.__getitem__ = __getitem__
