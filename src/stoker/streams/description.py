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
    """A recipe for rows: the shards that :func:`stoker.stream` found, and the stages that the rows go through.

    Each method returns a new stream and reads nothing. ``stoker.Loader`` or ``stoker.torch.DataLoader`` runs it.

    - A stage's function must carry nothing from row to row: any worker may run it on any row, and again after a
      crash. It must not change the rows of an indexable source in place, since those are not copied.
    - ``stoker.Loader`` stacks numbers, arrays, tensors and lists of numbers of one shape. Any other field stays a
      list, with ``None`` where a row lacks it.
    - ``stoker.torch.DataLoader`` gives the rows of ``stoker.Loader`` with its default seed, collated by torch, and
      the two load each other's states. It refuses ``shuffle=True``, ``sampler`` and ``batch_sampler``.
    - torch's own ``DataLoader`` and torchdata's take a stream after ``stoker.torch.install()``.
    - Every engine option applies, except ``seeding="worker"``. Stages other than a plain ``map`` run on workers of
      their own, so a fixed ``workers`` may start twice that many.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def shuffle(self, seed: int = 0) -> Stream:
        """Give each epoch and each repeat an order of its own. It shuffles the shards' rows, wherever it is written.

        The shards are taken in random order, a few at a time, and the rows of those few are shuffled together.

        Args:
            seed: Decides the order, with the seed of ``stoker.Loader`` and the epoch. torch's seed and ``generator``
                play no part. A new loader begins with epoch 0, so change the seed if you build one for each epoch.
        """
        check_count("seed", seed, 0)
        return self._with_inputs("shuffle", lambda each: each._replace(shuffle=int(seed)))

    def repeat(self, count: int | None = None) -> Stream:
        """Go through the rows ``count`` times, or without end. After ``mix``, each input repeats by itself.

        In the long run all rows come equally often.
        """
        if count is not None:
            check_count("count", count, 1)
            count = int(count)
        return self._with_inputs(
            "repeat", lambda each: each._replace(passes=count and each.passes and count * each.passes)
        )

    def take(self, count: int) -> Stream:
        """End after ``count`` rows, over all ranks together. Only ``map`` and ``decode`` may follow.

        On several ranks, the stream must have a length or be endless. With ``repeat().take(count)`` each epoch begins
        afresh, so if the rows are not counted ahead, those of shards with fewer rows to the byte come more often.
        """
        check_count("count", count, 0)
        limit = self.pipeline.limit
        return Stream(dataclasses.replace(self.pipeline, limit=int(count if limit is None else min(count, limit))))

    def map(self, function: Callable[[Any], Any], batch_size: int | None = None) -> Stream:
        """Replace each row by the function's result.

        A torchvision ``Compose`` that the function calls runs on stoker's fast kernels, with the same result. A v2
        ``Compose`` may be the function itself, but it is sped up only if the row has one image and no array.

        Args:
            function: Takes a row and returns a row.
            batch_size: If given, the function gets up to that many rows, as a dict of lists if they are dicts and
                else as a list. It returns as many, in either form. Tokenizers are faster this way.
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
        """Turn the bytes in each row into values. The last part of a field's name decides how, in any letter case.

        - ``txt``, ``text`` and ``transcript`` become a ``str``, from UTF-8.
        - ``cls``, ``cls2``, ``index``, ``inx`` and ``id`` become an ``int``.
        - ``json`` and ``jsn`` are parsed.
        - ``npy`` and ``npz`` become an array and a dict of arrays. Arrays of Python objects are refused.
        - ``jpg``, ``png``, ``webp`` and other images become RGB Pillow images, with the ``images`` extra. One of
          more than 8 bits keeps its mode.
        - Hugging Face's ``{"bytes", "path"}`` images, under any name, are also turned upright, as ``datasets`` does.
        - A name with ``.gz`` added is decompressed first. Such a field, or an ``npz``, may grow to 256 MiB.

        Other fields stay as they are, including sound, video and pickles. A field that cannot be decoded raises
        ``ShardError`` when its row is loaded.

        A JPEG is decoded when its pixels are first used, so some damage shows only then. If a ``Compose`` is the
        first to use them, it decodes only down to its crop's last row. Put a ``filter`` that needs no pixels before
        ``decode``, which saves a copy of each image.
        """
        return self._then(Map(decoding.decode, "decode"))

    def pack(self, length: int) -> Stream:
        """Fit documents into rows of ``length`` tokens, by best fit.

        A document is a list or array of ids from 0 to 2**31 - 1, a ``tokenizers`` encoding, or a dict with
        ``"input_ids"`` or ``"tokens"``. Each new row is a dict of three int32 arrays, all padded with 0:

        - ``tokens``: the ids.
        - ``segment_ids``: 1 for the row's first document, 2 for the next, and so on.
        - ``positions``: each token's position in its document, from 0.

        No token is lost or added, except that ids which an ``attention_mask`` marks as padding are dropped. Only a
        document longer than ``length`` is split, and each piece counts as a document. Other fields are dropped.
        ``labels`` that differ from the ids are refused: use :meth:`bucket` for those.

        Documents are packed about 4 MiB of source rows at a time, and each time about half a row is left as padding.
        So the share of padding grows with ``length``, and with what a ``filter`` drops.
        """
        check_count("length", length, 1)
        return self._then(Pack(packing.ids_of, "pack", int(length)))

    def bucket(self, length_of: Callable[[Any], int], max_tokens: int) -> Stream:
        """Make padded batches of rows of similar length. Give the loader ``batch_size=None``.

        A field of numbers is padded with 0 along the one axis that varies, and ``labels`` with -100. Single numbers
        are stacked, and anything else becomes a list. A batch of dicts gets the field ``lengths``, unless it has
        that or an ``attention_mask``.

        Under transformers' ``Trainer``, pass a batch size of 1 and
        ``data_collator=lambda batches: torch.utils.data.default_convert(batches[0])``.

        Args:
            length_of: Takes a row and returns its length.
            max_tokens: The most that a batch's number of rows times its longest length may be. A longer row is an
                error.
        """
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
        """Give all rows, in this process and on every rank. Without ``shuffle`` they are in file order."""
        return rows_in_order(self.pipeline)

    def __len__(self) -> int:
        """The number of rows over all ranks. It raises ``TypeError`` if that is not known ahead.

        It is known after ``repeat().take(n)``. It is also known for an indexable source or up to 1,000 Parquet
        shards, if there is no ``mix``, no endless ``repeat`` and no stage that changes the number of rows.
        """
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
    """Describe the rows of Parquet, tar or JSONL shards. The shards are listed now, and read later by a loader.

    It needs the ``streams`` extra, or ``remote`` for URLs. Each row is a dict:

    - **Parquet** (``.parquet``, ``.pq``): what pyarrow's ``to_pylist()`` gives, without pandas' unnamed index. Every
      shard needs the first one's columns and types. Folders such as ``lang=en`` below the one that you name add
      columns, as in pyarrow's Hive partitioning.
    - **tar** (``.tar``, ``.tgz``): ``__key__``, ``__url__``, and the bytes of neighbouring files with one key, as in
      WebDataset. ``a/b.seg.png`` has the key ``a/b`` and the field ``seg.png``. Fields are in lower case. Symbolic
      links, dot-files and names without a dot are left out. Hard links and sparse files are refused.
    - **JSONL** (``.jsonl``, ``.ndjson``, or a compressed ``.json``): what ``json.loads`` gives for a line. Blank
      lines are left out.

    The name of a tar or JSONL shard may add ``.gz``, ``.zst``, ``.zstd``, ``.bz2`` or ``.xz``.

    Args:
        paths: A file, folder, glob, brace pattern or URL, or a list of those. Folders and wildcards leave out names
            that begin with ``.`` or ``_``. A folder that holds a Delta table is refused: pass the table's current
            files. It may instead be any source with ``__len__`` and ``__getitem__``, whose items are then the rows.
        format: ``"parquet"``, ``"tar"`` or ``"jsonl"``. By default the shards' names tell.
        columns: The columns, fields or keys to read, by default all. Of Parquet, only these are fetched. A row of
            tar or JSONL may lack some of them, but not all.
        storage_options: The options of the store's fsspec client. For several stores, give a dict for each scheme,
            such as ``{"s3": {...}, "https": {...}}``.
        cache_dir: Where fetched bytes are kept, and decoded rows that do not fit in memory. The default is
            ``~/.cache/stoker/shards``, and follows ``XDG_CACHE_HOME``.
        cache_limit: The most fetched bytes to keep, as a number or a size such as ``"200GB"``. The default is 100 GB,
            or half of the disk's room if that is less.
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
    """Interleave streams in set proportions. For indexable sources, there is :class:`stoker.sources.Mix`.

    The mixture ends about when one of its inputs runs out. To get all of one input, ``repeat()`` the others.

    Args:
        streams: Each may have stages of its own, except ``pack``, ``bucket`` and ``take``, which go after ``mix``.
        weights: Each stream's share of the rows as they are read, before any filter. They need not add up to 1.
    """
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
