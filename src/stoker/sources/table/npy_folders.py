"""A folder of ``.npy`` files as columns."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator

import numpy as np

from stoker.sources import npy
from stoker.sources.identity import Files
from stoker.sources.table.catalog import Key, Opener
from stoker.sources.table.columns import Column, DenseColumn
from stoker.system import mapped


def read(files: Files, folder: str, prefix: Key = ()) -> Iterator[tuple[Key, Opener]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from read(files, entry.path, (*prefix, entry.name))
        elif entry.name.lower().endswith(".npy"):
            yield (*prefix, entry.name[:-4]), functools.partial(_column, files, entry.path)


def _column(files: Files, path: str) -> Column:
    with files.open(path) as file:
        shape, fortran_order, dtype, offset = npy.read_header(file, path)
        if not shape:
            raise ValueError(f"{path} holds a single value, which has no rows. Leave it out with columns=.")
        return DenseColumn(np.ndarray(shape, dtype, mapped.map_file(file), offset, order="F" if fortran_order else "C"))
