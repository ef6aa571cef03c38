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
    """``datasets.Dataset.map`` on stoker's workers, with the result that one process would give.

    A ``Dataset`` or ``DatasetDict`` gives one of the same kind. A ``stoker.stream`` or any other sequence gives a
    list, or with ``output`` a sequence that is read from disk. ``stoker.map.report()`` describes the latest call.

    Args:
        num_proc: The worker count. None and 0 run in this process. If it is left out, the first chunk runs here, and
            so does the rest if that changed what the function holds, such as a counter. ``"auto"`` skips that trial.
        sort_by: A column, or a function from a row to a length. Rows of like length then share a batch.
        output: The folder for the result. The same call goes on from what it finds there.
        format: Of the files in ``output``.
        progress: Whether to show a bar on stderr.
        options: The engine options.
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


def is_of_datasets(value: Any, class_name: str) -> bool:
    """It does not import ``datasets``: a program that has such a value has done so."""
    return isinstance(value, getattr(sys.modules.get("datasets"), class_name, ()))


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
    """Yield the function's results in the order of ``iterable``, which is read only a little ahead.

    The arguments are those of ``map``. With ``batched``, the function gets a list and returns a sequence, whose
    items are yielded one by one. The iterator has ``report()`` and ``close()``, and is a context manager.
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
