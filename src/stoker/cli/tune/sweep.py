"""Choose which settings to try, and in which order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stoker.cli.tune.loaders import Kind, Setting
from stoker.cli.tune.trial import Measurement
from stoker.errors import StokerError
from stoker.system.limits import memory_budget

LADDER = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


class Sweep:
    """Runs the settings upwards and then downwards, so that a steady drift favours none of them.

    Attributes:
        results: The measurements of each setting that worked both times.
        failures: The error of each other setting.
        out_of_memory: Whether the climb ended because the next count might not have fitted.
    """

    def __init__(self, cores: float, workers: Sequence[int] | None, threads: Sequence[int] | None) -> None:
        self.results: dict[Setting, list[Measurement]] = {}
        self.failures: dict[Setting, str] = {}
        self.out_of_memory = False
        self.kind: Kind = "other"
        self._cores = max(1, round(cores))
        self._workers = workers
        self._threads = threads

    def run(self, measure: Callable[[Setting], Measurement]) -> None:
        # This trial is not counted: it pays for the cold page cache, and shows what the loader is.
        self.kind = measure(Setting(min(self._workers) if self._workers else 1)).kind
        for workers in self._workers or LADDER:
            if not self._workers and not self._is_worth_trying(workers):
                break
            for setting in self._settings(workers):
                self._try(measure, setting)
        for setting in reversed(list(self.results)):
            self._try(measure, setting)
        if not self.results:
            raise StokerError(next(iter(self.failures.values())))

    def expected_trials(self) -> int:
        """A forecast, since the climb goes on for as long as it pays."""
        reached = max((setting.workers for setting in self.results), default=0)
        top = sum(workers <= max(self._cores, reached) for workers in LADDER)
        return 1 + 2 * sum(len(self._settings(workers)) for workers in self._workers or LADDER[: top + 1])

    def _try(self, measure: Callable[[Setting], Measurement], setting: Setting) -> None:
        try:
            measurement = measure(setting)
        except StokerError as error:
            self.failures[setting] = str(error)
            self.results.pop(setting, None)
        else:
            self.results.setdefault(setting, []).append(measurement)

    def _settings(self, workers: int) -> list[Setting]:
        if workers == 0 and self.kind != "grain":
            return [Setting(0)]
        if self._threads:
            return [Setting(workers, threads) for threads in self._threads]
        if self.kind in ("grain", "other"):
            return [Setting(workers)]
        # Beside one thread each, the number that fills the cores, unless that is absurdly many.
        filling = self._cores // workers
        return [Setting(workers, threads) for threads in ((1, filling) if 2 <= filling <= 8 else (1,))]

    def _is_worth_trying(self, workers: int) -> bool:
        """Climb past the cores, and on until two counts in a row have gained nothing."""
        tried = [count for count in LADDER if count < workers]
        if len(tried) < 3:
            return True
        recent = [trials[0] for setting, trials in self.results.items() if setting.workers in tried[-2:]]
        earlier = [trials[0] for setting, trials in self.results.items() if setting.workers in tried[:-2]]
        if not recent:
            return False
        gaining = max(trial.rate for trial in recent) > 1.05 * max((trial.rate for trial in earlier), default=0)
        fed = min(trial.wait_share for trial in recent) < 0.01
        if not gaining and (fed or tried[-1] >= self._cores):
            return False
        self.out_of_memory = recent[-1].memory_bytes * workers / tried[-1] > memory_budget().available
        return not self.out_of_memory
