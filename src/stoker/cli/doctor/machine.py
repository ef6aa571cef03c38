"""What the machine offers a loader."""

from __future__ import annotations

import contextlib
import importlib.util
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from stoker.common.units import format_bytes
from stoker.explain import machine
from stoker.explain.finding import Finding
from stoker.system import cgroups, cpu, limits, load, nvml

_COMMAND_WIDTH = 100


@dataclass(frozen=True)
class Machine:
    facts: dict[str, Any]
    findings: list[Finding]

    def rows(self) -> Iterator[tuple[str, str]]:
        facts = self.facts
        quota = "no quota" if facts["quota_cores"] is None else f"a quota of {facts['quota_cores']:g}"
        yield "cores", f"{facts['usable_cores']:g} usable: {facts['cpus']} allowed, {quota}"
        yield "memory", _free(facts["memory_available_bytes"], facts["memory_limit_bytes"])
        yield "/dev/shm", "none" if facts["shm_bytes"] is None else _free(facts["shm_free_bytes"], facts["shm_bytes"])
        yield "open files", f"at most {facts['descriptor_limit']:,}" if facts["descriptor_limit"] >= 0 else "no limit"
        yield "CPU governor", facts["governor"] or "none"
        for gpu in facts["gpus"]:
            yield f"GPU {gpu['number']}", f"{gpu['name']}, {_free(gpu['bytes'] - gpu['used_bytes'], gpu['bytes'])}"
            for holder in gpu["holders"]:
                size = "an unknown size" if holder["bytes"] is None else format_bytes(holder["bytes"])
                yield "", f"pid {holder['pid'] or holder['driver_pid']} holds {size}: {holder['command']}"
        if not facts["gpus"]:
            has_extra = importlib.util.find_spec("pynvml") is not None
            yield "GPUs", "none that NVML shows" if has_extra else "not checked: that needs stoker's 'gpu' extra"


def survey() -> Machine:
    root, gpus = machine.ROOT, nvml.gpus()
    memory, shm = limits.memory_budget(root), load.shared_memory_space(root)
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    facts = {
        "cpus": len(limits.allowed_cpus()),
        "quota_cores": min((cores for cores, _ in cgroups.cpu_quotas(root)), default=None),
        "usable_cores": limits.usable_cores(root),
        "memory_limit_bytes": memory.limit,
        "memory_available_bytes": memory.available,
        "shm_bytes": shm and shm[0],
        "shm_free_bytes": shm and shm[1],
        "descriptor_limit": descriptors,
        "governor": cpu.governor(root),
        "gpus": [_describe(gpu) for gpu in gpus],
    }
    findings = [
        *machine.throttled(load.throttling(root)),
        *machine.power_saving(),
        *machine.low_memory(memory),
        *machine.small_shm(shm),
        *machine.few_descriptors(descriptors),
        *machine.stray_contexts(gpus),
    ]
    return Machine(facts, findings)


def _describe(gpu: nvml.Gpu) -> dict[str, Any]:
    holders = [
        {"pid": each.pid, "driver_pid": each.driver_pid, "bytes": each.used, "command": _command(each.pid)}
        for each in gpu.holders
    ]
    return {"number": gpu.number, "name": gpu.name, "bytes": gpu.total, "used_bytes": gpu.used, "holders": holders}


def _command(pid: int | None) -> str:
    """Options are left out: they may hold a password, and a report gets passed around."""
    if pid is not None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            words = process.cmdline() or [process.name()]
            script = next((word for word in words[1:] if word.endswith(".py")), "")
            return f"{words[0]} {script}".strip()[-_COMMAND_WIDTH:]
    return "a process that cannot be seen from here"


def _free(free: int, size: int) -> str:
    return f"{format_bytes(free)} free of {format_bytes(size)}"
