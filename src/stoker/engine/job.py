"""What a front door gives the engine to run."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from stoker.engine.random import generators, seeds
from stoker.engine.task import RunKey
from stoker.engine.worker.step import Step
from stoker.system import limits

TURNED_OFF = "the replacement turned itself off"
"""How a reason in ``Job.steps`` begins if the step may have been replaced before."""


class WorkerInfo(NamedTuple):
    """The worker that a copy of a job runs in."""

    index: int  # type: ignore[assignment]
    workers: int
    seed: int
    kind: Literal["process", "thread", "inline"]
    seeded: bool = False
    """True if the engine seeds the global generators anew for each run."""

    @property
    def cores(self) -> int:
        """This worker's share of the machine, for a job that can spread one task over threads."""
        return max(1, int(limits.usable_cores()) // max(1, self.workers))


class Code(enum.Enum):
    """What a job's tasks run."""

    USER = enum.auto()
    """The user's code, which may draw random numbers and open handles."""
    BUILT_IN = enum.auto()
    """Only code that is known to do neither."""
    NATIVE = enum.auto()
    """Such code that also releases the GIL, so that threads suit it better than processes."""


@dataclass(frozen=True)
class Description:
    """All that the engine knows of a job. Kept workers serve another job only if its description is equal."""

    code: Code = Code.USER
    streaming: bool = False
    """True if each worker reads a stream of its own, so that tasks carry no indices."""
    stateful: bool = False
    """True if the source has a state that must be saved with each batch."""
    has_init: bool = False
    """True if ``start`` runs user code, which may reseed."""
    copies: bool = True
    """True if a batch never shares memory with the source."""
    contents: tuple[Any, ...] = ()
    """What a worker's copy of the job was made from: the ``id`` of each object, and each setting."""
    portable: bool = False
    """True if user code gives the same batches inline as in a worker, provided that it changes nothing it holds."""
    state_from_begin: bool = False
    """True if the source has no state to save until it has been begun once."""

    @property
    def pure(self) -> bool:
        return self.code is not Code.USER


class Job:
    """A function and its data. Each worker has a copy, and calls ``start`` once and ``begin`` for each run."""

    description = Description()
    progress = 0
    """How far the stream has been read, in the unit that ``replay`` takes."""
    may_share_generators = False
    """True if it may go unseeded on a thread beside the trainer, where its first batch drew no random number."""

    @property
    def digest(self) -> int | None:
        """Of what the stream has given so far, if the job keeps one. A replay must come to the same."""
        return None

    def user_objects(self) -> dict[str, Any]:
        """The objects that may hold generators of their own, by name. The source comes first."""
        return {}

    def held_generators(self) -> dict[str, Any]:
        """Those of the user's objects, by path."""
        depth = generators.STREAM_DEPTH if self.description.streaming else generators.SEARCH_DEPTH
        return {} if self.description.pure else generators.held_by(self.user_objects(), depth=depth)

    def reseedable(self, held: dict[str, Any]) -> dict[str, Any]:
        """Those of ``held`` that may be reseeded without changing which samples come."""
        return held

    def seed_worker(self, worker: WorkerInfo) -> None:
        generators.seed_globals(seeds.roots_of(worker.seed + worker.index))

    def start(self, worker: WorkerInfo) -> None:
        pass

    def begin(self, key: RunKey, state: Any, *, resuming: bool) -> None:
        """``state`` is from ``save``: of this run if ``resuming``, else of the one before, or None."""

    def run(self, indices: Any, step: Step) -> Any:
        raise NotImplementedError

    def steps(self) -> dict[str, str]:
        """By the name of each step that a faster one might replace: "" if one does, or else the reason why not.

        It is asked after every task, so it must be quick.
        """
        return {}

    def catch_up(self, step: Step) -> None:
        """Called after ``begin`` with a state, for whatever must be read before the run can go on from it."""

    def save(self) -> Any:
        """The source's state, or None if it has none."""

    def replay(self, progress: int, step: Step) -> None:
        """Read a stream that has no state up to where it was."""
