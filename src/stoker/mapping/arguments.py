"""The arguments of a map, checked and in one form."""

from __future__ import annotations

import dataclasses
import numbers
import os
import string
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stoker.common.checks import check_count, check_flag
from stoker.engine.options import Options, with_defaults
from stoker.mapping.chunks import Partition
from stoker.mapping.job import Call, MapInput, MapSpec
from stoker.mapping.sorting import Length, SortBy


class _LeftOut(str):
    """It reads as ``"auto"`` in a signature, and can be told from an ``"auto"`` that was passed."""


LEFT_OUT: Any = _LeftOut("auto")


def _identity(row: Any, *_: Any) -> Any:
    """Its name is part of the hash of a map without a function."""
    return row


@dataclasses.dataclass
class MapArguments:
    function: Callable[..., Any] | None
    with_indices: bool
    with_rank: bool
    batched: bool
    batch_size: int | None
    drop_last_batch: bool
    fn_kwargs: dict[str, Any] | None
    sort_by: SortBy | None
    input_columns: list[str] | None = None
    remove_columns: list[str] = dataclasses.field(default_factory=list)
    keep_in_memory: bool = False
    reuse: bool | None = None
    cache_file: Path | None = None
    writer_batch_size: int | None = None
    features: Any = None
    disable_nullable: bool = False
    new_fingerprint: str | None = None
    try_original_type: bool = True
    use_json: bool = True
    output: Path | None = None
    parquet: bool = False
    last_arguments: tuple[Any, ...] = ()
    make_call: Callable[..., Call] = Call

    def __post_init__(self) -> None:
        if self.function is not None and not callable(self.function):
            raise TypeError(f"The function comes second and must be callable, not {type(self.function).__name__}.")
        for name in ("with_indices", "with_rank", "batched", "drop_last_batch", "keep_in_memory", "disable_nullable"):
            check_flag(name, getattr(self, name))
        if self.batched and self.batch_size is not None:
            if isinstance(self.batch_size, numbers.Integral) and int(self.batch_size) <= 0:
                self.batch_size = None
            else:
                check_count("batch_size", self.batch_size, 1)
        if self.writer_batch_size:
            check_count("writer_batch_size", self.writer_batch_size, 1)
        if self.fn_kwargs is not None and not isinstance(self.fn_kwargs, Mapping):
            raise TypeError(f"fn_kwargs must be a dict, not {type(self.fn_kwargs).__name__}.")
        self._check_sorting()
        self._check_files()

    def _check_sorting(self) -> None:
        if self.sort_by is None:
            return
        if not isinstance(self.sort_by, str) and not callable(self.sort_by):
            raise TypeError(f"sort_by must be a column's name or a function of a row, not {self.sort_by!r}.")
        if not self.batched:
            raise ValueError("sort_by puts rows of like length into one batch, so it needs batched=True.")

    def _check_files(self) -> None:
        if self.cache_file is not None:
            if self.keep_in_memory or self.output is not None:
                other = "keep_in_memory" if self.keep_in_memory else "output"
                raise ValueError(f"Pass either {other} or cache_file_name, not both.")
            if not self.cache_file.suffix:
                raise ValueError(f"cache_file_name needs an extension, such as .arrow: {self.cache_file}")
        if self.parquet and self.output is None:
            raise ValueError('format="parquet" needs output=, the folder for the files.')
        if self.output is not None and os.path.exists(self.output) and not self.output.is_dir():
            raise NotADirectoryError(f"output must be a folder, but {self.output} is a file.")
        name = self.new_fingerprint
        if name is not None and (not isinstance(name, str) or not 0 < len(name) <= 64 or set(name) & set("<>:/\\|?*")):
            raise ValueError(f"new_fingerprint must be 1 to 64 characters that a file's name may have, not {name!r}.")

    def refuse(self, kind: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise TypeError(f"{name.replace('_file', '_file_name')} is for a Dataset, not a {kind}.")

    def check_columns(self, present: list[str]) -> None:
        sorted_by = [self.sort_by] if isinstance(self.sort_by, str) else []
        named = {"input_columns": self.input_columns or [], "remove_columns": self.remove_columns, "sort_by": sorted_by}
        for argument, names in named.items():
            if missing := [name for name in names if name not in present]:
                raise ValueError(f"{argument} names {missing}, but the dataset's columns are {present}.")

    def spec(self, source: MapInput, rows: int, options: Options) -> MapSpec:
        size = int(self.batch_size or max(1, rows)) if self.batched else None
        if size is not None and self.drop_last_batch:
            rows -= rows % size
        function, keywords = _identity if self.function is None else self.function, dict(self.fn_kwargs or {})
        extras = (bool(self.with_indices), bool(self.with_rank), self.last_arguments, keywords)
        call = self.make_call(function, size, *extras)
        length = None if self.sort_by is None else Length(self.sort_by, forgiving=options.on_error == "skip")
        return MapSpec(call, source, Partition.of(rows, size, sorts=length is not None), length)

    def identity(self) -> tuple[Any, ...]:
        """All that decides the result, beyond the call and the input."""
        return (
            self.drop_last_batch,
            self.sort_by,
            self.input_columns,
            self.remove_columns,
            self.cache_file is not None,
            self.writer_batch_size,
            None if self.features is None else self.features.to_dict(),
            self.disable_nullable,
            self.new_fingerprint,
            self.try_original_type,
            self.use_json,
        )


def engine_options(who: str, num_proc: Any, given: Mapping[str, Any]) -> Options:
    with_defaults(who, given)
    check_count("num_proc", 0 if num_proc is None else num_proc, 0, auto=True)
    if "workers" in given and num_proc not in ("auto", given["workers"]):
        raise ValueError("num_proc and workers mean the same. Pass one of them.")
    return Options(**{"workers": "auto" if num_proc is LEFT_OUT else num_proc or 0, **given})


def asks_for_workers(num_proc: Any, given: Mapping[str, Any]) -> bool:
    """Whether the caller has chosen a count, or set an option that only workers can honour."""
    chosen = (name for name, value in given.items() if name == "workers" or value != getattr(Options, name))
    return num_proc is not LEFT_OUT or any(name != "on_error" for name in chosen)


def column_names(argument: str, names: Any) -> list[str] | None:
    if names is None or isinstance(names, str):
        return None if names is None else [names]
    if not hasattr(names, "__iter__"):
        raise TypeError(f"{argument} must be a column's name or a list of names, not {names!r}.")
    return list(names)


def local_path(argument: str, path: Any) -> Path | None:
    if path is None:
        return None
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a path, not {path!r}.")
    if not str(path) or "://" in str(path):
        raise ValueError(f"{argument} must be a path on a local or mounted file system, not {path!r}.")
    return Path(path).expanduser().absolute()


def check_suffix(template: str) -> None:
    fields = {field for _, field, _, _ in string.Formatter().parse(template) if field}
    if fields != {"rank", "num_proc"}:
        raise ValueError(f"suffix_template must have exactly the fields rank and num_proc, not {template!r}.")
