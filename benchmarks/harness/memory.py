"""Count the memory of a process tree, including shared memory that it holds without mapping."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SHARED_MEMORY = ("/memfd:", "/dev/shm/")

Inode = tuple[int, int]


@dataclass(frozen=True)
class Memory:
    """Bytes. ``files`` is page cache, whose PSS moves when unrelated programs map the same libraries."""

    anonymous: int
    shared: int
    files: int

    @property
    def total(self) -> int:
        return self.anonymous + self.shared + self.files


def tree_memory(pid: int) -> Memory:
    """Sum PSS over ``pid`` and its descendants, which should be stopped.

    PSS misses a batch that waits in a queue and an arena's pages that nobody has mapped. So a shared-memory
    file that the tree has open counts once, at its allocated size, in place of its mappings. A file that is
    only in flight inside a socket, or only has a name, is not seen.
    """
    pids = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    held: dict[Inode, int] = {}
    for member in pids:
        held.update(_held(member))
    anonymous, shared, files = 0, sum(held.values()), 0
    for member in pids:
        for inode, path, pss in _mappings(member):
            if inode in held:
                continue
            if path.startswith((*SHARED_MEMORY, "/dev/zero", "/SYSV")):
                shared += pss
            elif path.startswith("/"):
                files += pss
            else:
                anonymous += pss
    return Memory(anonymous, shared, files)


def _held(pid: int) -> dict[Inode, int]:
    sizes = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                status = link.stat()
                if stat.S_ISREG(status.st_mode) and os.readlink(link).startswith(SHARED_MEMORY):
                    sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sizes


def _mappings(pid: int) -> list[tuple[Inode, str, int]]:
    mappings = []
    with suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            first, *rest = line.split(maxsplit=5)
            if not first.endswith(":"):
                major, minor = (int(part, 16) for part in rest[2].split(":"))
                inode, path = (os.makedev(major, minor), int(rest[3])), "".join(rest[4:])
            elif first == "Pss:":
                mappings.append((inode, path, int(rest[0]) * 1024))
    return mappings
