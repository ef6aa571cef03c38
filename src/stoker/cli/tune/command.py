"""Read the flags, run the sweep, and print its results."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress

from stoker.cli import numbers, script
from stoker.cli.tune.catch import Script
from stoker.cli.tune.loaders import Setting, find_factory, keep_off_the_gpu
from stoker.cli.tune.report import draw, summarise
from stoker.cli.tune.sweep import Sweep
from stoker.cli.tune.trial import Measurement, TrialOptions, run_trial
from stoker.system.limits import usable_cores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stoker tune [options] (SCRIPT [ARGS ...] | MODULE:FUNCTION)"
    parser.epilog = (
        "The script runs until it begins to iterate over its loader, and ends there. Its training step never runs, so "
        "give the step's length with --step-ms. Each setting is timed twice, so that a warming file cache favours none."
    )
    parser.set_defaults(parser=parser)
    add = parser.add_argument
    add(
        "target",
        metavar="SCRIPT",
        help="a Python script; or a function that returns a loader, as pkg.module:make_loader or file.py:make_loader, "
        "which takes a worker count or nothing",
    )
    add("rest", nargs=argparse.REMAINDER, metavar="ARGS", help="the script's own arguments; stoker's options go first")
    add(
        "--loader",
        type=numbers.whole(1),
        default=1,
        metavar="N",
        help="tune the Nth loader that the script iterates over, as when it validates first (default: %(default)g)",
    )
    add(
        "--workers",
        type=numbers.wholes(0),
        metavar="0,2,4",
        help="the worker counts to try (default: more and more, until that gains nothing)",
    )
    add(
        "--threads",
        type=numbers.wholes(1),
        metavar="1,2",
        help="the threads per worker to try; for Grain, its read threads (default: one, and as many as fill the cores)",
    )
    add(
        "--batches",
        type=numbers.whole(1),
        default=100,
        metavar="N",
        help="batches timed per setting (default: %(default)g)",
    )
    add(
        "--seconds",
        type=numbers.duration,
        default=10.0,
        help="time a setting for at most about this long (default: %(default)g)",
    )
    add(
        "--step-ms",
        type=numbers.duration,
        default=0.0,
        metavar="MS",
        help="sleep this many milliseconds after each batch, in place of the training step (default: %(default)g)",
    )
    add(
        "--ranks",
        type=numbers.whole(1),
        default=1,
        metavar="N",
        help="run this many copies of the loader at once, as the ranks on one machine would (default: %(default)g)",
    )
    add(
        "--timeout",
        type=numbers.duration,
        default=120.0,
        metavar="SECONDS",
        help="give up a setting after this long without a batch; 0 is never (default: %(default)g)",
    )
    add(
        "--spawn",
        action="store_true",
        help="run the script or import the module afresh for each trial, in place of a fork; "
        "needed if loading uses CUDA or JAX, and to include pinning and device copies",
    )
    add("--json", action="store_true", help="print the results as JSON")
    # Our flags may be abbreviated, so a script's flag that begins several of them would be refused as ambiguous.
    add("--s", "--t", choices=(), help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if os.path.isfile(args.target):
        program = Script([args.target, *args.rest], args.loader)
        return _tune(args, program) if args.spawn else _tune_in_the_script(args, program)
    if ":" in args.target:  # A function has no arguments of its own, so what follows it is ours.
        rest = args.rest
        if args.parser.parse_args([*rest, args.target], args).rest:
            args.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    with contextlib.redirect_stdout(sys.stderr):  # What the user's module prints must not spoil the JSON.
        find_factory(args.target)
    return _tune(args, args.target)


def _tune_in_the_script(args: argparse.Namespace, program: Script) -> int:
    """The script runs once, and each trial is a fork of it."""
    results = os.dup(1)
    os.dup2(2, 1)  # What the script prints must not spoil the JSON.

    def use(loader: Any) -> int:
        for output in (sys.stdout, sys.__stdout__):
            with contextlib.suppress(Exception):
                output.flush()  # type: ignore[union-attr]
        sys.stdout = os.fdopen(results, "w", encoding=getattr(sys.__stdout__, "encoding", None), errors="replace")
        if keep_off_the_gpu(loader):
            print("Pinning and device copies are left out of the trials. --spawn includes them.", file=sys.stderr)
        return _tune(args, lambda: loader)

    error = program.run(use)
    return 130 if isinstance(error, KeyboardInterrupt) else script.announce(error)


def _tune(args: argparse.Namespace, target: str | Script | Callable[[], Any]) -> int:
    # Each setting runs twice, once on the way up and once on the way down.
    batches, seconds = math.ceil(args.batches / 2), args.seconds / 2
    options = TrialOptions(target, batches, seconds, args.step_ms / 1000, args.ranks, args.timeout, args.spawn)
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
