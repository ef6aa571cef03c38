"""Seeded random machines, and how close the controller comes to the best fixed count on each."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass, replace

from tests.tuning.simulator import MB, Machine, Simulation, fitting_counts

KINDS = ("decode", "ranks", "disk", "network", "hyper-threads", "heavy tail", "noise", "tight memory")


@dataclass(frozen=True)
class Score:
    seed: int
    kind: str
    share_of_best: float
    share_of_memory: float
    workers: int
    best_workers: int


def random_machine(seed: int) -> tuple[str, Machine]:
    rng = random.Random(seed)

    def between(low: float, high: float) -> float:
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    kind, cores = KINDS[seed % len(KINDS)], rng.choice((2, 4, 6, 8, 16, 32))
    # Larger machines get longer tasks, which bounds the number of events to simulate.
    cpu = between(0.05, 0.3) * max(1, (24 if kind == "ranks" else cores) / 6)
    machine = Machine(
        cores=cores,
        cpu=cpu,
        io=rng.choice((0, 0.2, 1)) * cpu,
        crowding=between(0.01, 0.08),
        spread=between(0.05, 0.3),
        noise=rng.choice((0, 0.05)),
        fork=between(0.005, 0.02),
        step_cpu=cpu * between(0.001, 0.03),
        step=rng.choice((0, 0, between(0.5, 4) * cpu / cores)),
    )
    if kind == "ranks":
        machine = replace(machine, cores=96, ranks=rng.choice((4, 8)))
    elif kind == "disk":
        machine = replace(machine, cpu=cpu / 10, io=cpu, step_cpu=machine.step_cpu / 10)
        machine = replace(machine, queue_depth=between(3, 32), collapse=rng.choice((0, 0.3, 0.6, 1)))
    elif kind == "network":
        machine = replace(machine, cores=min(cores, 8), io=0.05 * rng.choice((8, 16, 32)))
    elif kind == "hyper-threads":
        machine = replace(machine, sibling_gain=rng.uniform(-0.1, 0.4))
    elif kind == "heavy tail":
        machine = replace(machine, cores=min(cores, 6), spread=rng.uniform(0.8, 1.3))
    elif kind == "noise":
        machine = replace(machine, noise=0.2)
    elif kind == "tight memory":
        worker, batch = int(between(100, 800) * MB), int(between(5, 100) * MB)
        memory = int((worker + 2 * batch) * max(1.5, cores * rng.uniform(0.3, 1)))
        machine = replace(machine, worker_bytes=worker, batch_bytes=batch, memory=memory)
    return kind, machine


def best_fixed_count(machine: Machine, seed: int) -> int:
    """Sweep a quiet copy of the machine, until the counts have stopped gaining."""
    rates: dict[int, float] = {}
    for count in fitting_counts(machine):
        simulation = Simulation(replace(machine, noise=0, spread=min(0.3, machine.spread), fork=0), count, seed)
        task = machine.cpu + machine.io
        simulation.run(3 * task)
        rates[count] = simulation.run(task * max(8, 60 / count)).rate
        best = max(rates, key=lambda count: rates[count] / count**0.005)
        if count >= 2 * best:
            break
    return best


def score(seed: int) -> Score:
    """Compare a settled controller with the best count, over the same seconds and swings of speed."""
    kind, machine = random_machine(seed)
    best = best_fixed_count(machine, seed)
    task = machine.cpu + machine.io
    # Finding a disk's peak takes several trials, and a mean over uneven tasks takes many tasks.
    settle = max(8, (120 if kind == "disk" else 15) * task)
    seconds = max(8, {"heavy tail": 200, "disk": 60}.get(kind, 20) * task, 200 * task / best)
    tuned, fixed = Simulation(machine, seed=seed), Simulation(replace(machine, fork=0), best, seed)
    ramp, settled = tuned.run(settle), tuned.run(seconds)
    warm_up = min(settle, (15 if kind == "heavy tail" else 5) * task * max(1, best / machine.cores / 4))
    fixed.start_at(settle - warm_up)
    fixed.run(warm_up)
    memory = max(ramp.peak_bytes, settled.peak_bytes) / machine.memory
    return Score(seed, kind, settled.rate / fixed.run(seconds).rate, memory, settled.workers, best)
