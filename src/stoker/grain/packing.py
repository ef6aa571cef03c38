"""Add a sequence to one of Grain's packers, without walking trees for it as Grain does."""

from __future__ import annotations

from typing import Any

import numpy as np

from stoker.grain.internals import Feature


class QuickPacker:
    """It fills the stock packer's own arrays, so that the stock one can take any element that is unusual."""

    def __init__(self, stock: Any, features: list[Feature], counts: Any, most: int | None, *, best_fit: bool) -> None:
        """``counts`` has the number of sequences in each bin, and ``most`` is its limit."""
        self.get_packed_batch = stock.get_packed_batch
        self.get_size_bytes = stock.get_size_bytes
        self._add_slowly = stock.try_add_to_batch
        self._features = features
        self._counts = counts
        self._most = most
        self._best_fit = best_fit
        self._positions = np.arange(max(each.length for each in features), dtype=np.int32)

    def try_add_to_batch(self, element: dict[str, Any]) -> Any:
        """None if it was added. Why it was not is the stock packer's to say."""
        if (row := self._row_for(element)) is None:
            return self._add_slowly(element)
        segment = self._counts.item(row) + 1
        for name, _, values, segment_ids, positions, filled, alignment in self._features:
            value, start = element[name], filled.item(row)
            end = start + len(value)
            values[row, start:end] = value
            segment_ids[row, start:end] = segment
            positions[row, start:end] = self._positions[: end - start]
            filled[row] = (end + alignment - 1) // alignment * alignment
        self._counts[row] = segment
        return None

    def _row_for(self, element: dict[str, Any]) -> int | None:
        fits: Any = None if self._most is None else self._counts < self._most
        for feature in self._features:
            value = element[feature.name]
            if not (isinstance(value, np.ndarray) and value.ndim and len(value)):
                return None
            room = feature.filled <= feature.length - len(value)
            fits = room if fits is None else fits & room
        scores = np.where(fits, sum(each.filled for each in self._features), -1) if self._best_fit else fits
        row = int(scores.argmax())
        return row if fits[row] else None
