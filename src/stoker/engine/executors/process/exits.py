"""Why a worker process ended."""

from __future__ import annotations

import signal
import time

from stoker.engine.retries import OUT_OF_MEMORY
from stoker.system import proc

OOM_SECONDS = 30.0
"""How long after the kernel counts a kill its victim may take to die."""
OOM_LOOK_SECONDS = 1.0


class OomKills:
    """The kernel counts kills for the whole machine and names no victim. Each explains one death, soon after."""

    def __init__(self) -> None:
        self._count = proc.oom_kills()
        self._looked = time.monotonic()
        self._unexplained: list[float] = []

    def keep_up(self) -> None:
        if time.monotonic() - self._looked >= OOM_LOOK_SECONDS:
            self._look()

    def _look(self) -> None:
        before, self._count, self._looked = self._count, proc.oom_kills(), time.monotonic()
        recent = [seen for seen in self._unexplained if self._looked - seen < OOM_SECONDS]
        self._unexplained = recent + [self._looked] * (self._count - before)

    def claim(self) -> bool:
        self._look()
        found = bool(self._unexplained)
        del self._unexplained[:1]
        return found


def cause_of(code: int, oom_kills: OomKills | None = None) -> str:
    if code >= 0:
        return f"exit code {code}"
    if -code == signal.SIGKILL and oom_kills is not None and oom_kills.claim():
        return OUT_OF_MEMORY
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"
