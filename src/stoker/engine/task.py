"""The plain data that the parts of the engine exchange."""

from __future__ import annotations

import contextlib
import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.common.text import short
from stoker.engine.random.seeds import Roots

if TYPE_CHECKING:
    from concurrent.futures import Future


class Epoch(NamedTuple):
    number: int
    seed: int
    extra: Any = None
    """For the job alone."""
    first_batch: int = 0
    """What task 0 counts as in its seeds, where somebody else has skipped the start of the epoch."""


class Draw(NamedTuple):
    """One step of a front door's order."""

    indices: Any
    mark: Any = None
    """What the order needs to go on from after this step."""
    spares: tuple[Any, ...] = ()
    """Other steps' indices, to load if every sample of this one is skipped and a batch must still come."""


class Kind(enum.IntEnum):
    BATCH = 0
    FAILED = 1
    EMPTY = 2
    """Every sample was skipped."""
    END = 3
    """The task's stream has no more."""
    CANCELLED = 4


class Checkpoint(NamedTuple):
    """What a pinned worker's replacement needs, as of one batch."""

    generators: dict[str, bytes]
    state: bytes | None
    """The pickled state of a source that has one."""
    replay: int
    """How far a stream without a state has to be read again."""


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


class Outcome:
    __slots__ = ("checkpoint", "encoded", "fatal", "kind", "size", "skipped", "timing", "value")

    def __init__(
        self,
        kind: int,
        value: Any = None,
        timing: Timing = Timing(),  # noqa: B008
        checkpoint: Checkpoint | None = None,
        skipped: tuple[Skipped, ...] = (),
    ) -> None:
        self.kind = kind
        self.value = value
        """The batch or the exception."""
        self.encoded = False
        """Whether the batch is still as the transport delivered it."""
        self.fatal = False
        """Whether the worker was lost with the task, so that its stream cannot go on."""
        self.size = 0
        self.timing = timing
        self.checkpoint = checkpoint
        self.skipped = skipped


class Task:
    __slots__ = ("careful", "deaths", "draw", "excluded", "finishing", "lane", "number", "outcome", "ticket")

    def __init__(self, number: int, draw: Draw, lane: int | None = None) -> None:
        self.number = number
        self.draw = draw
        self.lane = lane
        """The worker that it is pinned to."""
        self.ticket = 0
        """Its place among all that its present worker was given."""
        self.outcome: Outcome | None = None
        self.finishing: Future[Any] | None = None
        self.deaths = 0
        self.careful = False
        """Whether to read the samples one by one first, to learn which of them kills the worker."""
        self.excluded: tuple[tuple[int, str], ...] = ()
        """Positions of samples to skip unread, each with the reason."""


@dataclass
class Brief:
    """What a worker must be told to join an epoch, at its start or at any later moment."""

    epoch: Epoch
    roots: Roots | None
    """None until worker 0 has run the job's init function."""
    lanes: int | None
    """The number of workers, if tasks are pinned to them."""
    opening: dict[int, Checkpoint] = field(default_factory=dict)
    """By lane: what a worker that outlives epochs brought into this one."""
    latest: dict[int, Checkpoint] = field(default_factory=dict)
    resumed: bool = False
    """Whether this comes from a saved state."""


def describe(indices: Any, position: int = -1) -> str:
    """Name a task's sample for a message, or all of them if it is not known which."""
    if indices is None:
        return f"sample {position} of the stream" if position >= 0 else "the next batch of the stream"
    index = index_at(indices, position)
    return f"the batch of samples {short(indices)}" if index is None else f"sample {index}"


def index_at(indices: Any, position: int) -> str | None:
    with contextlib.suppress(TypeError, IndexError):
        if position >= 0 or len(indices) == 1:
            return short(indices[position])
    return None
