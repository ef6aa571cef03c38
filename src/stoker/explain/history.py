"""What a loader did over time, in a record of bounded size."""

from __future__ import annotations

from typing import NamedTuple

from stoker.engine.counters import Event
from stoker.engine.task import Timing

_MOMENTS_KEPT = 256


class Moment(NamedTuple):
    """The counts are totals so far, so that any moment can be dropped. Times are by ``perf_counter``."""

    time: float
    batches: int
    workers: int
    wall: float
    cpu: float
    runqueue: float
    trainer_bytes: int
    worker_bytes: int
    """Private, in all workers together."""


class History:
    def __init__(self) -> None:
        self.moments: list[Moment] = []
        self.interval = 0.25

    def add(self, moment: Moment) -> None:
        self.moments.append(moment)
        if len(self.moments) > _MOMENTS_KEPT:
            self.moments = self.moments[::2]
            self.interval = max(self.interval, 2 * (moment.time - self.moments[0].time) / _MOMENTS_KEPT)


class Course(NamedTuple):
    """What the plots and the trace are made of."""

    moments: list[Moment]
    tasks: list[Timing]
    """Only the latest are kept."""
    calls: list[tuple[float, float]]
    """When the consumer asked for each of the latest batches, and when it got it."""
    events: list[Event]

    @property
    def origin(self) -> float:
        return self.moments[0].time if self.moments else 0.0


def stages_of(task: Timing) -> list[tuple[float, float, str]]:
    fetched, end = task.started + task.fetch, task.started + task.wall
    collated = max(fetched, end - task.transport)
    stages = [(task.started, fetched, "fetch"), (fetched, collated, "collate"), (collated, end, "transport")]
    return [stage for stage in stages if stage[1] > stage[0]]


def worker_name(task: Timing) -> str:
    return f"worker {task.worker}" if task.worker >= 0 else "inline"
