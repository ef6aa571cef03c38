"""The data that a DGL sampler does not prefetch. It is gathered when read, or ahead if the script has just read it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from stoker.common.torch_internals import version_of
from stoker.device.transfer import Transfer
from stoker.errors import warn
from stoker.graph import dgl_internals
from stoker.graph.arrays import Array, row_bytes
from stoker.graph.dropin import as_rows, tensor_of
from stoker.graph.layers import Frame
from stoker.graph.recipe import Role
from stoker.graph.sampler import gather
from stoker.transport import arena
from stoker.transport.recycler import Recycler

Key = tuple[Frame, str]
"""One of a batch's frames, and a name in that."""

# torch does not count writes through ``.data`` or NumPy, so rows that went ahead are compared with the graph's too:
# all of this batch's and the last one's in the first batches, and then some of each.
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


Ahead = dict[Key, tuple[Snapshot, Any]]
"""A batch's rows that went ahead, and have not been read yet."""


def tensors_of(graph: Any) -> dict[Role, list[dict[str, Any]]]:
    """For each type."""
    nodes, edges = (
        [{name: dgl_internals.stored(each) for name, each in own.items()} for own in data]
        for data in dgl_internals.columns(graph)
    )
    return {"inputs": nodes, "seeds": nodes, "edges": edges}


class Features:
    """One epoch's. ``gather_ahead`` runs on the thread that sends batches, and the rest on the trainer's."""

    def __init__(self, graph: Any, history: History, move: Transfer | None, *, goes_ahead: bool) -> None:
        self._graph, self._structure = graph, dgl_internals.structure_of(graph)
        self._tensors = tensors_of(graph)
        self._selectors: dict[int, Any] = {}
        """By the id of a tensor, which its selector keeps alive."""
        self._history = history
        self._move = move
        self._goes_ahead = goes_ahead and move is not None
        self._memory = Recycler()
        self._last: dict[Key, tuple[Array, Array]] = {}
        """The ids and rows that were compared last. A script most often writes to those of the batch that it has."""
        self._wanted: list[tuple[Key, Any, int, Array]] = []
        self._expect()

    def _expect(self) -> None:
        """Take what has been read of late as what will be read next."""
        wanted = []
        for key in sorted(self._history.read - self._history.changing) if self._goes_ahead else ():
            (_, role, kind), name = key
            tensor: Any = self._tensors[role][kind].get(name) if kind < len(self._tensors[role]) else None
            if (rows := as_rows(tensor)) is not None and not tensor.is_inference():  # Those have no version.
                wanted.append((key, tensor, version_of(tensor), rows))
        self._wanted = wanted

    def gather_ahead(self, on_host: Callable[[Frame], Array], room: int) -> tuple[dict[Key, Snapshot], dict[Key, Any]]:
        snapshots, gathered = {}, {}
        for key, tensor, version, source in self._wanted:
            ids = on_host(key[0])  # The fanouts may change.
            if ids is not None and (size := len(ids) * row_bytes(source)) <= room:
                rows, room = self._gather(source, ids), room - size
                is_new = self._history.checks.get(key, 0) < _FULL_CHECKS
                step = 1 if is_new else len(rows) // _ROWS_CHECKED_LATER + 1
                snapshots[key] = Snapshot(tensor, version, step, np.ascontiguousarray(rows[::step]))
                gathered[key] = tensor_of(rows)
        return snapshots, gathered

    def deliver(
        self, device: Any, on_host: Callable[[Frame], Array], ahead: Ahead
    ) -> Callable[[Frame, Any, Container[str]], dict[str, Any]]:
        """Call it for each batch, with its ids on the host. The result makes a frame's columns, but for those named."""
        if dgl_internals.structure_of(self._graph) is self._structure:  # Or this epoch's ids would not fit the data.
            self._tensors = tensors_of(self._graph)
        self._expect()
        self._history.read.clear()
        self._selectors = {
            id(each): self._selectors.get(id(each)) or dgl_internals.selector(each, device)
            for role in ("inputs", "edges")
            for data in self._tensors[role]
            for each in data.values()
        }

        def columns(frame: Frame, ids: Any, gathered: Container[str]) -> dict[str, Any]:
            made: dict[str, Any] = {}
            for name, tensor in self._tensors[frame[1]][frame[2]].items():
                if name in gathered:
                    made[name] = None  # It keeps its place.
                else:
                    read = functools.partial(self._read, (frame, name), tensor, on_host(frame), ahead)
                    made[name] = self._selectors[id(tensor)](ids, read)
            return made

        return columns

    def _read(self, key: Key, tensor: Any, ids: Array, ahead: Ahead) -> Any:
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
            compared = (ids[:: snapshot.step].copy(), snapshot.rows)
            pairs = [compared, self._last[key]] if key in self._last else [compared]
            self._last[key] = compared
            if all(np.array_equal(self._gather(source, some), rows) for some, rows in pairs):
                history.checks[key] = history.checks.get(key, 0) + 1
                return True
            if snapshot.step > 1:
                warn(
                    f"The graph's {key[1]!r} was changed through .data or NumPy, so earlier batches may have had rows "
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
