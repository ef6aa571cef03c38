"""Measure stoker's loader against its targets, beside the best settings of its peers."""

import argparse
import sys
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.harness import ContenderFailed, add_case_options, chosen_cases, markdown, write_json
from benchmarks.loaders.cases import CASES, LIBRARIES, Options


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loaders", description=__doc__)
    add_case_options(parser, [*CASES, "memory"])
    parser.add_argument("--repeats", type=int, default=5, help="turns for each contender (default: 5)")
    parser.add_argument("--seconds", type=float, default=0.4, help="a turn's base length (default: 0.4)")
    parser.add_argument("--only", default=",".join(LIBRARIES), help="contenders (default: %(default)s)")
    parser.add_argument("--small", action="store_true", help="shrink the data, to check that the cases run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample and sweep")
    args = parser.parse_args()
    if not set(args.only.split(",")) <= set(LIBRARIES):
        parser.error(f"--only takes names from {','.join(LIBRARIES)}; got {args.only!r}")
    if args.repeats < 1 or args.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    return args


def main() -> int:
    args = parse()
    options = Options(args.repeats, args.seconds, tuple(args.only.split(",")), args.small)
    names = chosen_cases(args, CASES, group=lambda name: name.split("-")[0])
    rows, failed = [], []
    for name in names:
        began = time.monotonic()
        try:
            rows.append(CASES[name](options))
        except ContenderFailed as error:
            failed.append(name)
            print(f"{name} failed: {error}", file=sys.stderr)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(markdown(rows))
    if options.small:
        print("\nThe data was shrunk, so these figures say nothing about the targets.")
    if failed:
        print(f"\nFailed, and missing from the table: {', '.join(failed)}.")
    if args.json:
        write_json(args.json, rows, {**asdict(options), "failed": failed})
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
