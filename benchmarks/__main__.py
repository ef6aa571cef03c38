"""Rerun the benchmarks that need no GPU, and rewrite their figures in docs/performance.md as each one ends."""

import argparse
import shlex
import signal
import subprocess
import sys
import time

from benchmarks import headlines
from benchmarks.harness import CANNOT_RUN, machine
from benchmarks.page import PAGE, ROOT, blocks, record


def chosen() -> dict[int, str]:
    """The commands to run, by their blocks' numbers on the page."""
    commands = [command for command in blocks() if not command.startswith("gpu")]
    names = sorted({command.split()[0] for command in commands})
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--headlines", action="store_true", help="only the chart's cases, in under ten minutes")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--case", help="only the tables whose mark names this case")
    parser.add_argument("--start", type=int, default=1, metavar="N", help="begin at this table, after an interrupt")
    args = parser.parse_args()
    return {
        number: command
        for number, command in enumerate(commands, 1)
        if number >= args.start
        and command.split()[0] in args.only
        and args.case in (None, *command.partition("--skip")[0].split())
        and (command in headlines.COMMANDS or not args.headlines)
    }


def run(command: str) -> int:
    arguments = [sys.executable, "-m", *shlex.split(f"benchmarks.{command}")]
    done = subprocess.run(arguments, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    if not done.returncode:
        record(PAGE, command, done.stdout, machine())
    else:
        print(done.stdout, end="", file=sys.stderr)  # The cases that did finish.
    return done.returncode


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the running benchmark would be left behind.
    statuses, interrupted = {}, False
    for number, command in chosen().items():
        began = time.monotonic()
        try:
            statuses[command] = run(command)
        except KeyboardInterrupt:
            interrupted = True
            print(f"Interrupted. The tables before this one are saved; go on with --start {number}.", file=sys.stderr)
            break
        print(f"Table {number}, benchmarks.{command}, took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if statuses.keys() & headlines.COMMANDS:
        headlines.draw(headlines.results())
        print(headlines.table([each for each in headlines.results() if statuses.get(each.headline.command) == 0]))
    for command, status in statuses.items():
        if status:
            outcome = "was skipped, since its peers are not installed" if status == CANNOT_RUN else "failed"
            print(f"benchmarks.{command} {outcome}. The page and the chart keep its old figures.", file=sys.stderr)
    return 1 if interrupted or set(statuses.values()) - {0, CANNOT_RUN} else 0


if __name__ == "__main__":
    sys.exit(main())
