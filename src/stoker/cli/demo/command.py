"""Make the data, run a trainer for each loader, and print the table."""

from __future__ import annotations

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from stoker.cli import numbers
from stoker.cli.demo.workload import Workload
from stoker.errors import StokerError
from stoker.system import resident
from stoker.system.limits import usable_workers

# Reading PSS walks every page table, which takes time from the run that it measures.
MEMORY_INTERVAL = 1.0
MAX_DEFAULT_WORKERS = 8
EXTRA_PACKAGES = ("torch", "torchvision", "lmdb", "PIL", "skimage", "sklearn", "simplejpeg", "llvmlite")
FULL = "JPEGs", "data", "cnn", ("torch", "stoker", "stoker + Images")
"""What the inputs are, the module that builds them, the one that trains, and the rows of the table.

The first two rows are one program, with the peer's loader and with stoker's.
"""
SHORT = "generated pictures", "stripes", "stripes", ("plain loop", "stoker")


@dataclass(frozen=True)
class Result:
    rate: float
    seconds: float
    waited: float
    memory: int
    losses: list[float]

    def cells(self) -> tuple[str, ...]:
        waited = f"{self.waited:.1f} s of {self.seconds:.1f} s"
        return f"{self.rate:,.0f}", waited, f"{self.memory / 1e6:,.0f} MB", f"{self.losses[-1]:.4f}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without stoker's 'demo' extra, a shorter demo runs, with NumPy alone."
    add, count = parser.add_argument, numbers.whole(1)
    add(
        "--images",
        type=count,
        default=640,
        metavar="N",
        help="how many images to make and train on (default: %(default)s)",
    )
    add("--epochs", type=count, default=3, metavar="N", help="epochs to train with each loader (default: %(default)s)")
    add("--batch-size", type=count, default=32, metavar="N", help="images in a batch (default: %(default)s)")
    add(
        "--workers",
        type=count,
        default=min(usable_workers(), MAX_DEFAULT_WORKERS),
        metavar="N",
        help=f"workers for each loader (default: one for each core, up to {MAX_DEFAULT_WORKERS})",
    )
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="the seed of the weights and of the order (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    missing = [package for package in EXTRA_PACKAGES if find_spec(package) is None]
    inputs, builder, trainer, rows = SHORT if missing else FULL
    table = Table(
        "loader",
        *(Column(heading, justify="right") for heading in ("images/s", "waited", "memory", "loss")),
        title=f"{args.images:,} {inputs}, {args.epochs} epochs, {args.workers} workers, {usable_workers()} cores",
        caption="Memory is the peak PSS of the trainer and its workers. Loss is the last epoch's mean.",
    )
    with (
        tempfile.TemporaryDirectory(prefix="stoker-demo-") as folder,
        Progress(console=Console(stderr=True), refresh_per_second=4) as progress,
    ):
        # Threads that share a core with a worker only spin while they wait for each other.
        threads = max(1, min(usable_workers() - args.workers, 8))
        work = Workload(folder, args.images, args.epochs, args.batch_size, args.workers, threads, args.seed)
        building = progress.add_task("Making the data", total=work.images)
        build = importlib.import_module(f"stoker.cli.demo.{builder}").build
        build(Path(folder), work.images, lambda: progress.advance(building))
        results = {row: _train(f"stoker.cli.demo.{trainer}", row, work, progress) for row in rows}
    for row, result in results.items():
        table.add_row(row, *result.cells())
    Console().print(table)
    print(compare(results[rows[0]], results[rows[1]]))
    if missing:
        print(
            "This was the short demo, with NumPy alone. The full one trains a CNN on JPEGs, against torch's loader.\n"
            f"It needs {', '.join(missing)}.\n"
            "Install stoker's 'demo' extra: pip install \".[demo]\" in a clone of stoker."
        )
    return 0


def compare(theirs: Result, ours: Result) -> str:
    for step, (expected, loss) in enumerate(zip_longest(theirs.losses, ours.losses), 1):
        if loss != expected:
            raise StokerError(
                f"At step {step}, the loss was {loss} with stoker's loader and {expected} without it. "
                "They should be equal: please report this, with the output of `stoker doctor`."
            )
    return (
        f"With only the loader swapped, the program ran at {ours.rate / theirs.rate:.1f}x the speed.\n"
        f"Its losses were equal at every step ({len(ours.losses):,} compared), bit for bit."
    )


def _train(module: str, row: str, work: Workload, progress: Progress) -> Result:
    task = progress.add_task(f"Training with {row}", total=work.images * work.epochs)
    command = [sys.executable, "-m", module, row, json.dumps(asdict(work))]
    memory, next_reading, losses = 0, 0.0, []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        assert trainer.stdout is not None
        try:
            for line in trainer.stdout:
                images, seconds, waited, loss = json.loads(line)
                losses.append(loss)
                if time.monotonic() >= next_reading:
                    memory = max(memory, resident.of_tree(trainer.pid))
                    next_reading = time.monotonic() + MEMORY_INTERVAL
                progress.update(task, completed=images)
        except BaseException:
            trainer.kill()
            raise
    if trainer.returncode:
        raise StokerError(f"Training with {row}'s loader failed with exit status {trainer.returncode}.")
    return Result(images / seconds, seconds, waited, memory, losses)
