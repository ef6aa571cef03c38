"""Pick the best setting of a sweep, and present the results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean, harmonic_mean
from typing import Any

from rich.console import Console
from rich.table import Table

from stoker.cli.tune.loaders import Setting, arguments_to_paste
from stoker.cli.tune.sweep import Sweep
from stoker.cli.tune.trial import Measurement, TrialOptions
from stoker.common.units import format_bytes
from stoker.explain import machine
from stoker.tuning.evidence import FED

# A setting this close to the fastest is as good, and the smallest of those wins.
_TIE = 0.97
_TICK_SECONDS = 0.01
_BAR_WIDTH = 12


@dataclass(frozen=True)
class Row:
    workers: int
    threads: int | None
    batches_per_second: float
    trials: list[float]
    wait_share: float
    memory_bytes: int


@dataclass(frozen=True)
class SweepReport:
    loader: str
    ranks: int
    step_ms: float
    results: list[Row]
    best: Row
    paste: str
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}


def summarise(sweep: Sweep, options: TrialOptions) -> SweepReport:
    rows = [_row(setting, trials) for setting, trials in sweep.results.items()]
    enough = max(row.batches_per_second for row in rows) * _TIE
    good = [row for row in rows if row.batches_per_second >= enough]
    fed = [row for row in good if options.step and row.wait_share < FED]
    best = min(fed or good, key=lambda row: (row.workers * (row.threads or 1), row.threads or 1))
    paste = arguments_to_paste(sweep.kind, Setting(best.workers, best.threads))
    return SweepReport(sweep.kind, options.ranks, options.step * 1000, rows, best, paste, list(_warnings(sweep, best)))


def draw(report: SweepReport, console: Console) -> None:
    fastest = max(row.batches_per_second for row in report.results)
    largest = max(row.memory_bytes for row in report.results)
    block = "#" if console.options.ascii_only else "█"
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in ("workers", "threads", "batches/s", "", "waiting", "memory", "", ""):
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    for row in report.results:
        table.add_row(
            str(row.workers),
            str(row.threads or "-"),
            f"{row.batches_per_second:.1f}",
            block * round(_BAR_WIDTH * row.batches_per_second / fastest),
            f"{row.wait_share:.0%}" if report.step_ms else "-",
            format_bytes(row.memory_bytes),
            block * round(_BAR_WIDTH * row.memory_bytes / max(1, largest)),
            "best" if row is report.best else "",
            style="bold green" if row is report.best else None,
        )
    console.print(table)
    if report.ranks > 1:
        console.print(f"Counts are for each of {report.ranks} ranks, speed the slowest's, memory the sum.")
    for warning in report.warnings:
        console.print(f"Warning: {warning}", style="yellow")
    console.print(f"\nPass this to your loader:\n\n    {report.paste}", soft_wrap=True)


def _row(setting: Setting, trials: Sequence[Measurement]) -> Row:
    rates = [trial.rate for trial in trials]
    waiting, memory = fmean(trial.wait_share for trial in trials), max(trial.memory_bytes for trial in trials)
    return Row(setting.workers, setting.threads, harmonic_mean(rates), rates, waiting, memory)


def _warnings(sweep: Sweep, best: Row) -> Iterator[str]:
    trials = sweep.results[Setting(best.workers, best.threads)]
    user = _TICK_SECONDS * sum(trial.ticks.user for trial in trials)
    kernel = _TICK_SECONDS * sum(trial.ticks.kernel for trial in trials)
    for found in (*machine.power_saving(), *machine.kernel_time(user, kernel, "the machine's")):
        yield f"{found.evidence} {found.cure}"
    if max(best.trials) > 1.25 * min(best.trials):
        yield "the best setting's two trials differ by over 25%. Raise --batches or use a quieter machine."
    if trials[0].streams_per_worker:
        yield "the dataset is iterable: unless it shards itself, each worker repeats the same samples."
    if sweep.out_of_memory:
        yield "more workers were not tried, since they might not fit in memory."
    for setting, error in sweep.failures.items():
        yield f"with {setting}, {error}"
