"""A task, and what comes of it."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker.common.text import short
from stoker.workers.sampler import Profile


class RunKey(NamedTuple):
    """What sets one run's random numbers apart from another's."""

    number: int = 0
    """A loader's epoch."""
    seed: int = 0
    extra: Any = None
    """For the job alone."""
    first_batch: int = 0
    """What task 0 counts as in its seeds, where somebody else has skipped the first tasks."""


class Draw(NamedTuple):
    """A task as a front door gives it."""

    indices: Any
    mark: Any = None
    """What the front door needs to go on from after this task."""
    spares: tuple[Any, ...] = ()
    """Other tasks' indices, to load if every sample of this one is skipped and a batch must still come."""
    marks: Sequence[Any] = ()
    """In place of ``mark``, for a task that returns a list of batches. They are delivered one by one."""


class Kind(enum.IntEnum):
    BATCH = 0
    FAILED = 1
    EMPTY = 2
    """Every sample was skipped."""
    END = 3
    """The task's stream has no more."""
    CANCELLED = 4


BATCH, FAILED, END = Kind.BATCH, Kind.FAILED, Kind.END
"""For code that runs for every batch: a member takes several times as long to look up as a name."""


class Checkpoint(NamedTuple):
    """What the replacement of an assigned worker needs, as of one batch. Pickled loaders name this class."""

    generators: dict[str, bytes]
    state: bytes | None
    """The pickled state of a source that has one."""
    replay: int
    """How far a stream without a state has to be read again."""
    digest: int | None = None
    """Of what it had given by then. None if that was not recorded."""
    origin: dict[str, bytes] | None = None
    """The generators that it holds, as they were when it began."""


class Skipped(NamedTuple):
    sample: str
    error: str


class Timing(NamedTuple):
    wall: float = 0.0
    cpu: float = 0.0
    runqueue: float = 0.0
    fetch: float = 0.0
    transport: float = 0.0
    samples: int = 0
    slowest_seconds: float = 0.0
    slowest_position: int = -1
    started: float = 0.0
    """By ``perf_counter``, which all processes of a machine share."""
    worker: int = -1
    """-1 is inline."""
    left_unchanged: bool | None = None
    """Whether the job's objects are still as the worker got them. None if it did not look."""


class Outcome:
    __slots__ = ("checkpoint", "encoded", "kind", "profile", "size", "skipped", "stages", "steps", "timing", "value")

    def __init__(
        self,
        kind: int,
        value: Any = None,
        timing: Timing = Timing(),  # noqa: B008
        checkpoint: Checkpoint | None = None,
        skipped: tuple[Skipped, ...] = (),
        steps: dict[str, str] | None = None,
        profile: Profile | None = None,
        stages: dict[str, float] | None = None,
    ) -> None:
        self.kind = kind
        self.value = value
        """The batch or the exception."""
        self.encoded = False
        """True while the value is as it came from another process."""
        self.size = 0
        self.timing = timing
        self.checkpoint = checkpoint
        self.skipped = skipped
        self.steps = steps
        """What the job's ``steps`` gave after this task."""
        self.profile = profile
        self.stages = stages
        """Seconds by stage, for a job that times its own."""


class Task:
    """Only the scheduler changes one."""

    __slots__ = ("careful", "deaths", "draw", "excluded", "finished", "lost", "number", "outcome", "stream")

    def __init__(self, number: int, draw: Draw, stream: int | None = None) -> None:
        self.number = number
        self.draw = draw
        self.stream = stream
        """The worker whose stream it reads."""
        self.outcome: Outcome | None = None
        self.finished = False
        """True once the run's last stage has been applied to its batch."""
        self.lost = False
        """True if it failed together with its worker, so that its stream cannot go on."""
        self.deaths = 0
        self.careful = False
        """True to read the samples one by one first, and so learn which of them kills the worker."""
        self.excluded: tuple[tuple[int, str], ...] = ()
        """Positions of samples to skip unread, each with the reason."""


def describe(indices: Any, position: int = -1) -> str:
    """Name a task's sample for a message, or all of them if it is not known which."""
    if indices is None:
        return f"sample {position} of the iterator" if position >= 0 else "the iterator's next batch"
    index = index_at(indices, position)
    return f"the batch of samples {short(indices)}" if index is None else f"sample {index}"


def index_at(indices: Any, position: int) -> str | None:
    with contextlib.suppress(TypeError, IndexError):
        if position >= 0 or len(indices) == 1:
            return short(indices[position])
    return None
