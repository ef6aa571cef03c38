"""The cases and their targets. Each is a function from the run's options to a row of the table."""

import subprocess
import sys
import timeit
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from time import sleep

from benchmarks.harness import (
    Figure,
    Memory,
    Remote,
    Row,
    Target,
    cores,
    environment,
    interleave,
    tree_memory,
)
from benchmarks.loaders.contenders import Setting, counts, settings
from benchmarks.loaders.race import Entry, race
from benchmarks.loaders.workloads import LONG_SLEEP, SHORT_SLEEP, SLOW_ONE_IN, Workload, on_disk

LIBRARIES = ("torch", "spdl", "grain", "stoker")
MEMORY_READINGS = 3
REST = 0.4


@dataclass(frozen=True)
class Options:
    repeats: int
    seconds: float
    only: tuple[str, ...]
    small: bool


@dataclass(frozen=True)
class Load:
    """A throughput case. ``window`` stretches a turn where batches are few or come in bursts."""

    title: str
    workload: Workload
    target: Target
    memory_batches: int
    workers: int | None = None
    window: float = 1
    turns: int = 1
    """Times the repeats, where the target is finer than the noise of a few turns."""
    prefetch: tuple[int | None, ...] = (None,)
    libraries: tuple[str, ...] = LIBRARIES


LOADS = {
    "large": Load("38 MB batches", Workload("large", 64), Target("torch", 6), memory_batches=8, turns=3),
    "fields": Load("30 small fields", Workload("fields", 32), Target("torch", 3), memory_batches=30),
    # torch collates tensors faster than arrays, so the ratio above does not hold for every dataset.
    "tensor-fields": Load(
        "30 small fields, as tensors",
        Workload("tensor-fields", 32),
        Target("torch"),
        memory_batches=0,
        libraries=("torch", "stoker"),
    ),
    "tiny": Load(
        "2 tiny fields",
        Workload("tiny", 32),
        Target("torch", 10),
        memory_batches=200,
        workers=2,
        turns=3,
        prefetch=(None, 8),
    ),
    "slow": Load(
        "1 sample in 100 is 300x slower",
        Workload("slow", 8),
        Target("ideal", 0.85),
        memory_batches=20,
        workers=4,
        window=3.5,
        prefetch=(32,),
    ),
    "table": Load(
        "memory-mapped table",
        Workload("table", 8000, self_batching=True),
        Target("torch", 2.5),
        memory_batches=2,
        window=1.5,
    ),
    "lmdb": Load("LMDB and Pillow", Workload("lmdb", 32), Target("bare", 0.95), memory_batches=6, window=2.5, turns=3),
}


def _on_disk(workload: Workload, small: bool) -> Workload:
    sizes = {"table": 16_000 if small else 512_000, "lmdb": 128 if small else 2048}
    if workload.name not in sizes:
        return workload
    return replace(workload, folder=on_disk(workload.name, sizes[workload.name]))


def _row(title: str, unit: str, target: Target, figures: list[Figure], **details: object) -> Row:
    peers = [figure for figure in figures if figure.name != "stoker"]
    return Row(title, unit, target, peers, [figure for figure in figures if figure.name == "stoker"], details)


def throughput(load: Load, options: Options) -> Row:
    libraries = [library for library in load.libraries if library in options.only]
    entries = [Entry(name, name, "Stream", settings(name, load.workers, load.prefetch)) for name in libraries]
    if "stoker" in libraries and load.workers is None:
        entries.insert(-1, Entry("stoker auto", "stoker", "Stream", [Setting("auto")]))
    if load.target.baseline == "bare":
        entries.insert(0, Entry("bare", "bare", "Bare", settings("bare", None, load.prefetch)))
    workload = _on_disk(load.workload, options.small)
    figures, sweeps = race(entries, workload, options.seconds * load.window, options.repeats * load.turns)
    if load.target.baseline == "ideal":
        figures.insert(0, _ideal(load))
    return _row(load.title, "batches/s", load.target, figures, sweeps=sweeps)


def _ideal(load: Load) -> Figure:
    """Total work over the worker count. The short sleep is timed, since it always overshoots."""
    short = min(timeit.repeat(partial(sleep, SHORT_SLEEP), number=50, repeat=5)) / 50
    sample = ((SLOW_ONE_IN - 1) * short + LONG_SLEEP) / SLOW_ONE_IN
    return Figure("ideal", f"total work / {load.workers}", [load.workers / sample / load.workload.batch_size])


def first_batch(workers: int | None, options: Options) -> Row:
    """With None, each loader has its best count. With 0 workers there would be none to start."""
    fixed = [Setting(workers)] if workers else [Setting(count) for count in counts() if count]
    entries = [Entry(library, library, "Epochs", fixed) for library in ("torch", "stoker")]
    if workers is None:
        entries.insert(1, Entry("stoker auto", "stoker", "Epochs", [Setting("auto")]))
    entries = [entry for entry in entries if entry.library in options.only]
    figures, sweeps = race(entries, LOADS["tiny"].workload, options.seconds, 3 * options.repeats, best=min)
    title = "first batch of a later epoch" + (f", {Setting(workers)} each" if workers else "")
    return _row(title, "ms", Target("torch", at_most=1), figures, sweeps=sweeps)


def overlap(options: Options) -> Row:
    """The longest of all waits, since one in a few is enough to stall a GPU."""
    with Remote("benchmarks.loaders.overlap:Trainer") as remote:
        waits = [remote.call("measure", 5 * options.seconds) for _ in range(options.repeats)]
    figures = [Figure("budget", "", [2]), Figure("stoker", "1 worker", [max(waits)])]
    title = "longest `next()`: 5 ms load, 40 ms copy, 60 ms step"
    return _row(title, "ms", Target("budget", at_most=1), figures, by_epoch=waits)


def memory(load: Load, options: Options) -> Row:
    """The peak over the same batches, read both in full flow and after a rest that fills the queues.

    One tree exists at a time, since two would split the PSS of the libraries that they share.
    """
    workload, setting = _on_disk(load.workload, options.small), Setting(load.workers or cores())
    figures, parts = [], {}
    for library in (name for name in ("torch", "stoker") if name in options.only):
        readings = []
        with Entry(library, library, "Stream", [setting]).launch(workload) as remote:
            remote.call("start", setting)
            for _ in range(MEMORY_READINGS):
                remote.call("advance", load.memory_batches)
                readings.append(tree_memory(remote.pid))
            remote.call("rest", REST * load.window)
            readings.append(tree_memory(remote.pid))
        peak = max(readings, key=lambda reading: reading.total)
        figures.append(Figure(library, str(setting), [peak.total / 1e6]))
        parts[library] = asdict(peak)
    return _row(f"memory: {load.title}", "MB", Target("torch", at_most=1), figures, peak_bytes=parts)


def flat(options: Options) -> Row:
    """Mapped files are left out: they cannot leak, and their size would hide what does."""
    batches, setting = (2000 if options.small else 100_000), Setting(2)
    readings: list[Memory] = []
    with Entry("stoker", "stoker", "Stream", [setting]).launch(LOADS["tiny"].workload) as remote:
        remote.call("start", setting)
        for _ in range(11):
            remote.call("advance", batches // 10)
            readings.append(tree_memory(remote.pid))
    start, *later = ((reading.anonymous + reading.shared) / 1e6 for reading in readings)
    figures = [
        Figure("start", f"stoker after {batches // 10:,} batches", [start]),
        Figure("stoker", f"peak, {setting}", [max(later)]),
    ]
    title = f"memory over {batches:,} more batches"
    return _row(title, "MB", Target("start", at_most=1.02), figures, readings=[start, *later])


def import_time(options: Options) -> Row:
    def once(module: str) -> float:
        code = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
        return 1000 * float(subprocess.check_output([sys.executable, "-c", code], env=environment()))

    turns = {module: partial(once, module) for module in ("numpy", "stoker")}
    interleave(turns, 1)  # Compiles the bytecode and fills the page cache.
    figures = [Figure(name, "", times) for name, times in interleave(turns, 2 * options.repeats).items()]
    return _row("`import stoker`", "ms", Target("numpy", at_most=1.5), figures)


CASES: dict[str, Callable[[Options], Row]] = {
    **{name: partial(throughput, load) for name, load in LOADS.items()},
    "first-batch": partial(first_batch, None),
    **{f"first-batch-{count}": partial(first_batch, count) for count in (1, 2, 4)},
    "overlap": overlap,
    **{f"memory-{name}": partial(memory, load) for name, load in LOADS.items() if load.memory_batches},
    "flat": flat,
    "import": import_time,
}
