"""Make the data, run a trainer for each loader, and print the table."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from stoker.cli import numbers
from stoker.cli.demo import data, stripes
from stoker.cli.demo.workload import Workload
from stoker.errors import StokerError
from stoker.system import resident
from stoker.system.limits import usable_workers

# Reading PSS walks every page table, which takes time from the run that it measures.
MEMORY_INTERVAL = 1.0
MAX_DEFAULT_WORKERS = 8
EXTRA_PACKAGES = ("torch", "lmdb", "PIL", "skimage", "sklearn", "simplejpeg", "numba")


@dataclass(frozen=True)
class Demo:
    inputs: str
    build: Callable[[Path, int, Callable[[], None]], None]
    trainer: str
    rows: Iterable[str]


FULL = Demo("JPEGs", data.build, "stoker.cli.demo.cnn", ("torch", "stoker", "stoker + Images"))
SHORT = Demo("generated pictures", stripes.build, "stoker.cli.demo.stripes", ("plain loop", "stoker"))


@dataclass(frozen=True)
class Result:
    images: int
    seconds: float
    waited: float
    loss: float
    memory: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=numbers.whole(1), default=640, help="images to make (default: %(default)s)")
    parser.add_argument("--epochs", type=numbers.whole(1), default=3, help="for each loader (default: %(default)s)")
    parser.add_argument("--batch-size", type=numbers.whole(1), default=32, help="(default: %(default)s)")
    parser.add_argument(
        "--workers",
        type=numbers.whole(1),
        default=min(usable_workers(), MAX_DEFAULT_WORKERS),
        help=f"for every loader (default: one for each core, up to {MAX_DEFAULT_WORKERS})",
    )
    parser.add_argument("--seed", type=int, default=0, help="for weights and order (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    missing = [package for package in EXTRA_PACKAGES if find_spec(package) is None]
    demo = SHORT if missing else FULL
    with (
        tempfile.TemporaryDirectory(prefix="stoker-demo-") as folder,
        Progress(console=Console(stderr=True), refresh_per_second=4) as progress,
    ):
        work = Workload(
            folder=folder,
            images=args.images,
            epochs=args.epochs,
            batch_size=args.batch_size,
            workers=args.workers,
            # Threads that share a core with a worker only spin while they wait for each other.
            trainer_threads=max(1, min(usable_workers() - args.workers, 8)),
            seed=args.seed,
        )
        building = progress.add_task("Making the data", total=work.images)
        demo.build(Path(folder), work.images, lambda: progress.advance(building))
        results = {row: _train(demo, row, work, progress) for row in demo.rows}
    Console().print(_table(demo, work, results))
    if missing:
        print(
            "This was the short demo, with NumPy alone. The full one trains a CNN on JPEGs, against torch's loader.\n"
            f"It needs {', '.join(missing)}.\n"
            "Install stoker's 'demo' extra: pip install \".[demo]\" in a clone of stoker."
        )
    return 0


def _train(demo: Demo, row: str, work: Workload, progress: Progress) -> Result:
    task = progress.add_task(f"Training with {row}", total=work.images * work.epochs)
    command = [sys.executable, "-m", demo.trainer, row, json.dumps(asdict(work))]
    memory, next_reading = 0, 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout is not None
        try:
            for line in trainer.stdout:
                totals = json.loads(line)
                if time.monotonic() >= next_reading:
                    memory = max(memory, resident.of_tree(trainer.pid))
                    next_reading = time.monotonic() + MEMORY_INTERVAL
                progress.update(task, completed=totals["images"])
        except BaseException:
            trainer.kill()
            raise
    if trainer.returncode:
        raise StokerError(f"Training with {row}'s loader failed with exit status {trainer.returncode}.")
    return Result(**totals, memory=memory)


def _table(demo: Demo, work: Workload, results: dict[str, Result]) -> Table:
    table = Table(
        title=f"{work.images:,} {demo.inputs}, {work.epochs} epochs, {work.workers} workers, {usable_workers()} cores",
        caption="Memory is the peak PSS of the trainer and its workers. Loss is the last epoch's mean.",
    )
    table.add_column("loader")
    for heading in ("images/s", "waited", "memory", "loss"):
        table.add_column(heading, justify="right")
    for row, result in results.items():
        table.add_row(
            row,
            f"{result.images / result.seconds:,.0f}",
            f"{result.waited:.1f} s of {result.seconds:.1f} s",
            f"{result.memory / 1e6:,.0f} MB",
            f"{result.loss:.4f}",
        )
    return table
