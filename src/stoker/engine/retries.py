"""What a worker's death means for the task that it was running."""

from __future__ import annotations

from typing import NamedTuple

from stoker.engine.options import Options
from stoker.engine.protocol import Died
from stoker.engine.task import Task, describe, index_at
from stoker.errors import WorkerCrashed

OUT_OF_MEMORY = "SIGKILL from the kernel, which ran out of memory"
CRASHES = ("SIGABRT", "SIGSEGV", "SIGBUS", "SIGILL", "SIGTRAP")
"""How native code ends a process that it cannot work in."""


class Retry(NamedTuple):
    """A task's fields for its next attempt."""

    deaths: int
    careful: bool
    excluded: tuple[tuple[int, str], ...]


def after(death: Died, task: Task, options: Options) -> Retry | WorkerCrashed:
    deaths, indices, position = task.deaths + 1, task.draw.indices, death.position
    retry = Retry(deaths, deaths >= options.retries, task.excluded)
    if deaths <= options.retries:
        return retry
    if options.on_error == "skip" and indices is not None and position not in dict(task.excluded):
        if position >= 0:
            return Retry(0, True, (*task.excluded, (position, f"It killed its worker ({death.cause}).")))
        if not task.careful:
            return retry
    times = "once" if deaths == 1 else f"{deaths} times"
    return WorkerCrashed(f"{describe(indices, position)} killed its worker {times} {how(death)}\n{_cure(task, death)}")


def may_be_the_forks_fault(death: Died, options: Options) -> bool:
    """With no retries, a crash may have been chance. An abort is a library's own decision."""
    return death.cause in CRASHES if options.retries else death.cause == "SIGABRT"


def how(death: Died) -> str:
    return f"({death.cause})." + (f"\n{death.stack}" if death.stack else "")


def _cure(task: Task, death: Died) -> str:
    indices = task.draw.indices
    if death.cause == OUT_OF_MEMORY:
        return "Use fewer workers or smaller batches, or set memory_limit."
    if indices is None:
        return (
            "The rest of this worker's samples are lost for this epoch. Read the dataset with no workers to debug it."
        )
    if death.position < 0 or (index := index_at(indices, death.position)) is None:
        return "Load that batch with no workers to debug it."
    check = f"Check that sample with dataset[{index}]" if getattr(indices, "are_indices", True) else "Check that row"
    return f'{check}, or pass on_error="skip" to go on without it.'
