"""Tell from a path what kind of collection it is."""

from __future__ import annotations

import os
from collections.abc import Sequence

from stoker.sources.images import archives, database
from stoker.sources.images.collection import Collection, absolute, is_hidden, is_image
from stoker.sources.images.folder import Folder


def open_collection(path: object, labels: object = None, beside: Sequence[str] = ()) -> Collection:
    """``beside`` has the suffixes that ``read_beside`` will be given."""
    label_file = None if labels is None else absolute(labels, "labels")
    paths = [absolute(each, "path") for each in (path if isinstance(path, (list, tuple)) else [path])]
    if not paths:
        raise ValueError("path is an empty list. It needs one tar or zip file or more.")
    for each in filter(None, (*paths, label_file)):
        if not os.path.exists(each):
            raise FileNotFoundError(f"{each} does not exist.")
    if len(paths) > 1:
        if odd := next((each for each in paths if os.path.isdir(each) or database.is_lmdb(each)), None):
            raise ValueError(f"A list of paths takes tar and zip files only, not {odd}. Join sources with Mix.")
        return archives.Archives(paths, label_file, beside)
    (only,) = paths
    if database.is_lmdb(only):
        if beside:
            raise ValueError(f"The LMDB {only} has no {beside[0]} files. Give fields= a value for each row or key.")
        return database.Database(only, label_file)
    found = _only_archives(only) if os.path.isdir(only) else paths
    return archives.Archives(found, label_file, beside) if found else Folder(only, label_file, beside)


def _only_archives(folder: str) -> list[str]:
    """Empty if there are folders or images too: those were probably unpacked from the archives."""
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name) or (entry.is_dir() and database.is_lmdb(entry.path)):
                continue
            if entry.is_dir() or is_image(entry.name):
                return []
            if entry.name.lower().endswith(archives.SUFFIXES):
                found.append(entry.path)
    return found
