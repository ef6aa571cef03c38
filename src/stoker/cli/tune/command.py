"""Read the flags, run the sweep, and print its results."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import sys

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from stoker.cli import numbers
from stoker.cli.tune.loaders import Setting, find_factory
from stoker.cli.tune.report import draw, summarise
from stoker.cli.tune.sweep import Sweep
from stoker.cli.tune.trial import Measurement, TrialOptions, run_trial
from stoker.system.limits import usable_cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="MODULE:FUNCTION",
        help="pkg.module:make_loader or file.py:make_loader; it takes a worker count or nothing",
    )
    add(
        "--workers",
        type=numbers.wholes(0),
        metavar="0,2,4",
        help="counts to try (default: climb until it stops paying)",
    )
    add(
        "--threads",
        type=numbers.wholes(1),
        metavar="1,2",
        help="threads per worker to try (default: what fits the cores); for Grain, its read threads",
    )
    add("--batches", type=numbers.whole(1), default=100, help="batches to time for each setting (default: 100)")
    add(
        "--seconds",
        type=numbers.duration,
        default=10.0,
        help="time a setting for about this long at most (default: 10)",
    )
    add("--step-ms", type=numbers.duration, default=0.0, help="the trainer's step: sleep this long after each batch")
    add("--ranks", type=numbers.whole(1), default=1, help="copies of the loader that run at once (default: 1)")
    add(
        "--timeout",
        type=numbers.duration,
        default=120.0,
        help="seconds without a batch that fail a trial (default: 120)",
    )
    add("--spawn", action="store_true", help="start each trial afresh, for a module that starts CUDA or JAX")
    add("--json", action="store_true", help="print the results as JSON")


def run(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # What the user's module prints must not spoil the JSON.
        find_factory(args.target)
    # Each setting runs twice, once on the way up and once on the way down.
    batches, seconds = math.ceil(args.batches / 2), args.seconds / 2
    options = TrialOptions(args.target, batches, seconds, args.step_ms / 1000, args.ranks, args.timeout, args.spawn)
    try:
        sweep = _sweep(options, args.workers, args.threads)
    except KeyboardInterrupt:
        return 130
    report = summarise(sweep, options)
    if args.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        draw(report, Console(highlight=False, markup=False))
    return 0


def _sweep(options: TrialOptions, workers: list[int] | None, threads: list[int] | None) -> Sweep:
    console = Console(stderr=True)
    columns = ("{task.description:26}", BarColumn(), MofNCompleteColumn())
    # Trials are forked, so the bar gets neither a thread nor the standard streams.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    ) as progress:
        bar = progress.add_task("")

        def measure(setting: Setting) -> Measurement:
            progress.update(bar, description=str(setting), total=sweep.expected_trials(), refresh=True)
            try:
                return run_trial(options, setting)
            finally:
                progress.advance(bar)

        sweep = Sweep(usable_cores() / options.ranks, workers, threads)
        sweep.run(measure)
    return sweep
