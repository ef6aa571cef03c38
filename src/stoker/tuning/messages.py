"""What the engine tells the controller, and what it gets back."""

from __future__ import annotations

from dataclasses import dataclass

MAX_WORKERS = 256


@dataclass(frozen=True)
class Window:
    """What happened since the last window. Times are in seconds; a task is one batch."""

    seconds: float
    workers: int
    """Workers alive at the window's end, those that are retiring included. 0 means inline."""
    batches: int = 0
    """Batches delivered."""
    waited: float = 0.0
    """Time that the consumer waited for a batch. Running a task inline is waiting."""
    overhead: float = 0.0
    """The consumer's other time in the loader: sampler, dispatch, decoding."""
    consumer_cpu: float = 0.0
    """CPU time of the consumer's process, less that of any tasks that ran in it."""
    tasks: int = 0
    """Tasks finished. The next four are sums over them."""
    task_wall: float = 0.0
    task_cpu: float = 0.0
    task_runqueue: float = 0.0
    """Time spent runnable but without a core; 0 where the system does not tell."""
    task_wall_squares: float = 0.0
    slowest_task: float = 0.0
    batch_bytes: int = 0
    """The largest batch; 0 if there was none."""
    worker_bytes: int = 0
    """Mean private memory of a worker, without batches; 0 if it was not read in this window."""


@dataclass(frozen=True)
class CardMemory:
    """The GPU on which the workers may hold memory, in bytes."""

    total: int = 0
    free: int = 0
    held: int = 0
    """By this loader's workers."""
    worker_bytes: int | None = None
    """What the largest of them takes; None while that is unknown."""
    loaders: int = 1
    """How many, this one included, may be adding workers to it at the same moment."""


@dataclass(frozen=True)
class Limits:
    """What the loader may use at this moment."""

    cores: float
    """For the trainer and the workers together."""
    memory: int | None = None
    """Bytes for the workers and the batches in flight."""
    inline_allowed: bool = False
    read_ahead: int | None = None
    """How many tasks the sampler may be ahead, which bounds both the count and the depth."""
    fixed_workers: int | None = None
    fixed_threads: int | None = None
    card: CardMemory | None = None


@dataclass(frozen=True)
class Decision:
    """The setting to run with from now on."""

    workers: int
    prefetch: int
    """Batches in flight, or finished and not yet delivered."""
    threads: int
    reason: str
