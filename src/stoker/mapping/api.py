"""``stoker.map`` and ``stoker.imap``: check the arguments, and choose by the kind of input."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, cast
from urllib.parse import quote

from stoker.common.checks import check_choice, check_flag
from stoker.engine.options import AllOptions, Count, takes
from stoker.errors import require
from stoker.explain.report import Report
from stoker.integrations.datasets import is_of_datasets
from stoker.mapping import arguments, folders, sequences
from stoker.mapping.arguments import LEFT_OUT, MapArguments
from stoker.mapping.runner import MapRunner, latest_report
from stoker.mapping.sorting import SortBy
from stoker.streams import is_stream

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")


class _Reporting(Protocol[P]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def report(self) -> Report: ...


def reporting(function: Callable[P, Any]) -> _Reporting[P]:
    vars(function)["report"] = latest_report
    return cast("_Reporting[P]", function)


@reporting
@takes(AllOptions)
def map(
    dataset: Any,
    function: Callable[..., Any] | None = None,
    with_indices: bool = False,
    with_rank: bool = False,
    input_columns: str | list[str] | None = None,
    batched: bool = False,
    batch_size: int | None = 1000,
    drop_last_batch: bool = False,
    remove_columns: str | list[str] | None = None,
    keep_in_memory: bool = False,
    load_from_cache_file: bool | None = None,
    cache_file_name: str | PathLike[str] | None = None,
    writer_batch_size: int | None = 1000,
    features: Any = None,
    disable_nullable: bool = False,
    fn_kwargs: dict[str, Any] | None = None,
    num_proc: Count | None = LEFT_OUT,
    suffix_template: str = "_{rank:05d}_of_{num_proc:05d}",
    new_fingerprint: str | None = None,
    desc: str | None = None,
    try_original_type: bool | None = True,
    on_mixed_types: Literal["use_json"] | EllipsisType | None = ...,
    *,
    with_split: bool = False,
    cache_file_names: Mapping[str, str | PathLike[str] | None] | None = None,
    sort_by: SortBy | None = None,
    output: str | PathLike[str] | None = None,
    format: Literal["arrow", "parquet"] = "arrow",
    progress: bool = True,
    **options: Unpack[AllOptions],
) -> Any:
    """Apply a function to every row on workers, with the result that ``datasets.Dataset.map`` gives in one process.

    ``stoker.map.report()`` returns the :class:`~stoker.Report` of the map that ended last. It counts each chunk of
    rows that a worker was given as one batch.

    Args:
        dataset: What to map.

            - A ``Dataset`` or ``DatasetDict``. The function gets a row, or a dict of columns. It returns the columns
              to add or replace, a table, or None for every row.
            - A ``stoker.stream`` that ends, in the order of ``iter(stream)`` on every rank. The function is called as
              for a ``Dataset``, and a result that is not a dict replaces the row. The stream's stages must keep no
              state, and give the same rows each time. A batch has None where a row lacks a key.
            - Any other sequence, or the rows of a pandas ``DataFrame``. A batch is a list, or an array if the input
              is one. For a batch, the function returns a sequence of results, a dict of columns or a table.

        function: It may be ``async def``, in which case up to 1,000 calls run at once in each worker. None keeps the
            rows as they are.
        with_indices: Also pass the row's index in the input, or the list of a batch's indices.
        with_rank: Also pass the worker's number, which is None if ``num_proc`` is None, 0 or 1.
        input_columns: Pass these columns as positional arguments, in place of the row.
        batched: Call the function with batches, not with single rows.
        batch_size: The rows in a batch. None makes one batch of all rows, and is refused for a stream.
        drop_last_batch: Leave out a last batch that is smaller.
        remove_columns: The input's columns to leave out of the result.
        keep_in_memory: Read the resulting ``Dataset`` into memory, and cache nothing beside the input.
        load_from_cache_file: False starts again, even if an earlier call has done some or all of the work.
        cache_file_name: Store a ``Dataset``'s result as this one Arrow file, which must not be one of the input's.
        writer_batch_size: The most rows in an Arrow record batch. At the default, record batches hold about 4 MiB.
        features: The types of the resulting ``Dataset``. By default they are inferred, and arrays and tensors need no
            ``tolist()``. A type is widened if later rows need it: None to any type, a number to a wider one, and a
            dict to one with more keys. Numbers mixed with text or booleans raise ``TypeError``, and no
            integer is ever rounded. Masked values and ``pd.NA`` become null, and times keep their nanoseconds.
            As in ``datasets``, floats are rounded to a narrower type that the column had in the input or the first
            batch. A sequence's floats never are. A Parquet stream's columns keep their types if neither the function
            nor a stage other than ``filter`` can have changed them.
        disable_nullable: Mark the columns of the resulting ``Dataset`` as not nullable.
        fn_kwargs: Keyword arguments for the function.
        num_proc: The number of workers, which the option ``workers`` sets too.

            - None or 0 maps in this process.
            - A number divides the cores among that many workers, and ``"auto"`` tunes the number.
            - If it is left out, a first chunk of up to 256 rows or one batch runs in this process. The rest stays
              here if that chunk changed something that the function holds, such as a counter, or if the function uses
              what a fork would lose: a connection, a thread, a subprocess, a GPU or a file open for writing.
              Otherwise it means ``"auto"``. Setting an engine option other than ``on_error`` skips this check.

            A function that changes what it holds in a worker process causes a warning. Ignore that for a cache, or
            for a model that is loaded at first use.
        suffix_template: Checked as in ``datasets``, and not used.
        new_fingerprint: The fingerprint of the resulting ``Dataset``. It also enters the hash that decides whether a
            result is reused, and stands in for whatever that hash cannot read or see. Change it when those change.
        desc: The progress bar's label.
        try_original_type: With ``batched``, whether a replaced column keeps its type if the new values fit that.
        on_mixed_types: ``"use_json"`` stores a column as ``Json`` if its first rows mix types, and None raises. The
            default is ``"use_json"``, but None for a ``DatasetDict``.
        with_split: For a ``DatasetDict``, also pass the split's name.
        cache_file_names: For a ``DatasetDict``, each split's ``cache_file_name``.
        sort_by: A column's name, or a function from a row to a number or to something with a length. The rows of
            every 128 batches are sorted by it, longest first, so that a batch needs little padding. The result has
            the input's order. It needs ``batched=True`` and one result for each row.
        output: A local or mounted folder for the result, with a folder in it for each split. The same call goes on
            from what it finds there. Without it, and while ``datasets`` has caching on, a ``Dataset`` on disk is
            cached beside its files. One in memory or in a read-only folder resumes after a crash for 7 days, but is
            mapped again once it has finished. Other inputs are not stored.
        format: ``"arrow"`` or ``"parquet"``, for the files in ``output``. Parquet is written in addition to Arrow.
        progress: Show a bar on stderr, or a line every 30 seconds if that is not a terminal.
            ``datasets.disable_progress_bars()`` hides it too.
        **options: The engine options that apply, see :class:`~stoker.engine.options.Options`. With
            ``on_error="skip"``, a batch that fails is tried row by row, and then run without the rows that fail. A
            stream refuses ``seeding="worker"``.

    Returns:
        A ``Dataset`` or ``DatasetDict`` if the input is one, and otherwise a list. With ``output``, that list is
        replaced by a read-only sequence over the files, whose ``table`` is a ``pyarrow.Table``. In it, dicts become
        columns, other results become the column ``value``, and arrays come back as lists.

    Raises:
        FileExistsError: ``output`` shows another map's files, and no longer has their copy in ``.stoker``.
    """
    has_splits = is_of_datasets(dataset, "DatasetDict")
    if on_mixed_types is ...:
        on_mixed_types = None if has_splits else "use_json"
    check_choice("on_mixed_types", on_mixed_types, ("use_json", None))
    check_choice("format", format, ("arrow", "parquet"))
    arguments.check_suffix(suffix_template)
    check_flag("progress", progress)
    if not has_splits and (with_split or cache_file_names is not None):
        raise TypeError("with_split and cache_file_names are for a DatasetDict.")
    asked = MapArguments(
        *(function, with_indices, with_rank, batched, batch_size, drop_last_batch, fn_kwargs, sort_by),
        input_columns=arguments.column_names("input_columns", input_columns),
        remove_columns=arguments.column_names("remove_columns", remove_columns) or [],
        keep_in_memory=keep_in_memory,
        reuse=load_from_cache_file,
        cache_file=arguments.local_path("cache_file_name", cache_file_name),
        writer_batch_size=writer_batch_size,
        features=features,
        disable_nullable=disable_nullable,
        new_fingerprint=new_fingerprint,
        try_original_type=bool(try_original_type),
        use_json=on_mixed_types is not None,
        output=arguments.local_path("output", output),
        parquet=format == "parquet",
    )
    home = asked.output or (asked.cache_file and asked.cache_file.parent)
    with runner_for("map", num_proc, options, desc, progress) as runner, folders.explaining_refusals(home):
        if is_stream(dataset):
            from stoker.mapping.streams import map_stream

            return map_stream(runner, dataset.pipeline, asked)
        if not (has_splits or is_of_datasets(dataset, "Dataset")):
            check_sequence("map", dataset, asked)
            return map_sequence(runner, dataset, asked)
        if features is not None and not is_of_datasets(features, "Features"):
            raise TypeError(f"features must be a datasets.Features, not {type(features).__name__}.")
        from stoker.mapping.dataset import map_dataset

        if has_splits:
            return each_split(functools.partial(map_dataset, runner), dataset, asked, cache_file_names, with_split)
        return map_dataset(runner, dataset, asked)


def runner_for(who: str, num_proc: Any, given: Mapping[str, Any], desc: str | None, progress: bool) -> MapRunner:
    options = arguments.engine_options(who, num_proc, given)
    return MapRunner(options, desc, progress=progress, has_trial=not arguments.asks_for_workers(num_proc, given))


def each_split(
    run: Callable[[Any, MapArguments], Any], dataset: Any, asked: MapArguments, files: Any, with_split: bool = False
) -> Any:
    """A ``DatasetDict`` of what ``run`` makes of each split. All splits are checked before the first runs."""
    if asked.cache_file is not None:
        raise TypeError("A DatasetDict takes cache_file_names, with one for each split.")
    splits = {}
    for name, split in dataset.items():
        asked.check_columns(split.column_names)
        folder = quote(str(name), safe="").replace(".", "%2E")
        splits[name] = dataclasses.replace(
            asked,
            last_arguments=(name,) if with_split else (),
            cache_file=arguments.local_path("cache_file_names", None if files is None else files[name]),
            output=asked.output and asked.output / folder,
            new_fingerprint=asked.new_fingerprint and f"{asked.new_fingerprint[:48]}-{folder}"[:64],
        )
    return sys.modules["datasets"].DatasetDict({name: run(dataset[name], each) for name, each in splits.items()})


def check_sequence(who: str, items: Any, asked: MapArguments) -> None:
    if isinstance(items, (str, bytes, Mapping)) or not (hasattr(items, "__len__") and hasattr(items, "__getitem__")):
        raise TypeError(
            f"stoker.{who} takes a Dataset, a DatasetDict or a sequence, and then the function, but got "
            f"{type(items).__name__}. stoker.imap takes any iterable."
        )
    if sequences.is_table(items) and not hasattr(items, "iloc"):
        raise TypeError(f"A {type(items).__name__} is no sequence of rows. Make a datasets.Dataset of it, or a list.")
    asked.refuse(type(items).__name__, "input_columns", "remove_columns", "features", "disable_nullable", "cache_file")


def map_sequence(runner: MapRunner, items: Any, asked: MapArguments) -> Any:
    spec = asked.spec(sequences.Items(items), len(items), runner.options)
    if asked.output is None:
        return sequences.map_to_list(runner, spec)
    require("pyarrow", "datasets")
    from stoker.mapping.columns import ColumnTypes
    from stoker.mapping.stored import map_to_rows

    return map_to_rows(runner, spec, items, asked, ColumnTypes())


@takes(AllOptions)
def imap(
    iterable: Iterable[Any],
    function: Callable[..., Any],
    *,
    with_indices: bool = False,
    with_rank: bool = False,
    batched: bool = False,
    batch_size: int = 1000,
    drop_last_batch: bool = False,
    fn_kwargs: dict[str, Any] | None = None,
    num_proc: Count | None = LEFT_OUT,
    sort_by: SortBy | None = None,
    desc: str | None = None,
    progress: bool = True,
    **options: Unpack[AllOptions],
) -> sequences.Results:
    """Apply a function to any iterable on workers, and yield the results in order as they become ready.

    The other arguments mean what they do in :func:`stoker.map` for a sequence. Nothing is stored or resumed.

    Args:
        iterable: It is read a few chunks ahead, on the caller's thread, so it should yield a new object each time.
            An array, CPU tensor or container that it refills is copied for you only if the second item overwrites
            the first, and only up to 32 MiB or 65,536 entries. Other refills raise or warn where they can be seen.
            They cannot be seen in buffers that take turns, on a GPU, or inside objects such as dataclasses.
        function: With ``batched``, it gets a list and returns a sequence, whose items are yielded one by one.

    Returns:
        An iterator that has ``report()`` and ``close()`` and is a context manager. Nothing runs before the first
        ``next()``. An exception is raised after the results that come before it.
    """
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"stoker.imap takes an iterable, and then the function, but got {type(iterable).__name__}.")
    if sequences.is_table(iterable):
        raise TypeError(f"Iterating over a {type(iterable).__name__} gives its columns. Pass its rows.")
    check_flag("progress", progress)
    asked = MapArguments(function, with_indices, with_rank, batched, batch_size, drop_last_batch, fn_kwargs, sort_by)
    if batched and asked.batch_size is None:
        raise ValueError(f"imap does not know the number of items, so batch_size must be positive, not {batch_size}.")
    runner = runner_for("imap", num_proc, options, desc, progress)
    spec = asked.spec(sequences.Items(None), 0, runner.options)
    return sequences.Results(runner, iterable, spec, drop_last=batched and drop_last_batch)
