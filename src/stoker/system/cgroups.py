"""Read the CPU quotas and memory limits of this process's cgroup and its ancestors, v1 and v2."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from stoker.system.proc import read_counters, read_text


def cpu_quotas(root: str = "/") -> Iterator[tuple[float, str]]:
    """Yield ``(cores, directory)`` for each cgroup whose quota binds this process."""
    for directory in _directories("cpu", root):
        fields = read_text(directory, "cpu.max").split() or [
            read_text(directory, "cpu.cfs_quota_us"),
            read_text(directory, "cpu.cfs_period_us"),
        ]
        numbers = [_number(field) for field in fields]
        if len(numbers) == 2 and numbers[0] and numbers[1]:
            yield numbers[0] / numbers[1], directory


def memory_limits(below: int, root: str = "/") -> Iterator[tuple[int, int]]:
    """Yield ``(limit, used)`` in bytes for each cgroup whose limit is less than ``below``."""
    for directory in _directories("memory", root):
        # Past memory.high the kernel throttles the group to a crawl, which is as bad as a limit.
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [_number(read_text(directory, name)) for name in names]
        stat = read_counters(directory, "memory.stat")
        limits.append(stat.get("hierarchical_memory_limit"))  # Covers v1 ancestors that a container hides.
        limit = min((limit for limit in limits if limit is not None), default=below)
        if limit < below:
            yield limit, _memory_used(directory, stat)


def _memory_used(directory: str, stat: dict[str, int]) -> int:
    usage = read_text(directory, "memory.current") or read_text(directory, "memory.usage_in_bytes")
    # "file" and "cache" include shared memory, which cannot be dropped. The file LRU lists don't.
    prefix = "total_" if "total_inactive_file" in stat else ""
    cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
    return max(0, (_number(usage) or 0) - cache - stat.get("slab_reclaimable", 0))


def _number(text: str) -> int | None:
    """``None`` for the kernel's spellings of no limit: "max", -1, or no file."""
    return int(text) if text.strip().isdecimal() else None


def _directories(controller: str, root: str) -> Iterator[str]:
    """Yield the group's directory for a controller, then those of its visible ancestors."""
    groups: dict[str, str] = {}
    for line in read_text(root, "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        groups.update(dict.fromkeys(controllers.split(","), path))
    v1 = controller in groups
    for mounted_group, mount_point in _mounts(controller if v1 else None, root):
        parts = _parts_below(groups.get(controller if v1 else "", "/"), mounted_group)
        for depth in range(len(parts), -1, -1):
            yield os.path.join(root, mount_point.lstrip("/"), *parts[:depth])


def _parts_below(group: str, mounted_group: str) -> list[str]:
    """A container mounts its own group as the top, but may still see the host's name for it."""
    parts = os.path.relpath(group or "/", mounted_group).split("/")
    return [] if parts[0] in (".", "..") else parts


def _mounts(v1_controller: str | None, root: str) -> Iterator[tuple[str, str]]:
    """Yield ``(group, mount point)`` for the mounts of one v1 controller, or else for those of v2."""
    for line in read_text(root, "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - cgroup")
        if not filesystem:
            continue
        options = filesystem.split()[-1].split(",")
        if v1_controller in options if v1_controller else filesystem.startswith("2 "):
            fields = mount.split()
            yield _unescape(fields[3]), _unescape(fields[4])


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
