"""What ``stoker run`` was asked for, as it reaches every process of the program."""

from __future__ import annotations

import os
from typing import NamedTuple

VARIABLE = "STOKER_RUN_SUMMARY"


class Request(NamedTuple):
    pid: int
    """Of the process that ``stoker run`` became."""
    folder: str
    """Made by the first process that needs it. It shows that one has had a loader, and which file names are taken."""
    report: str | None
    quiet: bool
    awaited: bool = False
    """True if that first process is a Python, which looks for the folder at its exit and removes it."""

    @property
    def is_first_process(self) -> bool:
        return self.pid == os.getpid()
