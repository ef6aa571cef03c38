"""Measure what a task costs, locally and on Ray, and what a call of a shared model costs."""

import argparse
import os
import sys
import time
from pathlib import Path

from benchmarks.harness import markdown, write_json
from benchmarks.scaling import calls, tasks

# Those that fork come before those that start Ray.
CASES = {
    "call": calls.round_trips,
    "device": calls.device,
    "task": tasks.local,
    "ray": tasks.on_ray,
    "map": tasks.chunks,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--case", nargs="+", action="extend", choices=CASES, help="default: all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()
    os.environ["RAY_ADDRESS"] = "local"
    rows = []
    for name in (name for name in CASES if name in (args.case or CASES)):
        began = time.monotonic()
        rows += CASES[name](args.repeats)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(markdown(rows))
    if args.json:
        write_json(args.json, rows, {"repeats": args.repeats})
    return 0


if __name__ == "__main__":
    sys.exit(main())
