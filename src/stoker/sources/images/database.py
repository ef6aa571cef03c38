"""Images in an LMDB: the user's own with a label file, or one that ``stoker pack`` wrote."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from stoker.sources.identity import Files
from stoker.sources.images.collection import CURE, Collection
from stoker.sources.images.environments import data_file, transaction
from stoker.sources.images.free_pages import MAGIC
from stoker.sources.labels import Labels, read_labels, spellings
from stoker.sources.shared_list import SharedList

FORMAT = 1
MAX_KEY_BYTES = 511
# Hidden files are never packed, so no image has one of these names.
HEADER, KEYS, LABELS = b".stoker/header", b".stoker/keys", b".stoker/labels"


def is_lmdb(path: str) -> bool:
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "data.mdb"))
    with open(path, "rb") as file:
        return MAGIC in file.read(32)


def encoded(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


class Database(Collection):
    def __init__(self, path: str, labels: str | None) -> None:
        self.path = path
        files = self._new_files()
        with transaction(path) as reading:
            if labels is None:
                self.index = self._packed_index(reading)
            else:
                self.index = read_labels(labels, lambda key: _get(reading, key) is not None, f"the LMDB {path}")
        self._identify(files)

    def _new_files(self) -> Files:
        files = Files(CURE)
        files.note(data_file(self.path))
        return files

    def _packed_index(self, reading: Any) -> Labels:
        if (text := reading.get(HEADER)) is None:
            raise ValueError(
                f"The LMDB {self.path} was not written by `stoker pack`, so it needs a label file: "
                "pass labels=, the path of a file with `key label` on each line."
            )
        header = json.loads(text)
        if header["format"] > FORMAT:
            raise ValueError(
                f"{self.path} was packed in format {header['format']}, and this stoker reads up to format {FORMAT}. "
                "Upgrade stoker, or pack it again."
            )
        values = np.frombuffer(reading.get(LABELS), "<i8").astype(np.int64)
        return Labels(SharedList(_split(reading.get(KEYS))), values, header["classes"])

    def prepare(self) -> None:
        """Find a handle that the user has open now, while this thread's variables can be searched safely."""
        with suppress(OSError, ValueError), transaction(self.path):  # A fault is raised when a batch is read.
            pass

    @contextmanager
    def reader(self) -> Iterator[Callable[[int], bytes]]:
        def read(row: int) -> bytes:
            key = self.index.keys[row]
            if (data := _get(reading, key)) is None:
                raise KeyError(f"The label file names {key!r}, which is not in the LMDB {self.path}.")
            return data

        with transaction(self.path) as reading:
            self._stoker_files.verify()
            yield read


def index_records(keys: list[bytes], labels: list[int], classes: list[str]) -> list[tuple[bytes, bytes]]:
    """The records that ``stoker pack`` adds, so that the LMDB needs no label file."""
    header = json.dumps({"format": FORMAT, "classes": classes}).encode()
    return [
        (KEYS, b"".join(key + b"\0" for key in keys)),
        (LABELS, np.array(labels, "<i8").tobytes()),
        (HEADER, header),
    ]


def _split(keys: bytes) -> Iterator[str]:
    start = 0
    while (end := keys.find(0, start)) >= 0:
        yield keys[start:end].decode(errors="surrogateescape")
        start = end + 1


def _get(reading: Any, key: str) -> bytes | None:
    for name in map(encoded, spellings(key)):
        data: bytes | None = reading.get(name) if 0 < len(name) <= MAX_KEY_BYTES else None
        if data is not None:
            return data
    return None
