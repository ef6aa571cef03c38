"""The kinds of column that a table has, and how each copies rows out."""

from __future__ import annotations

import abc
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.sources.base import Rows
from stoker.system import files, mapped, shm

_BYTES_AT_ONCE = 1 << 18
_WORTH_COMPILING = 64 << 20
"""A table this large does not fit the CPU's cache, so a kernel that prefetches rows is worth loading numba for."""
_CACHE_LINE = 64


class ArrayColumn(abc.ABC):
    """A column whose rows have one shape, so that a batch of it is an array."""

    def __init__(self, length: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.length = length
        self.shape = shape
        self.dtype = dtype
        self.row_bytes = math.prod(shape) * dtype.itemsize

    @abc.abstractmethod
    def take(self, rows: Rows, out: NDArray[Any]) -> None: ...

    @abc.abstractmethod
    def copy(self, first: int, out: NDArray[Any]) -> None:
        """Fill ``out`` with consecutive rows, from ``first`` on."""

    @abc.abstractmethod
    def addresses(self, rows: Rows) -> Rows | None:
        """Each row's address, or None if a row is not contiguous in memory."""

    @abc.abstractmethod
    def stretches(self, rows: range) -> list[tuple[int, int]]:
        """The addresses and sizes of consecutive rows."""

    def sample(self, row: int) -> Any:
        out = np.empty((1, *self.shape), self.dtype)
        self.copy(row, out)
        return out[0]

    def is_on_disk(self, known: files.MappedFiles) -> bool:
        found = [known.find(*stretch) for stretch in self.stretches(range(1))]
        return any(each and not each[0].path.startswith(files.IN_MEMORY) for each in found)

    def will_need(self, rows: Rows) -> None:
        """``rows`` are sorted. Those on the same or neighbouring pages make one request."""
        starts = self.addresses(rows)
        if starts is None or not len(starts) or not self.row_bytes:
            return
        ends = starts + self.row_bytes
        gaps = np.flatnonzero(np.abs(starts[1:] - ends[:-1]) > shm.PAGE)
        for start, end in zip(starts[np.r_[0, gaps + 1]].tolist(), ends[np.r_[gaps, -1]].tolist(), strict=True):
            mapped.will_need(start, end - start)


class DenseColumn(ArrayColumn):
    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(len(array), array.shape[1:], array.dtype.newbyteorder("="))
        self._array = array
        # np.take would first copy the whole of an array that is not plain.
        self._is_plain = array.flags.c_contiguous and array.flags.aligned and array.dtype == self.dtype
        self._rows_are_whole = array[:1].flags.c_contiguous and array.strides[0] >= self.row_bytes
        self._kernel: Callable[..., bool] | None = None

    def fit_to(self, table_bytes: int) -> None:
        worth_it = self._is_plain and table_bytes >= _WORTH_COMPILING and self.row_bytes >= _CACHE_LINE
        self._kernel = _kernel() if worth_it and not self.dtype.hasobject else None

    def take(self, rows: Rows, out: NDArray[Any]) -> None:
        if self._kernel is not None:
            ids, width = np.require(rows, np.int64, ["C", "A", "W"]), self.row_bytes
            if not self._kernel(ids, shm.address_of(out), shm.address_of(self._array), width, width, self.length):
                raise IndexError(f"Rows {ids.min()} to {ids.max()} were asked of a table of {self.length}.")
        elif self._is_plain:
            # The rows are valid, and the default mode would fill a buffer first.
            self._array.take(rows, 0, out, "clip")
        else:
            _take_in_parts(self._array, rows, out)

    def copy(self, first: int, out: NDArray[Any]) -> None:
        out[...] = self._array[first : first + len(out)]

    def addresses(self, rows: Rows) -> Rows | None:
        return rows * self._array.strides[0] + shm.address_of(self._array) if self._rows_are_whole else None

    def stretches(self, rows: range) -> list[tuple[int, int]]:
        stride = self._array.strides[0]
        size = (len(rows) - 1) * stride + self.row_bytes
        return [(shm.address_of(self._array) + rows.start * stride, size)] if self._rows_are_whole else []


class ChunkedColumn(ArrayColumn):
    """Contiguous chunks that lie anywhere in one mapped file, gathered without a loop over them."""

    def __init__(self, file: shm.Bytes, chunks: Sequence[NDArray[Any]]) -> None:
        lengths = np.array([len(chunk) for chunk in chunks], np.int64)
        super().__init__(int(lengths.sum()), chunks[0].shape[1:], chunks[0].dtype)
        self._address = shm.address_of(file)
        self._ends = lengths.cumsum()
        offsets = np.array([shm.address_of(chunk) - self._address for chunk in chunks], np.int64)
        self._origins = offsets - (self._ends - lengths) * self.row_bytes
        self._file = file
        self._windows = np.lib.stride_tricks.sliding_window_view(file, self.row_bytes)

    def _offsets(self, rows: Rows) -> Rows:
        offsets: Rows = self._origins[self._ends.searchsorted(rows, "right")] + rows * self.row_bytes
        return offsets

    def take(self, rows: Rows, out: NDArray[Any]) -> None:
        _take_in_parts(self._windows, self._offsets(rows), _as_bytes(out).reshape(len(rows), self.row_bytes))

    def copy(self, first: int, out: NDArray[Any]) -> None:
        target, done = _as_bytes(out), 0
        for address, size in self.stretches(range(first, first + len(out))):
            target[done : done + size] = self._file[address - self._address :][:size]
            done += size

    def addresses(self, rows: Rows) -> Rows:
        return self._offsets(rows) + self._address

    def stretches(self, rows: range) -> list[tuple[int, int]]:
        found, row, chunk = [], rows.start, int(self._ends.searchsorted(rows.start, "right"))
        while row < rows.stop:
            end = min(rows.stop, int(self._ends[chunk]))
            found.append(
                (self._address + int(self._origins[chunk]) + row * self.row_bytes, (end - row) * self.row_bytes)
            )
            row, chunk = end, chunk + 1
        return found


class ObjectColumn:
    """Strings, rows of uneven length and other values, of which a batch is a list."""

    def __init__(self, length: int, sample: Callable[[int], Any]) -> None:
        self.length = length
        self.sample = sample

    @classmethod
    def of(cls, values: Any) -> ObjectColumn:
        return cls(len(values), lambda row: copy.deepcopy(values[row]))  # A batch is the user's to change.

    def batch(self, rows: Rows) -> Any:
        return [*map(self.sample, rows.tolist())]


class MaskedColumn(ObjectColumn):
    """A batch of it is a masked array."""

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(len(array), lambda row: copy.deepcopy(array[row]))
        self._array = array

    def batch(self, rows: Rows) -> Any:
        return self._array[rows]


Column = ArrayColumn | ObjectColumn


@functools.cache
def _kernel() -> Callable[..., bool] | None:
    """None without numba. It is loaded as the table opens, so that no worker has to."""
    try:
        from stoker.system.rows import gather_rows
    except ImportError:
        return None
    gather_rows(np.zeros(0, np.int64), 0, 0, 0, 0, 0)
    return gather_rows


def _as_bytes(array: NDArray[Any]) -> shm.Bytes:
    return array.reshape(-1).view(np.uint8)


def _take_in_parts(array: NDArray[Any], rows: Rows, out: NDArray[Any]) -> None:
    """Indexing has no ``out``, so its temporary array is kept small enough for the CPU's cache."""
    at_once = max(1, _BYTES_AT_ONCE * len(rows) // max(1, out.nbytes))
    for start in range(0, len(rows), at_once):
        out[start : start + at_once] = array[rows[start : start + at_once]]
