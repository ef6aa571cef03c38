"""States of the machine's CPUs that make any loader slow: power saving, and time spent in the kernel."""

from __future__ import annotations

from typing import NamedTuple

from stoker.system.limits import allowed_cpus
from stoker.system.proc import read_text


class CpuTicks(NamedTuple):
    user: int
    kernel: int


def power_saving_governor(root: str = "/") -> str | None:
    """The frequency governor of a usable CPU, if it is set to keep the clock low."""
    for cpu in sorted(allowed_cpus()):
        directory = f"sys/devices/system/cpu/cpu{cpu}/cpufreq"
        governor = read_text(root, directory, "scaling_governor").strip()
        # Under intel_pstate and amd-pstate, "powersave" scales with load, as this preference directs.
        preference = read_text(root, directory, "energy_performance_preference").strip()
        if governor in ("powersave", "conservative") and not preference.endswith("performance"):
            return governor
    return None


def governor(root: str = "/") -> str | None:
    """That of the first usable CPU, where the kernel scales the clock."""
    return read_text(root, f"sys/devices/system/cpu/cpu{min(allowed_cpus())}/cpufreq/scaling_governor").strip() or None


def cpu_ticks(root: str = "/") -> CpuTicks:
    """The time that the usable CPUs have been busy since boot; zeros where the system does not tell."""
    names = {f"cpu{cpu}" for cpu in allowed_cpus()}
    user = kernel = 0
    for line in read_text(root, "proc/stat").splitlines():
        fields = line.split()
        if len(fields) >= 8 and fields[0] in names:
            normal, nice, system, _idle, _iowait, irq, softirq = map(int, fields[1:8])
            user, kernel = user + normal + nice, kernel + system + irq + softirq
    return CpuTicks(user, kernel)
