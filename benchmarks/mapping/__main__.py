"""Measure stoker.map beside datasets.map, with the caches of both off."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.harness import markdown, write_json
from benchmarks.mapping.cases import CASES, Settings


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mapping", description=__doc__)
    parser.add_argument("--case", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--sentences", type=int, default=Settings.sentences)
    parser.add_argument("--copying-repeats", type=int, default=5, help="of datasets' processes on the transformer")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    settings, rows = Settings(args.repeats, args.sentences, args.copying_repeats), []
    for name in args.case:
        began = time.monotonic()
        rows += CASES[name](settings)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if args.json:
        write_json(args.json, rows, vars(settings))
    print(markdown(rows))


if __name__ == "__main__":
    main()
