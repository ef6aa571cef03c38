"""The other fields of an image's sample, such as its caption."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from numbers import Number
from typing import Any

import numpy as np

from stoker.common import dtypes, exact
from stoker.common.text import short
from stoker.sources.images.collection import Collection
from stoker.sources.shared_list import SharedList


def suffixes(fields: Any, reserved: Sequence[str]) -> list[str]:
    """Of the files beside the images that ``fields`` asks for. It checks what can be checked without the images."""
    if not isinstance(fields, Mapping):
        raise TypeError(f'fields must be a dict, such as {{"caption": ".txt"}}, not {type(fields).__name__}.')
    for name, values in fields.items():
        if name in reserved:
            raise ValueError(f"fields cannot have the name {name!r}, which return_crop=True uses. Choose another.")
        is_column = isinstance(values, Iterable) and not isinstance(values, (str, bytes, Set))
        if not (is_column or (isinstance(values, str) and values.startswith(".") and "/" not in values)):
            raise TypeError(
                f"fields[{name!r}] must hold a value for each row, be a dict from each key to its value, or be the "
                f'suffix of a file beside each image, such as ".txt"; not {short(values)}.'
            )
    return [values for values in fields.values() if isinstance(values, str)]


class Fields:
    def __init__(self, fields: Mapping[str, Any], collection: Collection) -> None:
        self._columns = {
            name: values if isinstance(values, str) else _column(f"fields[{name!r}]", values, collection)
            for name, values in fields.items()
        }

    def read(self, collection: Collection, row: int) -> dict[str, Any]:
        """What is in the files beside the image. Apart from ``batch``, so that a bad one costs only its sample."""
        return {name: _beside(collection, row, each) for name, each in self._columns.items() if isinstance(each, str)}

    def batch(self, rows: list[int], read: list[dict[str, Any]]) -> dict[str, Any]:
        def take(name: str, column: Any) -> Any:
            if isinstance(column, str):
                return [each[name] for each in read]
            return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]

        return {name: take(name, column) for name, column in self._columns.items()}


def _column(what: str, values: Any, collection: Collection) -> Any:
    """Numbers as an array. Other objects go where forked workers do not copy them, and no batch can change them."""
    keys = collection.index.keys
    if isinstance(values, Mapping):
        try:
            values = [values[key] for key in keys]
        except KeyError as error:
            raise ValueError(f"{what} has no entry for {error}. It needs one for each of source.keys.") from None
    elif hasattr(values, "detach"):
        values = dtypes.to_array(values)
    if not (isinstance(values, SharedList) or (isinstance(values, np.ndarray) and values.dtype.kind not in "OUST")):
        values = values.tolist() if isinstance(values, np.ndarray) else list(values)
        are_numbers = all(isinstance(each, (Number, np.bool_)) for each in values)
        values = exact.stack(values, what) if are_numbers else SharedList(values)
    if len(values) != len(keys):
        raise ValueError(
            f"{what} has {len(values):,} values, and {collection.path} has {len(keys):,} images. Give one for each "
            "row, in the order of source.keys, or a dict from each key to its value."
        )
    return values


def _beside(collection: Collection, row: int, suffix: str) -> Any:
    data = collection.read_beside(row, suffix)
    try:
        if suffix.lower().endswith(".json"):
            return json.loads(data)
        return data.decode("utf-8-sig").rstrip("\r\n") if suffix.lower().endswith((".txt", ".caption")) else data
    except ValueError as error:
        raise ValueError(f"The {suffix} file of {collection.describe(row)} cannot be read ({error}). Fix it.") from None
