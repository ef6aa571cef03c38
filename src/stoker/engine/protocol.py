"""The commands that the scheduler gives, and the events that it is told of.

::

    scheduler                          executor
    Start ------------------------->
          <------------------------- Started (only on a cluster), then Ready
    Offer, Offer ...  ------------->
          <------------------------- Done for each, cancelled or not
    Cancel, SetThreads ------------>
    Stop  ------------------------->
          <------------------------- Died or Lost, at any time before Stop

A worker is named by an id that is never used again. A ticket numbers the tasks of one worker, from 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from stoker.engine.options import Options
from stoker.engine.random.seeds import Roots
from stoker.engine.task import Checkpoint, Outcome, RunKey, Task


class Setup(NamedTuple):
    """What a worker is told once."""

    index: int  # type: ignore[assignment]
    workers: int
    seed: int
    threads: int
    options: Options


class Begin(NamedTuple):
    """What a worker is told to join a run, at its start or at any later moment."""

    key: RunKey
    roots: Roots | None
    assigned: bool
    opening: Checkpoint | None
    """What this worker brought into the run from earlier ones."""
    latest: Checkpoint | None


class Work(NamedTuple):
    """The part of a task that its worker needs."""

    number: int
    indices: Any
    spares: tuple[Any, ...]
    excluded: tuple[tuple[int, str], ...]
    careful: bool


class Start(NamedTuple):
    worker: int
    setup: Setup
    needed: bool
    """True if no other worker could do its tasks."""


class Offer(NamedTuple):
    worker: int
    ticket: int
    begin: Begin | None
    """With the worker's first task of a run."""
    work: Work


class Cancel(NamedTuple):
    """Tasks up to this ticket end at their next sample."""

    worker: int
    ticket: int


class SetThreads(NamedTuple):
    worker: int
    threads: int


class Stop(NamedTuple):
    worker: int
    kill: bool


Command = Start | Offer | Cancel | SetThreads | Stop


class Started(NamedTuple):
    """A worker's node has the job."""

    worker: int


class Ready(NamedTuple):
    """A worker has run the job's init function."""

    worker: int
    pid: int
    """0 unless it is a process of this machine."""
    roots: Roots
    holds_generators: bool
    failed: bool
    own_threads: int | None = None
    """The size that the init function gave to its thread pool, if it chose one."""


class Done(NamedTuple):
    worker: int
    ticket: int
    outcome: Outcome


class Died(NamedTuple):
    """The task that it was running takes the blame."""

    worker: int
    ticket: int
    position: int
    """Of the sample being read, within that task."""
    cause: str
    stack: str
    where: str


class Lost(NamedTuple):
    """Workers are gone, or must go, through no fault of their tasks."""

    workers: tuple[int, ...]
    why: str = ""
    """For the user, unless it is empty."""


class TimedOut(NamedTuple):
    task: Task
    error: Exception


class Finished(NamedTuple):
    """The last stage has made this of a task's batch, or has raised it."""

    task: Task
    value: Any
    failed: bool


class Resize(NamedTuple):
    """The tuner's decision."""

    workers: int
    threads: int
    depth: int
    """How many tasks may be under way while the consumer is fed."""
    budget: int
    """Bytes for them."""
    replace: tuple[int, ...] = ()
    """Workers to exchange for new ones, once they have finished their tasks."""


Event = Started | Ready | Done | Died | Lost | TimedOut | Finished | Resize
