"""Time one setting in processes of its own, so that no trial inherits another's handles, threads or hang."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from stoker.cli.tune.loaders import Kind, Setting
from stoker.cli.tune.rank import Plan, Signals, Timing, run_rank
from stoker.errors import StokerError
from stoker.system import resident
from stoker.system.cpu import CpuTicks, cpu_ticks

_SECONDS_TO_CLOSE = 10.0


@dataclass(frozen=True)
class Measurement:
    rate: float
    """Batches a second of the slowest rank, for which the others would wait."""
    wait_share: float
    memory_bytes: int
    """PSS of all ranks and their workers."""
    ticks: CpuTicks
    kind: Kind
    streams_per_worker: bool = False


def run_trial(plan: Plan, setting: Setting) -> Measurement:
    """Raises ``StokerError`` if the loader cannot be built, fails, dies or hangs."""
    context: Any = multiprocessing.get_context("spawn" if plan.spawn else "fork")
    signals = Signals(context, plan.ranks)
    ranks: dict[Connection, BaseProcess] = {}
    patience = 0.0
    try:
        for rank in range(plan.ranks):
            reader, writer = context.Pipe(duplex=False)
            with writer:
                process = context.Process(target=run_rank, args=(plan, setting, rank, signals, writer))
                process.start()
            ranks[reader] = process
        timings, ticks = _collect(ranks, signals, plan.timeout)
        memory = sum(resident.of_tree(process.pid) for process in ranks.values())
        patience = _SECONDS_TO_CLOSE
    finally:
        signals.stop.value = True
        _end(ranks, patience)
    slowest = min(timings, key=lambda timing: timing.rate)
    return Measurement(slowest.rate, slowest.wait_share, memory, ticks, slowest.kind, slowest.streams_per_worker)


def _collect(ranks: dict[Connection, BaseProcess], signals: Signals, timeout: float) -> tuple[list[Timing], CpuTicks]:
    timings: list[Timing] = []
    pending, start = list(ranks), cpu_ticks()
    while pending:
        if not all(signals.warm):
            start = cpu_ticks()  # Forks and imports are kernel time that says nothing about the loader.
        ready = wait(pending, 0.1)
        for reader in list(pending):
            # A dead rank's workers keep its pipe open, so its death shows only in its status.
            if reader in ready or not ranks[reader].is_alive():
                timings.append(_receive(reader, ranks[reader]))
                pending.remove(reader)
        if pending and timeout and time.monotonic() - min(signals.last_batch) > timeout:
            raise StokerError(f"no batch came for {timeout:g} s. If that is to be expected, raise --timeout.")
    end = cpu_ticks()
    return timings, CpuTicks(end.user - start.user, end.kernel - start.kernel)


def _receive(reader: Connection, process: BaseProcess) -> Timing:
    with contextlib.suppress(EOFError):
        if reader.poll():
            message = reader.recv()
            if isinstance(message, Timing):
                return message
            raise StokerError(message)
    process.join(1)
    raise StokerError(f"the loader's process died with exit code {process.exitcode}.")


def _end(ranks: dict[Connection, BaseProcess], patience: float) -> None:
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
