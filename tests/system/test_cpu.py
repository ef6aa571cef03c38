import os
from pathlib import Path

import pytest

from stoker.system.cpu import cpu_ticks, power_saving_governor


@pytest.fixture(autouse=True)
def second_and_third_cpu(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {1, 2})


@pytest.mark.parametrize(
    ("cpu", "governor", "preference", "found"),
    [
        (2, "powersave", "", "powersave"),
        (2, "powersave", "balance_power", "powersave"),
        (2, "powersave", "balance_performance", None),
        (2, "schedutil", "", None),
        (0, "powersave", "", None),
    ],
)
def test_only_a_governor_that_slows_a_usable_cpu_is_named(
    tmp_path: Path, cpu: int, governor: str, preference: str, found: str | None
) -> None:
    directory = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/cpufreq"
    directory.mkdir(parents=True)
    (directory / "scaling_governor").write_text(f"{governor}\n")
    (directory / "energy_performance_preference").write_text(f"{preference}\n")
    assert power_saving_governor(str(tmp_path)) == found


def test_ticks_add_up_over_the_usable_cpus(tmp_path: Path) -> None:
    assert cpu_ticks(str(tmp_path)) == (0, 0)
    (tmp_path / "proc").mkdir()
    lines = [f"{name} 100 10 30 999 999 2 1 0 0 0" for name in ("cpu", "cpu0", "cpu1", "cpu2")]
    (tmp_path / "proc/stat").write_text("\n".join(lines))
    assert cpu_ticks(str(tmp_path)) == (220, 66)
