"""Write a file or a folder so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DRAFT = re.compile(r"\.(.*)\.[0-9a-f]{12}\.partial", re.DOTALL)


@contextlib.contextmanager
def replacing(
    path: str | os.PathLike[str], *, dir_fd: int | None = None, publish: Callable[[Path, Path], None] | None = None
) -> Iterator[Path]:
    """Give an unused, hidden name beside ``path`` to make a draft under, and rename that to ``path`` afterwards.

    A process that has the old file open or mapped keeps it. After an error the draft is removed; a process that is
    killed leaves it behind. ``publish(draft, path)`` takes the place of the rename.
    """
    path = Path(path)
    draft = path.with_name(f".{path.name[:100]}.{os.urandom(6).hex()}.partial")
    try:
        yield draft
        if publish is None:
            os.replace(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
        else:
            publish(draft, path)
    finally:  # Also after a rename, which does nothing if both names are links to one file.
        with contextlib.suppress(OSError):
            if dir_fd is None and draft.is_dir():
                shutil.rmtree(draft)
            else:
                os.unlink(draft, dir_fd=dir_fd)


def target_of(name: str) -> str | None:
    """The name that a draft was to get, or None if ``name`` is not a draft's."""
    return match[1] if (match := _DRAFT.fullmatch(name)) else None


@contextlib.contextmanager
def create_synced(path: Path) -> Iterator[BinaryIO]:
    """Open a new file, and its folder if need be. Its bytes are on the disk when the block ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(path, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        message = f"{error.strerror}: there is no room in {path.parent}. Make some, or write to another folder."
        raise OSError(error.errno, message) from None
