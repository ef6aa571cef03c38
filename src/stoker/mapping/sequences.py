"""Map plain sequences and iterables in memory. Nothing here needs pyarrow."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from time import perf_counter
from typing import Any

import numpy as np

from stoker.engine.chunker import Chunker
from stoker.explain.report import Report
from stoker.mapping import seeding, sorting
from stoker.mapping.chunks import Agenda, Chunk, Grain
from stoker.mapping.driver import Driver
from stoker.mapping.job import Call, MapJob, Places, Reader, name_rows
from stoker.mapping.progress import Bar

_STREAMED_SECONDS = 0.02
"""Results wait for the end of their chunk, and no file is written, so chunks stay short."""
_STREAMED_ROWS = 1024
"""In one chunk of ``imap``, which has no way to hand rows back and holds each until its result is taken."""
_FILL_SECONDS = 0.02


class Items:
    """A sequence as a source. With None, the items come with each chunk."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def reader(self, chunk: Chunk, *, batched: bool) -> Reader:
        return _ItemReader(self.items, chunk, batched)


class _ItemReader:
    def __init__(self, items: Any, chunk: Chunk, batched: bool) -> None:
        self._items = getattr(items, "iloc", items)  # pandas would look the numbers up as labels.
        self._is_array = isinstance(items, np.ndarray) or hasattr(items, "__torch_function__")
        self._chunk = chunk
        self._batched = batched

    def read(self, places: Places) -> tuple[list[Any], None]:
        chunk = self._chunk
        if self._items is None:
            items = [chunk.payload[place] for place in places]
        elif self._batched and self._is_array:
            return [self._items[list(chunk.rows(places))]], None
        else:
            items = [self._items[row] for row in chunk.rows(places)]
        return [items] if self._batched else items, None

    def merge(self, memo: None, returned: Any) -> Any:
        if not self._batched:
            return returned
        if is_table(returned):
            return returned.to_pydict() if hasattr(returned, "to_pydict") else _frame_columns(returned)
        for values in returned.values() if isinstance(returned, Mapping) else [returned]:
            if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
                raise TypeError(
                    f"With batched=True the function must return a sequence of results or a dict of columns, "
                    f"not {'a dict with a ' if values is not returned else ''}{type(values).__name__}."
                )
        return list(returned) if isinstance(returned, Iterator) else returned

    def columns(self, places: Places) -> None:
        """Items have none."""


def is_table(value: Any) -> bool:
    """Iterating over one gives its columns or their names, never its rows."""
    return hasattr(type(value), "columns") and hasattr(type(value), "shape")


def _frame_columns(frame: Any) -> dict[Any, list[Any]]:
    return {name: frame[name].to_list() for name in frame.columns}


class Lists:
    """A sink that sends the results back, with their rows where they were sorted."""

    def writer(self, chunk: Chunk, reader: Reader, *, batched: bool) -> _ListWriter:
        return _ListWriter(chunk, batched)


class _ListWriter:
    def __init__(self, chunk: Chunk, batched: bool) -> None:
        self._chunk = chunk
        self._batched = batched
        self._rows: list[int] = []
        self._results: list[Any] = []

    def add(self, places: Places, result: Any) -> None:
        if not self._batched:
            self._results.append(result)
            return
        if isinstance(result, Mapping):
            results = [dict(zip(result, row, strict=True)) for row in zip(*result.values(), strict=True)]
        else:
            results = list(result)
        if self._chunk.order is not None:
            check_one_each(self._chunk, places, len(results))
            self._rows += self._chunk.rows(places)
        self._results += results

    def close(self, stop: int, skipped: int) -> tuple[list[int], list[Any]]:
        return self._rows, self._results

    def abort(self) -> None:
        pass


def check_one_each(chunk: Chunk, places: Places, count: int) -> None:
    if count != len(places):
        raise ValueError(
            f"The function made {count} rows of {name_rows(chunk.rows(places))}. sort_by restores the order, "
            "so it needs one result for each row. Drop sort_by, or filter in another step."
        )


def _in_order(values: Iterable[tuple[list[int], list[Any]]]) -> list[Any]:
    rows: list[int] = []
    results: list[Any] = []
    for their_rows, theirs in values:
        rows += their_rows
        results += theirs
    return [results[at] for at in np.argsort(rows).tolist()] if rows else results


def map_items(
    driver: Driver, items: Any, call: Call, grain: Grain, length: sorting.Length | None, note: str = ""
) -> list[Any]:
    roots = seeding.draw_roots()
    lengths: list[float] = []
    if length is not None:
        lengths = map_items(driver, items, Call(length), Grain.of(grain.rows, None, sorts=False), None, " (sort_by)")
    cut = sorting.Cutter(grain, lambda start, stop: lengths[start:stop])
    job = MapJob(call, Items(items), Lists(), grain.unit, roots)
    finished = sorted(driver.run(job, Agenda(grain), cut, note=note), key=operator.attrgetter("start"))
    return _in_order(done.value for done in finished)


class Results(Iterator[Any]):
    """What ``imap`` returns. Its workers start at the first ``next()`` and end with it."""

    def __init__(
        self, driver: Driver, items: Iterable[Any], call: Call, length: sorting.Length | None, *, drop_last: bool
    ) -> None:
        self._driver = driver
        total = len(items) if isinstance(items, Sized) else None
        feed = _Feed(iter(items), Grain.of(0, call.batch_size, sorts=length is not None), length, drop_last)
        job = MapJob(call, Items(None), Lists(), feed.grain.unit, seeding.draw_roots())
        if total is not None and drop_last:
            total -= total % job.unit
        self._results = _stream(driver, job, feed, total)

    def __next__(self) -> Any:
        return next(self._results)

    def report(self) -> Report:
        return self._driver.report()

    def close(self) -> None:
        self._results.close()

    def __enter__(self) -> Results:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Feed:
    """Reads an iterable into chunks. Its own exception is kept until the results before it are out."""

    def __init__(self, items: Iterator[Any], grain: Grain, length: sorting.Length | None, drop_last: bool) -> None:
        self.grain = grain
        self.error: Exception | None = None
        self._items = items
        self._length = length
        self._drop_last = drop_last

    def chunks(self, chunker: Chunker) -> Iterator[Chunk]:
        start, window = 0, self.grain.window
        while items := self._read(window or chunker.size(), hurry=window is None):
            if self._length is None:
                yield Chunk(start, start + len(items), payload=items)
            else:
                order, at = sorting.longest_first([self._length(item) for item in items], start), 0
                while rows := order[at : at + chunker.size()]:
                    yield Chunk(start + at, start + at + len(rows), rows, [items[row - start] for row in rows])
                    at += len(rows)
            start += len(items)

    def _read(self, count: int, *, hurry: bool) -> list[Any]:
        items: list[Any] = []
        unit, deadline = self.grain.unit, perf_counter() + _FILL_SECONDS
        try:
            for item in itertools.islice(self._items, count):
                items.append(item)
                if hurry and not len(items) % unit and perf_counter() > deadline:
                    return items  # What a slow source has given is not held up by what it has not.
        except Exception as error:
            self.error = error
        if len(items) < count:
            self._items = iter(())
        return items[: len(items) - len(items) % unit] if self._drop_last else items


def _stream(driver: Driver, job: MapJob, feed: _Feed, total: int | None) -> Generator[Any, None, None]:
    units = None if total is None else max(1, -(-total // job.unit))
    options, chunker = (
        driver.options_for(units),
        driver.chunker(job, units, _STREAMED_ROWS // job.unit, _STREAMED_SECONDS),
    )
    job.has_ranks, job.keeps_partial = options.workers not in (0, 1), True
    window, held = feed.grain.window, []
    with driver, Bar(driver.label, total, shown=driver.progress) as bar:
        for done in driver.stream(job, feed.chunks(chunker), options, ordered=True):
            chunker.observe(done.stop - done.start, done.seconds)
            bar.show(done.stop)
            held.append(done.value)
            if window is None or (done.stop % window == 0 and done.failure is None):
                yield from _in_order(held)
                held.clear()
            if done.failure is not None:
                raise done.failure.exception()
        yield from _in_order(held)
        if feed.error is not None:
            raise feed.error
