"""Batches of a ``datasets.Dataset``, read and formatted whole in place of being split into rows and stacked again."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.engine.worker.step import Step
from stoker.integrations import datasets
from stoker.loader.collate import stack
from stoker.sources.base import Rows
from stoker.sources.table.arrow import array_of

_MOST_CHUNKS = 4096
_FEWEST_ROWS = 64
"""In a chunk. Opening one costs as much as reading a few rows through ``datasets``."""


def reads_batches(table: Any) -> bool:
    return table.format["type"] in (None, "torch", "numpy", "custom")


def read_batch(dataset: Any, indices: Any, step: Step, collate: Callable[[Any], Any]) -> Any:
    columns = step.read_many(dataset.__getitem__, indices)
    count = len(columns[next(iter(columns))])
    fresh = dataset.format["type"] == "torch"  # A transform's tensors may be its own.

    def column(values: Any) -> Any:
        return values if fresh and type(values) is torch.Tensor else collate([values[at] for at in range(count)])

    try:
        return {name: column(values) for name, values in columns.items()}
    except Exception:  # As rows, the error can name the sample.
        return step.collate(collate, [{name: values[at] for name, values in columns.items()} for at in range(count)])


def gather_for(dataset: Any) -> Callable[[Rows], Any] | None:
    """None unless the dataset gives nothing but numbers, as tensors or arrays."""
    if not datasets.is_table(dataset):
        return None
    form, table = dataset.format, dataset.data
    if form["type"] not in ("torch", "numpy") or form["format_kwargs"] or form["output_all_columns"]:
        return None
    names = form["columns"]
    return _Numbers(dataset) if names and all(_holds_numbers(table.column(each).type) for each in names) else None


def _holds_numbers(kind: Any) -> bool:
    types = sys.modules["pyarrow"].types
    while types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        kind = kind.value_type
    return bool(types.is_floating(kind) or types.is_boolean(kind) or (types.is_integer(kind) and kind != "uint64"))


class _Numbers:
    """Its first batch is compared with what ``datasets`` gives. After any doubt it gives no more."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._version = datasets.version_of(dataset)
        self._columns: dict[str, _Chunks] | None = None
        self._places: Rows | None = None
        self._length = 0

    def __call__(self, rows: Rows) -> Any:
        if self._columns is None:
            return self._first(rows)
        if not self._columns or datasets.version_of(self._dataset) != self._version or rows.max() >= self._length:
            return None
        places = rows if self._places is None else self._places[rows]
        try:
            return {name: column.take(places) for name, column in self._columns.items()}
        except ValueError:
            self._columns = {}
            return None

    def _first(self, rows: Rows) -> Any:
        dataset, self._length = self._dataset, len(self._dataset)
        if rows.max() >= self._length or datasets.version_of(dataset) != self._version:
            return None
        theirs = dataset[rows[:1].tolist()]
        columns = {name: dataset.data.column(name) for name in theirs}
        most = max(1, min(_MOST_CHUNKS, dataset.data.num_rows // _FEWEST_ROWS))
        fits = all(column.num_chunks <= most for column in columns.values())
        self._columns = {name: _Chunks(column) for name, column in columns.items()} if fits else {}
        self._places = datasets.row_numbers(dataset) if fits else None
        ours = self(rows)
        if ours is None or not all(_same(ours[name][:1], theirs[name]) for name in theirs):
            self._columns = {}
            return None
        return ours


def _same(ours: torch.Tensor, theirs: Any) -> bool:
    mine, other = ours.numpy(), np.asarray(theirs) if type(theirs) in (torch.Tensor, np.ndarray) else None
    return other is not None and (mine.dtype, mine.shape, mine.tobytes()) == (other.dtype, other.shape, other.tobytes())


class _Chunks:
    """An Arrow column, whose chunks become NumPy views as they are needed."""

    def __init__(self, column: Any) -> None:
        self._chunks = column.chunks
        lengths = np.array([len(chunk) for chunk in self._chunks], np.int64)
        self._ends = lengths.cumsum()
        self._starts = self._ends - lengths
        self._arrays: dict[int, Any] = {}

    def _open(self, number: int) -> Any:
        array = self._arrays[number] = array_of(sys.modules["pyarrow"], self._chunks[number])
        if array is None or not array.size:
            raise ValueError("The rows have several shapes, or missing values.")
        return array

    def take(self, rows: Rows) -> torch.Tensor:
        """``datasets`` makes every integer an int64 and every float a float32."""
        arrays = self._arrays
        if len(self._chunks) == 1:
            batch = (arrays[0] if arrays else self._open(0))[rows]
        else:
            numbers = self._ends.searchsorted(rows, "right")
            places = zip(numbers.tolist(), (rows - self._starts[numbers]).tolist(), strict=True)
            parts = [(arrays[number] if number in arrays else self._open(number))[at] for number, at in places]
            batch = stack(parts) if parts[0].ndim else np.array(parts)
        dtype = {"f": np.float32, "b": np.bool_}.get(batch.dtype.kind, np.int64)
        return torch.from_numpy(batch.astype(dtype, copy=False))
