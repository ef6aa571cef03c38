"""One rank of a trial: build the loader, play the trainer, and time it."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from stoker.cli.tune import grain as tune_grain
from stoker.cli.tune import loaders as tune_loaders
from stoker.cli.tune.loaders import Kind, Setting
from stoker.errors import StokerError


@dataclass(frozen=True)
class Plan:
    """What all trials have in common. Times are in seconds."""

    target: str
    batches: int
    seconds: float
    step: float = 0.0
    ranks: int = 1
    timeout: float = 0.0
    spawn: bool = False


@dataclass(frozen=True)
class Timing:
    rate: float
    wait_share: float
    kind: Kind
    streams_per_worker: bool


class Signals:
    """What the ranks and their parent tell each other, in shared memory and without locks."""

    def __init__(self, context: Any, ranks: int) -> None:
        self.warm = context.RawArray("b", ranks)
        self.last_batch = context.RawArray("d", [time.monotonic()] * ranks)
        self.stop = context.RawValue("b", False)
        self.parent = os.getpid()
        self.start_method = multiprocessing.get_start_method(allow_none=True)


def run_rank(plan: Plan, setting: Setting, rank: int, signals: Signals, results: Connection) -> None:
    """Send a ``Timing``, or the text of an error."""
    os.setpgid(0, 0)
    os.dup2(2, 1)  # Standard output is for the results.
    sys.stdout = sys.stderr
    multiprocessing.set_start_method(signals.start_method, force=True)  # The loader's choice, not ours.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    doing = plan.target
    try:
        loader = tune_loaders.build(tune_loaders.find_factory(plan.target), setting)
        tune_grain.allow_unparsed_flags()
        doing = "the loader"
        steps = _train(loader, plan.step, rank, signals)
        _warm_up(steps, setting.workers, rank, signals)
        rate, wait_share = _time(steps, plan, setting.workers)
        results.send(Timing(rate, wait_share, tune_loaders.kind_of(loader), tune_loaders.streams_per_worker(loader)))
        for _ in steps:  # The other ranks need their competition, and the parent reads the memory.
            pass
        if hasattr(loader, "close"):
            loader.close()
        del loader
        gc.collect()
    except Exception as error:
        own = type(error) is StokerError
        results.send(str(error) if own else f"{doing} raised:\n{tune_loaders.describe(error)}")


def _train(loader: Any, step: float, rank: int, signals: Signals) -> Generator[float, None, None]:
    """Take batches, epoch after epoch, until told to stop. Yield the seconds waited for each."""
    while True:
        empty, asked = True, time.monotonic()
        for _ in loader:
            empty, signals.last_batch[rank] = False, time.monotonic()
            waited = signals.last_batch[rank] - asked
            if signals.stop.value or os.getppid() != signals.parent:
                return
            if step:
                time.sleep(step)
            yield waited
            asked = time.monotonic()
        if empty:
            raise StokerError("the loader gave no batch. It must have some each time that it is iterated.")


def _warm_up(steps: Iterator[float], workers: int, rank: int, signals: Signals) -> None:
    """Get past the workers' start, and the batches that they loaded ahead meanwhile."""
    for taken, _ in enumerate(steps, 1):
        signals.warm[rank] = taken >= 2 * workers
        if all(signals.warm):
            return


def _time(steps: Iterator[float], plan: Plan, workers: int) -> tuple[float, float]:
    # Workers finish in waves, so only whole waves are timed.
    wave = max(1, workers)
    start, taken, waited = time.monotonic(), 0, 0.0
    for wait in steps:
        taken, waited = taken + 1, waited + wait
        enough = taken >= plan.batches or time.monotonic() - start >= plan.seconds
        if enough and taken >= 3 * wave and taken % wave == 0:
            break
    seconds = time.monotonic() - start
    return taken / seconds, waited / seconds
