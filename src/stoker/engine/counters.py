"""What the engine measures, always. Tuning and reports read it; nothing here decides anything."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

from stoker.engine.job import TURNED_OFF
from stoker.engine.task import BATCH, Outcome, Skipped, Timing, describe
from stoker.workers.frames import ASLEEP, Stack, blamed
from stoker.workers.sampler import Profile, Sampler

NAMED_SKIPS = 10_000
_SLOWEST_KEPT = 10
_EVENTS_KEPT = 1000
_TASKS_KEPT = 2048
_STACKS_KEPT = 1000
_GENERATOR_STATES_KEPT = 256


class Event(NamedTuple):
    """Pickled reports name this class, so it keeps its name and module."""

    batch: int
    """How many batches had been delivered."""
    kind: str
    text: str
    time: float


@dataclass(slots=True)
class Counters:
    """Totals over a loader's life. Times are in seconds."""

    batches: int = 0
    results: int = 0
    """Tasks delivered. One may hold several batches."""
    waited: float = 0.0
    """The consumer's time waiting for a batch, or loading it inline."""
    overhead: float = 0.0
    """The consumer's other time inside the loader."""
    stepped: float = 0.0
    """The consumer's time between one batch and asking for the next."""
    upkeep: float = 0.0
    """The consumer's time starting and stopping workers."""
    timed_until: int = 0
    """Until there have been so many tasks, inline loading times every sample, however quick."""
    sampler: float = 0.0
    tasks: int = 0
    samples: int = 0
    wall: float = 0.0
    wall_squares: float = 0.0
    cpu: float = 0.0
    cpu_in_consumer: float = 0.0
    runqueue: float = 0.0
    fetch: float = 0.0
    transport: float = 0.0
    finishing: float = 0.0
    """Pinning and device copies."""
    moved_bytes: int = 0
    typical_wall: float = 0.0
    """A moving mean over recent tasks."""
    last_wall: float = 0.0
    peak_wall: float = 0.0
    """The slowest task since the tuner last looked."""
    batch_bytes: int = 0
    """The size of recent batches: it rises at once and falls slowly."""
    own_threads: int | None = None
    """The size that the job's init function gave to a worker's thread pool."""
    left_unchanged: bool | None = None
    """Whether loading leaves the user's objects as they were. None until a worker has looked, and False for good."""
    draws: bool | None = None
    """Whether the first batch that was loaded on a thread beside the trainer drew from the global generators."""
    pools: int = 0
    """How often new workers have been given the job."""
    deaths: int = 0
    skips: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    slowest: list[tuple[float, str]] = field(default_factory=list)
    events: deque[Event] = field(default_factory=lambda: deque(maxlen=_EVENTS_KEPT))
    recent: deque[Timing] = field(default_factory=lambda: deque(maxlen=_TASKS_KEPT))
    generator_states: dict[tuple[int, int], list[dict[str, int]]] = field(default_factory=dict)
    """By pool and worker: a hash of each generator that the job holds, by path, after each of the first two tasks."""
    steps: dict[str, str] = field(default_factory=dict)
    """As ``Job.steps`` gives them. A step counts as replaced if it was for any sample, until that is turned off."""
    stages: dict[str, float] = field(default_factory=dict)
    """The time in each stage of a stream."""
    stacks: dict[Stack, float] = field(default_factory=dict)
    """The estimated time that tasks spent in each."""
    looks: int = 0
    """How many samples of stacks that estimate rests on."""
    blocked: float = 0.0
    """How much of that time the tasks are known to have been blocked."""
    inline_sampler: Sampler = field(default_factory=Sampler)
    """It outlasts an epoch, since a new one samples eagerly, which short epochs could not afford."""

    @property
    def elapsed(self) -> float:
        """The consumer's time within epochs."""
        return self.waited + self.overhead + self.stepped

    def note(self, kind: str, text: str) -> None:
        self.events.append(Event(self.batches, kind, text, perf_counter()))

    def add(self, indices: Any, outcome: Outcome) -> None:
        if outcome.steps:
            known = self.steps
            self.steps = known | {
                name: max(known.get(name, why), why, key=_rank) for name, why in outcome.steps.items()
            }
        if outcome.kind != BATCH:
            return
        if outcome.stages:
            self.add_stages(outcome.stages)
        if outcome.profile is not None:
            self.add_profile(outcome.profile)
        wall, cpu, runqueue, fetch, transport, samples, slowest, position, _, worker, unchanged = outcome.timing
        self.recent.append(outcome.timing)
        self.tasks += 1
        self.samples += samples
        self.wall += wall
        self.wall_squares += wall * wall
        self.cpu += cpu
        self.runqueue += runqueue
        self.fetch += fetch
        self.transport += transport
        self.moved_bytes += outcome.size
        self.typical_wall += (wall - self.typical_wall) / (self.tasks if self.tasks < 16 else 16)
        self.last_wall = wall
        if wall > self.peak_wall:
            self.peak_wall = wall
        if outcome.size:
            self.batch_bytes = max(outcome.size, self.batch_bytes - (self.batch_bytes >> 5))
        if unchanged is not None and self.left_unchanged is not False:
            self.left_unchanged = unchanged
        if position >= 0 and (len(self.slowest) < _SLOWEST_KEPT or slowest > self.slowest[0][0]):
            self._add_slow(slowest, describe(indices, position))
        if worker >= 0 and outcome.checkpoint is not None and self._wants_generators(worker):
            saved = outcome.checkpoint.generators
            self.add_generator_states(worker, {path: hash(state) for path, state in saved.items() if "." in path})

    def add_stages(self, seconds: dict[str, float]) -> None:
        self.stages = self.stages | {name: self.stages.get(name, 0.0) + each for name, each in seconds.items()}

    def add_profile(self, profile: Profile) -> None:
        self.looks += profile.looks
        self.blocked += profile.blocked
        for stack, seconds in profile.seconds.items():
            if len(self.stacks) >= _STACKS_KEPT and stack not in self.stacks and (frame := blamed(stack)):
                stack = (frame, ASLEEP) if stack[-1] == ASLEEP else (frame,)
            self.stacks[stack] = self.stacks.get(stack, 0.0) + seconds

    def _add_slow(self, seconds: float, name: str) -> None:
        """A sample that is slow in every epoch is listed once."""
        worst = max([seconds, *(earlier for earlier, same in self.slowest if same == name)])
        others = [each for each in self.slowest if each[1] != name]
        self.slowest = sorted([*others, (worst, name)])[-_SLOWEST_KEPT:]

    def add_generator_states(self, worker: int, digests: dict[str, int]) -> None:
        if digests and self._wants_generators(worker):
            self.generator_states.setdefault((self.pools, worker), []).append(digests)

    def _wants_generators(self, worker: int) -> bool:
        states = self.generator_states
        return len(states.get((self.pools, worker), ())) < 2 and len(states) < _GENERATOR_STATES_KEPT

    def add_skips(self, skipped: Sequence[Skipped]) -> None:
        self.skips += len(skipped)
        self.skipped += skipped[: NAMED_SKIPS - len(self.skipped)]


def _rank(why: str) -> tuple[bool, bool]:
    return why.startswith(TURNED_OFF), not why
