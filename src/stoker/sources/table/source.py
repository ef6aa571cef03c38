"""``Table``: rows gathered from columns in memory or in mapped files."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from stoker.common import dtypes
from stoker.common.checks import check_count, check_flag
from stoker.errors import require
from stoker.sources.base import Permute, Reading, Rows, Shuffle, Source, makes_batches
from stoker.sources.identity import Files
from stoker.sources.table import arrow, catalog, npy_folders, parquet, tensordicts
from stoker.sources.table.blocks import BlockShuffle
from stoker.sources.table.catalog import BatchShapes, Key, name_of
from stoker.sources.table.columns import ArrayColumn, Column, DenseColumn
from stoker.sources.table.gather import gather
from stoker.system import files, limits, mapped
from stoker.transport import arena

_RUN_BYTES = 2 << 20
_BLOCK_BYTES = 32 << 20
_CURE = "Make a new Table. To read a file while it is being written, pass Table its arrays, not its path."


class Table(Source):
    """Gathers rows from columns in memory or in mapped files, a whole batch in one call.

    A sample is a nested dict with one row of each column, and a batch has the same nesting. A table on disk pickles
    as its path and its files' checksums. A truncated file, or a column with another number of rows, is named when the
    table opens. The ``table`` extra brings pyarrow for Arrow and Parquet, and numba, which gathers large tables faster.

    What a batch holds depends on the column:

    - Numbers, NumPy strings, times or records with one shape for all rows give an array. A missing float is NaN.
    - bfloat16 and 8-bit floats give a tensor under torch's loaders and in a TensorDict, else an ``ml_dtypes`` array.
      Without that package, and for torch's other types that NumPy lacks, the array holds records of the raw bits.
    - Rows of uneven length give a list of arrays.
    - Other strings, categories, integers with missing values and other objects give a list of Python values, which
      is slower. So does a list of numbers that no one type holds exactly.
    - In a dict, a masked array, or pandas or Arrow integers with missing values, give a masked array. The torch
      drop-in and ``tensordict=True`` refuse masked values.

    Args:
        path_or_arrays: One of these:

            - A nested dict or TensorDict of arrays, CPU tensors or lists. Arrays and tensors are read in place.
            - A folder of ``.npy`` files, sorted by name. Subfolders are groups. Pickled objects are refused.
            - A folder written by ``TensorDict.memmap_``, which needs neither tensordict nor torch. Pickled entries and
              lazy stacks are refused. The folder does not record entries named ``shape``, ``device`` or ``_type``.
            - An Arrow file, such as Feather 2 or one ``.arrow`` file of Hugging Face datasets. Structs are groups.
              Compressed columns, booleans, dates and floats with missing values are loaded into memory.
            - A Parquet file, folder or glob, which is converted once into ``cache_dir``. A folder is searched at any
              depth, without names that start with ``.`` or ``_``, and folders such as ``label=3`` become columns.
              Columns of different files match by name and take the wider type, unless that would change a value.
              Delta and Hudi tables, and folders that hold several splits, are refused.
        columns: The columns or whole groups to read, as ``"name"``, ``"group.name"``, ``"group/name"`` or
            ``("group", "name")``. No other is opened. By default, all.
        tensordict: Give TensorDicts in place of nested dicts.
        shuffle_block: Makes ``stoker.Loader(shuffle=True)`` shuffle blocks of this many consecutive rows, so that the
            disk is read in long runs. ``"auto"`` takes the largest power of two that keeps a block within 2 MiB of
            the widest column, 32 MiB in all, and 1/128 of the table. A saved state resumes only with the same block
            and window. Other loaders take their order from their own samplers.
        shuffle_window: How many blocks at a time have their rows mixed. About three windows must fit in the page
            cache. With 1, rows stay in order within a block and each rank reads only its own rows; with more, every
            machine reads the whole table.
        cache_dir: Where converted Parquet is kept. By default ``stoker/tables`` in ``XDG_CACHE_HOME`` or ``~/.cache``.
            Of processes that start together, one converts and the others wait, if the file system has locks.
    """

    _stoker_files: Files | None = None
    _stoker_cache: str | None = None
    _copy_name = ""

    def __init__(
        self,
        path_or_arrays: Any,
        columns: str | Iterable[Any] | None = None,
        *,
        tensordict: bool = False,
        shuffle_block: int | Literal["auto"] | None = None,
        shuffle_window: int = 16,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        check_flag("tensordict", tensordict)
        check_count("shuffle_window", shuffle_window, 1)
        if shuffle_block is not None:
            check_count("shuffle_block", shuffle_block, 1, auto=True)
        if tensordict:
            require("tensordict", "table")
        self._tensordict = bool(tensordict)
        self._wanted = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
        self._batch_shapes: BatchShapes = {}
        self._origin: str | dict[Key, Any]
        if isinstance(path_or_arrays, (str, os.PathLike)):
            self._origin = os.path.abspath(os.path.expanduser(path_or_arrays))
        elif catalog.is_group(path_or_arrays):
            leaves = catalog.leaves_of(path_or_arrays, self._batch_shapes)
            self._origin = {key: leaves[key] for key in self._choose(list(leaves))}
        else:
            raise TypeError(
                f"Table takes a path or a dict of arrays, not a {type(path_or_arrays).__name__}. "
                'Name a single array: Table({"x": array}).'
            )
        if cache_dir is not None:
            self._stoker_cache = os.path.abspath(os.path.expanduser(cache_dir))
        self._open()
        self._block = self._auto_block() if shuffle_block == "auto" else shuffle_block and int(shuffle_block)
        self._window = int(shuffle_window)
        only_arrays = len(self._arrays) == len(self._columns) and not tensordict
        if only_arrays and isinstance(self._origin, str) and not self._block and type(self).batch is Table.batch:
            self.row_bytes = self._row_bytes

    def _choose(self, keys: list[Key]) -> list[Key]:
        return catalog.choose(keys, self._wanted)

    def _open_columns(self) -> dict[Key, Column]:
        if isinstance(origin := self._origin, dict):
            return {key: catalog.column_of(key, values) for key, values in origin.items()}
        opened = self._stoker_files = self._stoker_files or Files(_CURE)
        if is_folder := os.path.isdir(origin):
            if tensordicts.is_saved_in(origin):
                openers = dict(tensordicts.read(opened, origin, self._batch_shapes))
            else:
                openers = dict(npy_folders.read(opened, origin))
            if openers:
                return self._open_chosen(openers)
        if paths := parquet.find(origin):
            self._copy_name = self._copy_name or parquet.name_of_copy(opened, origin, paths, self._wanted)
            copy = parquet.copy_of(opened, origin, paths, self._wanted, self._stoker_cache, self._copy_name)
            return arrow.read(copy, origin, self._choose)
        if is_folder:
            raise ValueError(f"{origin} holds no .npy file, Parquet file or TensorDict. For Arrow, pass the file.")
        return arrow.read(opened.map(origin), origin, self._choose)

    def _open_chosen(self, openers: dict[Key, catalog.Opener]) -> dict[Key, Column]:
        found = dict.fromkeys(self._choose(list(openers)))
        columns = {key: opener() for key, opener in openers.items() if key in found}  # The digest has this order.
        return {key: columns[key] for key in found}

    def _open(self) -> None:
        self._columns = self._open_columns()
        if not self._columns:
            raise ValueError("The table has no columns. Pass at least one.")
        (first, model), *others = self._columns.items()
        for key, column in others:
            if column.length != model.length:
                raise ValueError(
                    f"The column {name_of(key)} has {column.length:,} rows, but {name_of(first)} has "
                    f"{model.length:,}. All need as many; leave the others out with columns=."
                )
        self._length = model.length
        self._arrays = {key: column for key, column in self._columns.items() if isinstance(column, ArrayColumn)}
        self._row_bytes = sum(column.row_bytes for column in self._arrays.values())
        for each in self._arrays.values():
            if isinstance(each, DenseColumn):
                each.fit_to(self._length * self._row_bytes)
        self._too_large = self._columns_beyond_memory()
        self._groups = {key[:end]: self._batch_shape(key[:end]) for key in self._columns for end in range(len(key))}

    def _columns_beyond_memory(self) -> list[ArrayColumn]:
        """The columns that are on disk if together they do not fit the page cache, or else none."""
        room = limits.memory_budget().available
        if self._length * self._row_bytes <= room:
            return []
        known = files.MappedFiles()
        on_disk = [column for column in self._arrays.values() if column.is_on_disk(known)]
        return on_disk if self._length * sum(column.row_bytes for column in on_disk) > room else []

    def _batch_shape(self, group: Key) -> tuple[int, ...]:
        return self._batch_shapes.get(group, self._batch_shape(group[:-1]) if group else ())

    def _auto_block(self) -> int:
        widest = max((column.row_bytes for column in self._arrays.values()), default=0)
        rows = min(_RUN_BYTES // max(1, widest), _BLOCK_BYTES // max(1, self._row_bytes), self._length // 128)
        return 1 << max(1, rows).bit_length() - 1

    @property
    def columns(self) -> list[str]:
        """The chosen columns' names, with a dot after each group's."""
        return [name_of(key) for key in self._columns]

    def __len__(self) -> int:
        return self._length

    def files_digest(self) -> str | None:
        return self._stoker_files.digest() if self._stoker_files else None

    def prepare(self) -> None:
        if self._stoker_files:
            self._stoker_files.check_mapped(everything=True)

    def batch(self, rows: Rows, reading: Reading) -> Any:
        if self._stoker_files:
            self._stoker_files.check_mapped()
        if self._too_large and not reading.foreseen:
            ascending = np.unique(rows)
            for column in self._too_large:
                column.will_need(ascending)
        outs = {key: arena.empty((len(rows), *column.shape), column.dtype) for key, column in self._arrays.items()}
        gather(list(self._arrays.values()), rows, list(outs.values()), reading.threads)
        values = [
            outs[key] if isinstance(each, ArrayColumn) else each.batch(rows) for key, each in self._columns.items()
        ]
        return self._nested(values, (len(rows),))

    def sample(self, row: int) -> Any:
        if self._stoker_files:
            self._stoker_files.check_mapped()
        return self._nested([column.sample(row) for column in self._columns.values()], ())

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """For torch's own loader, whose collate takes types such as bfloat16 only as tensors."""
        samples = [self[index] for index in indices]
        if makes_batches(self) and not self._tensordict:
            for key in (key for key, column in self._arrays.items() if dtypes.torch_only(column.dtype)):
                for group in (functools.reduce(dict.__getitem__, key[:-1], sample) for sample in samples):
                    group[key[-1]] = dtypes.column_to_torch(group[key[-1]])
        return samples

    def _nested(self, values: list[Any], rows: tuple[int, ...]) -> Any:
        root: dict[Any, Any] = {}
        for key, value in zip(self._columns, values, strict=True):
            group = root
            for name in key[:-1]:
                group = group.setdefault(name, {})
            group[key[-1]] = value
        return tensordicts.build(root, rows, self._groups) if self._tensordict else root

    @property
    def shuffle_name(self) -> str | None:
        return f"blocks of {self._block} rows, {self._window} at a time" if self._block else None

    def shuffle(self, permute: Permute) -> Shuffle | None:
        return BlockShuffle(len(self), self._block, self._window, permute) if self._block and len(self) else None

    def expect(self, upcoming: Sequence[range]) -> None:
        for rows in upcoming:
            for column in self._arrays.values():
                for address, size in column.stretches(rows):
                    mapped.will_need(address, size)

    def __repr__(self) -> str:
        """Grain compares it with the one in a checkpoint, so it holds nothing that differs between machines."""
        return f"Table({self._length:,} rows of {', '.join(self.columns)})"

    def _contents(self) -> list[Any]:
        return [self._length, *((key, each.shape, each.dtype.name) for key, each in self._arrays.items())]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_columns", "_arrays", "_too_large")}
        return {**state, "_expected": self._contents()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()
        if self._contents() != vars(self).pop("_expected"):
            raise ValueError("The table's rows or columns have changed since the source was made. Make a new Table.")
