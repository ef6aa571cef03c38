"""Measure what the always-on counters cost on the LMDB workload."""

import argparse
from functools import partial

from benchmarks.harness import Figure, Remote, Row, Target, cores, interleave, launched, parser_for, run_cases
from benchmarks.loaders.workloads import Workload, on_disk

LOOP = "benchmarks.counters.consumer:Loop"


def photographs() -> Workload:
    return Workload("lmdb", 32, on_disk("lmdb", 2048))


def throughput(args: argparse.Namespace) -> list[Row]:
    workload, seconds, repeats = photographs(), args.seconds, args.repeats
    with launched({mode: partial(Remote, LOOP, mode, workload) for mode in ("off", "on")}) as loops:
        samples = interleave({mode: partial(loop.call, "measure", seconds) for mode, loop in loops.items()}, repeats)
    off, on = (Figure(name, f"{cores()} workers", samples[mode]) for name, mode in (("off", "off"), ("stoker", "on")))
    return [Row("Throughput", "batches/s", Target("off", at_least=0.99), [off], [on])]


def cpu(args: argparse.Namespace) -> list[Row]:
    workload, seconds, repeats = photographs(), args.seconds, args.repeats
    with Remote(LOOP, "timed", workload) as loop:
        shares = [100 * loop.call("share", seconds) for _ in range(repeats)]
    ours = Figure("stoker", f"{cores()} workers", shares)
    budget = Figure("budget", "", [1])
    return [Row("CPU time of the measuring code", "% of all cores", Target("budget", at_most=1), [budget], [ours])]


CASES = {"throughput": throughput, "cpu": cpu}


def main() -> None:
    run_cases(parser_for("counters", __doc__, CASES, repeats=45, seconds=1.0), CASES)


if __name__ == "__main__":
    main()
