"""Which worker may run which task."""

from __future__ import annotations

import enum
from typing import NamedTuple

from stoker.engine.job import Description
from stoker.engine.options import IMPLIED, Options
from stoker.engine.task import Task
from stoker.system import limits, nvml

AUTO_READ_AHEAD = 32
"""Under ``"auto"``, tasks are drawn as far ahead as for this many workers, whatever the tuner does."""


class Rule(enum.Enum):
    ANY = enum.auto()
    """Every worker gives the same result, so a task goes to whichever is free."""
    IN_TURN = enum.auto()
    """Task ``n`` goes to worker ``n % workers``."""
    STREAMS = enum.auto()
    """Each worker reads a stream of its own, and their batches are taken in turn."""


class Assignment(NamedTuple):
    rule: Rule = Rule.ANY
    workers: int = 1
    """With another number of workers there would be other results. Under ``ANY``, the count if that rule ends."""
    carries_state: bool = False
    """True if a worker's earlier tasks change its later results, so that none may be cancelled between runs."""

    @property
    def fixed(self) -> int | None:
        """The worker count, if tasks are assigned to workers."""
        return None if self.rule is Rule.ANY else self.workers

    def worker_of(self, task: Task) -> int | None:
        """None if any will do."""
        return task.number % self.workers if self.rule is Rule.IN_TURN else task.stream

    def in_turn(self) -> Assignment:
        """For a job whose workers turn out to hold generators once its init function has run."""
        return self._replace(rule=Rule.IN_TURN if self.rule is Rule.ANY else self.rule, carries_state=True)


def assign(job: Description, options: Options, *, holds_generators: bool, workers: int | None = None) -> Assignment:
    """``workers`` is the count of an earlier run, whose results this one must match."""
    carries_state = not job.pure and (job.stateful or options.seeding == "worker" or holds_generators)
    if options.workers != "auto":
        count = max(1, int(options.workers))
    else:
        count = workers or (1 if job.streaming else _usual_count(options))
    if job.streaming:
        return Assignment(Rule.STREAMS, count, carries_state)
    if options.executor == "thread":
        # Threads share one source, whose state matches a batch only if they read it one at a time.
        return Assignment(Rule.IN_TURN, 1, True) if job.stateful and not job.pure else Assignment(Rule.ANY, count)
    return Assignment(Rule.IN_TURN, count, True) if carries_state or workers else Assignment(Rule.ANY, count)


def _usual_count(options: Options) -> int:
    """It decides the batches, so it depends on nothing that varies from run to run on one machine."""
    asked_for_gpus = options.worker_gpus and options.worker_gpus is not IMPLIED
    if asked_for_gpus and options.executor == "process" and nvml.visible_count():
        return 1  # No other count is sure to fit the card.
    return max(1, min(AUTO_READ_AHEAD, limits.usable_workers() // limits.local_world_size()))
