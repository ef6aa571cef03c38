"""Measure stoker's Grain drop-ins beside Grain: the start of 4 workers, and elements a second."""

import argparse
import functools
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import (
    Figure,
    Remote,
    Row,
    Target,
    cores,
    environment,
    interleave,
    markdown,
    tree_memory,
    write_json,
)

RATES = {"small": "small elements, unbatched", "batches": "batches of 32 small elements", "large": "38 MB batches"}
PREFETCH_RATES = {
    "prefetch-packed": ("mp_prefetch, token batches packed by first fit", 2),
    "prefetch-split": ("mp_prefetch, token batches packed by concatenating", 2),
    "prefetch-large": ("mp_prefetch, 38 MB batches", 4),
}
"""Each with its target."""
STARTS = {"start": "DataLoader", "prefetch-start": "mp_prefetch"}
CONTENDER = "benchmarks.grain.contenders:Contender"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def one_start(library: str, backend: str, door: str) -> tuple[float, float]:
    """Seconds to the first batch, and megabytes that the workers add."""
    command = [sys.executable, str(Path(__file__).with_name("script.py")), library, backend, door]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env={**environment(), "JAX_PLATFORMS": "cpu"}, start_new_session=True, **pipes
    ) as job:
        try:
            job.stdout.readline()
            before = tree_memory(job.pid).total
            print(file=job.stdin, flush=True)
            seconds = float(job.stdout.readline())
            added = tree_memory(job.pid).total - before
            job.communicate("\n", timeout=60)
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    progress(f"{library}, backend {backend}: {seconds:.2f} s, {added / 1e6:.0f} MB")
    return seconds, added / 1e6


def starts(door: str, backends: list[str], repeats: int) -> list[Row]:
    """Grain spawns its workers whether or not a backend is running, so it is measured once for both."""
    turns = {"Grain": functools.partial(one_start, "grain", "running", door)}
    turns |= {backend: functools.partial(one_start, "stoker", backend, door) for backend in backends}
    samples = interleave(turns, repeats)
    labels = {"running": "JAX backend running", "idle": "JAX only imported"}
    return [
        Row(
            "mp_prefetch, " * (door == "mp_prefetch") + f"4 workers: {name}",
            unit,
            Target("Grain", at_most=0.5),
            [Figure("Grain", "", [pair[at] for pair in samples["Grain"]])],
            [Figure("stoker", labels[backend], [pair[at] for pair in samples[backend]]) for backend in backends],
        )
        for at, (name, unit) in enumerate([("time to first batch", "s"), ("memory (PSS) added", "MB")])
    ]


def best_of_grain(remote: Remote, case: str, seconds: float) -> tuple[int, bool]:
    """Its best worker count without reading threads, and then whether that count is better with them."""

    def trial(workers: int, threads: bool) -> float:
        remote.call("begin", case, workers, threads)
        speed = remote.call("rate", seconds)
        progress(f"{case}: Grain with {workers} workers, threads {threads}: {speed:,.0f}/s")
        return speed

    speeds = {(workers, False): trial(workers, False) for workers in sorted({0, 1, max(1, cores() // 2), cores()})}
    workers = max(speeds, key=speeds.get)[0]
    speeds[workers, True] = trial(workers, True)
    return max(speeds, key=speeds.get)


def rates(cases: list[str], seconds: float, repeats: int) -> list[Row]:
    rows = []
    with ExitStack() as stack:
        theirs = stack.enter_context(Remote(CONTENDER, "grain"))
        ours = {count: stack.enter_context(Remote(CONTENDER, "stoker")) for count in ("auto", cores(), 0)}
        for case in cases:
            workers, threads = best_of_grain(theirs, case, seconds)
            theirs.call("begin", case, workers, threads)
            for count, remote in ours.items():
                remote.call("begin", case, count, True)
            turns = {
                name: functools.partial(each.call, "rate", seconds) for name, each in {"Grain": theirs, **ours}.items()
            }
            samples = interleave(turns, repeats)
            setting = f"{workers} workers, {'16' if threads else 'no'} threads"
            figures = [Figure("stoker", f"worker_count={count}", samples[count]) for count in ours]
            peer = Figure("Grain", setting, samples["Grain"])
            rows.append(Row(RATES[case], "elements/s", Target("Grain", at_least=3), [peer], figures))
    return rows


def prefetch_rates(cases: list[str], seconds: float, repeats: int) -> list[Row]:
    """stoker has a worker for each core, and Grain's default ``ReadOptions``."""
    rows = []
    with Remote(CONTENDER, "grain") as theirs, Remote(CONTENDER, "stoker") as ours:
        for case in cases:
            workers, threads = best_of_grain(theirs, case, seconds)
            theirs.call("begin", case, workers, threads)
            ours.call("begin", case, cores(), True)
            turns = {"Grain": theirs, "stoker": ours}
            samples = interleave(
                {name: functools.partial(each.call, "rate", seconds) for name, each in turns.items()}, repeats
            )
            peer = Figure("Grain", f"{workers} workers, {'16' if threads else 'no'} threads", samples["Grain"])
            figure, (name, target) = Figure("stoker", f"{cores()} workers", samples["stoker"]), PREFETCH_RATES[case]
            rows.append(Row(name, "elements/s", Target("Grain", at_least=target), [peer], [figure]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grain", description=__doc__)
    every_case = [*STARTS, *RATES, *PREFETCH_RATES]
    parser.add_argument("--case", nargs="+", action="extend", choices=every_case, help="default: all")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="the length of each timed window")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    cases = args.case or every_case
    rows = [row for case in STARTS if case in cases for row in starts(STARTS[case], ["idle", "running"], args.repeats)]
    if timed := [case for case in cases if case in RATES]:
        rows += rates(timed, args.seconds, args.repeats)
    if timed := [case for case in cases if case in PREFETCH_RATES]:
        rows += prefetch_rates(timed, args.seconds, args.repeats)
    print(markdown(rows))
    if args.json:
        write_json(args.json, rows, {"repeats": args.repeats, "seconds": args.seconds})


if __name__ == "__main__":
    main()
