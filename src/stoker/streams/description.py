"""``stoker.stream`` and ``stoker.mix``: immutable descriptions of rows, which a loader then runs."""

from __future__ import annotations

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NoReturn

from stoker.common.checks import check_choice, check_count, checked_weights
from stoker.common.units import parse_size
from stoker.sources import caches
from stoker.sources.base import files_digest_of
from stoker.streams import decoding, packing
from stoker.streams.formats import FORMATS
from stoker.streams.inline import known_length, rows_in_order
from stoker.streams.inputs import Indices, find_shards
from stoker.streams.pipeline import Input, Mixture, Pipeline, Scoped
from stoker.streams.server import Access
from stoker.streams.stages import BatchMap, Bucket, Filter, FlatMap, Map, Pack, Stage

_SHARES = 1 << 30
_UNDER_TORCH = (
    "torch's own DataLoader takes a stream after stoker.torch.install(), and transformers' Trainer with "
    'dataloader_num_workers=stoker.torch.workers("auto").'
)


class Stream:
    """Each method gives a new stream, and reads nothing. Pass the last to ``stoker.Loader``."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def shuffle(self, seed: int = 0) -> Stream:
        """Give each epoch and pass an order of its own, by this seed and the loader's."""
        check_count("seed", seed, 0)
        return self._with_inputs("shuffle", lambda each: each._replace(shuffle=int(seed)))

    def repeat(self, count: int | None = None) -> Stream:
        """Go through the rows ``count`` times, or without end. After ``mix``, each input repeats by itself."""
        if count is not None:
            check_count("count", count, 1)
            count = int(count)
        return self._with_inputs(
            "repeat", lambda each: each._replace(passes=count and each.passes and count * each.passes)
        )

    def take(self, count: int) -> Stream:
        """End after ``count`` rows, over all ranks together."""
        check_count("count", count, 0)
        limit = self.pipeline.limit
        return Stream(dataclasses.replace(self.pipeline, limit=int(count if limit is None else min(count, limit))))

    def map(self, function: Callable[[Any], Any], batch_size: int | None = None) -> Stream:
        """Replace each row by the function's result.

        With ``batch_size`` it gets up to that many rows, as a dict of lists if they are dicts and else as a list, and
        returns as many in either form.
        """
        if batch_size is None:
            return self._then(Map(function, self._name("map", function)))
        check_count("batch_size", batch_size, 1)
        return self._then(BatchMap(function, self._name("map", function), int(batch_size)))

    def filter(self, function: Callable[[Any], Any]) -> Stream:
        """Keep the rows for which the function is true."""
        return self._then(Filter(function, self._name("filter", function)))

    def flat_map(self, function: Callable[[Any], Iterable[Any]]) -> Stream:
        """Replace each row by all that the function returns or yields."""
        return self._then(FlatMap(function, self._name("flat_map", function)))

    def decode(self) -> Stream:
        """Turn the bytes of text, JSON, classes, arrays and images into values, by their fields' extensions."""
        return self._then(Map(decoding.decode, "decode"))

    def pack(self, length: int) -> Stream:
        """Fit sequences of ids into rows of ``tokens``, ``segment_ids`` and ``positions``, and lose no token."""
        check_count("length", length, 1)
        return self._then(Pack(packing.ids_of, "pack", int(length)))

    def bucket(self, length_of: Callable[[Any], int], max_tokens: int) -> Stream:
        """Make padded batches of rows of like length, in which rows times the longest is at most ``max_tokens``."""
        check_count("max_tokens", max_tokens, 1)
        return self._then(Bucket(length_of, self._name("bucket", length_of), int(max_tokens)))

    def _name(self, kind: str, function: Any) -> str:
        if not callable(function):
            raise TypeError(f"{kind} takes a function, not {function!r}.")
        name = f"{kind} {getattr(function, '__name__', type(function).__name__)}"
        earlier = sum(stage.name.partition(" (")[0] == name for stage, _ in self.pipeline.stages)
        return f"{name} ({earlier + 1})" if earlier else name

    def _then(self, stage: Stage) -> Stream:
        pipeline = self.pipeline
        if not stage.keeps_count:
            self._check_not_taken(stage.name.split()[0])
        scoped = Scoped(stage, range(len(pipeline.inputs)))
        return Stream(dataclasses.replace(pipeline, stages=(*pipeline.stages, scoped)))

    def _with_inputs(self, name: str, change: Callable[[Input], Input]) -> Stream:
        self._check_not_taken(name)
        return Stream(dataclasses.replace(self.pipeline, inputs=tuple(map(change, self.pipeline.inputs))))

    def _check_not_taken(self, name: str) -> None:
        if self.pipeline.limit is not None:
            raise ValueError(f"{name} cannot follow take, which counts the rows that the loader gives. Put take last.")

    def __iter__(self) -> Iterator[Any]:
        """All rows, in this process and on every rank. Without ``shuffle`` they are in file order."""
        return rows_in_order(self.pipeline)

    def __len__(self) -> int:
        """Its rows over all ranks, if Parquet footers, an indexable source or ``repeat().take(n)`` tell."""
        if (length := known_length(self.pipeline)) is None:
            raise TypeError(
                f"{self!r} has no length, as its rows are not counted. repeat().take(n) gives it one. {_UNDER_TORCH}"
            )
        return length

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            "A stream cannot be indexed. Iterate over it, or pass it to stoker.Loader or stoker.torch.DataLoader. "
            + _UNDER_TORCH
        )

    def __repr__(self) -> str:
        sources = [each.source for each in self.pipeline.inputs]
        inputs = [
            f"{each.length} rows" if isinstance(each, Indices) else f"{len(each.shards)} shard(s)" for each in sources
        ]
        return f"<Stream of {', '.join([' and '.join(inputs), *(stage.name for stage, _ in self.pipeline.stages)])}>"


def stream(
    paths: Any,
    format: str | None = None,
    columns: str | Iterable[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_limit: int | str | None = None,
) -> Stream:
    """The rows of Parquet, tar or JSONL shards, as dicts. The shards are listed now, and read by a loader.

    Args:
        paths: A file, folder, glob, brace pattern or URL, or a list of those. Or any other indexable source.
        format: ``"parquet"``, ``"tar"`` or ``"jsonl"``, if the names do not tell.
        columns: The columns, keys or fields to read.
        storage_options: As fsspec takes them.
        cache_dir: Where fetched bytes are kept.
        cache_limit: How many, such as ``"100GB"``.
    """
    if _is_indexable(paths):
        if any(each is not None for each in (format, columns, storage_options, cache_dir, cache_limit)):
            raise TypeError(f"A {type(paths).__name__} is read by index, so stream() takes no other argument with it.")
        read = Map(functools.partial(operator.getitem, paths), "read")
        return Stream(Pipeline((Input(Indices(len(paths), files_digest_of([paths]))),)))._then(read)
    check_choice("format", format, (*FORMATS, None))
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}.")
    folder = os.path.abspath(os.path.expanduser(caches.default_folder("shards") if cache_dir is None else cache_dir))
    access = Access(dict(storage_options or {}), folder, parse_size(cache_limit, "cache_limit"))
    return Stream(Pipeline((Input(find_shards(paths, format, _column_names(columns), access)),)))


def _is_indexable(value: Any) -> bool:
    """A list of strings is one of paths."""
    is_by_column = hasattr(value, "iloc") or hasattr(value, "itercolumns")  # pandas and Arrow
    is_only_iterable = any(base.__name__ == "IterableDataset" for base in type(value).__mro__)
    if isinstance(value, (dict, Stream)) or is_by_column or is_only_iterable:
        raise TypeError(
            f"A {type(value).__name__} is neither paths nor a sequence of rows. "
            "Pass the files that it was read from, one split of a dataset, or a list of rows."
        )
    if isinstance(value, (str, bytes, os.PathLike)) or not (isinstance(value, Sized) and hasattr(value, "__getitem__")):
        return False
    return not (isinstance(value, (list, tuple)) and all(isinstance(each, (str, os.PathLike)) for each in value))


def _column_names(columns: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = (columns,) if isinstance(columns, str) else tuple(columns)
    if not names or not all(isinstance(each, str) for each in names):
        raise TypeError(f"columns must be one name or more, not {columns!r}.")
    return tuple(dict.fromkeys(names))


def mix(streams: Iterable[Stream], weights: Iterable[float]) -> Stream:
    """Interleave streams until the first of them ends. Weights count rows as they are read, before any filter."""
    streams, weights = checked_weights("mix", "stream", streams, weights)
    for at, each in enumerate(streams):
        if not isinstance(each, Stream):
            raise TypeError(f"streams[{at}] is a {type(each).__name__}. Make a stream of it with stoker.stream().")
        if each.pipeline.groups or each.pipeline.limit is not None:
            raise ValueError(f"streams[{at}] has pack, bucket or take, which go after mix: weights count source rows.")
    used = [(each.pipeline, weight) for each, weight in zip(streams, weights, strict=True) if weight]
    inputs: list[Input] = []
    stages: list[Scoped] = []
    for part, _ in used:
        stages += [Scoped(stage, range(len(inputs) + own.start, len(inputs) + own.stop)) for stage, own in part.stages]
        inputs += part.inputs
    shares = tuple(max(1, round(weight / sum(weights) * _SHARES)) for _, weight in used)
    return Stream(Pipeline(tuple(inputs), Mixture(tuple(part.mixture for part, _ in used), shares), tuple(stages)))
