"""Tasks that do next to nothing, so that their time is the executor's."""

import contextlib
import functools
import itertools
import multiprocessing
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import stoker
from benchmarks.harness import Figure, Row, Target, interleave, rate, read
from stoker.engine.executors.ray import cluster as ray_cluster

WORKERS = 2
SECONDS = 0.25
CHUNKS = 200
"""Few enough that a map with pinned workers makes one task of each row."""


def make(size: int, index: int) -> np.ndarray:
    return np.full(size, index % 251, np.uint8)


def microseconds(results: Iterator[Any]) -> float:
    return 1e6 / rate(lambda: read(next(results)), SECONDS, WORKERS)


def loaded(stack: contextlib.ExitStack, size: int, executor: str) -> Callable[[], float]:
    transform = functools.partial(make, size)
    loader = stoker.Loader(range(1 << 40), None, transform=transform, workers=WORKERS, executor=executor)
    batches = iter(stack.enter_context(loader))
    next(batches)
    return lambda: microseconds(batches)


def pipelined(submit: Callable[[int], Any], get: Callable[[Any], Any], depth: int) -> Callable[[], float]:
    def results() -> Iterator[Any]:
        pending = deque(map(submit, range(depth)))
        for index in itertools.count(depth):
            pending.append(submit(index))
            yield get(pending.popleft())

    stream = results()
    next(stream)
    return lambda: microseconds(stream)


def local(repeats: int) -> list[Row]:
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(multiprocessing.get_context("fork").Pool(WORKERS))
        peer = pipelined(lambda index: pool.apply_async(make, (64, index)), lambda result: result.get(), 32)
        samples = interleave({"peer": peer, "stoker": loaded(stack, 64, "process")}, repeats)
    peers = [Figure("multiprocessing.Pool", "", samples["peer"])]
    return [Row("local task, 64 B", "µs", Target(peers[0].name), peers, [Figure("stoker", "", samples["stoker"])])]


class Maker:
    def make(self, size: int, index: int) -> np.ndarray:
        return make(size, index)


def on_ray(repeats: int) -> list[Row]:
    ray = ray_cluster.connect()
    actors = [ray.remote(Maker).options(num_cpus=0).remote() for _ in range(WORKERS)]
    rows = []
    for label, size, depth in (("64 B", 64, 32), ("8 MiB", 8 << 20, 4)):

        def submit(index: int, size: int = size) -> Any:
            return actors[index % WORKERS].make.remote(size, index)

        with contextlib.ExitStack() as stack:
            turns = {"peer": pipelined(submit, ray.get, depth), "stoker": loaded(stack, size, "ray")}
            samples = interleave(turns, repeats)
        peers = [Figure("Ray actors", "", samples["peer"])]
        ours = [Figure("stoker", "", samples["stoker"])]
        rows.append(Row(f"Ray task, {label}", "µs", Target("Ray actors"), peers, ours))
    for actor in actors:
        ray.kill(actor)
    return rows


def chunks(repeats: int) -> list[Row]:
    """Each task writes an Arrow file and is entered in the journal. The rows are the times at which they ran."""
    starts: dict[str, list[float]] = {"process": [], "ray": []}

    def turn(executor: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            began = time.time()
            options = {"num_proc": WORKERS, "seeding": "worker", "executor": executor, "progress": False}
            times = sorted(stoker.map(range(CHUNKS), lambda _: time.time(), output=folder, **options))
            assert stoker.map.report().batches == CHUNKS
        starts[executor].append(times[0] - began)
        steady = times[CHUNKS // 4 :]
        return 1e6 * (steady[-1] - steady[0]) / (len(steady) - 1)

    ray_cluster.connect()
    samples = interleave({executor: functools.partial(turn, executor) for executor in starts}, repeats)
    return [
        Row(
            case,
            unit,
            Target(""),
            [],
            [Figure("stoker", "local", each["process"]), Figure("stoker", "Ray", each["ray"])],
        )
        for case, unit, each in (("map task, written to disk", "µs", samples), ("map's start", "s", starts))
    ]
