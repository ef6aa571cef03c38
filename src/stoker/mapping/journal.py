"""A map's folder, which outlives crashes and is shared by ranks.

Workers write files under names of their own. A file counts once the process that claimed its rows has added one whole
line for it to the journal, so neither a torn file nor a worker that outlived its owner can spoil the result.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import secrets
import shutil
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stoker.common.files import replacing, target_of
from stoker.engine.random.seeds import Roots
from stoker.errors import StateError, StokerError
from stoker.mapping.chunks import Backlog, ChunkResult, Partition
from stoker.transport.ranges import Ranges

FORMAT = 1
MANIFEST = "map.json"
CLAIM = "hash"
"""A file with the whole hash of the map that the folder belongs to."""
SKIPS = "skips"
"""A file that marks a folder in which rows were skipped."""
TAINTED = "tainted"
"""A file that marks a folder whose rows are not what one process would give, or would not be if it were resumed."""
_LOCKS, _JOURNAL, _PARTS = "locks", "journal.jsonl", "parts.json"
_EDITING, _PRESENT, _FINISHING, _FIRST_OWNER = range(4)
"""Bytes of the lock file. Each process also locks a byte of its own: its claims count while that is held."""
_POLL_SECONDS = 0.05

_in_use: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()
_in_use_guard = threading.Lock()


class Piece(NamedTuple):
    """The output of consecutive rows, all of one schema."""

    start: int
    stop: int
    name: str = ""
    """Empty if they gave no table."""
    size: int = 0
    rows: int = 0
    skipped: int = 0
    returned_none: bool = False
    retyped: tuple[str, ...] = ()
    """Columns of the input with another type here. They get the old one back if all their values fit it."""


@contextlib.contextmanager
def opened(path: Path, partition: Partition, roots: Roots, *, reuse: bool) -> Iterator[Journal]:
    path.mkdir(parents=True, exist_ok=True)
    # Record locks end with their process and are not inherited by a fork, but do not keep threads apart.
    with _in_use_guard:
        lock = _in_use.setdefault((os.getpid(), os.path.realpath(path)), threading.Lock())
    with lock, open(path / _LOCKS, "a+b", buffering=0) as locks:
        yield Journal(path, partition, roots, locks.fileno(), reuse=reuse)


def predates_claims(path: Path) -> bool:
    """Whether a stoker that knew only the first stage of the hash began the map in this folder."""
    return "claimed" not in json.loads((path / MANIFEST).read_bytes())


class Journal(Backlog):
    """The rows that are left, by the claims and the finished pieces that all ranks have written down."""

    is_durable = True

    def __init__(self, path: Path, partition: Partition, roots: Roots, locks: int, *, reuse: bool) -> None:
        super().__init__(partition)
        self.path = path
        self.pieces: list[Piece] = []
        self.sealed: dict[str, Any] | None = None
        """The plan of the finished files, once every row is mapped."""
        self._locks = locks
        self._owner = _FIRST_OWNER + secrets.randbelow(1 << 30)
        self._cursors: list[tuple[int, Any]] = []
        self._claims: defaultdict[int, Ranges] = defaultdict(Ranges)
        self._offset = 0
        with self._locked(_EDITING):
            alone = self._try_lock(_PRESENT)
            fcntl.lockf(locks, fcntl.LOCK_SH, 1, _PRESENT)
            while not self._try_lock(self._owner):
                self._owner += 1
            manifest = self._read(MANIFEST)
            if alone and not (manifest and reuse and self._can_resume()):
                self._clear()
                manifest = None
            if manifest is None:
                manifest = {"rows": partition.rows, "roots": list(roots), "claimed": True}
                self._write(MANIFEST, manifest)
            self.roots = tuple(manifest["roots"])
            self._read_new_entries()
            if alone and self.sealed is None:
                self.keep_only({_JOURNAL, *(piece.name for piece in self.pieces)})

    def _can_resume(self) -> bool:
        sealed = self._read(_PARTS)
        if sealed is None:
            return True
        return not sealed["unchanged"] and all(
            self._has(part["name"], part["size"])
            or (part["size"] is None and all(self._has(name) for group in part["sources"] for name in group))
            for part in sealed["parts"]
        )

    def _has(self, name: str, size: int | None = None) -> bool:
        try:
            found = os.stat(self.path / name).st_size
        except FileNotFoundError:
            return False
        return size in (None, found)

    def take(self, size: int) -> range | None:
        with self._locked(_EDITING):
            self._read_new_entries()
            if taken := super().take(size):
                self._append({"owner": self._owner, "claim": [taken.start, taken.stop]})
            return taken

    def settle(self, result: ChunkResult) -> None:
        if any(piece.skipped for piece in result.value):
            self.mark_skips()
        with self._locked(_EDITING):
            self._read_new_entries()
            if self.sealed is None:
                self._append({"owner": self._owner, "release": [result.start, result.end], "pieces": result.value})
                before = self.done
                self._read_new_entries()
                if self.done == before and self._is_undone(result.start, result.stop):
                    raise StokerError(f"A worker's output did not appear in {self.path}. Is that folder shared?")

    def end_at(self, row: int) -> None:
        self._record({"end": row})

    def note_cursor(self, row: int, cursor: Any) -> None:
        if not self._cursors or self._cursors[-1][1] != cursor:
            self._record({"row": row, "cursor": cursor})

    def cursor_before(self, row: int) -> Any:
        return max((each for each in self._cursors if each[0] <= row), key=lambda each: each[0], default=(0, None))[1]

    def _record(self, entry: dict[str, Any]) -> None:
        with self._locked(_EDITING):
            self._read_new_entries()
            if self.sealed is None:
                self._append(entry)
                self._read_new_entries()

    def mark_skips(self) -> None:
        (self.path / SKIPS).touch()

    def mark_tainted(self, tainted: bool) -> None:
        (self.path / TAINTED).touch() if tainted else (self.path / TAINTED).unlink(missing_ok=True)

    def wait(self) -> Iterator[None]:
        while True:
            with self._locked(_EDITING):
                self._read_new_entries()
            if self.left or self.done == self.partition.rows:
                return
            yield
            time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """One rank makes the finished files while the others wait. If it dies, the next goes on."""
        with self._locked(_FINISHING):
            self.sealed = self._read(_PARTS)
            yield

    def seal(self, plan: dict[str, Any]) -> None:
        with self._locked(_EDITING):
            self._write(_PARTS, plan)
        self.sealed = plan

    def keep_only(self, names: set[str]) -> None:
        """Remove this map's other files. The caches that ``datasets`` writes beside the result stay."""
        for name in os.listdir(self.path):
            if target_of(name) or (name.startswith(("chunk-", "part-", _JOURNAL)) and name not in names):
                (self.path / name).unlink(missing_ok=True)

    def _clear(self) -> None:
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in (_LOCKS, CLAIM):
                path.unlink()

    def _read_new_entries(self) -> None:
        self.sealed = self.sealed or self._read(_PARTS)
        if self.sealed is not None:
            super().end_at(self.sealed.get("rows", self.partition.rows))
            self.done, self._free = self.partition.rows, Ranges()
            return
        with contextlib.suppress(FileNotFoundError), open(self.path / _JOURNAL, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with contextlib.suppress(ValueError):  # A power cut leaves blocks of zeros; those rows are redone.
                    self._apply(json.loads(line))
        for owner in [owner for owner in self._claims if owner != self._owner and self._try_lock(owner)]:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, owner)
            del self._claims[owner]
        self.ranks = len({self._owner, *self._claims})
        self._free = Ranges(self._undone)
        for claimed in self._claims.values():
            for start, stop in claimed:
                self._free.remove(start, stop)

    def _apply(self, entry: dict[str, Any]) -> None:
        if "claim" in entry:
            self._claims[entry["owner"]].add(*entry["claim"])
        elif "cursor" in entry:
            self._cursors.append((entry["row"], entry["cursor"]))
        elif "end" in entry:
            super().end_at(entry["end"])
        else:
            self._release(entry)

    def _release(self, entry: dict[str, Any]) -> None:
        self._claims[entry["owner"]].remove(*entry["release"])
        pieces = [Piece(*fields) for fields in entry["pieces"]]
        start, stop = pieces[0].start, pieces[-1].stop
        if self._is_undone(start, stop) and all(self._has(piece.name, piece.size) for piece in pieces if piece.name):
            self._undone.remove(start, stop)
            self.pieces += pieces
            self.done += stop - start

    def _is_undone(self, start: int, stop: int) -> bool:
        return any(first <= start and stop <= last for first, last in self._undone)

    def _append(self, entry: dict[str, Any]) -> None:
        with open(self.path / _JOURNAL, "ab") as file:
            if file.tell() > self._offset:
                file.truncate(self._offset)  # A line that a crash or a full disk cut short.
            file.write(json.dumps(entry).encode() + b"\n")

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            content: dict[str, Any] = json.loads((self.path / name).read_bytes())
            found = content["format"]
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            return None
        if found != FORMAT:
            raise StateError(
                f"{self.path} holds a map of format {found}, and this stoker reads format {FORMAT}. "
                "Upgrade stoker, or name another folder with output=."
            )
        return content

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with replacing(self.path / name) as draft:
            draft.write_text(json.dumps({**content, "format": FORMAT}))

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    @contextlib.contextmanager
    def _locked(self, byte: int) -> Iterator[None]:
        try:
            fcntl.lockf(self._locks, fcntl.LOCK_EX, 1, byte)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            raise StokerError(
                f"The file system of {self.path} has no locks. Mount it with them, or name another folder with output=."
            ) from error
        try:
            yield
        finally:
            fcntl.lockf(self._locks, fcntl.LOCK_UN, 1, byte)
