"""Each case sweeps the fixed counts, then gives "auto" and the best of them turns."""

import math
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from benchmarks.harness import Remote, cores
from benchmarks.tuning.trainer import Barrier, Run

SWEEP = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
WARM_UP = 0.3
NEVER = math.inf


@dataclass(frozen=True)
class Options:
    repeats: int
    seconds: float
    """Of each tuned run. Its last third counts as settled."""
    sweep_seconds: float


@dataclass(frozen=True)
class Case:
    title: str
    dataset: str
    ranks: int = 1
    step: float = 0.0


CASES = {
    "cpu": Case("CPU-bound decode", "Decode"),
    "io": Case("20 ms of I/O a sample", "Remote"),
    "contended": Case("contended I/O", "Contended"),
    "tiny": Case("tiny samples", "Tiny"),
    "heavy": Case("heavy-tailed samples", "HeavyTailed"),
    "regime": Case("I/O, then CPU-bound from halfway", "Warming"),
    "ranks": Case("2 ranks, CPU-bound", "Decode", ranks=2),
    "trainer": Case("slow trainer", "SlowRemote", step=0.1),
}


class Job:
    """The ranks of one case, which always run together."""

    def __init__(self, case: Case, cleanup: ExitStack) -> None:
        factory = "benchmarks.tuning.trainer:Trainer"
        ledger = cleanup.enter_context(tempfile.TemporaryDirectory())
        self._ranks = [
            cleanup.enter_context(Remote(factory, case.dataset, case.step, ledger=ledger)) for _ in range(case.ranks)
        ]

    def run(self, workers: int | str, seconds: float, warm_at: float = NEVER, library: str = "stoker") -> list[Run]:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            arguments = (workers, seconds, warm_at, library, Barrier(folder, len(self._ranks)))
            return list(pool.map(lambda rank: rank.call("run", *arguments), self._ranks))

    def steady(self, workers: int, seconds: float, warm_at: float = NEVER, library: str = "stoker") -> float:
        runs = self.run(workers, WARM_UP + seconds, warm_at, library)
        return sum(run.steady_rate(WARM_UP) for run in runs)

    def sweep(self, seconds: float, warm_at: float = NEVER) -> tuple[dict[int, float], int]:
        """Rates by count, and the best count. The three leaders run again, so that luck alone does not win."""
        self.steady(cores(), 0.1, warm_at)
        rates = {count: self.steady(count, seconds, warm_at) for count in SWEEP}
        leaders = sorted(rates, key=rates.get)[-3:]
        for count in leaders:
            rates[count] = (rates[count] + self.steady(count, seconds, warm_at)) / 2
        return rates, max(leaders, key=rates.get)


def measure(name: str, options: Options) -> dict:
    case = CASES[name]
    with ExitStack() as cleanup:
        method = {"regime": _two_regimes, "trainer": _slow_trainer}.get(name, _one_regime)
        result = method(Job(case, cleanup), options)
        if name == "io":
            torch = Job(case, cleanup)
            rate = partial(torch.steady, seconds=1.0, library="torch")
            result["torch"] = [rate(cores()) for _ in range(options.repeats)]
            tried = {count: rate(count) for count in {SWEEP[-1], result["best"]}}
            best = result["torch_best"] = max(tried, key=tried.get)
            result["torch_at_best"] = [tried[best], *(rate(best) for _ in range(options.repeats - 1))]
    return {"title": case.title, **result}


def _total(runs: list[Run], rate: Callable[[Run], float]) -> float:
    return sum(map(rate, runs))


def _one_regime(job: Job, options: Options) -> dict:
    rates, best = job.sweep(options.sweep_seconds)
    end, turn = options.seconds, 3 * options.sweep_seconds
    turns: dict[int, list[float]] = {}
    settled, whole, chosen = [], [], []
    for _ in range(options.repeats):
        runs = job.run("auto", end)
        # One noisy sweep can miss the best count, so the count that "auto" first chose has its turns too.
        for count in turns or {best, runs[0].workers}:
            turns.setdefault(count, []).append(job.steady(count, turn))
        settled.append(_total(runs, lambda run: run.steady_rate(2 * end / 3)))
        whole.append(_total(runs, lambda run: run.rate(0, end)))
        chosen.append(runs[0].workers)
    best, fixed = max(turns.items(), key=lambda each: statistics.median(each[1]))
    ceiling = statistics.median(fixed)
    return {
        "sweep": rates,
        "best": best,
        "fixed": fixed,
        "auto": settled,
        "chosen": chosen,
        "settled": [each / ceiling for each in settled],
        "whole": [each / ceiling for each in whole],
        "decisions": runs[0].decisions,
    }


def _two_regimes(job: Job, options: Options) -> dict:
    """Each half is held against the best count for that half, which no single fixed count reaches."""
    (_, cold_best), (rates, best) = job.sweep(options.sweep_seconds), job.sweep(options.sweep_seconds, 0)
    end, turn = options.seconds, 2 * options.sweep_seconds
    cold, warm, runs = [], [], []
    for _ in range(options.repeats):
        cold.append(job.steady(cold_best, turn))
        runs += job.run("auto", end, end / 2)
        warm.append(job.steady(best, turn, 0))
    first, second = statistics.median(cold), statistics.median(warm)
    settled = [run.steady_rate(5 * end / 6) for run in runs]
    return {
        "sweep": rates,
        "best": best,
        "best_before": cold_best,
        "fixed": warm,
        "auto": settled,
        "chosen": [run.workers for run in runs],
        "settled": [each / second for each in settled],
        "whole": [(run.rate(0, end / 2) / first + run.rate(end / 2, end) / second) / 2 for run in runs],
        "decisions": runs[-1].decisions,
    }


def _slow_trainer(job: Job, options: Options) -> dict:
    waits = {}
    for count in range(1, 9):  # Five cover the trainer's need. Past that only the cost of next() is left.
        waits[count] = job.run(count, 5 * options.sweep_seconds)[0].wait_share(options.sweep_seconds)
        if waits[count] < 0.01:
            break
    end = options.seconds / 3
    runs = [job.run("auto", end)[0] for _ in range(options.repeats)]
    return {
        "fewest": next((count for count, share in waits.items() if share < 0.01), "over 8"),
        "waits": waits,
        "chosen": [run.workers for run in runs],
        "waited": [run.wait_share(end / 2) for run in runs],
        "decisions": runs[-1].decisions,
    }
