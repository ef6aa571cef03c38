"""Tell the user's own files from those of Python, stoker and installed packages."""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

_LIBRARIES = tuple(folder + os.sep for folder in (str(Path(__file__).parents[1]), sysconfig.get_path("stdlib")))


def is_library(path: str) -> bool:
    return path.startswith((*_LIBRARIES, "<frozen")) or "site-packages" in path or "dist-packages" in path


def call_site() -> tuple[str, int]:
    """The nearest line in a file of the user's, and a hash of the whole call stack."""
    frame: Any = sys._getframe()
    stack = []
    while (frame := frame.f_back) is not None:
        stack.append((frame.f_code.co_filename, frame.f_lineno))
    own = (f"{os.path.basename(file)}:{line}" for file, line in stack if not (file.startswith("<") or is_library(file)))
    return next(own, ""), hash(tuple(stack))
