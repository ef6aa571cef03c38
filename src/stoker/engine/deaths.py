"""What a worker's death means for its task, and the words for it."""

from __future__ import annotations

import signal
import time
from typing import NamedTuple

from stoker.engine.options import Options
from stoker.engine.task import Task, describe, index_at
from stoker.errors import WorkerCrashed
from stoker.system import proc


class Death(NamedTuple):
    cause: str
    stack: str
    position: int
    """Of the sample being read, within its task."""

    @property
    def where(self) -> str:
        return f"\n{self.stack}" if self.stack else ""


OUT_OF_MEMORY = "SIGKILL from the kernel, which ran out of memory"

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


def cause_of(code: int, oom_kills: OomKills) -> str:
    if code >= 0:
        return f"exit code {code}"
    if -code == signal.SIGKILL and oom_kills.claim():
        return OUT_OF_MEMORY
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def charge(task: Task, death: Death, options: Options) -> WorkerCrashed | None:
    """Count a death against the task. Returns its error if it is not to run again."""
    task.deaths += 1
    was_careful, task.careful = task.careful, task.deaths >= options.retries
    if task.deaths <= options.retries:
        return None
    indices, position = task.draw.indices, death.position
    if options.on_error == "skip" and indices is not None and position not in dict(task.excluded):
        if position >= 0:
            task.excluded += ((position, f"It killed its worker ({death.cause})."),)
            task.deaths = 0
            return None
        if not was_careful:
            return None
    times = "once" if task.deaths == 1 else f"{task.deaths} times"
    sample = describe(indices, position)
    return WorkerCrashed(f"{sample} killed its worker {times} ({death.cause}).{death.where}\n{_cure(task, death)}")


def _cure(task: Task, death: Death) -> str:
    indices = task.draw.indices
    if death.cause == OUT_OF_MEMORY:
        return "Use fewer workers or smaller batches, or set memory_limit."
    if indices is None:
        return "The rest of this worker's stream is lost for this epoch. Read it with no workers to debug it."
    if death.position < 0 or (index := index_at(indices, death.position)) is None:
        return "Load that batch with no workers to debug it."
    return f'Check that sample with dataset[{index}], or pass on_error="skip" to go on without it.'
