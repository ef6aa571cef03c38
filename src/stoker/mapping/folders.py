"""Where a map keeps its files, and how long."""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from stoker.common.files import replacing, target_of

HIDDEN = ".stoker"
"""Readers of Arrow and Parquet folders pass over names that start with a dot."""
_PRIVATE = "private-"
_HOLDER = "holder"
_ORPHAN_SECONDS = 60
_ABANDONED_SECONDS = 7 * 24 * 3600
_PUBLISHED = re.compile(r"part-\d{5}-([0-9a-f]{8})\.(?:arrow|parquet)")


def beside(file: Path) -> Path:
    """The folder for maps of the dataset in ``file``. Maps of a map's output go beside it, not inside it."""
    return file.parents[1] if is_result(file) else file.parent / HIDDEN


def is_result(file: str | Path) -> bool:
    return Path(file).parent.parent.name == HIDDEN


@contextlib.contextmanager
def explaining_refusals(folder: Path | None) -> Iterator[None]:
    """Give the cure if ``folder`` or a map's own may not be written. The function's errors pass as they are."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS) or not isinstance(error.filename, (str, Path)):
            raise
        path = Path(error.filename)
        if HIDDEN not in path.parts and (folder is None or not _is_ours(path, folder)):
            raise
        raise type(error)(
            error.errno,
            f"{error.strerror}: map may not write {path}, which is another user's or read-only. "
            "Name a folder of your own with output=, or have its owner let you write there.",
        ) from None


def _is_ours(path: Path, folder: Path) -> bool:
    """Whether a map makes it on the way to ``folder``, or publishes it there."""
    if folder.is_relative_to(path):
        return True
    is_new_split = path.parent == folder and not path.suffix and not os.path.lexists(path)
    return path.is_relative_to(folder) and bool(is_new_split or _PUBLISHED.fullmatch(path.name) or target_of(path.name))


def is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK | os.X_OK)


def link(source: Path, target: Path) -> None:
    """Make ``target`` the same file, in one step."""
    if target.exists() and target.samefile(source):
        return
    with replacing(target) as draft:
        try:
            os.link(source, draft)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(source, draft)


def check_replaceable(output: Path, key: str) -> None:
    """Publishing unlinks other maps' files from ``output``. Refuse if one has no second link in its map's folder."""
    kept = {key[:8], *(path.name[:8] for path in output.glob(f"{HIDDEN}/*"))}
    for path in output.glob("part-*"):
        if (match := _PUBLISHED.fullmatch(path.name)) and match[1] not in kept:
            raise FileExistsError(
                f"{path} is another map's result, and {output / HIDDEN} has no copy of it. "
                "Move or delete those files, or name another folder with output=."
            )


def check_unread(output: Path, inputs: list[str]) -> None:
    """Refuse an input that is among the files which publishing replaces."""
    for folder, name in map(os.path.split, inputs):
        if _PUBLISHED.fullmatch(name) and os.path.realpath(folder) == os.path.realpath(output):
            raise ValueError(
                f"The stream reads {name} in {output}, which a map wrote there, so this map would take its own output "
                "as input. Move that folder out of the input's and name it with output=, or choose the shards with a "
                "pattern that leaves it out."
            )


def publish(files: list[Path], output: Path, key: str) -> None:
    """Have the top of ``output`` show this map's files and no earlier map's. Those stay in their own folders."""
    check_replaceable(output, key)
    targets = {f"part-{number:05}-{key[:8]}{file.suffix}": file for number, file in enumerate(files)}
    for path in list(output.glob("part-*")):
        if _PUBLISHED.fullmatch(path.name) and path.name not in targets:
            path.unlink(missing_ok=True)
    for name, file in targets.items():
        link(file, output / name)


class ScratchFolder:
    """The folder of a map whose result is not cached. It survives a crash, so that the same call can resume."""

    def __init__(self, root: Path, key: str | None) -> None:
        if not is_writable(root):
            root = Path(tempfile.mkdtemp(prefix="stoker-"))
            atexit.register(_remove, root, os.getpid())
        _remove_abandoned(root)
        self.path = root / (key or "")
        held = None if key is None else _lock(self.path)
        while held is None:
            self.path = root / f"{_PRIVATE}{secrets.token_hex(8)}"
            held = _lock(self.path)
        self._held = held
        self.is_mapped = False
        """Set it if the result reads the files, which then stay until the process exits."""

    def retire(self, files: list[Path]) -> list[Path]:
        """Rename the folder of a finished map, so that no later call finds it. Gives the new paths of ``files``."""
        before = self.path
        self.path = before.rename(before.with_name(f"{_PRIVATE}{secrets.token_hex(8)}"))
        return [self.path / file.relative_to(before) for file in files]

    def close(self) -> None:
        if self.is_mapped:
            atexit.register(_remove, self.path, os.getpid())
            return
        if self.path.name.startswith(_PRIVATE) or not any(self.path.rglob("*.arrow")):
            _remove(self.path, os.getpid())
        os.close(self._held)


def is_scratch(file: Path) -> bool:
    return any(each.name.startswith(_PRIVATE) and (each / _HOLDER).exists() for each in file.parents)


def _lock(path: Path) -> int | None:
    """Lock the folder, unless another map has it."""
    path.mkdir(exist_ok=True)
    try:
        held = os.open(path / _HOLDER, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        return None
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(held), os.stat(path / _HOLDER)):
            return held
    os.close(held)
    return None


def _remove_abandoned(root: Path) -> None:
    for path in root.iterdir():
        with contextlib.suppress(OSError):
            max_age = _ORPHAN_SECONDS if path.name.startswith(_PRIVATE) else _ABANDONED_SECONDS
            old = (path / _HOLDER).exists() and time.time() - _last_change(path) > max_age
            if old and (held := _lock(path)) is not None:
                _remove(path, os.getpid())
                os.close(held)


def _last_change(path: Path) -> float:
    return max(each.stat().st_mtime for each in (path, *path.iterdir()))


def _remove(path: Path, pid: int) -> None:
    if pid == os.getpid():
        shutil.rmtree(path, ignore_errors=True)
