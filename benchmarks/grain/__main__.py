"""Measure stoker's Grain drop-ins beside Grain: the start of 4 workers, and elements a second."""

import argparse
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable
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
    launched,
    parser_for,
    run_cases,
    tree_memory,
)

RATES = {
    "small": ("small elements, unbatched", 3),
    "batches": ("batches of 32 small elements", 3),
    "large": ("38 MB batches", 3),
    "prefetch-packed": ("mp_prefetch, token batches packed by first fit", 2),
    "prefetch-split": ("mp_prefetch, token batches packed by concatenating", 2),
    "prefetch-large": ("mp_prefetch, 38 MB batches", 4),
}
"""Each with its target."""
STARTS = {"start": "DataLoader", "prefetch-start": "mp_prefetch"}
BACKENDS = ("idle", "running")
DEFAULT_THREADS = 16
REWRITTEN = "Grain batching on threads"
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


def starts(door: str, args: argparse.Namespace) -> list[Row]:
    """Grain spawns its workers whether or not a backend is running, so it is measured once for both."""
    turns = {"Grain": functools.partial(one_start, "grain", "running", door)}
    turns |= {backend: functools.partial(one_start, "stoker", backend, door) for backend in BACKENDS}
    samples = interleave(turns, args.repeats)
    labels = {"running": "JAX backend running", "idle": "JAX only imported"}
    return [
        Row(
            "mp_prefetch, " * (door == "mp_prefetch") + f"4 workers: {name}",
            unit,
            Target("Grain", at_most=0.5),
            [Figure("Grain", "", [pair[at] for pair in samples["Grain"]])],
            [Figure("stoker", labels[backend], [pair[at] for pair in samples[backend]]) for backend in BACKENDS],
        )
        for at, (name, unit) in enumerate([("time to first batch", "s"), ("memory (PSS) added", "MB")])
    ]


def best_of_grain(remote: Remote, case: str, workers: list[int], seconds: float) -> str:
    """Leave it at its best worker count without reading threads, and then at the best threads for that count."""
    speeds = {}

    def trial(*setting: int) -> None:
        remote.call("begin", case, *setting)
        speeds[setting] = remote.call("rate", seconds)
        progress(f"{case}: Grain with {setting[0]} workers, {setting[1]} threads: {speeds[setting]:,.0f}/s")

    for count in workers:
        trial(count, 0)
    count = max(speeds, key=speeds.get)[0]
    for threads in sorted({cores(), DEFAULT_THREADS}):
        trial(count, threads)
    best = max(speeds, key=speeds.get)
    if best != (count, threads):
        remote.call("begin", case, *best)
    return f"{best[0]} workers, {best[1]} threads"


def rates(contenders: Callable[..., dict[str, Remote]], case: str, args: argparse.Namespace) -> list[Row]:
    """stoker has Grain's default ``ReadOptions``. Large batches are also stacked on Grain's threads, by a rewrite."""
    remotes = contenders("Grain", cores())
    if not case.startswith("prefetch"):
        remotes = {"auto": contenders("auto", 0)["auto"], **remotes, 0: contenders("auto", 0)[0]}
    counts, every_count = [name for name in remotes if name != "Grain"], sorted({0, 1, max(1, cores() // 2), cores()})
    settings = {"Grain": best_of_grain(remotes["Grain"], case, every_count, args.seconds)}
    if case.endswith("large"):
        remotes = remotes | contenders(REWRITTEN)
        settings[REWRITTEN] = best_of_grain(remotes[REWRITTEN], "batch-first", [0], args.seconds)
    for count in counts:
        remotes[count].call("begin", case, count, DEFAULT_THREADS)
    turns = {name: functools.partial(remote.call, "rate", args.seconds) for name, remote in remotes.items()}
    samples, (title, target) = interleave(turns, args.repeats), RATES[case]
    peers = [Figure(name, setting, samples[name]) for name, setting in settings.items()]
    ours = [Figure("stoker", count if count == "auto" else f"{count} workers", samples[count]) for count in counts]
    return [Row(title, "elements/s", Target("Grain", at_least=target), peers, ours)]


def main() -> None:
    with ExitStack() as cleanup:

        @functools.cache
        def contenders(*names: int | str) -> dict[int | str, Remote]:
            """stoker's are named by their worker count."""
            libraries = {name: "grain" if name in ("Grain", REWRITTEN) else "stoker" for name in names}
            makers = {name: functools.partial(Remote, CONTENDER, library) for name, library in libraries.items()}
            return cleanup.enter_context(launched(makers))

        cases = {name: functools.partial(starts, door) for name, door in STARTS.items()}
        cases |= {name: functools.partial(rates, contenders, name) for name in RATES}
        run_cases(parser_for("grain", __doc__, cases, seconds=0.3), cases)


if __name__ == "__main__":
    main()
