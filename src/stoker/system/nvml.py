"""NVIDIA GPUs and the processes that hold memory on them. NVML creates no CUDA context, so asking costs no memory."""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib
import itertools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from stoker.system.proc import read_text

PROC = "/proc"
DEVICE_FILES = "/dev/nvidia[0-9]*"

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # The kernel fixes this number.
_T = TypeVar("_T")


class Holder(NamedTuple):
    pid: int | None
    """As this process numbers it. None for a process outside this container, or one that cannot be told."""
    driver_pid: int
    used: int | None
    """Bytes, its context included. None where the driver does not say."""


class Gpu(NamedTuple):
    number: int
    """As ``nvidia-smi`` numbers it."""
    ordinal: int | None
    """The N of ``cuda:N`` in this process, or None if it is hidden. Among unlike cards CUDA puts the fastest first,
    unless ``CUDA_DEVICE_ORDER=PCI_BUS_ID``, so match on ``uuid`` where a framework gives one."""
    uuid: str
    name: str
    total: int
    used: int
    holders: tuple[Holder, ...]


def gpus() -> list[Gpu]:
    """Every GPU that answers. Empty without a driver or the ``gpu`` extra."""
    nvml = _library()
    if nvml is None:
        return []
    count = _ask(nvml.nvmlDeviceGetCount) or 0
    found = [gpu for number in range(count) if (gpu := _ask(_describe, number)) is not None]
    local = _local_pids({holder.driver_pid for gpu in found for holder in gpu.holders})
    order = _visible(found)
    return [
        gpu._replace(
            ordinal=order.index(gpu.number) if gpu.number in order else None,
            holders=tuple(holder._replace(pid=local.get(holder.driver_pid)) for holder in gpu.holders),
        )
        for gpu in found
    ]


def visible_count() -> int:
    """How many GPUs CUDA would find in this process. Without the ``gpu`` extra, the device files tell."""
    nvml = _library()
    count = (_ask(nvml.nvmlDeviceGetCount) if nvml else None) or len(glob.glob(DEVICE_FILES))
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None or not count:
        return count
    named = itertools.takewhile(re.compile(r"\s*(\+?\d|GPU-|MIG-)").match, setting.split(","))
    return min(count, len(list(named)))


def memory_by_pid() -> dict[int, int]:
    """Bytes held on all GPUs together, for each process that can be told. 0 where the driver gives no size."""
    held: dict[int, int] = {}
    for gpu in gpus():
        for holder in gpu.holders:
            if holder.pid is not None:
                held[holder.pid] = held.get(holder.pid, 0) + (holder.used or 0)
    return held


def has_context(pid: int) -> bool:
    """True if the process maps CUDA's memory driver, as a context does and NVML does not."""
    return "/dev/nvidia-uvm" in read_text(PROC, f"{pid}/maps")


@functools.cache
def _library() -> Any:
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    return nvml


def _ask(function: Callable[..., _T], *arguments: Any) -> _T | None:
    try:
        return function(*arguments)
    except (_library().NVMLError, getattr(_library(), "NVMLLibraryMismatchError", LookupError)):
        return None


def _describe(number: int) -> Gpu:
    nvml = _library()
    handle = nvml.nvmlDeviceGetHandleByIndex(number)
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    used = {each.pid: each.usedGpuMemory for kind in ("Graphics", "Compute") for each in _processes(kind, handle)}
    return Gpu(
        number=number,
        ordinal=None,
        uuid=os.fsdecode(nvml.nvmlDeviceGetUUID(handle)),
        name=os.fsdecode(nvml.nvmlDeviceGetName(handle)),
        total=memory.total if memory else 0,
        used=memory.used if memory else 0,
        holders=tuple(Holder(None, pid, size) for pid, size in used.items()),
    )


def _processes(kind: str, handle: Any) -> Any:
    """An older driver lacks the newest form of the call."""
    for version in ("", "_v2"):
        query = getattr(_library(), f"nvmlDeviceGet{kind}RunningProcesses{version}", None)
        if query is not None and (found := _ask(query, handle)) is not None:
            return found
    return []


def _visible(found: list[Gpu]) -> list[int]:
    """CUDA's rules: the list ends at the first entry that names no GPU, and a repeat empties it."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return [gpu.number for gpu in found]
    order: list[int] = []
    for entry in setting.split(","):
        named = _named(entry.strip(), found)
        if len(named) != 1:
            break
        if named[0] in order:
            return order if entry.strip().startswith("MIG-") else []
        order += named
    return order


def _named(entry: str, found: list[Gpu]) -> list[int]:
    if entry.startswith("MIG-"):
        entry = _ask(_parent_of_slice, entry) or ""
    if entry.startswith("GPU-"):
        return [gpu.number for gpu in found if gpu.uuid.startswith(entry)]
    digits = re.match(r"\+?\d+", entry)
    return [gpu.number for gpu in found if digits and gpu.number == int(digits[0])]


def _parent_of_slice(uuid: str) -> str:
    nvml = _library()
    parent = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvml.nvmlDeviceGetHandleByUUID(uuid))
    return os.fsdecode(nvml.nvmlDeviceGetUUID(parent))


def _local_pids(reported: set[int]) -> dict[int, int]:
    """In a container some drivers report its own pids and others the host's, which may equal a bystander's."""
    if not reported or not _in_container():
        return {pid: pid for pid in reported}
    users = {int(name) for name in os.listdir(PROC) if name.isdecimal() and has_context(int(name))}
    local = {outer: pid for pid in users if (outer := _outer_pid(pid)) in reported}
    strangers, unmatched = reported - set(local), users - set(local.values())
    if len(strangers) == len(unmatched) == 1:
        local[strangers.pop()] = unmatched.pop()
    return local


def _in_container() -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(f"{PROC}/self/ns/pid") != _FIRST_PID_NAMESPACE
    return False


def _outer_pid(pid: int) -> int:
    """Kernels before 4.14 show the host's pid here, and later ones the container's."""
    shown = re.search(r"\((\d+), #threads", read_text(PROC, f"{pid}/sched"))
    return int(shown[1]) if shown else pid
