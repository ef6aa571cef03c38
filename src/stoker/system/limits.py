"""How many cores and how much memory this process may use."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from typing import NamedTuple

from stoker.system import cgroups, proc

_MPI_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")


class MemoryBudget(NamedTuple):
    """Bytes, by the tightest of the machine and the process's cgroups."""

    limit: int
    available: int
    """What can still be allocated without swapping. File cache counts as free, shared memory as used."""


def allowed_cpus(pid: int = 0) -> frozenset[int]:
    """The numbers of the CPUs on which a process may run; by default the calling thread."""
    with contextlib.suppress(AttributeError, PermissionError):
        return frozenset(os.sched_getaffinity(pid))
    return frozenset(range(os.cpu_count() or 1))


def allow_cpus(cpus: frozenset[int], pid: int = 0) -> None:
    """Set the affinity of a process's main thread; by default of the calling thread."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setaffinity(pid, cpus)


def usable_cores(root: str = "/") -> float:
    """The cores that affinity and cgroup quotas allow: a quota may give a fraction, even less than 1."""
    return float(min([len(allowed_cpus()), *(cores for cores, _ in cgroups.cpu_quotas(root))]))


def usable_workers() -> int:
    return max(1, round(usable_cores()))


def local_world_size() -> int:
    """How many ranks of this job, this one included, share the cores that this process may use."""
    if ranks := _variable("LOCAL_WORLD_SIZE"):
        return ranks
    ranks = next(filter(None, map(_variable, _MPI_VARIABLES)), 0) or _slurm_tasks()
    if ranks <= 1:  # One task may have started ranks of its own, as Lightning does.
        return _torch_ranks()
    # Slurm and MPI often bind each rank to a part of the job's CPUs. Process 1 has all those of a container.
    job_cpus = _variable("SLURM_CPUS_ON_NODE") or len(allowed_cpus(1))
    return max(1, min(ranks, round(ranks * len(allowed_cpus()) / job_cpus)))


def _variable(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _slurm_tasks() -> int:
    """The tasks that srun started on this node. "2(x3),1" means 2 on each of three nodes, and 1 on the fourth."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return dict(enumerate(by_node)).get(_variable("SLURM_NODEID"), 0)


def _torch_ranks() -> int:
    """Lightning and ``torch.multiprocessing.spawn`` set no local count. Across machines, each GPU has one rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return 1
    world: int = distributed.get_world_size()
    if os.environ.get("MASTER_ADDR", "").startswith(("127.", "localhost", "::1")):
        return world
    return max(1, min(world, int(sys.modules["torch.cuda"].device_count())))


def memory_budget(root: str = "/") -> MemoryBudget:
    """Read the memory limit and what is left of it now. ``root`` holds ``proc`` and ``sys``."""
    total, available = _machine_memory(root)
    limit = total
    for group_limit, used in cgroups.memory_limits(total, root):
        limit = min(limit, group_limit)
        available = min(available, group_limit - used)
    return MemoryBudget(limit, max(0, available))


def _machine_memory(root: str) -> tuple[int, int]:
    kilobytes = proc.read_counters(root, "proc/meminfo")
    if "MemTotal" in kilobytes and "MemAvailable" in kilobytes:
        return kilobytes["MemTotal"] * 1024, kilobytes["MemAvailable"] * 1024
    import psutil  # Slow to import, and needed only where there is no /proc.

    memory = psutil.virtual_memory()
    return memory.total, memory.available
