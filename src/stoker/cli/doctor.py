"""``stoker doctor``: check the machine and, given a script, watch its first batches on its own loader."""

from __future__ import annotations

import argparse
import math

from stoker.cli import script
from stoker.cli.doctor_machine import survey
from stoker.cli.doctor_report import Checkup
from stoker.cli.doctor_watch import Watcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stoker doctor [options] [SCRIPT [ARGS ...]]"
    parser.add_argument(
        "--batches",
        type=_count,
        default=100,
        metavar="N",
        help="end the script once a loader has given this many batches; 0 lets it finish (default: 100)",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="a script that waits this long for a batch, or does nothing, counts as hung; 0 is never (default: 60)",
    )
    script.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    program = script.program(args)
    if not program:
        script.deliver(args, Checkup(survey()))
        return 0
    watcher = Watcher(program[0], args.batches, args.timeout, lambda checkup: script.deliver(args, checkup))
    return script.run(args, watcher, watcher.checkup)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds, not {text!r}")
    return seconds
