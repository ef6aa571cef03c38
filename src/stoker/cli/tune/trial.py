"""Time one setting in processes of its own, so that no trial inherits another's handles, threads or hang."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from stoker.cli.tune import loaders
from stoker.cli.tune.catch import Script
from stoker.cli.tune.loaders import Kind, Setting
from stoker.errors import StokerError
from stoker.system import resident
from stoker.system.cpu import CpuTicks, cpu_ticks
from stoker.workers import threads

_SECONDS_TO_CLOSE = 10.0
_Ranks = dict[Connection, BaseProcess]


@dataclass(frozen=True)
class TrialOptions:
    """What all trials have in common. Times are in seconds."""

    target: str | Script | Callable[[], Any]
    """The name of a function that makes the loader, a script to run up to it, or a function for forked trials."""
    batches: int
    seconds: float
    step: float = 0.0
    ranks: int = 1
    timeout: float = 0.0
    spawn: bool = False


@dataclass(frozen=True)
class Measurement:
    """Of a trial's slowest rank, for which the others would wait. The last two fields are of the whole trial."""

    rate: float
    """Batches a second."""
    wait_share: float
    kind: Kind
    streams_per_worker: bool = False
    memory_bytes: int = 0
    """PSS of all ranks and their workers."""
    ticks: CpuTicks = CpuTicks(0, 0)  # noqa: RUF009


class _Shared:
    """What the ranks and their parent tell each other, in shared memory and without locks."""

    def __init__(self, context: Any, ranks: int) -> None:
        self.warm = context.RawArray("b", ranks)
        self.last_batch = context.RawArray("d", [time.monotonic()] * ranks)
        self.stop = context.RawValue("b", False)
        self.parent = os.getpid()
        self.start_method = multiprocessing.get_start_method(allow_none=True)


def run_trial(options: TrialOptions, setting: Setting) -> Measurement:
    """Raises ``StokerError`` if the loader cannot be built, fails, dies or hangs."""
    context: Any = multiprocessing.get_context("spawn" if options.spawn else "fork")
    shared = _Shared(context, options.ranks)
    ranks: _Ranks = {}
    patience = 0.0
    try:
        for rank in range(options.ranks):
            reader, writer = context.Pipe(duplex=False)
            with writer, threads.paused():
                process = context.Process(target=_run_rank, args=(options, setting, rank, shared, writer))
                process.start()
            ranks[reader] = process
        measured, ticks = _collect(ranks, shared, options.timeout)
        memory = sum(resident.of_tree(process.pid) for process in ranks.values())
        patience = _SECONDS_TO_CLOSE
    finally:
        shared.stop.value = True
        _end(ranks, patience)
    return dataclasses.replace(min(measured, key=lambda each: each.rate), memory_bytes=memory, ticks=ticks)


def _collect(ranks: _Ranks, shared: _Shared, timeout: float) -> tuple[list[Measurement], CpuTicks]:
    measured: list[Measurement] = []
    pending, start = list(ranks), cpu_ticks()
    while pending:
        if not all(shared.warm):
            start = cpu_ticks()  # Forks and imports are kernel time that says nothing about the loader.
        ready = wait(pending, 0.1)
        for reader in list(pending):
            # A dead rank's workers keep its pipe open, so its death shows only in its status.
            if reader in ready or not ranks[reader].is_alive():
                measured.append(_receive(reader, ranks[reader]))
                pending.remove(reader)
        if pending and timeout and time.monotonic() - min(shared.last_batch) > timeout:
            raise StokerError(f"no batch came for {timeout:g} s. If that is to be expected, raise --timeout.")
    end = cpu_ticks()
    return measured, CpuTicks(end.user - start.user, end.kernel - start.kernel)


def _receive(reader: Connection, process: BaseProcess) -> Measurement:
    with contextlib.suppress(EOFError):
        if reader.poll():
            message = reader.recv()
            if isinstance(message, Measurement):
                return message
            raise StokerError(message)
    process.join(1)
    raise StokerError(f"the loader's process died with exit code {process.exitcode}.")


def _end(ranks: _Ranks, patience: float) -> None:
    """Give the ranks time to close their loaders, then kill what is left of their process groups."""
    deadline = time.monotonic() + patience
    for reader, process in ranks.items():
        process.join(max(0.0, deadline - time.monotonic()))
        assert process.pid is not None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()
        process.close()
        reader.close()


def _run_rank(options: TrialOptions, setting: Setting, rank: int, shared: _Shared, results: Connection) -> None:
    """In a rank's process: build the loader, play the trainer, and send a ``Measurement`` or an error's text."""
    os.setpgid(0, 0)
    os.dup2(2, 1)  # Standard output is for the results.
    sys.stdout = sys.stderr
    multiprocessing.set_start_method(shared.start_method, force=True)  # The loader's choice, not ours.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    play = functools.partial(_play_trainer, options, setting, rank, shared, results)
    if not isinstance(options.target, Script):
        play(options.target)
        return
    try:
        error = options.target.run(lambda loader: play(lambda: loader))
    except StokerError as no_loader:
        error = no_loader
    results.send(_failure(options.target.words[0], error))


def _play_trainer(
    options: TrialOptions,
    setting: Setting,
    rank: int,
    shared: _Shared,
    results: Connection,
    factory: str | Callable[[], Any],
) -> int:
    doing = factory if isinstance(factory, str) else "the loader"
    try:
        loader = loaders.build(loaders.find_factory(factory) if isinstance(factory, str) else factory, setting)
        doing = "the loader"
        steps = _train(loader, options.step, rank, shared)
        _warm_up(steps, setting.workers, rank, shared)
        rate, wait_share = _time(steps, options, setting.workers)
        results.send(Measurement(rate, wait_share, loaders.kind_of(loader), loaders.streams_per_worker(loader)))
        for _ in steps:  # Keep loading while other ranks are timed and the parent reads the memory.
            pass
        if hasattr(loader, "close"):
            loader.close()
        del loader
        gc.collect()
    except Exception as error:
        results.send(_failure(doing, error))
    return 0


def _failure(doing: str, error: BaseException) -> str:
    return str(error) if type(error) is StokerError else f"{doing} raised:\n{loaders.describe(error)}"


def _train(loader: Any, step: float, rank: int, shared: _Shared) -> Iterator[float]:
    """Take batches, epoch after epoch, until told to stop. Yield the seconds waited for each."""
    while True:
        empty, asked = True, time.monotonic()
        for _ in loader:
            empty, shared.last_batch[rank] = False, time.monotonic()
            waited = shared.last_batch[rank] - asked
            if shared.stop.value or os.getppid() != shared.parent:
                return
            if step:
                time.sleep(step)
            yield waited
            asked = time.monotonic()
        if empty:
            raise StokerError("the loader gave no batch. It must have some each time that it is iterated.")


def _warm_up(steps: Iterator[float], workers: int, rank: int, shared: _Shared) -> None:
    """Get past the workers' start, and the batches that they loaded ahead meanwhile."""
    for taken, _ in enumerate(steps, 1):
        shared.warm[rank] = taken >= 2 * workers
        if all(shared.warm):
            return


def _time(steps: Iterator[float], options: TrialOptions, workers: int) -> tuple[float, float]:
    # Workers finish in waves, so only whole waves are timed.
    wave = max(1, workers)
    start, taken, waited = time.monotonic(), 0, 0.0
    for pause in steps:
        taken, waited = taken + 1, waited + pause
        enough = taken >= options.batches or time.monotonic() - start >= options.seconds
        if enough and taken >= 3 * wave and taken % wave == 0:
            break
    seconds = time.monotonic() - start
    return taken / seconds, waited / seconds
