"""Calls of one model from worker processes: through ``stoker.share``, and through a ``multiprocessing`` manager."""

import contextlib
import functools
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.managers import BaseManager
from typing import Any

import numpy as np

import stoker
from benchmarks.harness import Figure, Row, Target, interleave, rate, read

SECONDS = 0.2
ROWS = 32
INPUTS = {"32 x 128 tokens": ((ROWS, 128), "i8"), "32 images, 19 MB": ((ROWS, 3, 224, 224), "f4")}
CALL_SECONDS, ROW_SECONDS, PREPARE_SECONDS = 0.003, 0.002 / ROWS, 0.003
DEVICE_WORKERS = 4


class Model:
    """Slow, it sleeps as a thread that waits for a GPU does: a fixed time for each call, and some for each row."""

    def __init__(self, slow: bool) -> None:
        self._slow = slow
        self._lock = threading.Lock()
        self._busy = 0.0

    def embed(self, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            began = time.perf_counter()
            read(rows)
            if self._slow:
                time.sleep(CALL_SECONDS + ROW_SECONDS * len(rows))
            result = np.ones((len(rows), 384), "f4")
            self._busy += time.perf_counter() - began
            return result

    def busy(self) -> float:
        return self._busy


class Manager(BaseManager):
    pass


Manager.register("Model", Model)


def managed(stack: contextlib.ExitStack, slow: bool) -> Any:
    return stack.enter_context(Manager(ctx=multiprocessing.get_context("fork"))).Model(slow)


@contextlib.contextmanager
def running(function: Callable[[int], Any], count: int, workers: int) -> Iterator[Iterator[Any]]:
    with stoker.Loader(range(count), None, transform=function, workers=workers) as loader:
        yield iter(loader)


def round_trips(repeats: int) -> list[Row]:
    def turn(model: Any, rows: np.ndarray) -> float:
        with running(lambda _: 1e6 / rate(lambda: read(model.embed(rows)), SECONDS), 1, 1) as results:
            return float(next(results))

    table = []
    with contextlib.ExitStack() as stack:
        models = {"manager": managed(stack, False), "stoker": stoker.share(Model(False))}
        for label, layout in INPUTS.items():
            turns = {name: functools.partial(turn, model, np.ones(*layout)) for name, model in models.items()}
            peer, ours = (Figure(name, "", samples) for name, samples in interleave(turns, repeats).items())
            table.append(Row(f"shared call, {label}", "µs", Target("manager"), [peer], [ours]))
    return table


def _prepare_and_call(model: Any, _index: int) -> np.ndarray:
    end = time.thread_time() + PREPARE_SECONDS
    while time.thread_time() < end:
        pass
    return model.embed(np.ones((ROWS, 128), "i8"))


def device(repeats: int) -> list[Row]:
    busy: dict[str, list[float]] = {}

    def turn(name: str, model: Any, real: Any, workers: int) -> float:
        with running(functools.partial(_prepare_and_call, model), 1 << 40, workers) as results:
            for _ in range(2 * DEVICE_WORKERS):
                next(results)
            before, began = real.busy(), time.perf_counter()
            batches = rate(lambda: read(next(results)), SECONDS, DEVICE_WORKERS)
            busy.setdefault(name, []).append(100 * (real.busy() - before) / (time.perf_counter() - began))
        return batches * ROWS

    with contextlib.ExitStack() as stack:
        real, proxy = Model(True), managed(stack, True)
        contenders = {
            "plain loop": (real, real, 0),
            "manager": (proxy, proxy, DEVICE_WORKERS),
            "queued": (stoker.share(real), real, DEVICE_WORKERS),
            "merged": (stoker.share(real, independent_rows=True), real, DEVICE_WORKERS),
        }
        turns = {name: functools.partial(turn, name, *each) for name, each in contenders.items()}
        speeds = interleave(turns, repeats)
    return [
        Row(
            "simulated device",
            unit,
            Target("manager"),
            [Figure(name, "", samples[name]) for name in ("plain loop", "manager")],
            [Figure("stoker", name, samples[name]) for name in ("queued", "merged")],
        )
        for unit, samples in (("rows/s", speeds), ("% of the time busy", busy))
    ]
