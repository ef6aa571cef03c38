"""What a loader tells its observer. torch's own loader can be described this way too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.engine.gauge import Gauged


@dataclass(frozen=True)
class Subject:
    """One epoch's job."""

    objects: dict[str, Any] = field(default_factory=dict)
    """The dataset and the user's functions, by name."""
    init: Any = None
    """The function that each worker calls as it starts."""
    sampler: Any = None
    """A torch sampler of batches."""
    shuffled: Any = None
    """A ``datasets`` stream that shuffles by its epoch."""
    streams: int = 0
    """How many workers each read an iterable of their own."""
    resumed: bool = False
    """Whether it goes on from the middle of an epoch."""
    left_out: bool = False
    """Whether it has no workers only because no count was given."""
    reseeds: bool | None = None
    """The option ``reseed_generators``. None for a loader that has no such option."""
    threaded: bool = False
    remote: bool = False
    """Whether the workers are on other machines."""
    worker_gpus: bool = False
    fresh_batches: bool = False
    """Whether a batch made in this process is known to share no memory with the dataset."""
    collected: bool = False
    """Whether it is a map, whose results are meant to be kept."""
    stock: bool = False
    """Whether the loader is not stoker's."""


class Workers(NamedTuple):
    """The workers at one moment."""

    size: int = 0
    processes: Sequence[Gauged] = ()
    memory_room: int | None = None
    """Bytes that the batches in flight may take."""
