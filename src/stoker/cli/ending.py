"""End a user's script at once, with the processes that it started."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, NoReturn

import psutil


def descendants(script: Any) -> list[Any]:
    """Without the caller: the hang detector is among them if the script is a container's first process."""
    return [each for each in script.children(recursive=True) if each.pid != os.getpid()]


def kill_descendants(script: Any) -> None:
    for child in descendants(script):
        with contextlib.suppress(psutil.Error):
            # These two remove semaphores and shared memory once the script has gone.
            if not any(name in " ".join(child.cmdline()) for name in ("resource_tracker", "torch_shm_manager")):
                child.kill()


def exit_now(code: int) -> NoReturn:
    """No exception is raised: the script might catch it, or save a half-trained model on its way out."""
    try:
        for output in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                output.flush()
        kill_descendants(psutil.Process())
    finally:
        os._exit(code)
