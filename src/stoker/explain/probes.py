"""Faults that show in the batches. A few are looked at, each for a bounded time, and none is kept or changed."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import UserDict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.common.digests import digest_of, host_array
from stoker.common.objects import container_type, items_of, subscript
from stoker.common.units import format_bytes
from stoker.explain.finding import Finding

_LEAVES, _ROWS, _WIDTH = 32, 32, 8192
_KEPT_BYTES = 32 << 20
_KEPT_AGE = 16
"""The fewest live batches that are a fault. A loop may hold a few, to accumulate gradients or to prefetch."""
_PADDED_SHARE = 0.3
_ROUNDS_COMPARED = 3

Leaves = list[tuple[str, Any]]


def leaves_of(batch: Any) -> Leaves:
    return list(itertools.islice(_leaves(batch, "batch", 3), _LEAVES))


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Only plain containers are opened: reading another object's fields may copy or compute them."""
    value = vars(value).get("data") if UserDict in type(value).__mro__ else value
    if depth and container_type(value):
        for key, part in items_of(value, _LEAVES):
            yield from _leaves(part, path + subscript(key), depth - 1)
    else:
        yield path, value


def _is_dense_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested


class KeptBatches:
    """Whether the memory of batches that are long past is still alive."""

    def __init__(self) -> None:
        self._marks: deque[tuple[int, int, weakref.ref[Any]]] = deque(maxlen=64)
        self._worst = (0, 0, "")

    def add(self, number: int, leaves: Leaves) -> None:
        owners = [(*owner, path) for path, leaf in leaves if (owner := _owner(leaf))]
        if owners:
            size, owner, path = max(owners, key=lambda each: each[0])
            self._weigh(number, path)
            if not any(alive() is owner for _, _, alive in self._marks):
                self._marks.append((number, size, weakref.ref(owner)))

    def _weigh(self, number: int, path: str) -> None:
        """The batches between living marks are taken to be alive too."""
        kept = list(itertools.takewhile(lambda mark: mark[2]() is not None, reversed(self._marks)))
        if len(kept) >= 3 and (count := number - kept[-1][0]) >= _KEPT_AGE:
            self._worst = max(self._worst, (count * min(size for _, size, _ in kept), count, path))

    def findings(self) -> Iterator[Finding]:
        size, count, path = self._worst
        if size >= _KEPT_BYTES:
            yield Finding(
                "batches-kept",
                "The loop keeps its batches",
                f"{path} of about {count:,} past batches was still alive, an estimated {format_bytes(size)}.",
                "Keep numbers (loss.item()) or copies of the small parts, not the batches or views of them.",
                {"batches": count, "bytes": size, "leaf": path},
            )


def _owner(leaf: Any) -> tuple[int, Any] | None:
    """The leaf's size, and what any view of it keeps alive."""
    if _is_dense_tensor(leaf):
        return leaf.nbytes, leaf.untyped_storage()
    if type(leaf) is np.ndarray:
        return leaf.nbytes, leaf.base if type(leaf.base) is np.ndarray else leaf
    return (leaf.nbytes, leaf) if type(leaf).__module__.startswith("jaxlib") else None


class Padding:
    def __init__(self) -> None:
        self._batches = self._positions = self._padded = self._hits = 0
        self._path = ""

    def add(self, leaves: Leaves) -> None:
        if self._batches >= 4 and not self._hits:
            return
        self._batches += 1
        masks = [leaf for leaf in leaves if leaf[0].endswith("['attention_mask']")]
        for path, leaf in masks[:1] or leaves[:4]:
            array = host_array(leaf)
            if array is None or array.ndim not in (2, 3) or len(array) < 2 or not array.size:
                continue
            if not 8 <= array.shape[1] <= _WIDTH:
                continue
            rows = array[:: -(-len(array) // _ROWS)]
            if (padded := _masked_positions(rows) if masks else _padded_positions(rows)) is not None:
                self._positions += rows.shape[0] * rows.shape[1]
                self._padded, self._hits, self._path = self._padded + padded, self._hits + 1, path
                return

    def findings(self, stepped: float) -> Iterator[Finding]:
        if 2 * self._hits > self._batches > 1 and (share := self._padded / self._positions) >= _PADDED_SHARE:
            yield Finding(
                "padding",
                "Much of each batch is padding",
                f"Padding fills {share:.0%} of {self._path} in the {self._hits} batches sampled. If the step's cost "
                f"follows the batch's size, that is at most {share * stepped:.3g} s of {stepped:.3g} s.",
                "Batch samples of like length, and pad to the batch's longest; in stoker.map, pass sort_by=.",
                {"share": share, "leaf": self._path, "seconds": share * stepped},
            )


def _masked_positions(rows: Any) -> int | None:
    """In a mask that is added to the scores, 0 stands for a real token."""
    return int((rows == 0).sum()) if rows.ndim == 2 and rows.max() == 1 else None


def _padded_positions(rows: Any) -> int | None:
    """For token ids or frames of features whose rows end in runs, of uneven length, of a value that is rare before."""
    if rows.ndim == 3 and rows.dtype.kind == "f":
        blank = ~rows[:, :, :: -(-rows.shape[2] // 4)].any(axis=2)
    elif rows.ndim == 2 and rows.dtype.kind == "i" and rows.itemsize > 1:
        ends = rows[:, -1].tolist()
        blank = rows == max(ends, key=ends.count)
    else:
        return None
    runs = blank[:, ::-1].argmin(axis=1)
    padded = int(runs.sum())
    if int(blank.sum()) - padded > 0.02 * (blank.size - padded) or runs.min() == runs.max():
        return None
    return padded


class RepeatedStreams:
    """Whether the workers of an iterable dataset deliver the same data. They take turns, so a round has one of each."""

    def __init__(self, streams: int) -> None:
        self.streams = streams
        self._fingerprints: list[tuple[int | None, ...]] = []

    @property
    def wants_more(self) -> bool:
        return self.streams > 1 and len(self._fingerprints) < _ROUNDS_COMPARED * self.streams

    def add(self, leaves: Leaves) -> None:
        self._fingerprints.append(tuple(_fingerprint(leaf) for _, leaf in leaves))

    def findings(self, *, may_split: bool) -> Iterator[Finding]:
        """Random changes may hide a repeat in some leaves. The others count unless the code may split its work."""
        size = max(1, self.streams)
        whole = self._fingerprints[: len(self._fingerprints) // size * size]
        if may_split and any(None in each for each in whole):
            return  # The leaves that cannot be read may be the ones that differ.
        leaves = [whole] if may_split else list(zip(*whole, strict=False))
        for fingerprints in leaves:
            rounds = [set(fingerprints[at : at + size]) for at in range(0, len(fingerprints), size)]
            if all(len(each) == 1 for each in rounds) and len(set(fingerprints)) > 1:
                yield Finding(
                    "repeated-stream",
                    "Every worker repeats the iterable dataset",
                    f"All {size} workers delivered the same data in their first {len(rounds)} batches, so an epoch "
                    f"has each sample {size} times.",
                    "Split the work by torch.utils.data.get_worker_info() in __iter__, or use one worker.",
                    {"workers": size},
                )
                return


def _fingerprint(leaf: Any) -> int | None:
    is_readable = type(leaf) in (str, bytes, int, float, bool, type(None)) or host_array(leaf) is not None
    return digest_of(leaf) if is_readable else None
