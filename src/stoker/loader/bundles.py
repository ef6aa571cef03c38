"""Several small batches as one task, for sources that make a batch in less time than the engine spends on a task.

The consumer cannot tell: batches, errors and saved states are those of one task for each batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stoker.engine.chunker import Chunker
from stoker.engine.worker.failure import Raised
from stoker.engine.worker.step import Step
from stoker.loader.jobs import SourceJob
from stoker.sources.base import Rows, Source

_BYTES = 2 << 20
_FEWEST, _MOST = 4, 64


def count_for(source: Source, batch_size: int) -> int:
    """How many batches to make at once; 0 if it is not worth it."""
    count = Chunker(least=_MOST, most=_MOST, most_bytes=_BYTES).size(item_bytes=batch_size * source.row_bytes)
    return count if source.row_bytes and count >= _FEWEST else 0


class BundleJob(SourceJob):
    """A task's indices have a row for each batch."""

    def run(self, indices: Rows, step: Step) -> Iterable[Any]:
        bundle = self._attempt(indices.reshape(-1), step)
        if type(bundle) is Raised:  # Only the batch at fault may fail.
            return [self._attempt(rows, step) for rows in indices]
        return _Uncut(bundle, indices.shape)

    def _attempt(self, rows: Rows, step: Step) -> Any:
        try:
            return super().run(rows, step)
        except Exception as error:
            return Raised(error)


@dataclass
class _Uncut:
    """The consumer cuts it. A worker that held the GIL for that, and weighed each part, would hold up the others."""

    bundle: Any
    shape: tuple[int, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter(_cut(self.bundle, *self.shape))


def _cut(bundle: Any, count: int, size: int) -> list[Any]:
    if isinstance(bundle, dict):
        columns = [_cut(part, count, size) for part in bundle.values()]
        return [dict(zip(bundle, parts, strict=True)) for parts in zip(*columns, strict=True)]
    return list(bundle.reshape(count, size, *bundle.shape[1:]))
