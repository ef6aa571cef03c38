"""The data that a DGL sampler does not prefetch. It is gathered when read, or ahead if the script has just read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker.common.torch_internals import version_of
from stoker.device.transfer import Transfer
from stoker.errors import warn
from stoker.graph.arrays import Array, row_bytes
from stoker.graph.dropin import as_rows, tensor_of
from stoker.graph.recipe import Role
from stoker.graph.sampler import gather
from stoker.transport import arena
from stoker.transport.recycler import Recycler

Key = tuple[int, Role, str]
"""A block's number, one of its frames, and a name in that."""
Ids = Mapping[tuple[int, Role], Array]

# torch does not count writes through ``.data`` or NumPy, so rows that went ahead are compared with the graph's too.
_FULL_CHECKS = 8
_ROWS_CHECKED_LATER = 64


@dataclass
class History:
    """What a loader keeps between epochs."""

    read: set[Key] = field(default_factory=set)
    """Since the last batch was delivered."""
    checks: dict[Key, int] = field(default_factory=dict)
    changing: set[Key] = field(default_factory=set)


class Snapshot(NamedTuple):
    """A tensor as it was when rows were gathered from it, with every ``step``-th of those."""

    tensor: Any
    version: int
    step: int
    rows: Array


class Features:
    """One epoch's. ``gather_ahead`` runs on the thread that sends batches, and the rest on the trainer's."""

    def __init__(self, history: History, move: Transfer | None) -> None:
        self._history = history
        self._move = move
        self._memory = Recycler()
        self._wanted: list[tuple[Key, Any, int, Array]] = []

    def expect(self, tensors: Mapping[Role, Mapping[str, Any]]) -> None:
        """Take what has been read of late as what will be read next."""
        wanted = []
        for key in sorted(self._history.read - self._history.changing):
            tensor = tensors[key[1]].get(key[2])
            if (rows := as_rows(tensor)) is not None and not tensor.is_inference():  # Those have no version.
                wanted.append((key, tensor, version_of(tensor), rows))
        self._wanted = wanted

    def gather_ahead(self, ids: Ids, room: int) -> tuple[dict[Key, Snapshot], dict[Key, Any]]:
        snapshots, gathered = {}, {}
        for key, tensor, version, source in self._wanted:
            if key[:2] in ids and (size := len(ids[key[:2]]) * row_bytes(source)) <= room:
                rows, room = self._gather(source, ids[key[:2]]), room - size
                is_new = self._history.checks.get(key, 0) < _FULL_CHECKS
                step = 1 if is_new else len(rows) // _ROWS_CHECKED_LATER + 1
                snapshots[key] = Snapshot(tensor, version, step, np.ascontiguousarray(rows[::step]))
                gathered[key] = tensor_of(rows)
        return snapshots, gathered

    def read(self, key: Key, tensor: Any, ids: Array, ahead: dict[Key, tuple[Snapshot, Any]]) -> Any:
        """The rows that a host tensor has now, where batches go. Each reader gets its own, which it may write to."""
        self._history.read.add(key)
        source, (snapshot, rows) = as_rows(tensor), ahead.pop(key, (None, None))
        if source is None:
            rows = tensor.index_select(0, tensor_of(ids).long())
        elif snapshot is not None and self._is_current(key, snapshot, tensor, source, ids):
            return tensor_of(rows, tensor.dtype)
        else:
            rows = tensor_of(self._gather(source, ids), tensor.dtype)
        return rows if self._move is None else self._move(rows)

    def _is_current(self, key: Key, snapshot: Snapshot, tensor: Any, source: Array, ids: Array) -> bool:
        history = self._history
        if snapshot.tensor is tensor and snapshot.version == version_of(tensor) and key not in history.changing:
            if np.array_equal(self._gather(source, ids[:: snapshot.step]), snapshot.rows):
                history.checks[key] = history.checks.get(key, 0) + 1
                return True
            if snapshot.step > 1:
                warn(
                    f"The graph's {key[2]!r} was changed through .data or NumPy, so earlier batches may have had rows "
                    "from before such a change. Pass use_prefetch_thread=False, or write to the tensor itself."
                )
        history.changing.add(key)
        return False

    def _gather(self, source: Array, ids: Array) -> Array:
        outer = arena.recycle_with(self._memory)
        try:
            return gather(source, ids)
        finally:
            arena.recycle_with(outer)
