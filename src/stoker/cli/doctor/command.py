"""Read the flags, and check the machine or run the script under a ``Watcher``."""

from __future__ import annotations

import argparse
import functools

from stoker.cli import numbers, script
from stoker.cli.doctor.machine import survey
from stoker.cli.doctor.report import Checkup
from stoker.cli.doctor.watch import Watcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stoker doctor [options] [SCRIPT [ARGS ...]]"
    parser.epilog = (
        "Without a script, it checks the machine alone. A script runs on its own loaders, and up to 16 of them get a "
        "report. Once it has had its batches it is ended at once, with status 0: no finally block or exit handler "
        "runs, so it saves no half-trained model. A script that hangs is ended with status 124, or 137 if it hangs in "
        "C code that keeps the GIL, and the stacks of its processes are shown. Otherwise the status is the script's."
    )
    parser.add_argument(
        "--batches",
        type=numbers.whole(0),
        default=100,
        metavar="N",
        help="end the script once a loader has given this many batches; 0 lets it finish (default: %(default)g)",
    )
    parser.add_argument(
        "--timeout",
        type=numbers.duration,
        default=60.0,
        metavar="SECONDS",
        help="a script that waits this long for a batch, or uses no CPU, counts as hung; 0 is never "
        "(default: %(default)g)",
    )
    script.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    program = script.program(args)
    if not program:
        return script.deliver(args, Checkup(survey()))
    watcher = Watcher(program[0], args.batches, args.timeout, functools.partial(script.deliver, args))
    return script.run(args, watcher, watcher.checkup)
