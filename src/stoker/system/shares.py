"""Divide a machine's cores and memory among the loaders that run on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stoker.system.limits import MemoryBudget

# Even where trainers fill the machine, their batches have to be loaded.
_LEAST_CORES = 0.25
_MOST_RESERVE = 2 * 2**30


@dataclass(frozen=True)
class Claim:
    """What one loader may run on, uses and wants."""

    process: str
    cpus: frozenset[int]
    quota: float = math.inf
    quota_group: str = ""
    """The cgroup that sets ``quota``. Its members share it even if their CPUs differ."""
    trainer_cores: float = 0.0
    wanted_cores: float = math.inf
    memory_limit: int = 0
    """Stands for the memory cgroup: loaders under different limits draw on different budgets."""
    held_bytes: int = 0


def share_of_cores(own: Claim, others: Sequence[Claim]) -> float:
    """The cores for a loader's trainer and workers together."""
    overlaps = [(other, len(own.cpus & other.cpus) / len(other.cpus)) for other in others]
    neighbours = [(other, 1.0) for other in others if other.quota_group == own.quota_group]
    cores = _divide_cores(len(own.cpus), own, overlaps)
    return min(cores, _divide_cores(own.quota, own, neighbours)) if own.quota_group else cores


def share_of_memory(own: Claim, others: Sequence[Claim], budget: MemoryBudget) -> int:
    """The bytes for a loader's workers and batches, those that it holds already included."""
    held = [other.held_bytes for other in others if other.memory_limit == own.memory_limit]
    spare = budget.available - min(budget.limit // 20, _MOST_RESERVE)
    # The others may double, which lets a latecomer win an equal share from a loader that took everything.
    fair = _level(spare + own.held_bytes + sum(held), [(2 * size or math.inf, 1.0) for size in held])
    # All may grow at the same moment, so each is promised only its part of what is free.
    return max(0, int(min(fair, own.held_bytes + spare / (1 + len(held)))))


def _divide_cores(total: float, own: Claim, others: Sequence[tuple[Claim, float]]) -> float:
    """Trainers are served first. Each other claim comes with the part of it that falls on these cores."""
    trainers = {other.process: part * other.trainer_cores for other, part in others}
    trainers[own.process] = own.trainer_cores  # Two loaders of one process feed one trainer.
    wants = [(min(other.wanted_cores, len(other.cpus), other.quota), part) for other, part in others if part]
    workers = max(_LEAST_CORES, _level(total - sum(trainers.values()), wants))
    return float(min(total, own.trainer_cores + workers))


def _level(total: float, wants: Sequence[tuple[float, float]]) -> float:
    """An equal share of ``total``, after the ``(want, weight)`` pairs that ask for less have been served."""
    weights = 1 + sum(weight for _, weight in wants)
    for want, weight in sorted(wants):
        if want >= total / weights:
            break
        total, weights = total - want * weight, weights - weight
    return total / weights
