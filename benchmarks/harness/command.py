"""The command line of a benchmark whose cases each give rows of one table."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks.harness.report import Row, markdown, write_json

CANNOT_RUN = 3
"""The exit status of a benchmark whose peers are not installed."""

Cases = Mapping[str, Callable[[argparse.Namespace], Sequence[Row]]]


def add_case_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    shared = {"nargs": "+", "action": "extend", "choices": list(names), "metavar": "NAME", "default": []}
    parser.add_argument("--case", help="any of %(choices)s (default: all)", **shared)
    parser.add_argument("--skip", help="cases to leave out", **shared)


def chosen_cases(args: argparse.Namespace, cases: Iterable[str], group: Callable[[str], str] = str) -> list[str]:
    """In the order of ``cases``. ``--case`` may also name a case's group."""
    return [name for name in cases if name not in args.skip and (not args.case or {name, group(name)} & {*args.case})]


def parser_for(name: str, text: str, cases: Cases, repeats: int = 5, seconds: float = 0) -> argparse.ArgumentParser:
    """Without ``seconds``, a turn is as long as its work."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=text)
    add_case_options(parser, cases)
    parser.add_argument("--repeats", type=int, default=repeats, help="turns for each contender (default: %(default)s)")
    if seconds:
        parser.add_argument("--seconds", type=float, default=seconds, help="a turn's length (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample and sweep")
    return parser


def run_cases(parser: argparse.ArgumentParser, cases: Cases) -> None:
    """Run the chosen cases in the order of ``cases``, and print their table."""
    args, rows = parser.parse_args(), []
    if args.repeats < 1 or getattr(args, "seconds", 1) <= 0:
        parser.error("--repeats and --seconds must be positive")
    for name in chosen_cases(args, cases):
        began = time.monotonic()
        rows += cases[name](args)
        print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(markdown(rows))
    if args.json:
        write_json(args.json, rows, {name: value for name, value in vars(args).items() if name != "json"})
