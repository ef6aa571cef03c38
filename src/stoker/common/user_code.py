"""Tell the user's own files from those of Python, stoker and installed packages."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

_STDLIB = sysconfig.get_path("stdlib") + os.sep
_STOKER = str(Path(__file__).parents[1]) + os.sep


def is_installed(path: str) -> bool:
    return path.startswith((_STDLIB, "<frozen")) or "site-packages" in path or "dist-packages" in path


def is_library(path: str) -> bool:
    return path.startswith(_STOKER) or is_installed(path)


def call_site() -> tuple[str, int]:
    """The nearest line in a file of the user's, and a hash of the whole call stack."""
    frame: Any = sys._getframe()
    stack = []
    while (frame := frame.f_back) is not None:
        stack.append((frame.f_code.co_filename, frame.f_lineno))
    own = (f"{os.path.basename(file)}:{line}" for file, line in stack if not (file.startswith("<") or is_library(file)))
    return next(own, ""), hash(tuple(stack))
