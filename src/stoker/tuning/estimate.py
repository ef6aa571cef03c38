"""How many workers the trainer needs and the cores can run, by Little's law."""

from __future__ import annotations

import math

from stoker.tuning.evidence import Evidence

# What sending a batch through a worker costs the consumer, at the least.
SEND_SECONDS = 40e-6


def trainer_need(seen: Evidence) -> int:
    """The fewest workers that produce a batch for each of the trainer's steps."""
    # Under a starved trainer every worker runs flat out, so their waits for a core overstate the need.
    load = (seen.service if seen.starved else seen.wall) / seen.step
    return max(1, math.ceil(load + min(0.1 * load, 0.6)))


def core_capacity(seen: Evidence, cores: float, slack: float = 1.0) -> int:
    """The workers that fill the cores which the trainer leaves."""
    rate = cores / (seen.cpu + seen.total.consumer_cpu / seen.total.batches)
    computing, blocked = rate * seen.cpu, rate * seen.blocked
    # Tasks come back from I/O at random, so the cores stay busy only with some workers to spare.
    spare = min(blocked, 2 * math.sqrt(blocked))
    return max(1, math.ceil((computing + blocked + spare) * slack - 0.15))


def useful_workers(seen: Evidence, cores: float) -> int:
    """The count worth trying, if the storage keeps up with it."""
    if seen.worker_cores + seen.trainer_cores > 0.97 * cores and seen.is_ample:
        return min(seen.workers, trainer_need(seen))
    need = trainer_need(seen)
    if seen.starved and seen.workers == need and _has_no_slack(seen):
        need += 1
    return min(need, core_capacity(seen, cores))


def wanted_cores(seen: Evidence) -> float:
    """The cores that the workers could put to use soon; the rest is better left to other loaders."""
    return min(1.2 * seen.cpu / seen.step, 2 * seen.worker_cores)


def may_be_cheaper_inline(seen: Evidence) -> bool:
    return seen.service < 3 * max(SEND_SECONDS, seen.total.overhead / seen.total.batches)


def _has_no_slack(seen: Evidence) -> bool:
    """Workers that are often idle are not why the trainer waits, unless messages keep them idle."""
    busy = seen.total.task_wall + 3 * SEND_SECONDS * seen.total.tasks
    return busy > 0.8 * seen.workers * seen.total.seconds
