"""What a worker is doing, kept where the consumer can read it even after the worker's death."""

from __future__ import annotations

import os
from collections.abc import MutableSequence
from typing import cast

from stoker.system import shm

TASK = 0
"""The running task's ticket, or 0 between tasks."""
SINCE = 1
"""When that task began, on the monotonic clock, in nanoseconds."""
SAMPLE = 2
"""Which of the task's samples is being read, or ``NO_SAMPLE``."""
CANCELLED = 3
"""Tickets up to this one are no longer wanted. The only cell that the consumer writes."""
LISTENING = 4
"""Set once the signal that asks for a stack would no longer kill the worker."""

NO_SAMPLE = -1

Cells = MutableSequence[int]

_TEXT_LIMIT = 1 << 16


def private_cells() -> Cells:
    """Cells for a worker that is a thread of the consumer."""
    return [0, 0, NO_SAMPLE, 0, 0]


class Board:
    """A page of cells at the start of a file, followed by text that is written through the descriptor."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.cells = cast(Cells, shm.Mapping(fd, 0, shm.PAGE).view(0, 64).data.cast("q"))
        os.lseek(fd, shm.PAGE, os.SEEK_SET)

    def text_size(self) -> int:
        # Both processes share one file description, so its offset tells how much was written.
        return os.lseek(self._fd, 0, os.SEEK_CUR) - shm.PAGE

    def take_text(self) -> str:
        text = os.pread(self._fd, min(self.text_size(), _TEXT_LIMIT), shm.PAGE)
        os.lseek(self._fd, shm.PAGE, os.SEEK_SET)
        return text.decode(errors="replace")

    def detach(self) -> None:
        self.cells = private_cells()
