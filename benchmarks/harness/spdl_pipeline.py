"""SPDL as a contender: one ordered stage that loads a whole batch at a time."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any


@contextmanager
def spdl_batches(
    load: Callable[[list[int]], Any], indices: Iterable[list[int]], count: int, depth: int, pool: Executor | None = None
) -> Iterator[Iterator[Any]]:
    """It loads on ``count`` threads, or in ``pool``, with ``depth`` batches under way."""
    from spdl.pipeline import PipelineBuilder

    stopping = threading.Event()
    stage = load if pool else lambda batch: () if stopping.is_set() else load(batch)
    pipeline = (
        PipelineBuilder()
        .add_source(itertools.takewhile(lambda _: not stopping.is_set(), indices))
        .pipe(stage, concurrency=depth, executor=pool, output_order="input")
        .add_sink(2)
        .build(num_threads=count, max_failures=0, use_thread_output_queue=True)
    )
    with pipeline.auto_stop():
        batches = pipeline.get_iterator()
        yield batches
        stopping.set()
        for _ in batches:  # With a full sink, stopping takes 3 s.
            pass
