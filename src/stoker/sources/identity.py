"""What a source has opened: the one identity of its files, for workers, saved states and the hash of a map.

A path does not stand for its contents. Sizes and times tell quickly that a file is unchanged, but only on the machine
that saw them. A checksum holds anywhere, but covers only samples of a large file. Saved states and pickles hold
these checksums, so what they cover is part of those formats.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from stoker.system import mapped, notes, shm

UNHASHED = ("_stoker_files", "_crcs")
"""Where a source keeps its ``Files``, and what follows from them. They are no part of the name of a map's folder."""
_WHOLE_FILE, _WHOLE_IN_ALL = 4 << 20, 16 << 20
_SAMPLES, _SAMPLE_BYTES = 4, 4096
_CHECKED_AT_ONCE = 64
_SHARE_FOR_CHECKS, _SAVED_UP_SECONDS = 0.02, 0.5


class Stamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int
    """It reveals a rewrite that restored the modification time, but also moves with permissions and links."""
    inode: int

    @classmethod
    def of(cls, file: int | str) -> Stamp:
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


class Version(NamedTuple):
    digest: str
    """It differs whenever the contents may. So for large files it also differs between copies."""
    changed_ns: int
    """When the last of the files was changed."""


class _File(NamedTuple):
    whole: bool
    checksum: bytes
    stamp: Stamp | None
    """None until it is opened, in a source whose maker has ended or is on another machine."""


class Files:
    """The first ``open`` of a path notes what is there, and every later one, in any process, insists on that."""

    def __init__(self, cure: str) -> None:
        self._cure = cure
        self._known: dict[str, _File] = {}
        self._whole_bytes = 0
        self._included = b""
        self._maker, self.made_ns = notes.process_identity(), time.time_ns()
        self._unchecked: list[str] = []
        self._due = 0.0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unchecked=[], _due=0.0)
        if not notes.is_running(self._maker):  # Other times do not make copies other files.
            self._known = {path: file._replace(stamp=None) for path, file in self._known.items()}
            self._maker, self.made_ns = notes.process_identity(), time.time_ns()

    @property
    def paths(self) -> list[str]:
        return list(self._known)

    def __contains__(self, path: str) -> bool:
        return path in self._known

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[BinaryIO]:
        with open(path, "rb", buffering=0) as file:
            stamp, known = Stamp.of(file.fileno()), self._known.get(path)
            if known is None:
                whole = stamp.size <= min(_WHOLE_FILE, _WHOLE_IN_ALL - self._whole_bytes)
                self._whole_bytes += whole * stamp.size
                self._known[path] = _File(whole, _checksum(file, stamp.size, whole), stamp)
            elif stamp != known.stamp:
                rewritten = known.stamp is not None and known.stamp.modified_ns != stamp.modified_ns
                if (rewritten and not known.whole) or _checksum(file, stamp.size, known.whole) != known.checksum:
                    raise self.changed(path)
                self._known[path] = known._replace(stamp=stamp)
            yield file

    def note(self, *paths: str) -> None:
        """``open``, for files that something else reads."""
        for path in paths:
            with self.open(path):
                pass

    def verify(self) -> None:
        """Raise unless every path still leads to what it did."""
        self.note(*self.paths)

    def map(self, path: str) -> shm.Bytes:
        with self.open(path) as file:
            return mapped.map_file(file)

    def include(self, *buffers: Any) -> None:
        """Have the digest cover what was read once and is kept in memory, such as labels."""
        self._included = _digest([self._included, *buffers])

    def changed(self, path: str) -> ValueError:
        return ValueError(f"{path} has changed since the source was made. {self._cure}")

    def check_mapped(self, *, everything: bool = False) -> None:
        """Raise if a file was written in place, which shows through its mapping. One that was replaced does not.

        It is meant for every batch, so it takes the files in turns, and pauses once it has had its share of the time.
        """
        started = time.monotonic()
        if started < self._due and not everything:
            return
        waiting = list(self._known) if everything or not self._unchecked else self._unchecked
        count = len(waiting) if everything else _CHECKED_AT_ONCE
        for path in waiting[:count]:
            with contextlib.suppress(OSError):
                now, before = Stamp.of(path), self._known[path].stamp
                if now != before and before is not None and now.inode == before.inode:
                    self.note(path)
        self._unchecked = waiting[count:]
        spent = 0 if everything else time.monotonic() - started
        self._due = max(self._due, started - _SAVED_UP_SECONDS) + spent / _SHARE_FOR_CHECKS

    def digest(self) -> str:
        """The same for copies of the files, under any names."""
        return _digest([self._included, *(file.checksum for file in self._known.values())]).hex()

    def version(self) -> Version:
        self.check_mapped(everything=True)
        self.note(*(path for path, file in self._known.items() if file.stamp is None))
        stamps = [(file.whole, file.stamp) for file in self._known.values() if file.stamp]
        times = (repr(stamp[:3]).encode() for whole, stamp in stamps if not whole)
        newest = max((stamp.changed_ns for _, stamp in stamps), default=0)
        return Version(_digest([self.digest().encode(), *times]).hex(), newest)


def version_of(paths: Sequence[str]) -> Version:
    """For any number of files that no source holds. They are read only if all are small, and may be missing."""
    stamps, size, newest, present = hashlib.sha256(), 0, 0, 0
    for path in paths:
        try:
            stamp = Stamp.of(path)
        except (OSError, ValueError):
            stamps.update(b"missing")
        else:
            stamps.update(repr(stamp[:3]).encode())
            size, newest, present = size + stamp.size, max(newest, stamp.changed_ns), present + 1
    if size <= _WHOLE_IN_ALL and present == len(paths):
        with contextlib.suppress(OSError):
            return Version(_digest(Path(path).read_bytes() for path in paths).hex(), newest)
    return Version(stamps.hexdigest()[:32], newest)


def _checksum(file: BinaryIO, size: int, whole: bool) -> bytes:
    last = max(0, size - _SAMPLE_BYTES)
    parts = [(size, 0)] if whole else [(_SAMPLE_BYTES, last * at // (_SAMPLES - 1)) for at in range(_SAMPLES)]
    return _digest([b"%d" % size, *(os.pread(file.fileno(), *part) for part in parts)])


def _digest(parts: Iterable[Any]) -> bytes:
    state = hashlib.sha256()
    for part in parts:
        state.update(b"%d:" % memoryview(part).nbytes)
        state.update(part)
    return state.digest()[:16]
