"""``stoker.filter``: a map whose result is the numbers of the rows to keep."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from stoker.common.checks import check_flag
from stoker.engine.options import AllOptions, Count, takes
from stoker.errors import add_note
from stoker.integrations.datasets import is_of_datasets
from stoker.mapping import api, arguments, folders
from stoker.mapping.arguments import LEFT_OUT, MapArguments
from stoker.mapping.chunks import Chunk
from stoker.mapping.job import Call, Places
from stoker.mapping.runner import MapRunner
from stoker.streams import is_stream

if TYPE_CHECKING:
    from typing_extensions import Unpack

_FEWEST_BATCHES = 64
"""Single rows are read in batches for speed, but in enough of them that workers can share a short, costly filter."""


@api.reporting
@takes(AllOptions)
def filter(
    dataset: Any,
    function: Callable[..., Any] | None = None,
    with_indices: bool = False,
    with_rank: bool = False,
    input_columns: str | list[str] | None = None,
    batched: bool = False,
    batch_size: int | None = 1000,
    keep_in_memory: bool = False,
    load_from_cache_file: bool | None = None,
    cache_file_name: str | PathLike[str] | None = None,
    writer_batch_size: int | None = 1000,
    fn_kwargs: dict[str, Any] | None = None,
    num_proc: Count | None = LEFT_OUT,
    suffix_template: str = "_{rank:05d}_of_{num_proc:05d}",
    new_fingerprint: str | None = None,
    desc: str | None = None,
    *,
    cache_file_names: Mapping[str, str | PathLike[str] | None] | None = None,
    progress: bool = True,
    **options: Unpack[AllOptions],
) -> Any:
    """Test every row on workers and keep those that pass, with the result that ``datasets.Dataset.filter`` gives.

    It is a map that stores only the numbers of the rows to keep. So the other arguments, resuming, reuse and
    ``stoker.filter.report()`` are those of :func:`stoker.map`. With ``on_error="skip"``, a row that fails is dropped.

    Args:
        dataset: A ``Dataset``, a ``DatasetDict`` or any other sequence. For a stream, use ``stream.filter``.
        function: Returns a truth value, or with ``batched`` one for each row. A wrong number of them raises an error,
            where ``datasets`` drops rows. None keeps every row.
        batch_size: Without ``batched``, the most rows that are read at once. A dataset with a format or a transform
            is read in batches of exactly this size, so lower it to share a costly test of few rows among workers.

    Returns:
        A ``Dataset`` or ``DatasetDict`` over the same stored rows, or a list of the sequence's own items.
    """
    if is_stream(dataset):
        raise TypeError(
            "A stream filters its rows as they are read: call stream.filter(function). To store those that stay, "
            'call stoker.map(stream.filter(function), output=folder, format="parquet").'
        )
    has_splits = is_of_datasets(dataset, "DatasetDict")
    arguments.check_suffix(suffix_template)
    check_flag("batched", batched)
    check_flag("progress", progress)
    if not has_splits and cache_file_names is not None:
        raise TypeError("cache_file_names is for a DatasetDict.")
    asked = MapArguments(
        *(function, with_indices, with_rank, True, batch_size, False, fn_kwargs, None),
        input_columns=arguments.column_names("input_columns", input_columns),
        keep_in_memory=keep_in_memory,
        reuse=load_from_cache_file,
        cache_file=arguments.local_path("cache_file_name", cache_file_name),
        writer_batch_size=writer_batch_size,
        new_fingerprint=new_fingerprint,
    )
    runner = api.runner_for("filter", num_proc, options, desc or "Filter", progress)
    with runner, folders.explaining_refusals(asked.cache_file and asked.cache_file.parent):
        if has_splits:
            run = functools.partial(_filter_dataset, runner, batched=batched)
            return api.each_split(run, dataset, asked, cache_file_names)
        if is_of_datasets(dataset, "Dataset"):
            return _filter_dataset(runner, dataset, asked, batched)
        api.check_sequence("filter", dataset, asked)
        as_map = _as_map(runner, asked, list, len(dataset), batched=batched, takes_dicts=False)
        items = getattr(dataset, "iloc", dataset)
        return [items[row] for row in api.map_sequence(runner, dataset, as_map)]


def _filter_dataset(runner: MapRunner, dataset: Any, asked: MapArguments, batched: bool) -> Any:
    from stoker.mapping import hf
    from stoker.mapping.dataset import map_dataset

    hf.check_no_indexes(dataset)
    if not len(dataset):
        return dataset
    pack = functools.partial(hf.indices_table, hf.order_of(dataset))
    # A format can make a row depend on its batch, as padding does, so the batches stay those of ``datasets``.
    rows = len(dataset) if dataset.format["type"] is None else None
    as_map = _as_map(runner, asked, pack, rows, batched=batched, takes_dicts=asked.input_columns is None)
    return hf.with_mapping(dataset, map_dataset(runner, dataset, dataclasses.replace(as_map, features=hf.INDICES)))


def _as_map(
    runner: MapRunner,
    asked: MapArguments,
    pack: Callable[[list[int]], Any],
    rows: int | None,
    *,
    batched: bool,
    takes_dicts: bool,
) -> MapArguments:
    """With ``rows``, the batches in which single rows are read may be smaller than ``batch_size``."""
    function, size = _always if asked.function is None else asked.function, asked.batch_size
    if not batched:
        # Only batches are awaited together. And a batch that fails is tried again, which would show rows twice.
        if Call(function).is_async or runner.options.on_error == "skip":
            size = 1
        elif rows is not None:
            size = max(1, min(size or rows, rows // _FEWEST_BATCHES))
    make_call = functools.partial(_Selection, gives_mask=bool(batched), takes_dicts=takes_dicts, pack=pack)
    return dataclasses.replace(asked, function=function, batch_size=size, make_call=make_call)


def _always(*_: Any) -> bool:
    return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Selection(Call):
    """From a batch to the rows that pass. A wrapper around the function would hide what it holds from the watch."""

    gives_mask: bool
    takes_dicts: bool
    pack: Callable[[list[int]], Any]

    def apply(self, inputs: list[Any], chunk: Chunk, places: Places, last: tuple[Any, ...]) -> Any:
        rows, function, keywords = chunk.rows(places), self.function, self.keywords
        if function is _always:
            return self.pack(list(rows))
        if self.gives_mask:
            mask = super().apply(inputs, chunk, places, last)
            return self._awaited(rows, mask) if self.is_async else self.pack(_masked(rows, mask))
        count = len(rows)
        columns = [_dicts(inputs[0], count)] if self.takes_dicts else [_values(each, count) for each in inputs]
        calls = zip(*columns, *[rows] * self.with_indices, *([each] * count for each in last), strict=True)
        if self.is_async:
            return self._awaited(rows, function(*next(calls), **keywords))
        kept = []
        for row, given in zip(rows, calls, strict=True):
            try:
                if function(*given, **keywords):
                    kept.append(row)
            except Exception as error:
                add_note(error, f"It was filtering row {row}.")
                raise
        return self.pack(kept)

    async def _awaited(self, rows: Sequence[int], answer: Awaitable[Any]) -> Any:
        return self.pack(_masked(rows, await answer if self.gives_mask else [await answer]))


def _dicts(batch: Any, count: int) -> Iterable[Any]:
    if not hasattr(batch, "keys"):
        raise TypeError(f"The dataset's format gives a {type(batch).__name__}. Pass batched=True or input_columns.")
    names = list(batch.keys())
    columns = [_values(batch[name], count) for name in names]
    return map(dict, map(zip, itertools.repeat(names), zip(*columns, strict=True)))


def _values(column: Any, count: int) -> list[Any]:
    """By index, as in ``datasets``: iterating over a ``Series`` gives other types."""
    if len(column) != count:
        raise ValueError(f"The dataset's transform made {len(column)} rows of {count}. Filter without the transform.")
    return column if type(column) is list else [column[place] for place in range(count)]


def _masked(rows: Sequence[int], mask: Any) -> list[int]:
    if isinstance(mask, (str, Mapping)) or not isinstance(mask, Iterable) or getattr(mask, "ndim", 1) == 0:
        raise TypeError(
            f"With batched=True the function must return a truth value for each row, not {type(mask).__name__}."
        )
    values = mask.to_pylist() if hasattr(mask, "to_pylist") else list(mask)
    if len(values) != len(rows):
        raise ValueError(f"The function returned {len(values)} values for {len(rows)} rows. Return one for each.")
    return list(itertools.compress(rows, values))
