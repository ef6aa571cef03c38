"""What a front door gives the engine to run."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from stoker.engine.random import generators, seeds
from stoker.engine.task import Epoch
from stoker.engine.worker.step import Step
from stoker.system import limits


class Place(NamedTuple):
    """Where a job finds itself."""

    worker: int
    workers: int
    seed: int
    executor: Literal["process", "thread", "inline"]

    @property
    def cores(self) -> int:
        """This worker's share of the machine, for a job that can spread one task over threads."""
        return max(1, int(limits.usable_cores()) // max(1, self.workers))


class Job:
    """A function and its data. Each worker has a copy, calls ``start`` once and ``begin`` each epoch."""

    streaming = False
    """Whether each worker reads a stream of its own, so that tasks carry no indices."""
    one_stream = False
    """Whether that stream is the same for every worker, so that only one may read it."""
    stateful = False
    """Whether the source has a state that must be saved with each batch."""
    pure = False
    """Whether it is known to run no user code: it draws no random numbers and opens no handles."""
    releases_gil = False
    """Whether it is pure and works outside the GIL, so that threads suit it better than processes."""
    copies = True
    """Whether a batch never shares memory with the source."""
    has_init = False
    """Whether ``start`` runs user code, which may reseed."""
    progress = 0
    """How far the stream has been read, in the unit that ``replay`` takes."""

    def user_objects(self) -> dict[str, Any]:
        """The objects that may hold generators of their own, by name."""
        return {}

    def seed_worker(self, place: Place) -> None:
        generators.seed_globals(seeds.roots_of(place.seed + place.worker))

    def start(self, place: Place) -> None:
        pass

    def begin(self, epoch: Epoch, state: Any, *, resuming: bool) -> None:
        """``state`` is from ``save``: of this epoch if ``resuming``, else of the one before, or None."""

    def run(self, indices: Any, step: Step) -> Any:
        raise NotImplementedError

    def save(self) -> Any:
        """The source's state, or None if it has none."""

    def replay(self, progress: int, step: Step) -> None:
        """Read a stream that has no state up to where it was."""
