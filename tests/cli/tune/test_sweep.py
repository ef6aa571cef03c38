from collections.abc import Callable

import pytest

from stoker.cli.tune.loaders import Setting
from stoker.cli.tune.report import summarise
from stoker.cli.tune.sweep import Sweep
from stoker.cli.tune.trial import Measurement, TrialOptions
from stoker.errors import StokerError
from stoker.system import cpu
from stoker.system.cpu import CpuTicks

OPTIONS = TrialOptions("unused:make", batches=50, seconds=5)


def swept(rate: Callable[[Setting], float], *, cores: int = 4, kernel: int = 0, memory: int = 1) -> Sweep:
    sweep = Sweep(cores, None, None)
    sweep.run(lambda setting: Measurement(rate(setting), 0.5, "torch", False, memory, CpuTicks(100, kernel)))
    return sweep


def test_the_climb_goes_on_while_it_pays_and_the_smallest_good_count_wins() -> None:
    sweep = swept(lambda setting: 1 + min(setting.workers, 16) + setting.workers / 100)
    assert max(setting.workers for setting in sweep.results) == 32
    assert summarise(sweep, OPTIONS).paste == "num_workers=16"


def test_a_cache_that_warms_steadily_favours_no_setting() -> None:
    seconds_a_batch = iter(range(200, 0, -1))
    report = summarise(swept(lambda setting: 1 / next(seconds_a_batch)), OPTIONS)
    rates = [row.batches_per_second for row in report.results]
    assert min(rates) == pytest.approx(max(rates))


def test_the_climb_stops_before_memory_runs_out() -> None:
    sweep = swept(lambda setting: 1 + setting.workers, memory=2**60)
    assert max(setting.workers for setting in sweep.results) == 2
    assert any("fit in memory" in warning for warning in summarise(sweep, OPTIONS).warnings)


def test_a_sweep_in_which_every_setting_fails_is_an_error() -> None:
    def measure(setting: Setting) -> Measurement:
        if setting.threads:
            raise StokerError("no threads")
        return Measurement(1, 0, "other")

    with pytest.raises(StokerError, match="no threads"):
        Sweep(2, [1], [2]).run(measure)


def test_power_saving_and_kernel_time_are_warned_of(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(cpu, "power_saving_governor", lambda root: None)
    assert summarise(swept(lambda setting: 1, kernel=10), OPTIONS).warnings == []
    monkeypatch.setattr(cpu, "power_saving_governor", lambda root: "powersave")
    governor, kernel = summarise(swept(lambda setting: 1, kernel=100), OPTIONS).warnings
    assert "'powersave'" in governor
    assert kernel.startswith("50% of the machine's CPU time")
