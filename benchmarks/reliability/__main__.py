"""Measure what faults cost stoker, and what torch and Grain do under the same ones."""

import argparse
import subprocess
import sys
import time

from benchmarks.reliability import costs, faults

CASES = {"chaos": costs.chaos, "death": costs.death, "resume": costs.resume, "heal": costs.heal, "faults": faults.table}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reliability", description=__doc__)
    parser.add_argument("--case", nargs="+", action="extend", choices=CASES, help="default: all")
    parser.add_argument("--small", action="store_true", help="shrink the runs, to check that the cases work")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        print(CASES[args.case[0]](args.small), end="\n\n")
        return 0
    failed = []
    for name in args.case or CASES:
        # In a new interpreter, so that no case forks what another imported.
        began, command = time.monotonic(), [sys.executable, "-m", __package__, "--here", "--case", name]
        if subprocess.run(command + ["--small"] * args.small).returncode:
            failed.append(name)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if args.small:
        print("\nThe runs were shrunk, so these figures say nothing about the targets.")
    if failed:
        print(f"\nFailed, and missing above: {', '.join(failed)}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
