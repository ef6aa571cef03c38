"""A private directory in which the processes of one user post notes for each other.

A note is a file that only its author writes, by renaming, so there is no lock to wait for or to inherit.
Its name tells which process wrote it, so that anyone can clear up after a crash.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator

from stoker.common.files import replacing, target_of
from stoker.system.proc import stat_fields

DIRECTORY_VARIABLE = "STOKER_LEDGER_DIR"
_PREFIX = "stoker-"
_MAX_NOTE_BYTES = 2**16


class Note:
    """One author's note. It is withdrawn at the latest when this is collected or the interpreter exits."""

    def __init__(self, directory: str | None = None) -> None:
        chosen = directory or os.environ.get(DIRECTORY_VARIABLE)
        # Not TMPDIR: schedulers point it at a directory of one job, or one that many machines mount.
        parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"
        self._path = os.path.abspath(chosen or f"{parent}/stoker-ledger-{os.geteuid()}")
        self._name = f"{_PREFIX}{process_identity()}-{os.urandom(4).hex()}"
        self.pid = os.getpid()
        self.withdraw = weakref.finalize(self, _withdraw, self._path, self._name, self.pid, not chosen)

    def exchange(self, content: bytes) -> list[bytes]:
        """Post it, and return the notes of the other living authors. ``OSError`` if the directory is unfit."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._path, 0o700)
        with _opened(self._path) as directory:
            _write(directory, self._name, content)
            posted = [each for each in os.listdir(directory) if (target_of(each) or each).startswith(_PREFIX)]
            return [note for other in posted if other != self._name and (note := _read_or_clear(directory, other))]


def _withdraw(path: str, name: str, author: int, removes_directory: bool) -> None:
    if author == os.getpid():  # A forked child must leave its parent's note alone.
        with contextlib.suppress(OSError), _opened(path) as directory:
            os.unlink(name, dir_fd=directory)
            if removes_directory:
                os.rmdir(path)  # It fails while others use it.


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    """All access goes through the descriptor that was checked, so the path cannot be swapped later."""
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(directory)
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(f"{path} belongs to another user, or others may write to it")
        yield directory
    finally:
        os.close(directory)


def process_identity() -> str:
    """Tells this process from any other, also from a later one with its pid."""
    return f"{_pid_namespace()}-{os.getpid()}-{_start_time(os.getpid())}"


def is_running(identity: str) -> bool:
    """Whether the process with this identity lives, and within sight of this one."""
    namespace, pid, started = identity.split("-")
    return namespace == _pid_namespace() and _start_time(int(pid)) == started


def _write(directory: int, name: str, note: bytes) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
    with replacing(name, dir_fd=directory) as draft, open(os.open(draft, flags, 0o600, dir_fd=directory), "wb") as file:
        file.write(note)


def _read_or_clear(directory: int, name: str) -> bytes:
    with contextlib.suppress(OSError):  # Its author may withdraw it at any moment.
        if _author_is_dead(name):
            os.unlink(name, dir_fd=directory)
        elif "." not in name:  # Otherwise it is a draft.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
            try:
                return os.read(descriptor, _MAX_NOTE_BYTES)
            finally:
                os.close(descriptor)
    return b""


def _author_is_dead(name: str) -> bool:
    """False where there is no telling, as for a process in another container."""
    parts = name.split("-")
    if len(parts) != 5 or not parts[2].isdecimal() or not parts[3] or parts[1] != _pid_namespace():
        return False
    return _start_time(int(parts[2])) != parts[3]


def _pid_namespace() -> str:
    try:
        return str(os.stat("/proc/self/ns/pid").st_ino)
    except OSError:
        return ""


def _start_time(pid: int) -> str:
    """Empty for a process that has ended, reaped or not."""
    fields = stat_fields(pid)
    return fields[19] if len(fields) > 19 and fields[0] not in "ZX" else ""
