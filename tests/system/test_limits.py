import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from stoker.system.limits import memory_budget, usable_cores

GB = 2**30
V2_MOUNT = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


@pytest.fixture(autouse=True)
def eight_cpus(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))


def machine(root: Path, cgroup: str, mounts: str, files: dict[str, object]) -> str:
    """A machine with 64 GB, of which 48 are available."""
    tree = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    tree["proc/self/cgroup"] = cgroup
    tree["proc/self/mountinfo"] = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mounts
    tree["proc/meminfo"] = f"MemTotal: {64 * 2**20} kB\nMemFree: 1 kB\nMemAvailable: {48 * 2**20} kB"
    for name, content in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return str(root)


def v1_mount(controllers: str, group: str = "/") -> str:
    return f"31 20 0:27 {group} /sys/fs/cgroup/{controllers} rw - cgroup cgroup rw,{controllers}\n"


@pytest.mark.parametrize(
    ("parent", "own", "cores"),
    [
        ("max 100000", "max 100000", 8),
        ("max 100000", "50000 100000", 0.5),
        ("250000 100000", "400000 100000", 2.5),
        ("max 100000", "3200000 100000", 8),
        ("garbage", "100000 0", 8),
    ],
)
def test_the_tightest_of_affinity_and_v2_quotas_wins(tmp_path: Path, parent: str, own: str, cores: float) -> None:
    root = machine(tmp_path, "0::/pod/job", V2_MOUNT, {"pod/cpu.max": parent, "pod/job/cpu.max": own})
    assert usable_cores(root) == cores


def test_a_v1_quota_is_found_on_a_hybrid_machine(tmp_path: Path) -> None:
    files: dict[str, object] = {
        "cpu,cpuacct/pod/cpu.cfs_quota_us": 150000,
        "cpu,cpuacct/pod/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/pod/job/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/pod/job/cpu.cfs_period_us": 100000,
    }
    mounts = V2_MOUNT + v1_mount("cpuset") + v1_mount("cpu,cpuacct")
    assert usable_cores(machine(tmp_path, "3:cpuset:/\n2:cpu,cpuacct:/pod/job\n0::/", mounts, files)) == 1.5


@pytest.mark.parametrize("group", ["/docker/my job", "/"])
def test_a_container_finds_its_group_at_the_top_of_the_mount(tmp_path: Path, group: str) -> None:
    files: dict[str, object] = {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}
    assert usable_cores(machine(tmp_path, f"2:cpu:{group}", v1_mount("cpu", r"/docker/my\040job"), files)) == 3


def test_without_a_memory_limit_the_machine_decides(tmp_path: Path) -> None:
    root = machine(tmp_path, "0::/job", V2_MOUNT, {"job/memory.max": "max", "job/memory.current": 60 * GB})
    assert memory_budget(root) == (64 * GB, 48 * GB)


def test_v2_counts_shared_memory_as_used_and_file_cache_as_free(tmp_path: Path) -> None:
    stat = f"anon {GB}\nfile {6 * GB}\nshmem {2 * GB}\nactive_file {GB}\ninactive_file {3 * GB}"
    files = {"job/memory.max": 8 * GB, "job/memory.current": 7 * GB, "job/memory.stat": stat}
    assert memory_budget(machine(tmp_path, "0::/job", V2_MOUNT, files)) == (8 * GB, 5 * GB)


def test_v1_counts_the_cache_of_child_groups_as_free(tmp_path: Path) -> None:
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/job/memory.limit_in_bytes": 8 * GB,
        "memory/job/memory.usage_in_bytes": 7 * GB,
        "memory/job/memory.stat": f"inactive_file 0\ntotal_active_file {GB}\ntotal_inactive_file {3 * GB}",
    }
    assert memory_budget(machine(tmp_path, "4:memory:/job", v1_mount("memory"), files)) == (8 * GB, 5 * GB)


def test_a_sibling_that_fills_the_parent_group_leaves_less(tmp_path: Path) -> None:
    files: dict[str, object] = {
        "pod/memory.max": 16 * GB,
        "pod/memory.current": 15 * GB,
        "pod/job/memory.high": 8 * GB,
        "pod/job/memory.current": 2 * GB,
    }
    assert memory_budget(machine(tmp_path, "0::/pod/job", V2_MOUNT, files)) == (8 * GB, GB)


def test_a_group_over_its_limit_has_nothing_available(tmp_path: Path) -> None:
    root = machine(tmp_path, "0::/", V2_MOUNT, {"memory.high": GB, "memory.current": 2 * GB})
    assert memory_budget(root) == (GB, 0)


def test_a_system_without_proc_still_has_limits(tmp_path: Path) -> None:
    assert usable_cores(str(tmp_path)) == 8
    assert memory_budget(str(tmp_path)).limit == psutil.virtual_memory().total


def test_reading_the_limits_imports_nothing_heavy() -> None:
    code = (
        "import sys; from stoker.system.limits import *; budget = memory_budget();"
        "assert usable_cores() > 0 and 0 < budget.available <= budget.limit;"
        "print(sorted({'psutil', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
