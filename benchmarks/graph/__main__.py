"""Measure stoker's graph loaders against their targets, beside the best settings of DGL and PyG."""

import argparse
import itertools
import os
import shutil
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.graph.cases import LINKS_AND_TYPES, SPEEDS, Bench
from benchmarks.harness import CANNOT_RUN, Row, add_case_options, chosen_cases, write_json

CHECKS = ("equality", "plan", "limit", "growth")
GROUPS = ("directed", "bidirected", "links-and-types", "checks")


def group_of(workload: str) -> str:
    return workload.split("-")[0] if "directed" in workload else "links-and-types"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.graph", description=__doc__)
    names = [*GROUPS, *(each.name for each in SPEEDS + LINKS_AND_TYPES), *CHECKS]
    add_case_options(parser, names)
    for peer in ("dgl", "pyg"):
        variable = f"STOKER_{peer.upper()}_PYTHON"
        text = f"the Python that has this peer (default: ${variable})"
        parser.add_argument(f"--{peer}-python", default=os.environ.get(variable), metavar="PATH", help=text)
    parser.add_argument("--repeats", type=int, default=5, help="turns for each contender (default: 5)")
    parser.add_argument("--seconds", type=float, default=0.3, help="a turn's length (default: 0.3)")
    parser.add_argument("--small", action="store_true", help="shrink the graph, to check that the cases run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample and sweep")
    args = parser.parse_args()
    args.pythons = {"DGL": args.dgl_python, "PyG": args.pyg_python}
    if not all(python and shutil.which(python) for python in args.pythons.values()):
        parser.exit(CANNOT_RUN, "Set STOKER_DGL_PYTHON and STOKER_PYG_PYTHON, as docs/performance.md shows.\n")
    if args.repeats < 1 or args.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    return args


def speed_table(rows: list[Row]) -> list[str]:
    """A ratio is to the faster peer, but for a drop-in's homogeneous nodes to its own."""
    lines = ["| batches/s | DGL | PyG | `stoker.graph` | `stoker.dgl` | `stoker.pyg` |", "|---" * 6 + "|"]
    for case, group in itertools.groupby(rows, lambda row: row.case):
        own, cells = list(group), []
        for row in own:
            (ours,) = row.stoker
            missed = "" if row.met(ours) else f", **under {row.target.at_least:g}x**"
            cells.append(f"{ours} ({row.ratio(ours):.1f}x{missed})")
        lines.append(f"| {' | '.join([case, *map(str, own[0].peers), *cells])} |")
    return [*lines, ""]


def check_table(checks: list[tuple[str, str, str, bool]]) -> list[str]:
    rows = [f"| {name} | {found} | {target} | {'yes' if met else '**no**'} |" for name, found, target, met in checks]
    return ["| check | measured | target | met |", "|---|---|---|---|", *rows, ""]


def main() -> None:
    args, rows, checks = parse(), [], []
    workloads, began = {each.name: each for each in SPEEDS + LINKS_AND_TYPES}, time.monotonic()
    with ExitStack() as cleanup:
        bench = Bench(cleanup, args.pythons, args.seconds, args.repeats, 0.02 if args.small else 1.0)
        for name in chosen_cases(args, workloads, group_of):
            rows += bench.speed(workloads[name])
            print(f"{time.monotonic() - began:.0f} s: {speed_table(rows)[-2]}", file=sys.stderr)
        for name in chosen_cases(args, CHECKS, lambda _: "checks"):
            checks += getattr(bench, name)()
            print(f"{time.monotonic() - began:.0f} s: {checks}", file=sys.stderr)
    lines = (speed_table(rows) if rows else []) + (check_table(checks) if checks else [])
    if bench.versions:
        lines.append(f"Peers: {', '.join(sorted(bench.versions.values()))}.")
    if args.small:
        lines.append("The graph was shrunk, so these figures say nothing about the targets.")
    print("\n".join(lines))
    if args.json:
        settings = {"repeats": args.repeats, "seconds": args.seconds, "small": args.small, "peers": bench.versions}
        write_json(args.json, rows, {**settings, "checks": checks})


if __name__ == "__main__":
    main()
