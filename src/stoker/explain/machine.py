"""Faults of the machine: throttling, power saving, kernel time, a swamped disk, small limits, stray GPU contexts."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stoker.common.units import format_bytes
from stoker.explain.finding import Finding
from stoker.explain.words import counted
from stoker.system import cpu, load
from stoker.system.limits import MemoryBudget
from stoker.system.nvml import Gpu

ROOT = "/"
"""Where ``proc``, ``sys`` and ``dev`` are."""

_THROTTLED_SHARE, _ENOUGH_PERIODS = 0.1, 10
_KERNEL_SHARE, _ENOUGH_CPU_SECONDS = 0.3, 0.5
_DEEP_QUEUE, _SLOW_READ_SECONDS = 4, 0.01
_SMALL_SHM, _FEW_DESCRIPTORS, _LOW_MEMORY_SHARE = 1 << 30, 4096, 0.05
_BARE_CONTEXT = 1 << 30


class Pressure(NamedTuple):
    """Totals that mean something as the difference of two readings."""

    throttling: load.Throttling | None
    disks: dict[str, load.Disk]

    @classmethod
    def read(cls) -> Pressure:
        return cls(load.throttling(ROOT), load.disks(ROOT))

    def until_now(self) -> Pressure:
        now, then = load.throttling(ROOT), self.throttling
        if now is not None and then is not None:
            now = load.Throttling(now.quota, now.periods - then.periods, now.throttled - then.throttled)
        disks = [(name, disk, self.disks[name]) for name, disk in load.disks(ROOT).items() if name in self.disks]
        return Pressure(now, {name: load.Disk(*map(operator.sub, new, old)) for name, new, old in disks})


def throttled(counts: load.Throttling | None) -> Iterator[Finding]:
    if counts is not None and counts.periods >= _ENOUGH_PERIODS:
        quota, periods, stopped = counts
        if stopped > _THROTTLED_SHARE * periods:
            yield Finding(
                "cpu-throttled",
                "The cgroup's CPU quota stops the program again and again",
                f"The quota of {quota:g} core{'s' * (quota != 1)} ran out in {stopped} of {periods} periods "
                f"({stopped / periods:.0%}). Each time the trainer stands still too.",
                "Raise the container's CPU limit, or keep workers times threads below it.",
                counts._asdict(),
            )


def power_saving() -> Iterator[Finding]:
    if governor := cpu.power_saving_governor(ROOT):
        yield Finding(
            "power-saving",
            "The CPUs are set to save power",
            f"The CPU governor is {governor!r}, which keeps their clocks low.",
            "Set it to 'performance': sudo cpupower frequency-set -g performance.",
            {"governor": governor},
        )


def kernel_time(user: float, kernel: float, whose: str) -> Iterator[Finding]:
    """The times are in seconds."""
    if user + kernel >= _ENOUGH_CPU_SECONDS and kernel > _KERNEL_SHARE * (user + kernel):
        yield Finding(
            "kernel-time",
            "Much of the CPU time goes to the kernel",
            f"{kernel / (user + kernel):.0%} of {whose} CPU time went to the kernel.",
            "Pack small files into few large ones, avoid a large new array for each sample, and send fewer tensors.",
            {"user_seconds": user, "kernel_seconds": kernel},
        )


def swamped_disk(disks: dict[str, load.Disk], seconds: float) -> Iterator[Finding]:
    """A disk that was busy for most of ``seconds``, with reads waiting behind each other."""
    for name, disk in sorted(disks.items(), key=lambda item: -item[1].read_seconds):
        if disk.reads > 0 and disk.busy_seconds > max(0.5, seconds / 2):
            queue, wait = disk.queued_seconds / disk.busy_seconds, disk.read_seconds / disk.reads
            if queue >= _DEEP_QUEUE and wait >= _SLOW_READ_SECONDS:
                yield Finding(
                    "io-contention",
                    "Reads queue up at the disk",
                    f"Disk {name} had {queue:.0f} requests waiting on average, and a read took {wait * 1e3:.0f} ms.",
                    "Use fewer workers, or pack the data so that it is read in larger pieces.",
                    {"disk": name, "queue": queue, "read_seconds": wait},
                )
                return


def small_shm(space: tuple[int, int] | None) -> Iterator[Finding]:
    if space is not None and space[0] > 0 and space[1] < _SMALL_SHM:
        yield Finding(
            "small-shm",
            "/dev/shm is too small for torch's workers",
            f"It has {format_bytes(space[1])} free of {format_bytes(space[0])}. torch's loader passes its batches "
            "through it, and dies of a bus error when it is full.",
            "Start the container with --shm-size=8g, or use stoker's loader, which does not need it.",
            {"size_bytes": space[0], "free_bytes": space[1]},
        )


def few_descriptors(limit: int) -> Iterator[Finding]:
    if 0 <= limit < _FEW_DESCRIPTORS:
        yield Finding(
            "few-descriptors",
            "The limit on open files is low",
            f"It is {limit}. torch's loader takes one for each tensor that is under way or kept.",
            "Raise it with ulimit -n 65536, or use stoker's loader, which takes two for each worker.",
            {"limit": limit},
        )


def low_memory(budget: MemoryBudget) -> Iterator[Finding]:
    if budget.available < _LOW_MEMORY_SHARE * budget.limit:
        yield Finding(
            "low-memory",
            "Memory is nearly used up",
            f"{format_bytes(budget.available)} of {format_bytes(budget.limit)} is free, so files are not cached "
            "and the kernel may kill a worker.",
            "End other programs, or use fewer workers.",
            {"limit_bytes": budget.limit, "available_bytes": budget.available},
        )


def stray_contexts(gpus: Sequence[Gpu], pid: int | None = None) -> Iterator[Finding]:
    """A small holding on a card that another process works on, by one that holds far more on a card of its own."""
    held = [(gpu.number, holder, holder.used) for gpu in gpus for holder in gpu.holders if holder.used]
    strays = []
    for number, holder, used in held:
        most, home = max((size, at) for at, each, size in held if each.driver_pid == holder.driver_pid)
        owned = any(at == number and size > 2 * used for at, _, size in held)
        if used < _BARE_CONTEXT and most > 2 * used and owned and pid in (None, holder.pid):
            strays.append((holder.pid or holder.driver_pid, used, number, home))
    if strays:
        shown = "; ".join(
            f"pid {who} works on GPU {home} and holds {format_bytes(used)} on GPU {number}"
            for who, used, number, home in strays[:4]
        )
        yield Finding(
            "gpu-context",
            "A process holds a context on a GPU that it does not work on",
            f"{counted(len(strays), 'such context')}: {shown}.",
            "Call torch.cuda.set_device(local_rank) before any other CUDA call, and pass map_location to torch.load.",
            {"pids": [each[0] for each in strays], "bytes": sum(each[1] for each in strays)},
        )
