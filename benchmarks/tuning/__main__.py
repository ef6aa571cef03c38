"""Measure workers="auto" beside a warmed-up sweep of fixed counts."""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks.tuning import present
from benchmarks.tuning.cases import CASES, Options, measure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning", description=__doc__)
    parser.add_argument("--case", nargs="*", choices=list(CASES), default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=30, help="of each tuned run (default: 30)")
    parser.add_argument("--sweep-seconds", type=float, default=0.8, help="timed at each fixed count (default: 0.8)")
    parser.add_argument("--json", type=Path, help="keep results here; those of other cases in it are shown too")
    parser.add_argument("--plot", type=Path, metavar="PNG")
    args = parser.parse_args()
    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    for name in args.case:
        began = time.monotonic()
        result = measure(name, Options(args.repeats, args.seconds, args.sweep_seconds))
        results[name] = json.loads(json.dumps(result))
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    results = {name: results[name] for name in CASES if name in results}
    print(present.tables(results))
    if args.plot:
        present.plot(results, args.plot)


if __name__ == "__main__":
    main()
