"""The loader's processes: their memory, GPU memory and CPU time, remembered after they have gone."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stoker.common.units import format_bytes
from stoker.engine.gauge import Gauge, Gauged
from stoker.explain.finding import Finding
from stoker.explain.subject import Workers
from stoker.explain.words import counted
from stoker.system import load, nvml, proc

_TIME_SHARE = 0.001
_TRAINER_TIME_SHARE = 0.01
_READ_AT_AN_END = 32


@dataclass(frozen=True)
class Process:
    name: str
    pid: int
    private_bytes: int
    """The memory that it alone has written."""
    shared_bytes: int
    """The rest of what is resident: pages shared with other processes, mapped files and batches."""
    gpu_bytes: int | None
    """None if it holds no context, or NVML does not tell."""
    estimated: bool
    """Whether the private bytes are estimated from another worker's, or from an earlier reading."""


@dataclass
class _Record:
    pid: int
    usage: load.Usage
    private: int = 0
    grown: int = 0
    estimated: bool = True


@dataclass(frozen=True)
class _TrainerReading:
    pid: int = 0
    inherited: int = 0
    """The anonymous bytes that were not private."""
    good_until: float = 0.0


_latest_trainer = _TrainerReading()


class ProcessMonitor:
    def __init__(self, gauge: Gauge[Any]) -> None:
        self.gauge = gauge
        self.busy_threads = 0
        """How many threads of a worker do real work; 0 if that is not known."""
        self.helper_threads = 0
        """How many of a worker's threads only pass its batches on, taking turns with it."""
        self.may_estimate_trainer = False
        """For a report that nobody has asked for yet. An exact reading walks all of the trainer's page tables."""
        self._records: dict[int, _Record] = {}
        self._on_gpu: dict[int, int] = {}
        self._turn = 0
        self._next_slow_reading = self._next_end = 0.0

    def look(self, workers: Workers, *, ending: bool) -> None:
        """Read one worker, or as an epoch ends all of them, within a thousandth of the consumer's time."""
        working, began = [each for each in workers.processes if each.pid and each.completed], time.monotonic()
        self._records = {index: record for index, record in self._records.items() if index < workers.size}
        if not working or (ending and began < self._next_end):
            return
        self._turn += 1
        chosen = working[self._turn % len(working)]
        if ending and not self.gauge.readings:
            self.gauge.look(working, closely=True)
        for worker in working[:_READ_AT_AN_END] if ending else [chosen]:
            self._read(worker)
        if ending:
            self._next_end = began + (time.monotonic() - began) / _TIME_SHARE
        if began >= self._next_slow_reading or (ending and not self.busy_threads):
            self._read_threads_and_gpus(chosen.pid)

    def _read_threads_and_gpus(self, pid: int) -> None:
        began = time.thread_time()
        self._count_threads(pid)
        if load.has_gpu_open(pid):
            self.note_gpus(nvml.memory_by_pid())
        self._next_slow_reading = time.monotonic() + (time.thread_time() - began) / _TIME_SHARE

    def _count_threads(self, pid: int) -> None:
        if busy := load.busy_threads(pid):
            self.busy_threads = busy if busy > 1 + self.helper_threads else 1

    def _read(self, worker: Gauged) -> None:
        if (usage := load.usage(worker.pid)).resident:
            self._records[worker.index] = _Record(worker.pid, usage, *self.gauge.estimate(worker))

    def read_exactly(self, workers: Workers) -> None:
        """Read every worker's private memory. That is slow, so only a report does it."""
        for worker in [each for each in workers.processes if each.pid]:
            self._read(worker)
            if (record := self._records.get(worker.index)) and (private := proc.private_memory(worker.pid)):
                record.private, record.estimated = private, False
            if worker.index == 0:
                self._count_threads(worker.pid)

    def note_gpus(self, held: dict[int, int]) -> None:
        ours = {os.getpid(), *(record.pid for record in list(self._records.values()))}
        self._on_gpu = {pid: size for pid, size in {**self._on_gpu, **held}.items() if pid in ours}

    def workers(self) -> list[Process]:
        return [
            self._process(f"worker {index}", each.pid, each.usage.resident, each.private, estimated=each.estimated)
            for index, each in sorted(self._records.items())
        ]

    def trainer(self) -> Process:
        global _latest_trainer
        pid, latest = os.getpid(), _latest_trainer
        resident, anonymous = load.usage(pid).resident, proc.anonymous_memory(pid)
        if self.may_estimate_trainer and latest.pid == pid and time.monotonic() < latest.good_until:
            return self._process("trainer", pid, resident, max(0, anonymous - latest.inherited), estimated=True)
        began, private = time.monotonic(), proc.private_memory(pid)
        good_until = began + (time.monotonic() - began) / _TRAINER_TIME_SHARE
        _latest_trainer = _TrainerReading(pid, anonymous - private, good_until)
        return self._process("trainer", pid, resident, private, estimated=False)

    def _process(self, name: str, pid: int, resident: int, private: int, *, estimated: bool) -> Process:
        return Process(name, pid, private, max(0, resident - private), self._on_gpu.get(pid), estimated)

    @property
    def grown(self) -> int:
        return max((record.grown for record in list(self._records.values())), default=0)

    @property
    def cpu_seconds(self) -> tuple[float, float]:
        """The workers' time in user code and in the kernel."""
        usages = [record.usage for record in list(self._records.values())]
        return sum(each.user for each in usages), sum(each.kernel for each in usages)


def workers_on_gpu(workers: list[Process]) -> Iterator[Finding]:
    if holders := [each for each in workers if each.gpu_bytes is not None]:
        total = sum(each.gpu_bytes or 0 for each in holders)
        yield Finding(
            "gpu-context",
            "Workers hold a GPU context",
            f"{format_bytes(total)} of GPU memory is held by {counted(len(holders), 'worker')}, such as "
            f"{holders[0].name} (pid {holders[0].pid}).",
            "Keep CUDA and JAX calls out of the dataset and what it imports. stoker's workers see no GPU by default.",
            {"pids": [each.pid for each in holders], "bytes": total},
        )
