"""A discrete-event model of a loader on a machine, which drives the real controller.

It follows every task through storage, a core and the reorder buffer, and knows none of the controller's
formulas. Storage and cores are shared equally among the tasks that use them. Ranks are identical, so one is
simulated and its load counted ``ranks`` times. Not modelled: thread pools inside a worker, and the time
that messages take on the worker's side.
"""

from __future__ import annotations

import heapq
import math
import random
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from stoker.tuning import CardMemory, Controller, Decision, Limits, Window

MB = 2**20
SWEEP = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
WINDOW_SECONDS = 0.1
TRAINER = -1


@dataclass(frozen=True)
class Machine:
    """A machine and its workload. Times are seconds per batch on an otherwise idle machine."""

    cores: int = 2
    ranks: int = 1
    sibling_gain: float = 1.0
    """Under 1, half of the cores are hyper-threads, and each adds this much of a core."""
    crowding: float = 0.03
    """Throughput lost to caches and switches each time that the runnable tasks per core double."""
    neighbours: int = 0
    """Busy processes that are not in the ledger."""
    cpu: float = 0.02
    io: float = 0.0
    queue_depth: float = math.inf
    collapse: float = 0.0
    """Past its depth, the storage's throughput goes with (depth / readers) to this power."""
    spread: float = 0.1
    """Sigma of the log-normal size of tasks."""
    noise: float = 0.0
    """The machine's speed is drawn again about once a second, within this fraction either way."""
    step: float = 0.0
    step_cpu: float = 0.0
    """The trainer computes for ``step_cpu``, then waits for its accelerator for ``step``."""
    send: float = 40e-6
    fork: float = 0.012
    worker_bytes: int = 50 * MB
    batch_bytes: int = MB
    memory: int = 2**40
    inline_allowed: bool = False
    read_ahead: int | None = None
    reports_runqueue: bool = True
    card_bytes: int = 0
    """The size of a GPU that all ranks share, if workers use one."""
    trainer_on_card: int = 0
    worker_on_card: int = 0

    def limits(self) -> Limits:
        return Limits(self.cores / self.ranks, self.memory, self.inline_allowed, self.read_ahead)

    def processor(self, computing: int) -> tuple[float, float]:
        """The share of a core that each computing process of a rank gets, and the speed of its work."""
        runnable = max(1, computing * self.ranks + self.neighbours)
        busy = min(runnable, self.cores)
        power = busy - max(0.0, busy - self.cores / 2) * (1 - self.sibling_gain)
        return busy / runnable, power / runnable / (1 + self.crowding * math.log2(runnable / busy))

    def storage(self, reading: int) -> float:
        """The speed of each read."""
        return 1 / math.pow(max(1.0, reading * self.ranks / self.queue_depth), 1 + self.collapse)


@dataclass(frozen=True)
class Result:
    rate: float
    wait_share: float
    workers: int
    peak_bytes: int
    peak_on_card: int = 0


@dataclass
class _Shared:
    """A resource whose users all progress at one speed."""

    progress: float = 0.0
    users: list[tuple[float, int]] = field(default_factory=list)

    def enter(self, user: int, work: float) -> None:
        heapq.heappush(self.users, (self.progress + work, user))

    def time_left(self, speed: float) -> float:
        return max(0.0, self.users[0][0] - self.progress) / speed if self.users else math.inf


@dataclass
class _Task:
    started: float
    cpu_work: float
    computing_since: float = 0.0
    core_clock: float = 0.0


class Simulation:
    """One loader, tuned unless ``fixed`` is a count. Assign ``machine`` between runs to change the regime."""

    def __init__(self, machine: Machine, fixed: int | None = None, seed: int = 0) -> None:
        self.machine = machine
        self._measured, self._alive, self._card_peak = False, 0, 0
        self.controller = Controller(self._limits()) if fixed is None else None
        self.setting = self.controller.current if self.controller else _fixed_setting(machine, fixed or 0)
        self.decisions: list[tuple[float, Decision]] = []
        self.now = 0.0
        # Separate streams give every setting the same tasks and the same swings of speed.
        self._sizes, self._swings = random.Random(seed), random.Random(seed + 1)
        self._speed, self._next_swing = 1.0, 0.0
        self._disk, self._cpus = _Shared(), _Shared()
        self._core_clock = 0.0  # The CPU time given to a process that has been runnable from the start.
        self._running: dict[int, _Task] = {}
        self._finished: set[int] = set()
        self._issued = self._delivered = self._peak = 0
        self._stirred = True  # Whether anything has happened that may let a task start.
        self._fork_done = self._step_done = math.inf
        self._waiting, self._waited, self._step_clock = True, 0.0, 0.0
        self._sums: defaultdict[str, Any] = defaultdict(int)
        self._window_start = self._waited_before = 0.0
        self._window_end = WINDOW_SECONDS if self.controller else math.inf

    def run(self, seconds: float) -> Result:
        """Advance the simulated time, and return what happened in that stretch."""
        end, made, waited = self.now + seconds, self._made(), self._waited
        self._peak = self._card_peak = 0
        self._processor, self._storage = cache(self.machine.processor), cache(self.machine.storage)
        while self.now < end:
            if self._waiting:
                self._deliver()
            if self._stirred:
                self._dispatch()
            self._advance(end)
        wait_share = (self._waited - waited) / seconds
        return Result((self._made() - made) / seconds, wait_share, self.setting.workers, self._peak, self._card_peak)

    def start_at(self, time: float) -> None:
        """Before the first ``run``, let time and the swings of speed pass with nothing running."""
        while self._next_swing <= time:
            self.now = self._next_swing
            self._swing()
        self.now = time

    def _on_card(self) -> int:
        return self.machine.ranks * (self.machine.trainer_on_card + self._alive * self.machine.worker_on_card)

    def _limits(self) -> Limits:
        machine = self.machine
        if not machine.card_bytes:
            return machine.limits()
        free, each = machine.card_bytes - self._on_card(), machine.worker_on_card
        card = CardMemory(machine.card_bytes, free, self._alive * each, each if self._measured else None, machine.ranks)
        return replace(machine.limits(), card=card)

    def _made(self) -> int:
        """Batches delivered, or ready and held up by an earlier one: a stretch's end must not hide those."""
        first_unfinished = min(self._running, default=self._issued)
        return self._delivered + sum(number > first_unfinished for number in self._finished)

    def _advance(self, end: float) -> None:
        core_share, cpu_speed = self._processor(len(self._cpus.users))
        cpu_speed, disk_speed = self._speed * cpu_speed, self._speed * self._storage(len(self._disk.users))
        disk, cpus = self._disk.time_left(disk_speed), self._cpus.time_left(cpu_speed)
        timer = min(self._fork_done, self._step_done, self._next_swing, end)
        if self._waiting and self._window_end < timer:
            timer = max(self.now, self._window_end)
        elapsed = min(disk, cpus, timer - self.now)
        self._disk.progress += elapsed * disk_speed
        self._cpus.progress += elapsed * cpu_speed
        self._core_clock += elapsed * core_share
        self._waited += elapsed * self._waiting
        self.now = min(timer, self.now + elapsed)
        if elapsed == disk:
            self._compute(heapq.heappop(self._disk.users)[1])
        elif elapsed == cpus:
            self._computed(heapq.heappop(self._cpus.users)[1])
        else:
            self.now = timer
            self._ring_timers()

    def _ring_timers(self) -> None:
        self._stirred = True
        if self.now >= self._fork_done:
            self._alive, self._fork_done = self._alive + 1, math.inf
        if self.now >= self._step_done:
            self._waiting, self._step_done = True, math.inf
        if self.now >= self._next_swing:
            self._swing()

    def _swing(self) -> None:
        self._speed = 1 + self._swings.uniform(-1, 1) * self.machine.noise
        self._next_swing = self.now + self._swings.expovariate(1.0)

    def _dispatch(self) -> None:
        workers, machine, self._stirred = self.setting.workers, self.machine, False
        self._alive = min(self._alive, max(workers, len(self._running)))
        slots = min(workers, self._alive) if workers else int(self._waiting)
        while len(self._running) < slots and self._issued - self._delivered < self.setting.prefetch:
            size = self._sizes.lognormvariate(-(machine.spread**2) / 2, machine.spread)
            self._running[self._issued] = _Task(self.now, size * machine.cpu)
            if machine.io:
                self._disk.enter(self._issued, size * machine.io)
            else:
                self._compute(self._issued)
            self._issued += 1
        ahead = self._issued - self._delivered
        if self._alive < workers and self._fork_done == math.inf and ahead <= self.setting.prefetch:
            self._fork_done = self.now + machine.fork
        self._peak = max(self._peak, self._alive * machine.worker_bytes + ahead * machine.batch_bytes)
        if machine.card_bytes:
            self._card_peak = max(self._card_peak, self._on_card())

    def _compute(self, number: int) -> None:
        task = self._running[number]
        task.computing_since, task.core_clock = self.now, self._core_clock
        self._cpus.enter(number, task.cpu_work)

    def _computed(self, number: int) -> None:
        sums = self._sums
        if number == TRAINER:
            sums["consumer_cpu"] += self._core_clock - self._step_clock
            if self.machine.step:
                self._step_done = self.now + self.machine.step
            else:
                self._waiting = self._stirred = True
            return
        task = self._running.pop(number)
        self._finished.add(number)
        self._stirred = True
        if self.controller:
            wall, cpu = self.now - task.started, self._core_clock - task.core_clock
            sums["tasks"] += 1
            sums["task_wall"] += wall
            sums["task_cpu"] += cpu
            sums["task_runqueue"] += (self.now - task.computing_since - cpu) * self.machine.reports_runqueue
            sums["task_wall_squares"] += wall * wall
            sums["slowest_task"] = max(sums["slowest_task"], wall)

    def _deliver(self) -> None:
        if self._delivered in self._finished:
            self._finished.remove(self._delivered)
            self._delivered, self._stirred = self._delivered + 1, True
            send = self.machine.send if self.setting.workers else 0.0
            self._waiting, self._step_clock = False, self._core_clock
            self._cpus.enter(TRAINER, send + self.machine.step_cpu)
            self._sums["batches"] += 1
            self._sums["overhead"] += send
        if self.controller and self.now >= self._window_end:
            self._report(self.controller)

    def _report(self, controller: Controller) -> None:
        measured = self._sums["tasks"] > 0
        window = Window(
            seconds=self.now - self._window_start,
            workers=self._alive,
            waited=self._waited - self._waited_before,
            batch_bytes=self.machine.batch_bytes * measured,
            worker_bytes=self.machine.worker_bytes * (measured and self._alive > 0),
            **self._sums,
        )
        self._sums, self._window_start, self._waited_before = defaultdict(int), self.now, self._waited
        self._window_end = self.now + WINDOW_SECONDS
        self._measured |= measured
        decision = controller.observe(window, self._limits())
        if decision is not None:
            self.setting, self._stirred = decision, True
            self.decisions.append((self.now, decision))


def _fixed_setting(machine: Machine, workers: int) -> Decision:
    """A fixed count gets all the depth it can use, so that the controller's cannot flatter it."""
    room = (machine.memory - workers * machine.worker_bytes) // machine.batch_bytes
    return Decision(workers, max(1, min(32 * workers, room, machine.read_ahead or room)), 1, "fixed")


def fitting_counts(machine: Machine, counts: tuple[int, ...] = SWEEP) -> list[int]:
    """The counts that the machine permits, with memory for a batch a worker and one more."""
    each = machine.worker_bytes + machine.batch_bytes
    most = min((machine.memory - machine.batch_bytes) // each, machine.read_ahead or max(counts))
    return [count for count in counts if count <= most and (count or machine.inline_allowed)]


def sweep(
    machine: Machine, warm_up: float, seconds: float, counts: tuple[int, ...] = SWEEP, seed: int = 0
) -> dict[int, Result]:
    """Measure each fixed count that fits, from ``warm_up`` on."""
    results = {}
    for count in fitting_counts(machine, counts):
        simulation = Simulation(machine, count, seed)
        simulation.run(warm_up or 1e-9)
        results[count] = simulation.run(seconds)
    return results
