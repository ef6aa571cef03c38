"""What folders, archives and databases have in common: named files with labels."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from stoker.errors import warn
from stoker.sources.identity import Files
from stoker.sources.labels import Labels
from stoker.sources.shared_list import SharedList

NO_LABEL = -1
CURE = "Make a new Images."
MAX_BYTES = 1 << 30
# Formats that Pillow reads only through a plugin are listed too: an error is better than a lost image.
SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm pnm avif jp2 heic heif jxl".split()  # noqa: SIM905
)
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "__pycache__", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class Collection:
    """Image files with labels. It holds paths and no handles, so it can be forked and pickled at any time."""

    path: str
    index: Labels
    _stoker_files: Files

    def _new_files(self) -> Files:
        raise NotImplementedError

    def _identify(self, files: Files) -> None:
        """Complete the identity of the files with the rows' names and labels."""
        self._stoker_files, (keys, values, classes) = files, self.index
        files.include(keys.buffer, values, repr(classes).encode())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_stoker_files" not in state:  # A pickle of format 1 need not hold them.
            self._identify(self._new_files())

    def files_digest(self) -> str:
        return self._stoker_files.digest()

    def prepare(self) -> None:
        """Called on the trainer's thread before workers start."""

    def reader(self) -> AbstractContextManager[Callable[[int], bytes]]:
        """A function from a row to its file's bytes. Its errors name the file."""
        return nullcontext(self._read)

    def _read(self, row: int) -> bytes:
        raise NotImplementedError

    def read_beside(self, row: int, suffix: str) -> bytes:
        """The file that has the image's name and this suffix."""
        raise NotImplementedError

    def describe(self, row: int) -> str:
        return f"{self.index.keys[row]!r} in {self.path}"

    def check_size(self, row: int, size: int) -> None:
        if size > MAX_BYTES:
            raise ValueError(f"{self.describe(row)} has {size:,} bytes, and an image may have {MAX_BYTES:,}.")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def names_beside(key: str, suffix: str) -> tuple[str, str]:
    """What the file that goes with an image may be called. In WebDataset, a sample's name ends at its first dot."""
    folder, slash, name = key.rpartition("/")
    return folder + slash + os.path.splitext(name)[0] + suffix, folder + slash + name.partition(".")[0] + suffix


def by_folder(loose: list[str], nested: Iterator[str], classes: list[str], path: str) -> Labels:
    """Label each ``nested`` key by its first folder. If there is none, the rows are the ``loose`` keys, unlabelled."""
    if not (first := list(itertools.islice(nested, 1))):
        first, classes = loose, []
    elif loose:
        warn(
            f"{len(loose)} of the images in {path}, such as {loose[0]!r}, are in no class's folder and are left "
            "out. Move them into one, or pass labels=."
        )
    numbers = {name: at for at, name in enumerate(classes)}
    values: list[int] = []

    def labelled(key: str) -> str:
        values.append(numbers[key.partition("/")[0]] if classes else NO_LABEL)
        return key

    kept = SharedList(map(labelled, itertools.chain(first, nested)))
    if not kept:
        raise FileNotFoundError(f"{path} holds no images. Their names must end in one of {' '.join(SUFFIXES)}.")
    return Labels(kept, np.array(values, np.int64), classes)


def absolute(path: object, argument: str) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a path, not {type(path).__name__}.")
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))
