"""The Parquet files of a table, and their copy in a cache folder, which is made once and can be mapped."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.common.files import create_synced, replacing, target_of
from stoker.engine.random import seeds
from stoker.sources import caches
from stoker.sources.identity import Files
from stoker.sources.table.conversion import Conversion
from stoker.system import mapped, shm

VERSION = 1
_MAGIC = b"PAR1"
_SUFFIXES = (".parquet", ".parq", ".pq")
_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_SPLIT = re.compile(r"(?:^|[-_./])(train|test|val|valid|validation|dev)(?=[-_./])", re.IGNORECASE)


def find(origin: str) -> list[str]:
    """The Parquet files that a file, a folder or a glob stands for, in the order of their names."""
    if os.path.isfile(origin):
        return _only_parquet([origin])
    root = _root(origin)
    if root != origin:
        matches = glob.glob(origin, recursive=True)
        found = _only_parquet([path for path in matches if not any(map(_is_bookkeeping, _parts(path, root)))])
        if matches and not found:
            raise ValueError(f"{origin} matches no Parquet file. For other formats, pass one file or folder.")
        return found
    found = _only_parquet(list(_walk(root)))
    splits = {name for path in found for name in _SPLIT.findall(os.path.relpath(path, root))}
    if len(found) > 1 and len(splits) > 1:
        raise ValueError(
            f"{origin} holds the Parquet files of several splits: {', '.join(sorted(splits))}. Pass those of one, "
            'by a glob such as "data/train-*.parquet", or all of them by "data/**/*.parquet".'
        )
    return found


def _root(origin: str) -> str:
    """The folder itself, or the deepest one that holds the file or all that the glob can match."""
    while not os.path.isdir(origin):
        origin = os.path.dirname(origin)
    return origin


def _parts(path: str, root: str) -> list[str]:
    return os.path.relpath(path, root).split("/")


def _walk(root: str) -> Iterator[str]:
    seen = set()
    for folder, folders, names in os.walk(root, followlinks=True):
        if log := next(filter(_LOGS.__contains__, folders), None):
            raise ValueError(
                f"{folder} is a {_LOGS[log]} table, whose files may hold rows that were deleted. "
                "Export it as plain Parquet first."
            )
        is_new = (real := os.path.realpath(folder)) not in seen  # A link such as ``latest`` may lead to it again.
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not _is_bookkeeping(name))
        yield from (os.path.join(folder, name) for name in names if is_new and not _is_bookkeeping(name))


def _is_bookkeeping(name: str) -> bool:
    """Spark's ``_SUCCESS`` and ``_temporary`` are. A partition such as ``_id=1`` is not."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _only_parquet(paths: list[str]) -> list[str]:
    """Beside files that are named as Parquet, one with another suffix is rather a backup."""
    named = {path for path in paths if path.lower().endswith(_SUFFIXES) and not os.path.isdir(path)}
    others = (path for path in paths if not (named and os.path.splitext(path)[1]) and os.path.isfile(path))
    return sorted([*named, *filter(_has_magic, others)])


def _has_magic(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def name_of_copy(files: Files, origin: str, paths: list[str], wanted: list[Any] | None) -> str:
    """It notes the files, with their folders, whose names may be data."""
    root = _root(origin)
    files.include(*(os.fsencode(os.path.relpath(os.path.dirname(path), root)) for path in paths))
    files.note(*paths)
    return f"{seeds.digest(files.version().digest, list(map(os.fsencode, paths)), repr(wanted)):016x}.v{VERSION}.arrows"


def copy_of(
    files: Files, origin: str, paths: list[str], wanted: list[Any] | None, cache: str | None, name: str
) -> shm.Bytes:
    """The ``wanted`` columns, mapped. Of processes that start together, one converts and the others wait."""
    if paths != files.paths:
        raise files.changed(origin)
    files.verify()
    target = Path(cache or caches.default_folder("tables"), name)
    if (copy := _whole(target)) is not None:
        return copy
    try:
        with _alone(target):
            if (copy := _whole(target)) is not None:
                return copy
            with replacing(target) as draft:
                with create_synced(draft) as sink:
                    Conversion(_root(origin), paths, wanted).write(sink, f"Converting {os.path.basename(origin)}")
                files.verify()
                with open(draft, "rb") as file:
                    return mapped.map_file(file)
    except OSError as error:
        raise OSError(
            error.errno,
            f"{origin} could not be converted into {target.parent} ({error}). Pass cache_dir= a folder that can be "
            "written and has room for the uncompressed columns.",
        ) from None


def _whole(path: Path) -> shm.Bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if (copy := mapped.map_file(file))[-len(_END_OF_STREAM) :].tobytes() == _END_OF_STREAM:
            return copy
    return None


@contextlib.contextmanager
def _alone(target: Path) -> Iterator[None]:
    """Where the file system has no locks, each process converts for itself."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(target.with_suffix(".lock"), "ab") as lock:
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            for path in target.parent.iterdir():
                if target_of(path.name) == target.name:  # Its writer was killed.
                    path.unlink()
        yield
