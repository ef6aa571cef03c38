"""The identity of a folder of images, which are too many to look at one by one when it opens."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from stoker.sources.identity import Files, Stamp, Version, version_of
from stoker.sources.images.collection import names_beside
from stoker.sources.labels import spellings

_NOTED = 32
_TICK_NS = 10_000_000


class FolderFiles(Files):
    """A few images are noted, and stand for the folder. Each of the others must be older than the source."""

    beside: Sequence[str] = ()
    """The suffixes of the files that are read with each image."""

    def __init__(self, cure: str, folder: str, keys: Sequence[str]) -> None:
        super().__init__(cure)
        self._folder, self._keys = folder, keys
        self._inode = Stamp.of(folder).inode
        for key in keys[:: -(-len(keys) // _NOTED)]:
            with contextlib.suppress(OSError, ValueError):  # A missing image is named when its row is read.
                if os.path.isfile(path := self._path_of(key)):
                    self.note(path)

    def _path_of(self, key: str) -> str:
        paths = [os.path.join(self._folder, each) for each in spellings(key)]
        return paths[0] if len(paths) == 1 else next(filter(os.path.isfile, paths), paths[0])

    def check_folder(self) -> None:
        """Another folder that is moved into its place may hold nothing but old files."""
        if (inode := Stamp.of(self._folder).inode) != self._inode:
            self.verify()
            self._inode = inode

    def check_image(self, path: str, stamp: Stamp) -> None:
        """New permissions, unlike a write or a rename, modify neither the file nor its folder."""
        if path in self:
            self.note(path)
        elif stamp.changed_ns > self.made_ns:
            renamed = Stamp.of(os.path.dirname(path)).modified_ns > max(self.made_ns, stamp.changed_ns - _TICK_NS)
            if renamed or stamp.modified_ns > self.made_ns:
                raise self.changed(path)
        elif os.lstat(path).st_mtime_ns > self.made_ns and os.path.islink(path):
            raise self.changed(path)

    def version(self) -> Version:
        """By the images as they are now, since they are read by name."""
        others = (names_beside(key, suffix)[0] for suffix in self.beside for key in self._keys)
        return version_of([self._path_of(key) for key in (*self._keys, *others)])
