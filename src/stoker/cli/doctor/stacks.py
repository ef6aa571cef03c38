"""Ask other processes for their Python stacks. They answer even from inside C code that keeps the GIL."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.common.files import replacing
from stoker.workers.stacks import DUMP_SIGNAL

_ANSWER_SECONDS = 2.0
_IDLE_THREAD = re.compile(r'^Thread .*\n  File ".*futures.thread\.py", line \d+ in _worker\n(?:.+\n)*\n', re.MULTILINE)
"""Few threads are shown, and those of a pool that have no work would hide the one that hangs."""


def enable_dumps(folder: str) -> None:
    """From now on this process writes its stacks into ``folder`` when it is signalled."""
    # It appears only once there is a handler: without one, the signal would kill this process.
    with contextlib.suppress(OSError), replacing(_file(folder, os.getpid())) as draft:  # The doctor may have ended.
        faulthandler.register(DUMP_SIGNAL, os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), all_threads=True)


@dataclass
class EnableDumpsWhenUnpickled:
    folder: str

    def __reduce__(self) -> tuple[Any, ...]:
        return enable_dumps, (self.folder,)


def request_dumps(folder: str, pids: Iterable[int], threads: dict[int, int] | None = None) -> dict[int, str]:
    """faulthandler's text from those that have enabled dumps. ``threads`` has, by pid, the thread to interrupt."""
    files = {pid: path for pid in pids if (path := _file(folder, pid)).exists()}
    for pid in files:
        with contextlib.suppress(ProcessLookupError):
            os.kill((threads or {}).get(pid, pid), DUMP_SIGNAL)
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline and not all(path.stat().st_size for path in files.values()):
        time.sleep(0.02)
    time.sleep(0.1 * bool(files))
    return {pid: _IDLE_THREAD.sub("", path.read_text(errors="replace")) for pid, path in files.items()}


def _file(folder: str, pid: int) -> Path:
    return Path(folder, f"stack-{pid}")
