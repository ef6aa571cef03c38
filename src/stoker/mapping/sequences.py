"""Map plain sequences and iterables in memory. Nothing here needs pyarrow."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from time import perf_counter
from typing import Any

import numpy as np

from stoker.common.progress import ProgressBar
from stoker.engine.dispatcher import Delivery
from stoker.engine.objects.states import ATOMS
from stoker.explain.report import Report
from stoker.mapping import seeding, snapshots, sorting
from stoker.mapping.chunks import Backlog, Chunk, ChunkResult
from stoker.mapping.job import MapInput, MapJob, MapSpec, Places, check_one_each
from stoker.mapping.runner import MapRunner

_STREAMED_SECONDS = 0.02
"""Results wait for the end of their chunk, and no file is written, so chunks stay short."""
_STREAMED_ROWS = 1024
"""The most rows in a chunk of ``imap``, which cannot hand rows back and holds each until its result is taken."""
_FILL_SECONDS = 0.02
_WATCHED_ROWS = 8


class Items(MapInput):
    """The items of a sequence. With None, they come with each chunk."""

    def __init__(self, items: Any, *, copies: bool = False) -> None:
        self._items = items
        self._copies = copies
        self._is_pandas = hasattr(items, "iloc")
        self._is_array = isinstance(items, np.ndarray) or hasattr(items, "__torch_function__")

    def read(self, chunk: Chunk, places: Places, batched: bool) -> tuple[list[Any], None]:
        stored = self._items.iloc if self._is_pandas else self._items  # pandas would look the numbers up as labels.
        if stored is None:
            items = [chunk.payload[place] for place in places]
        elif batched and self._is_array:
            items = stored[list(chunk.rows(places))]
        else:
            items = [stored[row] for row in chunk.rows(places)]
        if self._copies:
            items = _copied(items)
        return [items] if batched else items, None

    def on_trial(self) -> MapInput:
        """A function that edits its row would otherwise change the first of the caller's rows, and not the others."""
        return Items(self._items, copies=True)

    def callers_rows(self, chunk: Chunk) -> list[Any]:
        places = range(min(len(chunk), _WATCHED_ROWS))
        if self._items is None:
            return [chunk.payload[place] for place in places]
        return [self._items[row] for row in chunk.rows(places)] if type(self._items) in (list, tuple) else []

    def merge(self, memo: None, returned: Any, batched: bool) -> Any:
        return checked_result(returned, batched)


def checked_result(returned: Any, batched: bool) -> Any:
    if not batched:
        return returned
    if is_table(returned):
        is_arrow = hasattr(returned, "to_pydict")
        return returned.to_pydict() if is_arrow else {name: returned[name].to_list() for name in returned.columns}
    for values in returned.values() if isinstance(returned, Mapping) else [returned]:
        if isinstance(values, (str, bytes, Mapping)) or not isinstance(values, Iterable):
            raise TypeError(
                f"With batched=True the function must return a sequence of results or a dict of columns, "
                f"not {'a dict with a ' if values is not returned else ''}{type(values).__name__}."
            )
    return list(returned) if isinstance(returned, Iterator) else returned


def _copied(value: Any, depth: int = 8) -> Any:
    """Other objects stay as they are, since their identity may count. A change to one keeps the map in process."""
    if (kind := type(value)) in ATOMS or not depth:
        return value
    if kind is dict:
        return {key: _copied(each, depth - 1) for key, each in value.items()}
    if kind in (list, tuple):
        return kind(value if ATOMS.issuperset(map(type, value)) else (_copied(each, depth - 1) for each in value))
    if kind is getattr(sys.modules.get("torch"), "Tensor", None):
        return value.clone()
    return copy.copy(value) if kind in (set, bytearray) or (kind is np.ndarray and value.flags.writeable) else value


def is_table(value: Any) -> bool:
    """Iterating over one gives its columns or their names, never its rows."""
    return hasattr(type(value), "columns") and hasattr(type(value), "shape")


class _ListWriter:
    """Sends the results back, with their rows if they were sorted."""

    def __init__(self, batched: bool, chunk: Chunk) -> None:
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


def _in_order(values: Iterable[tuple[list[int], list[Any]]]) -> list[Any]:
    rows: list[int] = []
    results: list[Any] = []
    for their_rows, theirs in values:
        rows += their_rows
        results += theirs
    return [results[at] for at in np.argsort(rows).tolist()] if rows else results


def _job(spec: MapSpec) -> MapJob:
    return MapJob(spec, functools.partial(_ListWriter, spec.call.batched), seeding.draw_roots())


def map_to_list(runner: MapRunner, spec: MapSpec) -> list[Any]:
    job = _job(spec)
    if spec.length is not None and spec.lengths is None:
        lengths = map_to_list(runner, spec.measuring())
        spec.lengths = lambda start, stop: lengths[start:stop]
    results = sorted(runner.run(spec, job, Backlog(spec.partition)), key=operator.attrgetter("start"))
    return _in_order(result.value for result in results)


class Results(Iterator[Any]):
    """What ``imap`` returns. Nothing runs before the first ``next()``, and its workers end with it."""

    def __init__(self, runner: MapRunner, items: Iterable[Any], spec: MapSpec, *, drop_last: bool) -> None:
        self._runner = runner
        total = None
        with contextlib.suppress(TypeError):  # Only some streams have a length.
            total = len(items) if isinstance(items, Sized) else None
        if total is not None and drop_last:
            total -= total % spec.partition.unit
        feed = _Feed(iter(items), spec, drop_last, on_threads=runner.options.executor == "thread")
        self._results = _stream(runner, _job(spec), feed, total)

    def __next__(self) -> Any:
        return next(self._results)

    def report(self) -> Report:
        return self._runner.report()

    def close(self) -> None:
        self._results.close()

    def __enter__(self) -> Results:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Feed:
    """Reads an iterable into chunks. Its own exception is kept until the results before it are out."""

    def __init__(self, items: Iterator[Any], spec: MapSpec, drop_last: bool, *, on_threads: bool) -> None:
        self.partition = spec.partition
        self.error: Exception | None = None
        self._items = items
        self._on_threads = on_threads
        self._shared: list[Any] | None = None
        self._length = spec.length
        self._drop_last = drop_last
        self._read_so_far = 0
        self._ahead = Chunk(0, 0, payload=[])
        """Items that were read, and that no chunk has yet."""

    def take(self, size: int) -> Chunk | None:
        """A chunk of at most so many items."""
        if not self._ahead:
            start, window = self._read_so_far, self.partition.window
            items, order = self._read(window or size, hurry=window is None), None
            if self._length is not None:
                order = sorting.longest_first([self._length(item) for item in items], start)
                items = [items[row - start] for row in order]
            self._read_so_far += len(items)
            self._ahead = Chunk(start, self._read_so_far, order, items)
        chunk, self._ahead = self._ahead.part(0, size), self._ahead.part(min(size, len(self._ahead)), len(self._ahead))
        return chunk or None

    def hand_back(self, chunk: Chunk, mapped: int) -> None:
        """The latest chunk, of which only so many items were mapped."""
        rest, ahead = chunk.part(mapped, len(chunk)), self._ahead
        order = None if rest.order is None else rest.order + (ahead.order or [])
        self._ahead = Chunk(rest.start, ahead.stop, order, rest.payload + ahead.payload)

    def _read(self, count: int, *, hurry: bool) -> list[Any]:
        items: list[Any] = []
        unit, deadline = self.partition.unit, perf_counter() + _FILL_SECONDS
        try:
            if self._shared is None:
                self._items, self._shared = snapshots.probe(self._items)
            # A function on a thread may be writing to what the items share.
            with snapshots.watching([] if self._on_threads else self._shared):
                for item in itertools.islice(self._items, count):
                    items.append(item)
                    if hurry and not len(items) % unit and perf_counter() > deadline:
                        return items  # A slow iterable does not delay the items that it has given.
        except snapshots.Refilled as error:
            self.error, items = error, []
        except Exception as error:
            self.error = error
        if len(items) < count:
            self._items = iter(())
        return items[: len(items) - len(items) % unit] if self._drop_last else items


def _chunk_results(runner: MapRunner, job: MapJob, feed: _Feed, total: int | None) -> Iterator[ChunkResult]:
    options, chunker = runner.fit(job, total, _STREAMED_ROWS, _STREAMED_SECONDS)
    delivery, run = Delivery(long_tasks=True, keeps_workers=True), None

    def observed(results: Iterable[ChunkResult]) -> Iterator[ChunkResult]:
        for result in results:
            chunker.observe(result.stop - result.start, result.seconds)
            runner.act_on_finding(result, is_first=not result.start)
            yield result

    chunks: Iterator[Chunk] = iter(lambda: feed.take(chunker.size()), None)
    if size := runner.trial_rows(job, total, chunker):
        if (first := feed.take(size)) is None:
            return
        run = runner.start_pass(job, iter([first]), options, delivery)
        for result in observed(run):
            feed.hand_back(first, result.stop - result.start)
            yield result
        if (second := next(chunks, None)) is None:
            return
        chunks = itertools.chain([second], chunks)
    yield from observed(runner.start_pass(job, chunks, options, delivery, run))


def _stream(runner: MapRunner, job: MapJob, feed: _Feed, total: int | None) -> Generator[Any, None, None]:
    job.keeps_partial = True
    window, held = feed.partition.window, []
    with runner, runner.judging_skips(partial=False), ProgressBar(runner.label, total, shown=runner.progress) as bar:
        for result in _chunk_results(runner, job, feed, total):
            bar.show(result.stop)
            held.append(result.value)
            if window is None or (result.stop % window == 0 and result.failure is None):
                yield from _in_order(held)
                held.clear()
            if result.failure is not None:
                raise result.failure.exception()
        yield from _in_order(held)
        if feed.error is not None:
            raise feed.error
