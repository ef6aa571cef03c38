"""Images in a tree of folders."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from stoker.sources.identity import Stamp
from stoker.sources.images.collection import CURE, Collection, by_folder, is_hidden, is_image, names_beside
from stoker.sources.images.database import is_lmdb
from stoker.sources.images.folder_files import FolderFiles
from stoker.sources.labels import Labels, read_labels, spellings


class Folder(Collection):
    _stoker_files: FolderFiles

    def __init__(self, path: str, labels: str | None, beside: Sequence[str] = ()) -> None:
        self.path = path
        self.index = self._scan() if labels is None else read_labels(labels, self._exists, path)
        self._identify(self._new_files())
        self._stoker_files.beside = beside

    def _new_files(self) -> FolderFiles:
        return FolderFiles(CURE, self.path, self.index.keys)

    def reader(self) -> AbstractContextManager[Callable[[int], bytes]]:
        self._stoker_files.check_folder()
        return super().reader()

    def _exists(self, key: str) -> bool:
        return any(os.path.isfile(os.path.join(self.path, each)) for each in spellings(key))

    def _scan(self) -> Labels:
        """The order is that of torchvision's ``ImageFolder``. An empty class counts, so that splits agree."""
        classes, loose = _listing(self.path)
        # After `stoker pack . out`, the pack must not move the labels of the classes that follow it.
        classes = [name for name in classes if not is_lmdb(os.path.join(self.path, name))]
        above = {os.path.realpath(self.path)}
        folders = (folder for name in classes for folder in sorted(self._walk(name, above)))
        return by_folder(loose, (f"{folder}/{file}" for folder, files in folders for file in files), classes, self.path)

    def _walk(self, folder: str, above: set[str]) -> Iterator[tuple[str, list[str]]]:
        real = os.path.realpath(os.path.join(self.path, folder))
        if real not in above:  # A link may lead back up.
            folders, files = _listing(real)
            yield folder, files
            for name in folders:
                yield from self._walk(f"{folder}/{name}", above | {real})

    def describe(self, row: int) -> str:
        return os.path.join(self.path, self.index.keys[row])

    def _read(self, row: int) -> bytes:
        return self._read_first(row, spellings(self.index.keys[row]), "image")

    def read_beside(self, row: int, suffix: str) -> bytes:
        # Outside a shard, `a.1.jpg` and `a.2.jpg` are two samples, and `a.txt` belongs to neither.
        return self._read_first(row, spellings(names_beside(self.index.keys[row], suffix)[0]), f"{suffix} file of")

    def _read_first(self, row: int, keys: Iterable[str], what: str) -> bytes:
        for key in keys:
            try:
                with open(path := os.path.join(self.path, key), "rb", buffering=0) as file:
                    self.check_size(row, (stamp := Stamp.of(file.fileno())).size)
                    self._stoker_files.check_image(path, stamp)
                    return file.readall()
            except FileNotFoundError:
                continue
        raise FileNotFoundError(f"The {what} {self.describe(row)} does not exist.")


def _listing(path: str) -> tuple[list[str], list[str]]:
    """Folders and images. A broken link counts as an image, so that it is reported."""
    with os.scandir(path) as scan:
        entries = [entry for entry in scan if not is_hidden(entry.name)]
    folders = [entry.name for entry in entries if entry.is_dir()]
    files = [e.name for e in entries if is_image(e.name) and (e.is_file() or (e.is_symlink() and not e.is_dir()))]
    return sorted(folders), sorted(files)
