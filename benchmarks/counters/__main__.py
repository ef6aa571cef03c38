"""Measure what the always-on counters cost on the LMDB workload."""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import Figure, Remote, Row, Target, cores, interleave, markdown, write_json
from benchmarks.loaders.workloads import Workload

LOOP = "benchmarks.counters.consumer:Loop"


def throughput(workload: Workload, seconds: float, repeats: int) -> Row:
    with ExitStack() as cleanup:
        loops = {mode: cleanup.enter_context(Remote(LOOP, mode, workload)) for mode in ("off", "on")}
        samples = interleave({mode: partial(loop.call, "measure", seconds) for mode, loop in loops.items()}, repeats)
    off, on = (Figure(name, f"{cores()} workers", samples[mode]) for name, mode in (("off", "off"), ("stoker", "on")))
    return Row("Throughput", "batches/s", Target("off", at_least=0.99), [off], [on])


def cpu(workload: Workload, seconds: float, repeats: int) -> Row:
    with Remote(LOOP, "timed", workload) as loop:
        shares = [100 * loop.call("share", seconds) for _ in range(repeats)]
    ours = Figure("stoker", f"{cores()} workers", shares)
    return Row(
        "CPU time of the measuring code",
        "% of all cores",
        Target("budget", at_most=1),
        [Figure("budget", "", [1])],
        [ours],
    )


CASES = {"throughput": throughput, "cpu": cpu}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.counters", description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=15, help="turns for each contender (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1.0, help="a turn's length (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample")
    args = parser.parse_args()
    if args.repeats < 1 or args.seconds <= 0:
        parser.error("--repeats and --seconds must be positive")
    with Remote("benchmarks.loaders.workloads:Data") as data:
        workload = Workload("lmdb", 32, data.call("lmdb", 2048))
    rows = [CASES[name](workload, args.seconds, args.repeats) for name in args.case]
    print(markdown(rows))
    if args.json:
        write_json(args.json, rows, {"repeats": args.repeats, "seconds": args.seconds})


if __name__ == "__main__":
    main()
