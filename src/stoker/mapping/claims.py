"""Find a map's own folder. Maps that differ only in the second stage of their hash would have the same name."""

from __future__ import annotations

import contextlib
import fcntl
from pathlib import Path

from stoker.errors import warn
from stoker.mapping import journal
from stoker.mapping.fingerprint import Key


def claim(folder: Path, key: Key, *, reuse: bool) -> Path:
    """The first map to come writes its whole hash into ``folder``. Any other gets a folder that is named by its own."""
    own = folder.with_name(key.whole[::-1])  # The whole hash may equal the name.
    if own.exists():
        return own
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / journal.CLAIM, "a+") as file:
        with contextlib.suppress(OSError):  # The journal refuses a file system without locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        ours, theirs = f"{key.contents} {key.whole}", file.read()
        doubt = _doubt_about_times(theirs, key) if theirs else _doubt_about_unclaimed(folder, key)
        if not theirs and doubt is None:
            file.write(theirs := ours)
            file.flush()
        with contextlib.suppress(OSError):  # Another thread's fork would keep the lock.
            fcntl.flock(file, fcntl.LOCK_UN)
    if theirs == ours:
        return folder
    if reuse and doubt is not None:
        warn(f"This map is redone, since the result in {folder} may be out of date: {doubt}.")
    return own


def _doubt_about_times(theirs: str, key: Key) -> str | None:
    if theirs.partition(" ")[0] != key.contents:
        return None
    return f"{key.newest} was written, copied, linked or given other permissions, and is too large to compare"


def _doubt_about_unclaimed(folder: Path, key: Key) -> str | None:
    """Why a result that has no record of its whole hash cannot be trusted."""
    begun = [each.stat().st_mtime_ns for each in folder.parent.glob(f"{folder.name}*/{journal.MANIFEST}")]
    if begun and key.settings:
        return f"the stoker that made it kept no record of {key.settings[0]}"
    if begun and key.changed_ns >= min(begun):
        return f"{key.newest} changed after that map began"
    return None
