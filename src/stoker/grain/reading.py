"""A worker's stand-in for ``to_iter_dataset``: it names and skips failing records, and uses threads only if slow."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import grain

from stoker.grain import internals
from stoker.grain.monitor import Monitor
from stoker.grain.records import Fetch, Records
from stoker.integrations.grain import nodes_of


class Numbering(NamedTuple):
    """Gives every record of every reader a position of its own, from which the consumer can name it."""

    readers: int
    first: int = 0
    step: int = 1
    """This worker has the indices from ``first`` on, in these steps."""

    def positions(self, reader: int, length: int) -> range:
        start, step = self.first * self.readers + reader, self.step * self.readers
        return range(start, min(start + length * step, sys.maxsize), step)

    def index_at(self, position: int) -> int:
        return position // self.readers


def readers_in(pipeline: Any) -> list[Any]:
    """Those that are read on the worker's own thread, and from which an element may go missing, unlike in a zip."""

    found, hidden = {}, set[int]()

    def visit(node: Any) -> None:
        passes = isinstance(node, grain.IterDataset) and not isinstance(
            node, grain.experimental.ThreadPrefetchIterDataset
        )
        if internals.reading_of(node):
            found[id(node)] = node
        elif passes and (len(node.parents) == 1 or internals.is_mix(node)):
            for parent in node.parents:
                visit(parent)
        else:
            hidden.update(map(id, nodes_of(node)))

    visit(pipeline)
    return [node for key, node in found.items() if key not in hidden]


def take_over(pipeline: Any, numbering: Numbering, monitor: Monitor) -> None:
    """Change the nodes in place, since any number of others may refer to each."""
    for reader, node in enumerate(readers_in(pipeline)):
        node.read = functools.partial(_Reader, internals.reading_of(node), numbering, reader, monitor)
        node.__class__ = _ReadDataset


class _ReadDataset(internals.ReadingDataset):  # type: ignore[misc]
    read: Callable[[Any], _Reader]

    def __iter__(self) -> _Reader:
        return self.read(self.parents[0])


class _Reader(internals.Iterator):
    def __init__(self, reading: Any, numbering: Numbering, reader: int, monitor: Monitor, dataset: Any) -> None:
        super().__init__()
        self._read_options, self._allow_nones = reading
        self._length = len(dataset)
        positions = numbering.positions(reader, self._length)
        fetch = _fetcher(dataset, positions, numbering)
        self._records = Records(fetch, numbering.index_at, self._read_options, positions, monitor)

    @functools.cached_property
    def _check(self) -> Callable[[bool], None]:
        return self.filter_check()  # Later steps set their options after this iterator is made.

    def __next__(self) -> Any:
        for _, element in self._records:
            passes = element is not None or self._allow_nones
            self._check(passes)
            if passes:
                return element
        raise StopIteration

    @property
    def next_index(self) -> int:
        return self._records.count

    @next_index.setter
    def next_index(self, index: int) -> None:
        if not 0 <= index <= self._length:
            raise IndexError(f"Checkpoint `next_index` {index} is out of range for dataset of length {self._length}.")
        self._records.seek(int(index))

    def get_state(self) -> dict[str, Any]:
        return {"next_index": self._records.count}

    def set_state(self, state: dict[str, Any]) -> None:
        self.next_index = state["next_index"]

    def __str__(self) -> str:
        return f"to_iter_dataset({self._read_options}, allow_nones={self._allow_nones})"


def _fetcher(dataset: Any, positions: range, numbering: Numbering) -> Fetch:
    lookup, step = internals.lookup_of(dataset), positions.step

    def fetch(position: int) -> tuple[Any, Any, Exception | None, float]:
        started = perf_counter()
        try:
            return None, lookup(position // step), None, perf_counter() - started
        except Exception as error:
            return grain.RecordMetadata(position, numbering.index_at(position)), None, error, 0.0

    return fetch
